//! The stories of a read and a write. `service` sorts each request and answers hits, `read/miss` tells a miss, and
//! `write/flow` a write.

mod answer;
pub mod background;
pub mod endpoints;
mod forwarder;
mod graphql;
mod invalidator;
mod parts;
mod pass;
pub mod purge;
mod read;
pub mod reload;
pub mod route;
pub mod routes;
mod service;
mod shadow;
pub mod sharing;
pub mod warm;
mod write;

pub use self::parts::{Proxy, database_interests};
