//! Listeners, connections and drain, for any service. Nothing here knows about caching.

mod activity;
mod bodies;
mod connection;
mod exchange;
mod head_scanner;
mod head_wait;
mod http1;
mod http2;
mod listener;
mod listener_state;
mod max_forwards;
mod memory;
mod reserve;
mod service;
mod serving;
mod stream;
mod target;
#[cfg(test)]
mod tests;
mod validate;
mod workers;

pub use self::listener::Listener;
pub use self::service::{Peer, Reply, Service};
pub use self::serving::Serving;
pub use self::workers::start_workers;
