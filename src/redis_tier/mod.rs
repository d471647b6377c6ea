//! All Redis code and Lua. Redis is never trusted to answer: each call has a deadline, and each connection a breaker.

mod client;
mod limits;
mod link;
pub mod locks;
mod topology;

pub use client::{Error, Redis, Script};
