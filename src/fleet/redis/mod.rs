//! All Redis commands and Lua scripts. Every call has a deadline, and fails at once while its connection is down.

mod client;
mod endpoint;
pub mod entries;
mod limits;
mod link;
pub mod locks;
pub mod log;
mod logins;
pub mod reader;
pub mod store;
mod tls;
mod topology;
pub mod value;

pub use client::{Redis, Script};
pub use endpoint::Error;
