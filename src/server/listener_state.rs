//! The state that all connections of one listener share, and their count.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};

use crossbeam_utils::atomic::AtomicCell;
use http::HeaderValue;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Notify;

use super::service::Service;
use crate::base::memory::BUDGET;
use crate::config::Address;
use crate::net::Charge;

/// The memory of an idle connection: its task, socket and timer.
const CONNECTION_COST: usize = 2 * 1024;

/// Clients may use three quarters of the file descriptors, after the limit is raised. The rest are for the upstream.
static MAX_BY_DESCRIPTORS: LazyLock<usize> = LazyLock::new(|| {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4 * 3).min(100_000) as usize
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifecycle {
    Serving,
    /// Clients are asked to send their next request elsewhere.
    Draining,
    /// In addition, connections close as soon as they have nothing in flight.
    Closing,
}

/// Requests only read this state, until a drain begins.
pub struct ListenerState {
    pub service: &'static dyn Service,
    /// The `Host` for an HTTP/1.0 request that has none.
    pub host: HeaderValue,
    pub lifecycle: AtomicCell<Lifecycle>,
    /// There are so many connections that idle ones should make room.
    pub crowded: AtomicBool,
    /// Tells connections that `lifecycle` or `crowded` has changed.
    pub changed: Notify,
    /// Counts those notifications.
    pub changes: AtomicUsize,
    /// Set by each request during a drain.
    pub saw_request: AtomicBool,
    pub connections: AtomicUsize,
    pub max_connections: usize,
}

/// Counts one connection for as long as it lives.
pub struct ConnectionSlot {
    pub listener: Arc<ListenerState>,
    pub over_limit: bool,
    _charge: Charge,
}

impl ConnectionSlot {
    pub fn take(listener: &Arc<ListenerState>) -> ConnectionSlot {
        let over_limit = listener.connections.fetch_add(1, Relaxed) >= listener.max_connections;
        ConnectionSlot { listener: listener.clone(), over_limit, _charge: Charge::of(CONNECTION_COST) }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.listener.connections.fetch_sub(1, Relaxed);
    }
}

impl ListenerState {
    pub fn new(service: &'static dyn Service, address: &Address) -> Arc<ListenerState> {
        let host = match address {
            Address::Tcp(address) => HeaderValue::try_from(address.to_string()).ok(),
            Address::Unix(_) => None,
        };
        Arc::new(ListenerState {
            service,
            host: host.unwrap_or(HeaderValue::from_static("localhost")),
            lifecycle: AtomicCell::new(Lifecycle::Serving),
            crowded: AtomicBool::new(false),
            changed: Notify::new(),
            changes: AtomicUsize::new(0),
            saw_request: AtomicBool::new(false),
            connections: AtomicUsize::new(0),
            max_connections: MAX_BY_DESCRIPTORS.min(BUDGET.large_limit() / CONNECTION_COST),
        })
    }

    pub fn is_draining(&self) -> bool {
        self.lifecycle.load() != Lifecycle::Serving
    }

    pub fn is_closing(&self) -> bool {
        self.lifecycle.load() == Lifecycle::Closing
    }

    pub fn announce_change(&self) {
        self.changes.fetch_add(1, Release);
        self.changed.notify_waiters();
    }
}
