//! Tests of the real binary over real sockets, one file a behaviour.

pub mod harness;
