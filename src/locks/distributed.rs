//! The fleet's side of a write's locks: waiting for them in Redis, and renewing them while the upstream works.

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
use crate::fleet::redis::locks::{Attempt, LockNodes, Owner};

/// How long an instance that dies or is paused keeps its locks.
const LEASE: Duration = Duration::from_secs(3);
const RENEWAL: Duration = Duration::from_secs(1);
/// A write sits out a reconnection, but not an outage.
const OUTAGE_GRACE: Duration = Duration::from_millis(300);
const LONGEST_POLL: Duration = Duration::from_millis(20);

/// Dropping it releases whatever it holds, in the background.
pub struct FleetLock {
    tenure: Arc<LockLease>,
    renewal: AbortHandle,
    released: bool,
}

struct LockLease {
    nodes: &'static LockNodes,
    names: Vec<Key>,
    owner: Owner,
    /// Zero until it holds every name.
    token: AtomicU64,
}

pub struct Unreachable;

impl FleetLock {
    /// `names` are sorted. It waits for as long as it is polled.
    pub async fn take(nodes: &'static LockNodes, names: Vec<Key>, arrived: Instant) -> Result<FleetLock, Unreachable> {
        let owner = Owner::arrived(arrived.elapsed());
        let tenure = Arc::new(LockLease { nodes, names, owner, token: AtomicU64::new(0) });
        let lock = FleetLock { renewal: tokio::spawn(tenure.clone().renew()).abort_handle(), tenure, released: false };
        let tenure = &lock.tenure;
        loop {
            let mut token = 0;
            for &name in &tenure.names {
                token = token.max(tenure.wait_for(name, arrived).await?);
            }
            // The token is the highest of several, so each lock on each node has yet to learn it.
            if (nodes.is_single() && tenure.names.len() == 1) || tenure.keep(LEASE, token).await {
                tenure.token.store(token, Relaxed);
                return Ok(lock);
            }
            tenure.release().await;
        }
    }

    pub fn token(&self) -> u64 {
        self.tenure.token.load(Relaxed)
    }

    /// Makes it last that long even if this instance does not.
    pub async fn extend(&self, time: Duration) {
        self.tenure.keep(time, self.token()).await;
    }

    pub async fn release(mut self) {
        self.renewal.abort();
        self.tenure.release().await;
        self.released = true;
    }
}

impl Drop for FleetLock {
    fn drop(&mut self) {
        self.renewal.abort();
        if let (false, Ok(runtime)) = (self.released, Handle::try_current()) {
            let tenure = self.tenure.clone();
            runtime.spawn(async move { tenure.release().await });
        }
    }
}

impl LockLease {
    async fn wait_for(&self, name: Key, arrived: Instant) -> Result<u64, Unreachable> {
        let began = Instant::now();
        loop {
            match self.nodes.take(name, &self.owner, LEASE).await {
                Attempt::Taken(token) => return Ok(token),
                Attempt::Unreachable if arrived.elapsed().min(self.nodes.outage()) > OUTAGE_GRACE => {
                    return Err(Unreachable);
                }
                // A share of the wait so far, so that a handover is late by little beside the write before it.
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
            let kept = tokio::time::timeout(RENEWAL, self.keep(LEASE, token)).await;
            if token != 0 && kept == Ok(false) && !std::mem::replace(&mut warned, true) {
                tracing::warn!(token, "a write's lock could not be renewed, so another write may overlap with it");
            }
        }
    }

    async fn keep(&self, lease: Duration, token: u64) -> bool {
        let kept = join_all(self.names.iter().map(|&name| self.nodes.keep(name, &self.owner, lease, token))).await;
        !kept.contains(&false)
    }

    async fn release(&self) {
        join_all(self.names.iter().map(|&name| self.nodes.release(name, &self.owner))).await;
    }
}
