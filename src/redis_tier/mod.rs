//! All Redis code and Lua. Redis is never trusted to answer: each call has a deadline, and each connection a breaker.

mod client;
mod link;
mod topology;

pub use client::{Error, Redis, Script};
