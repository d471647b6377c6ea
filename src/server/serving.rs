//! One listener at work: accepting, counting connections, and draining.

use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Relaxed, Release},
};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::HeaderValue;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::listener::Acceptor;
use super::{Listener, Service, connection};
use crate::base::memory::BUDGET;
use crate::config::Address;
use crate::net::{Charge, timeout};

/// A drain takes this long without a request to mean that no more are coming.
const QUIET: Duration = Duration::from_secs(1);
const MAX_DRAIN: Duration = Duration::from_secs(15);
const MAX_FINISH: Duration = Duration::from_secs(30);
const DRAIN_STEP: Duration = Duration::from_millis(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// A connection at rest: its task, its socket and its timer.
const CONNECTION_COST: usize = 2 * 1024;
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

/// Three quarters of the file descriptors, once their limit is raised. The rest are left for the upstream.
static MAX_BY_DESCRIPTORS: LazyLock<usize> = LazyLock::new(|| {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!(%error, "cannot raise the limit on open files");
    }
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4 * 3).min(100_000) as usize
});

pub struct Serving {
    site: Arc<Site>,
    acceptor: JoinHandle<()>,
}

/// What the connections of one listener share. Requests only read it, until a drain begins.
pub(super) struct Site {
    pub service: &'static dyn Service,
    /// For an HTTP/1.0 request that names no host.
    pub host: HeaderValue,
    /// Clients are asked to take their next request elsewhere.
    pub draining: AtomicBool,
    /// Connections close as soon as they have nothing in flight.
    pub closing: AtomicBool,
    /// There are so many connections that idle ones should make room.
    pub crowded: AtomicBool,
    /// Tells connections to look at those three.
    pub changed: Notify,
    /// How often it has.
    pub changes: AtomicUsize,
    /// Set by each request during a drain.
    pub asked: AtomicBool,
    connections: AtomicUsize,
    pub max_connections: usize,
}

/// Counts one connection for as long as it lives.
pub(super) struct Seat {
    pub site: Arc<Site>,
    pub over_limit: bool,
    _charge: Charge,
}

impl Seat {
    pub fn take(site: &Arc<Site>) -> Seat {
        let over_limit = site.connections.fetch_add(1, Relaxed) >= site.max_connections;
        Seat { site: site.clone(), over_limit, _charge: Charge::of(CONNECTION_COST) }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.site.connections.fetch_sub(1, Relaxed);
    }
}

impl Site {
    pub fn new(service: &'static dyn Service, address: &Address) -> Arc<Site> {
        let host = match address {
            Address::Tcp(address) => HeaderValue::try_from(address.to_string()).ok(),
            Address::Unix(_) => None,
        };
        Arc::new(Site {
            service,
            host: host.unwrap_or(HeaderValue::from_static("localhost")),
            draining: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            crowded: AtomicBool::new(false),
            changed: Notify::new(),
            changes: AtomicUsize::new(0),
            asked: AtomicBool::new(false),
            connections: AtomicUsize::new(0),
            max_connections: MAX_BY_DESCRIPTORS.min(BUDGET.large_limit() / CONNECTION_COST),
        })
    }

    fn announce_change(&self) {
        self.changes.fetch_add(1, Release);
        self.changed.notify_waiters();
    }
}

impl Serving {
    /// Serves on the caller's runtime.
    pub fn here(listener: Listener, service: &'static impl Service) -> Serving {
        Serving::on(vec![Handle::current()], listener, service)
    }

    pub(super) fn on(runtimes: Vec<Handle>, listener: Listener, service: &'static dyn Service) -> Serving {
        let site = Site::new(service, &listener.address());
        let acceptor = runtimes[0].clone().spawn(accept(listener, site.clone(), runtimes));
        Serving { site, acceptor }
    }

    /// Asks each client to take its next request elsewhere, and goes on serving.
    pub fn send_clients_away(&self) {
        self.site.draining.store(true, Relaxed);
        self.site.announce_change();
    }

    /// Serves for as long as requests still arrive, then stops accepting and lets those in flight finish.
    pub async fn drain(self) {
        self.send_clients_away();
        let site = &self.site;
        let (began, mut quiet) = (Instant::now(), Duration::ZERO);
        while quiet < QUIET && began.elapsed() < MAX_DRAIN {
            sleep(DRAIN_STEP).await;
            // Counted in steps, since a pause of this process is no silence of its clients.
            quiet = if site.asked.swap(false, Relaxed) { Duration::ZERO } else { quiet + DRAIN_STEP };
        }
        self.acceptor.abort();
        site.closing.store(true, Relaxed);
        site.announce_change();
        let finished = async {
            while site.connections.load(Relaxed) > 0 {
                sleep(DRAIN_STEP).await;
            }
        };
        if timeout(MAX_FINISH, finished).await.is_none() {
            tracing::warn!(connections = site.connections.load(Relaxed), "cutting off streams that did not end");
        }
    }
}

/// Near the limit, idle connections are closed. Well past it, new ones wait in the kernel's backlog.
async fn make_room(site: &Site, evicted: &mut Instant) {
    loop {
        let (connections, margin) = (site.connections.load(Relaxed), site.max_connections / 8);
        let is_crowded = connections + margin >= site.max_connections;
        if is_crowded != site.crowded.load(Relaxed) {
            site.crowded.store(is_crowded, Relaxed);
        }
        if is_crowded && evicted.elapsed() >= EVICTION_INTERVAL {
            *evicted = Instant::now();
            site.announce_change();
        }
        if connections <= site.max_connections + margin {
            return;
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

pub(super) async fn accept(listener: Listener, site: Arc<Site>, runtimes: Vec<Handle>) {
    let listener = match Acceptor::new(listener) {
        Ok(listener) => listener,
        Err(error) => return tracing::error!(%error, "cannot accept connections"),
    };
    let mut evicted = Instant::now();
    for (number, runtime) in runtimes.iter().enumerate().cycle() {
        make_room(&site, &mut evicted).await;
        match listener.accept().await {
            Ok((socket, from)) => {
                let seat = Seat::take(&site);
                runtime.spawn(async move {
                    if let Ok(socket) = if number == 0 { Ok(socket) } else { socket.move_here() } {
                        connection::serve(socket, from, seat).await;
                    }
                });
            }
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            // Out of file descriptors, most likely. The backlog holds new clients until some are free.
            Err(error) => {
                tracing::warn!(%error, "cannot accept connections for now");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
