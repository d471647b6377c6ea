//! Tests of the real binary over real sockets, one file a behaviour.

mod config;
mod gate;
pub mod harness;
