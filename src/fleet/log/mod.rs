//! The fleet's invalidation log, and the sync window that lets a read trust memory.
//!
//! A read needs a poll that was sent at most one window before the read arrived, and a write is answered one window
//! after its append. So every read that follows a write has seen it, and clocks need not be synchronised:
//!
//! ```text
//! writer   append |---- window ----| answer
//! reader               poll sent |---- window ----| read
//! ```

mod follow;
mod outbox;
mod positions;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};

use self::outbox::Outbox;
use self::positions::Positions;
use super::redis::Redis;
use super::redis::log::Cursor;
use crate::base::time::Moment;
use crate::cache::record::{Position, Record};
use crate::config;

pub struct Log {
    redis: Redis,
    window: Duration,
    /// When the last poll was sent, and when the last poll that reached the log's end was sent.
    polled_at: AtomicCell<Moment>,
    synced_at: AtomicCell<Moment>,
    /// Redis is out of reach, or this instance has not caught up since it was.
    cut_off: AtomicBool,
    wanted: Notify,
    /// Changes after every poll.
    appended: watch::Sender<Appended>,
    coverage: RwLock<Option<LogCoverage>>,
    outbox: Mutex<Outbox>,
    positions: Mutex<Positions>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// No instance can miss the record.
    Complete,
    /// Redis is out of reach, so the record waits in the outbox.
    Queued,
}

#[derive(Clone, Copy, Default)]
struct Appended {
    /// The ticket of the last record that has reached the log.
    ticket: u64,
    /// The largest window in the fleet.
    window: Duration,
    /// The last poll failed, so writes do not wait for the next.
    failed: bool,
}

/// How much of the log the gates have seen. Another instance's filter is safe only with every id created since.
#[derive(Clone, Copy)]
pub struct LogCoverage {
    pub epoch: u64,
    /// Every record of the epoch that is younger than this has been read.
    pub since: Moment,
    /// The gates that existed at this moment have been given all those records.
    pub told_from: Moment,
}

/// Why this instance may have missed the ids of new rows.
pub enum LogGap {
    /// Redis was out of reach, or lost its data.
    Outage,
    LostRecords,
}

impl Log {
    pub fn new(redis: Redis, settings: &config::RedisSettings) -> Log {
        Log {
            redis,
            window: settings.sync_window,
            polled_at: Moment::LONG_AGO.into(),
            synced_at: Moment::LONG_AGO.into(),
            cut_off: AtomicBool::new(false),
            wanted: Notify::new(),
            appended: watch::Sender::default(),
            coverage: RwLock::default(),
            outbox: Mutex::default(),
            positions: Mutex::default(),
        }
    }

    /// Whether a read that arrives now may use memory at once. Halfway through the window, it requests the next poll.
    #[inline]
    pub fn is_current(&self, now: Moment) -> bool {
        let (synced_at, ahead) = (self.synced_at.load(), now - self.window / 2);
        if synced_at > ahead || self.is_cut_off() {
            return true;
        }
        if self.polled_at.load() <= ahead {
            self.wanted.notify_one();
        }
        synced_at > now - self.window
    }

    /// Resolves once every write that was answered before `arrived` has been applied, or Redis is out of reach.
    pub async fn catch_up(&self, arrived: Moment) {
        let mut polls = self.appended.subscribe();
        while !self.is_current(arrived) && polls.changed().await.is_ok() {}
    }

    /// Resolves once all that is in the log now has been applied, or Redis is out of reach.
    pub async fn read_anew(&self) {
        self.catch_up(Moment::now() + self.window).await;
    }

    pub fn is_cut_off(&self) -> bool {
        self.cut_off.load(Ordering::Acquire)
    }

    /// Resolves once no instance can miss the record. While Redis is out of reach, the record waits in the outbox.
    pub async fn publish(&self, record: Record) -> Delivery {
        let (ticket, mut polls) = (self.queue(record), self.appended.subscribe());
        let appended = polls.wait_for(|appended| appended.ticket >= ticket || appended.failed).await.map(|seen| *seen);
        let Ok(appended) = appended else { return Delivery::Queued };
        // After a failure too: other instances trust their last poll for a window, and only then find Redis gone.
        tokio::time::sleep(appended.window.max(self.window)).await;
        if appended.ticket >= ticket { Delivery::Complete } else { Delivery::Queued }
    }

    /// Queues a record for the log, and returns its ticket.
    pub fn queue(&self, record: Record) -> u64 {
        let ticket = self.outbox.lock().push(record, Moment::now());
        if !self.appended.borrow().failed {
            self.wanted.notify_one();
        }
        ticket
    }

    /// Resolves once the outbox is empty.
    pub async fn flush(&self) {
        let ticket = self.outbox.lock().last_ticket();
        _ = self.appended.subscribe().wait_for(|appended| appended.ticket >= ticket).await;
    }

    pub fn unsent(&self) -> usize {
        self.outbox.lock().unsent()
    }

    /// `None` while Redis is out of reach, and before the first poll has ended.
    pub fn coverage(&self) -> Option<LogCoverage> {
        *self.coverage.read()
    }

    /// Translates a position in this process to a cursor in the fleet's log.
    pub fn cursor_at(&self, position: Position) -> Option<Cursor> {
        self.positions.lock().cursor_at(position).filter(|_| !self.is_cut_off())
    }

    /// The reverse of `cursor_at`. `None` if this instance cannot know what has been written since the cursor.
    pub fn position_of(&self, cursor: Cursor) -> Option<Position> {
        self.positions.lock().position_of(cursor).filter(|_| !self.is_cut_off())
    }
}
