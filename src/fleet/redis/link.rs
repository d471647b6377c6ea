//! A self-reconnecting connection to one server. While it is down, calls fail at once instead of timing out.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use redis::{Cmd, RedisError, Value};
use thread_local::ThreadLocal;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

use super::endpoint::{Endpoint, Error, RedisConnection, pause_safe_timeout};
use crate::base::time::Moment;

const RETRY: Duration = Duration::from_millis(200);
pub const BETWEEN_WARNINGS: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum LinkKind {
    /// The log, locks, limits and the renewal of leases.
    Quick,
    /// Small values, and the sets that gates load. Each thread has its own, so that a lookup wakes no other thread.
    Bulk,
    /// Values that are too large for a script.
    Large,
}

/// A server. Each of its connections is opened when it is first needed.
pub struct RedisNode {
    pub endpoint: Endpoint,
    runtime: Handle,
    quick: OnceLock<RunningLink>,
    bulk: ThreadLocal<RunningLink>,
    large: OnceLock<RunningLink>,
}

/// A link, and the task that keeps it connected.
struct RunningLink(Arc<RedisLink>, AbortHandle);

pub struct RedisLink {
    endpoint: Endpoint,
    state: watch::Sender<LinkState>,
    answered: AtomicCell<Moment>,
    warned: AtomicCell<Moment>,
}

#[derive(Clone)]
enum LinkState {
    /// No attempt has failed yet, so calls wait for the connection.
    Connecting,
    /// Notifying the `Notify` makes `keep_connected` reconnect.
    Up(RedisConnection, Arc<Notify>),
    Down,
}

impl RedisNode {
    pub fn new(endpoint: Endpoint, runtime: Handle) -> RedisNode {
        RedisNode { endpoint, runtime, quick: OnceLock::new(), bulk: ThreadLocal::new(), large: OnceLock::new() }
    }

    pub fn link(&self, link_kind: LinkKind) -> &RedisLink {
        let start = |runtime: &Handle| {
            let link = Arc::new(RedisLink {
                endpoint: self.endpoint.clone(),
                state: watch::Sender::new(LinkState::Connecting),
                answered: Moment::LONG_AGO.into(),
                warned: Moment::LONG_AGO.into(),
            });
            RunningLink(link.clone(), runtime.spawn(link.keep_connected()).abort_handle())
        };
        let RunningLink(link, _) = match link_kind {
            LinkKind::Quick => self.quick.get_or_init(|| start(&self.runtime)),
            LinkKind::Bulk => self.bulk.get_or(|| start(&Handle::current())),
            LinkKind::Large => self.large.get_or_init(|| start(&self.runtime)),
        };
        link
    }
}

impl Drop for RunningLink {
    fn drop(&mut self) {
        self.1.abort();
    }
}

impl RedisLink {
    /// With `asking`, ASKING is sent first, as a Cluster's ASK redirect requires. The caller logs any refusal.
    pub async fn send(&self, command: &Cmd, asking: bool) -> Result<Value, Error> {
        let (mut connection, broken) = self.connection().await.ok_or(Error::Unreachable)?;
        let sent = Moment::now();
        let exchange = async {
            if !asking {
                return connection.calls.send_packed_command(command).await?.extract_error();
            }
            let mut pipeline = redis::pipe();
            pipeline.cmd("ASKING").add_command(command.clone());
            connection.calls.send_packed_commands(&pipeline, 1, 1).await?.pop().unwrap_or(Value::Nil).extract_error()
        };
        let Some(result) = pause_safe_timeout(self.endpoint.timeout, exchange).await else {
            // A connection that answers others is busy, not dead.
            if self.answered.load() < sent {
                self.warn(&format!("it did not answer within {:?}", self.endpoint.timeout));
                self.hang_up(&broken, LinkState::Down);
            }
            return Err(Error::Unanswered);
        };
        self.answered.store(Moment::now());
        result.map_err(|error| self.classify(error, &broken))
    }

    fn classify(&self, error: RedisError, broken: &Arc<Notify>) -> Error {
        match error.code() {
            None => {
                self.hang_up(broken, LinkState::Connecting);
                Error::Unanswered
            }
            // Reconnect, since the host name may resolve to the new primary by now.
            Some("READONLY") => {
                self.warn("it is a replica, and seawall needs the primary");
                self.hang_up(broken, LinkState::Down);
                Error::Unreachable
            }
            Some(_) => Error::Refused(error),
        }
    }

    async fn connection(&self) -> Option<(RedisConnection, Arc<Notify>)> {
        let mut state = self.state.borrow().clone();
        if matches!(state, LinkState::Connecting) {
            let mut changes = self.state.subscribe();
            let settled =
                async { Some(changes.wait_for(|state| !matches!(state, LinkState::Connecting)).await.ok()?.clone()) };
            state = pause_safe_timeout(self.endpoint.timeout, settled).await??;
        }
        let LinkState::Up(connection, broken) = state else { return None };
        Some((connection, broken))
    }

    /// Closes the connection that `broken` belongs to, unless a newer one has replaced it.
    fn hang_up(&self, broken: &Arc<Notify>, next: LinkState) {
        self.state.send_if_modified(|state| {
            let current = matches!(state, LinkState::Up(_, held) if Arc::ptr_eq(held, broken));
            if current {
                *state = next;
            }
            current
        });
        broken.notify_one();
    }

    async fn keep_connected(self: Arc<Self>) {
        loop {
            let (began, broken) = (Moment::now(), Arc::new(Notify::new()));
            match self.endpoint.connect(broken.clone()).await {
                Ok(connection) => {
                    self.state.send_replace(LinkState::Up(connection, broken.clone()));
                    broken.notified().await;
                    self.hang_up(&broken, LinkState::Connecting);
                }
                Err(cause) => {
                    self.warn(&cause);
                    self.state.send_replace(LinkState::Down);
                }
            }
            let rest = (began + RETRY.mul_f64(0.5 + fastrand::f64())).since(Moment::now());
            if !rest.is_zero() {
                self.state.send_replace(LinkState::Down);
                tokio::time::sleep(rest).await;
            }
        }
    }

    pub fn warn(&self, cause: &str) {
        let now = Moment::now();
        let is_due = |last| (last + BETWEEN_WARNINGS <= now).then_some(now);
        if self.warned.fetch_update(is_due).is_ok() {
            tracing::warn!(server = %self.endpoint.address(), "a call to Redis failed: {cause}");
        }
    }
}
