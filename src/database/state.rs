//! How far this instance knows the database's changes to have been applied, by its own stream or by the fleet's.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::driver::LogPosition;
use crate::base::time::Moment;

/// A stream that is further behind than this, or has been silent for as long, counts as down.
pub const MAX_LAG: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamProgress {
    /// Every commit up to here has been invalidated since it became visible.
    pub passed: LogPosition,
    /// Every commit before this moment has been invalidated.
    pub current_at: Moment,
    pub lag: Duration,
    /// The stream is known to be busy with a large transaction, behind which commits may be waiting.
    pub is_held_up: bool,
}

pub struct StreamState {
    /// `None` while there is no stream.
    progress: watch::Sender<Option<StreamProgress>>,
    /// What a hit needs of `progress`, without a lock.
    up_until: AtomicI64,
    current_at: AtomicI64,
    /// Why this instance last failed to follow the database.
    trouble: Mutex<Option<String>>,
    tried: watch::Sender<bool>,
}

impl StreamState {
    pub fn new() -> StreamState {
        StreamState {
            progress: watch::Sender::new(None),
            up_until: AtomicI64::new(Moment::LONG_AGO.0),
            current_at: AtomicI64::new(Moment::LONG_AGO.0),
            trouble: Mutex::new(None),
            tried: watch::Sender::new(false),
        }
    }

    #[inline]
    pub fn is_up(&self, now: Moment) -> bool {
        now.0 < self.up_until.load(Ordering::Acquire)
    }

    /// As `is_up`, and also while a large transaction has only just begun to hold the stream up.
    pub fn is_worth_waiting_for(&self, now: Moment) -> bool {
        self.progress().is_some() && now < self.current_at() + MAX_LAG
    }

    /// `LONG_AGO` if there has never been a stream.
    pub fn current_at(&self) -> Moment {
        Moment(self.current_at.load(Ordering::Relaxed))
    }

    pub fn progress(&self) -> Option<StreamProgress> {
        *self.progress.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<StreamProgress>> {
        self.progress.subscribe()
    }

    pub fn advance(&self, progress: StreamProgress) {
        self.current_at.fetch_max(progress.current_at.0, Ordering::Relaxed);
        let up_until = if progress.is_held_up { Moment::LONG_AGO } else { self.current_at() + MAX_LAG };
        self.up_until.store(up_until.0, Ordering::Release);
        if self.progress.send_replace(Some(progress)).is_none() {
            self.trouble.lock().take();
            self.tried.send_replace(true);
        }
    }

    pub fn stop(&self) {
        self.up_until.store(Moment::LONG_AGO.0, Ordering::Release);
        self.progress.send_replace(None);
    }

    /// True if the cause is another than last time.
    pub fn fail(&self, cause: &str) -> bool {
        self.tried.send_replace(true);
        self.trouble.lock().replace(cause.to_owned()).is_none_or(|last| last != cause)
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    /// Resolves once there has been a stream, or a failure to get one.
    pub async fn first_try(&self) {
        _ = self.tried.subscribe().wait_for(|tried| *tried).await;
    }
}
