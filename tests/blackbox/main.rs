//! Tests of the real binary over real sockets, one file a behaviour.

mod commands;
mod conditionals;
mod config;
mod differential;
mod drain;
mod forwarding;
mod gate;
pub mod harness;
mod history;
mod lifetimes;
mod limits;
mod memory;
mod nulls;
mod privacy;
mod protocols;
mod purge;
mod redis_client;
mod reload;
mod single_flight;
mod stale;
mod startup;
mod streams;
mod write_rules;
mod writes;
