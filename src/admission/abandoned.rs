//! The writes in flight. A write runs on to its invalidation even if its client leaves, so the number of such abandoned
//! writes is bounded by holding back new ones.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::base::detach::{ABANDONED_WEIGHT, DisconnectPolicy};
use crate::base::memory::{BUDGET, Reservation};
use crate::message::problem::{Problem, Refuser};
use crate::server::Peer;
use crate::upstream::inspect::ROOM_WAIT;

const MAX_ABANDONED: usize = 512;
/// The limit for one connection, so that one HTTP/2 client cannot hold back the writes of others.
const MAX_A_CONNECTION: usize = 128;

#[derive(Default)]
pub struct WritesInFlight {
    /// Each write holds a receiver until its invalidation is published.
    unpublished: watch::Sender<()>,
    abandoned: AtomicUsize,
    by_connection: Mutex<HashMap<u64, usize>>,
    ended: Notify,
}

/// A permit for one write to be sent.
pub struct WritePermit {
    writes: &'static WritesInFlight,
    connection: Option<u64>,
}

/// Counts an abandoned write until it is dropped.
struct AbandonedWrite {
    permit: WritePermit,
    _room: Reservation,
}

impl WritesInFlight {
    /// Waits while there are too many abandoned writes.
    pub async fn admit(&'static self, peer: &Peer) -> Result<WritePermit, Problem> {
        // Only TCP connections have a limit of their own.
        let connection = peer.address.is_some().then_some(peer.connection_id);
        if self.is_full(connection) {
            Box::pin(self.wait(connection)).await?;
        }
        Ok(WritePermit { writes: self, connection })
    }

    /// Hold the receiver from sending a write until its invalidation is published.
    pub fn begin(&self) -> watch::Receiver<()> {
        self.unpublished.subscribe()
    }

    /// Resolves when no write is between the upstream and its invalidation.
    pub async fn finished(&self) {
        self.unpublished.closed().await;
    }

    async fn wait(&self, connection: Option<u64>) -> Result<(), Problem> {
        let waiting = async {
            loop {
                let ended = self.ended.notified();
                if !self.is_full(connection) {
                    return;
                }
                ended.await;
            }
        };
        tokio::time::timeout(ROOM_WAIT, waiting).await.map_err(|_| {
            let detail =
                "The upstream is still at work on too many writes whose clients have left. This one was not sent.";
            Problem::unavailable(Refuser::Overload, detail)
        })
    }

    fn is_full(&self, connection: Option<u64>) -> bool {
        match self.abandoned.load(Relaxed) {
            ..MAX_A_CONNECTION => false,
            MAX_ABANDONED.. => true,
            _ => connection.is_some_and(|own| self.by_connection.lock().get(&own) >= Some(&MAX_A_CONNECTION)),
        }
    }
}

impl DisconnectPolicy for WritePermit {
    fn client_left(&self) -> Option<impl Send + 'static> {
        self.writes.abandoned.fetch_add(1, Relaxed);
        if let Some(connection) = self.connection {
            *self.writes.by_connection.lock().entry(connection).or_default() += 1;
        }
        let mut room = BUDGET.empty();
        room.resize(ABANDONED_WEIGHT);
        Some(AbandonedWrite { permit: WritePermit { ..*self }, _room: room })
    }
}

impl Drop for AbandonedWrite {
    fn drop(&mut self) {
        let WritePermit { writes, connection } = self.permit;
        if let Some(connection) = connection {
            let mut counts = writes.by_connection.lock();
            if let Some(count @ 2..) = counts.remove(&connection) {
                counts.insert(connection, count - 1);
            }
        }
        writes.abandoned.fetch_sub(1, Relaxed);
        writes.ended.notify_waiters();
    }
}
