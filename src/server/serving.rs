//! One listener at work: accepting, counting connections, and draining.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::connection;
use super::listener::{self, Listener};
use super::listener_state::{ConnectionSlot, Lifecycle, ListenerState};
use super::service::Service;
use crate::net::{Socket, timeout};

/// During a drain, this long without a request means that no more are coming.
const QUIET: Duration = Duration::from_secs(1);
const MAX_DRAIN: Duration = Duration::from_secs(15);
const MAX_FINISH: Duration = Duration::from_secs(30);
const DRAIN_STEP: Duration = Duration::from_millis(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

pub struct Serving {
    state: Arc<ListenerState>,
    acceptor: JoinHandle<()>,
}

impl Serving {
    /// Serves on the caller's runtime.
    pub fn here(listener: Listener, service: &'static impl Service) -> Serving {
        Serving::on(vec![Handle::current()], listener, service)
    }

    /// Distributes the listener's connections over the runtimes, round-robin.
    pub fn on(runtimes: Vec<Handle>, listener: Listener, service: &'static dyn Service) -> Serving {
        let state = ListenerState::new(service, &listener.address());
        let acceptor = runtimes[0].clone().spawn(accept(listener, state.clone(), runtimes));
        Serving { state, acceptor }
    }

    /// Asks each client to take its next request elsewhere, and goes on serving.
    pub fn send_clients_away(&self) {
        self.state.lifecycle.store(Lifecycle::Draining);
        self.state.announce_change();
    }

    /// Serves for as long as requests still arrive, then stops accepting and lets those in flight finish.
    pub async fn drain(self) {
        self.send_clients_away();
        let state = &self.state;
        let (began, mut quiet) = (Instant::now(), Duration::ZERO);
        while quiet < QUIET && began.elapsed() < MAX_DRAIN {
            sleep(DRAIN_STEP).await;
            // Counted in steps, so that a pause of this process is not mistaken for a lack of requests.
            quiet = if state.saw_request.swap(false, Relaxed) { Duration::ZERO } else { quiet + DRAIN_STEP };
        }
        self.acceptor.abort();
        state.lifecycle.store(Lifecycle::Closing);
        state.announce_change();
        let finished = async {
            while state.connections.load(Relaxed) > 0 {
                sleep(DRAIN_STEP).await;
            }
        };
        if timeout(MAX_FINISH, finished).await.is_none() {
            tracing::warn!(connections = state.connections.load(Relaxed), "cutting off streams that did not end");
        }
    }
}

/// Near the limit, idle connections are closed. Well past it, new ones wait in the kernel's backlog.
async fn make_room(state: &ListenerState, evicted: &mut Instant) {
    loop {
        let (connections, margin) = (state.connections.load(Relaxed), state.max_connections / 8);
        let is_crowded = connections + margin >= state.max_connections;
        if is_crowded != state.crowded.load(Relaxed) {
            state.crowded.store(is_crowded, Relaxed);
        }
        if is_crowded && evicted.elapsed() >= EVICTION_INTERVAL {
            *evicted = Instant::now();
            state.announce_change();
        }
        if connections <= state.max_connections + margin {
            return;
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

pub(super) async fn accept(listener: Listener, state: Arc<ListenerState>, runtimes: Vec<Handle>) {
    let listener = match listener.register() {
        Ok(listener) => listener,
        Err(error) => return tracing::error!(%error, "cannot accept connections"),
    };
    let mut evicted = Instant::now();
    for runtime in runtimes.iter().cycle() {
        make_room(&state, &mut evicted).await;
        match listener::accept(&listener).await {
            Ok((socket, from)) => {
                let slot = ConnectionSlot::take(&state);
                runtime.spawn(async move {
                    if let Ok(socket) = Socket::from_fd(socket) {
                        connection::serve(socket, from, slot).await;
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
