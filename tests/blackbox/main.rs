//! Tests of the real binary over real sockets, one file a behaviour.

mod conditionals;
mod config;
mod gate;
pub mod harness;
mod history;
mod lifetimes;
mod memory;
mod nulls;
mod privacy;
mod purge;
mod single_flight;
mod stale;
mod startup;
mod write_rules;
mod writes;
