//! All Redis code and Lua. Redis is never trusted to answer: each call has a deadline, and each connection a breaker.

mod client;
mod endpoint;
pub mod entries;
mod limits;
mod link;
pub mod locks;
pub mod log;
mod logins;
mod reader;
pub mod store;
mod tls;
mod topology;
mod value;
mod wire;

pub use client::{Error, Redis, Script};
