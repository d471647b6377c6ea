//! Holds a write's response until the stream has passed all that was committed before it.
//!
//! ```text
//! app      commit, answer
//! barrier                 position? 70 |.......... wait ..........| the client is answered
//! reader          ... 68, 69, 70: invalidated, visible, invalidated |
//! ```

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::driver::LogPosition;
use super::queries::Queries;
use super::state::StreamState;
use crate::base::time::Moment;

const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Barrier {
    /// Each write takes the next ticket, and one query answers all that were taken before it was sent.
    tickets: AtomicU64,
    asked: Notify,
    /// The last ticket that was answered. The position is `None` if the query failed.
    answer: watch::Sender<(u64, Option<LogPosition>)>,
    waiters: AtomicUsize,
    /// Tells an instance that has no stream of its own to ask the fleet's reader now.
    waiting: Notify,
}

struct WaitingWrite<'a>(&'a AtomicUsize);

impl Barrier {
    /// False if it cannot be known in time that the stream has passed.
    pub async fn wait(&self, state: &StreamState) -> bool {
        state.is_worth_waiting_for(Moment::now()) && tokio::time::timeout(TIMEOUT, self.pass(state)).await == Ok(true)
    }

    async fn pass(&self, state: &StreamState) -> bool {
        let Some(position) = self.position().await else { return false };
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let _waiter = WaitingWrite(&self.waiters);
        self.waiting.notify_one();
        let mut progress = state.subscribe();
        let ended = progress.wait_for(|progress| progress.is_none_or(|progress| progress.passed >= position)).await;
        ended.is_ok_and(|progress| progress.is_some())
    }

    async fn position(&self) -> Option<LogPosition> {
        let ticket = self.tickets.fetch_add(1, Ordering::SeqCst) + 1;
        self.asked.notify_one();
        self.answer.subscribe().wait_for(|(answered, _)| *answered >= ticket).await.ok()?.1
    }

    /// Asks for the database's position whenever a write needs it.
    pub async fn serve(&self, queries: &Queries) {
        loop {
            self.asked.notified().await;
            let ticket = self.tickets.load(Ordering::SeqCst);
            if ticket > self.answer.borrow().0 {
                let position = queries.run(async |session| session.position().await).await;
                let failed = |error: &_| tracing::debug!("cannot read the database's position: {error}");
                self.answer.send_replace((ticket, position.inspect_err(failed).ok()));
            }
        }
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Resolves when a write begins to wait for the stream.
    pub async fn new_waiter(&self) {
        self.waiting.notified().await;
    }
}

impl Drop for WaitingWrite<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
