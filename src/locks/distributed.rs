//! A write's locks in Redis: waits for them, and renews them while the upstream works.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use crate::base::digest::Key;
use crate::base::time::jittered;
use crate::fleet::redis::locks::{LockAttempt, LockNodes, Owner};

/// How long an instance that dies or is paused keeps its locks.
const LEASE_TTL: Duration = Duration::from_secs(3);
const RENEWAL: Duration = Duration::from_secs(1);
/// How long a write waits for an unreachable Redis: enough for a reconnection, but not for an outage.
const OUTAGE_GRACE: Duration = Duration::from_millis(300);
const LONGEST_POLL: Duration = Duration::from_millis(20);

/// Dropping this releases its locks in the background.
pub struct FleetLock {
    lease: Arc<LockLease>,
    renewal: AbortHandle,
    released: bool,
}

struct LockLease {
    nodes: &'static LockNodes,
    names: Vec<Key>,
    owner: Owner,
    /// The fencing token. Zero until every lock is held.
    token: AtomicU64,
}

pub struct Unreachable;

impl FleetLock {
    /// `names` must be sorted. This has no timeout of its own.
    pub async fn take(nodes: &'static LockNodes, names: Vec<Key>, arrived: Instant) -> Result<FleetLock, Unreachable> {
        let owner = Owner::arrived(arrived.elapsed());
        let lease = Arc::new(LockLease { nodes, names, owner, token: AtomicU64::new(0) });
        let lock = FleetLock { renewal: tokio::spawn(lease.clone().renew()).abort_handle(), lease, released: false };
        let lease = &lock.lease;
        loop {
            let mut token = 0;
            for &name in &lease.names {
                token = token.max(lease.wait_for(name, arrived).await?);
            }
            // With several locks or nodes the token is the highest of several, so `keep` must record it on each.
            if (nodes.is_single() && lease.names.len() == 1) || lease.keep(LEASE_TTL, token).await {
                lease.token.store(token, Relaxed);
                return Ok(lock);
            }
            lease.release().await;
        }
    }

    pub fn token(&self) -> u64 {
        self.lease.token.load(Relaxed)
    }

    /// Makes the locks last for `time`, even if this instance dies.
    pub async fn extend(&self, time: Duration) {
        self.lease.keep(time, self.token()).await;
    }

    pub async fn release(mut self) {
        self.renewal.abort();
        self.lease.release().await;
        self.released = true;
    }
}

impl Drop for FleetLock {
    fn drop(&mut self) {
        self.renewal.abort();
        if let (false, Ok(runtime)) = (self.released, Handle::try_current()) {
            let lease = self.lease.clone();
            runtime.spawn(async move { lease.release().await });
        }
    }
}

impl LockLease {
    async fn wait_for(&self, name: Key, arrived: Instant) -> Result<u64, Unreachable> {
        let began = Instant::now();
        loop {
            match self.nodes.take(name, &self.owner, LEASE_TTL).await {
                LockAttempt::Taken(token) => return Ok(token),
                LockAttempt::Unreachable if arrived.elapsed().min(self.nodes.outage()) > OUTAGE_GRACE => {
                    return Err(Unreachable);
                }
                // Pause for a share of the wait so far, so that polling adds little to it.
                _ => sleep(jittered(LONGEST_POLL.min(began.elapsed() / 16))).await,
            }
        }
    }

    async fn renew(self: Arc<Self>) {
        let mut beat = tokio::time::interval_at(Instant::now() + RENEWAL, RENEWAL);
        let mut warned = false;
        loop {
            beat.tick().await;
            let token = self.token.load(Relaxed);
            // One hung node must not hold up the next renewal on the others.
            let kept = tokio::time::timeout(RENEWAL, self.keep(LEASE_TTL, token)).await;
            if token != 0 && kept == Ok(false) && !warned {
                warned = true;
                tracing::warn!(token, "a write's lock could not be renewed, so another write may overlap with it");
            }
        }
    }

    async fn keep(&self, ttl: Duration, token: u64) -> bool {
        let kept = join_all(self.names.iter().map(|&name| self.nodes.keep(name, &self.owner, ttl, token))).await;
        !kept.contains(&false)
    }

    async fn release(&self) {
        join_all(self.names.iter().map(|&name| self.nodes.release(name, &self.owner))).await;
    }
}
