//! Idle connections. Each thread keeps its own, since a socket belongs to the runtime that opened it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::channel::Channel;
use super::connect::MAX_AGE;
use super::http1::Http1Connection;
use crate::net::is_memory_short;

const MAX_IDLE_CONNECTIONS: usize = 512;
const MAX_IDLE_TIME: Duration = Duration::from_secs(30);
/// The idle limit for a request that cannot be retried, if the upstream announces none. gunicorn closes after 2 s.
const SAFE_IDLE_TIME: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

thread_local! {
    static POOLS: RefCell<BTreeMap<Pool, Connections>> = const { RefCell::new(BTreeMap::new()) };
}

/// A key to one upstream's connections in the current thread's table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pool(u64);

#[derive(Default)]
pub struct Connections {
    /// The most recently used comes last.
    idle: Vec<Idle>,
    pub channels: Vec<Channel>,
}

struct Idle {
    connection: Box<Http1Connection>,
    since: Instant,
}

impl Idle {
    fn is_fresh(&self, repeatable: bool, now: Instant) -> bool {
        self.connection.is_ready() && now - self.since < idle_limit(self.connection.keep_alive, repeatable)
    }
}

/// How long a connection may idle: well under the time after which the upstream would close it.
fn idle_limit(announced: Option<Duration>, repeatable: bool) -> Duration {
    match announced {
        Some(time) => time.saturating_sub(Duration::from_secs(1)).max(time / 2).min(MAX_IDLE_TIME),
        None if repeatable => MAX_IDLE_TIME,
        None => SAFE_IDLE_TIME,
    }
}

impl Pool {
    pub fn unique() -> Pool {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Pool(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub fn take(self, repeatable: bool, now: Instant) -> Option<Box<Http1Connection>> {
        loop {
            let idle = self.with(|connections| connections.idle.pop())?;
            if idle.is_fresh(repeatable, now) {
                return Some(idle.connection);
            }
        }
    }

    /// Returns a connection to the pool, or a dedicated one to its owner.
    pub fn put(self, mut connection: Box<Http1Connection>) {
        if let Some(checkout) = connection.checkout.take() {
            return checkout.give_back(connection);
        }
        let since = Instant::now();
        if since - connection.opened < MAX_AGE && connection.is_ready() {
            self.with(|connections| {
                if connections.idle.len() < MAX_IDLE_CONNECTIONS {
                    connections.idle.push(Idle { connection, since });
                }
            });
        }
    }

    pub fn with<T>(self, action: impl FnOnce(&mut Connections) -> T) -> T {
        POOLS.with_borrow_mut(|pools| {
            action(pools.entry(self).or_insert_with(|| {
                tokio::spawn(self.sweep_until_empty());
                Connections::default()
            }))
        })
    }

    async fn sweep_until_empty(self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            if self.sweep() {
                return;
            }
        }
    }

    /// Closes connections that are dead or have been idle too long. Returns true if none are left.
    fn sweep(self) -> bool {
        POOLS.with_borrow_mut(|pools| {
            let Some(Connections { idle, channels }) = pools.get_mut(&self) else { return true };
            let now = Instant::now();
            if is_memory_short() {
                idle.retain(|idle| now - idle.since < SWEEP_INTERVAL);
            }
            idle.retain(|idle| idle.is_fresh(true, now));
            channels.retain(Channel::is_current);
            idle.is_empty() && channels.is_empty() && pools.remove(&self).is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_is_retired_before_the_upstream_closes_it() {
        let limit = |announced: Option<u64>, repeatable| idle_limit(announced.map(Duration::from_secs), repeatable);
        assert_eq!(limit(Some(5), false), Duration::from_secs(4));
        assert_eq!(limit(Some(1), true), Duration::from_millis(500));
        assert_eq!(limit(Some(0), true), Duration::ZERO);
        assert_eq!(limit(Some(u64::MAX), false), MAX_IDLE_TIME);
        assert!(limit(None, false) < Duration::from_secs(2));
    }
}
