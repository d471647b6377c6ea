//! The one task that talks to the log: it empties the outbox and applies what it reads, in order.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt as _;

use super::{Appended, Log, LogCoverage, LogGap};
use crate::base::time::Moment;
use crate::cache::record::{Position, Record};
use crate::fleet::redis::Error;
use crate::fleet::redis::log::{Cursor, LogClient, LogPage};

/// The pauses between polls that no read has requested: when idle, after a recent write, and during an outage.
const POLL_WHEN_IDLE: Duration = Duration::from_secs(5);
const POLL_AFTER_WRITE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);
/// A new epoch has no announced windows yet, so the largest window of the old epoch applies for this long.
const WINDOW_MEMORY: Duration = Duration::from_secs(10);
/// A starting instance reads the log for this many timeouts. Entries older than what it skips are unusable to it.
const STARTUP_TIMEOUT_FACTOR: u32 = 8;

struct Follower<'a, A, D> {
    log: &'a Log,
    client: LogClient,
    apply: A,
    on_gap: D,
    coverage: Option<LogCoverage>,
    old_window: (Duration, Moment),
    /// Writes up to this ticket were answered while Redis lacked them. Its entries are not used until they are
    /// appended.
    owed: u64,
}

impl Log {
    /// Follows the log for ever. `apply` applies a record to this process; `on_gap` reports that ids may have been
    /// missed.
    pub async fn follow(&self, apply: impl Fn(&Record) -> Position, on_gap: impl Fn(LogGap)) {
        let old_window = (Duration::ZERO, Moment::LONG_AGO);
        let client = LogClient::new(&self.redis, self.window);
        let mut follower = Follower { log: self, client, apply, on_gap, coverage: None, old_window, owed: 0 };
        loop {
            // A connection that was closed while it was idle is no outage.
            let result = match follower.read_to_end().await {
                Ok(()) => Ok(()),
                Err(_) => follower.read_to_end().await,
            };
            let rest = match result {
                Ok(()) if self.outbox.lock().is_at_risk(Moment::now()) => POLL_AFTER_WRITE,
                Ok(()) => POLL_WHEN_IDLE,
                Err(error) => {
                    self.mark_cut_off();
                    self.appended.send_modify(|appended| appended.failed = true);
                    if matches!(error, Error::Refused(_)) { RETRY * 10 } else { RETRY }
                }
            };
            _ = tokio::time::timeout(rest, self.wanted.notified()).await;
        }
    }

    fn is_starting(&self) -> bool {
        self.synced_at.load() == Moment::LONG_AGO
    }

    fn mark_cut_off(&self) {
        *self.coverage.write() = None;
        if !self.cut_off.swap(true, Ordering::Release) {
            tracing::warn!(
                "Redis is out of reach; lifetimes are capped at outage_ttl, and invalidations are kept for it"
            );
        }
    }
}

impl<A: Fn(&Record) -> Position, D: Fn(LogGap)> Follower<'_, A, D> {
    async fn read_to_end(&mut self) -> Result<(), Error> {
        let log = self.log;
        let timeouts = if log.is_starting() { STARTUP_TIMEOUT_FACTOR } else { 1 };
        let deadline = Moment::now() + log.redis.timeout() * timeouts;
        loop {
            let sent = Moment::now();
            let is_synced = self.poll(sent, deadline).await?;
            if is_synced {
                self.synced(sent);
            } else if sent > deadline {
                log.mark_cut_off();
            }
            log.appended.send_modify(|_| {});
            if is_synced {
                return Ok(());
            }
        }
    }

    /// True if the poll reached the log's end, and every owed record has been appended.
    async fn poll(&mut self, sent: Moment, deadline: Moment) -> Result<bool, Error> {
        let log = self.log;
        log.polled_at.store(sent);
        // This poll satisfies every request for one so far.
        log.wanted.notified().now_or_never();
        let (lines, ticket) = log.outbox.lock().batch(sent);
        let (seen, before) = (log.positions.lock().seen, *log.appended.borrow());
        let page = self.client.exchange(seen, &lines).await?;
        let (end, window, now) = (page.end, page.window, Moment::now());
        if end.epoch != seen.epoch {
            self.old_window = (before.window, now + WINDOW_MEMORY);
            log.outbox.lock().send_again(now);
        }
        self.read(page);
        // Out of time: invalidate everything, since reads can neither wait for the remaining records nor ignore them.
        if Moment::now() > deadline && !log.is_cut_off() {
            self.skip_to(end, now);
        }
        let ticket = ticket.unwrap_or(before.ticket);
        let window = if now < self.old_window.1 { window.max(self.old_window.0) } else { window };
        log.appended.send_replace(Appended { ticket, window, failed: false });
        let mut outbox = log.outbox.lock();
        outbox.acknowledge(ticket, now);
        if before.failed || end.epoch != seen.epoch {
            self.owed = outbox.last_ticket();
        }
        if outbox.unsent() > 0 {
            log.wanted.notify_one();
        }
        Ok(ticket >= self.owed && log.positions.lock().seen == end)
    }

    fn read(&mut self, page: LogPage) {
        let (LogPage { end, lines, .. }, now) = (page, Moment::now());
        if end.epoch != self.log.positions.lock().seen.epoch {
            if self.coverage.is_some() {
                tracing::warn!("Redis was flushed, restarted or failed over; everything will be fetched again");
                (self.on_gap)(LogGap::Outage);
            }
            self.restart(Cursor { sequence: 0, ..end });
            self.coverage = Some(LogCoverage { epoch: end.epoch, since: Moment::LONG_AGO, told_from: now });
        }
        if lines.is_empty() {
            self.skip_to(end, now);
        }
        for (sequence, age, mut line) in lines {
            self.skip_to(Cursor { sequence: sequence.saturating_sub(1), ..end }, now - age);
            if line.lost_ids {
                (self.on_gap)(LogGap::LostRecords);
            }
            line.record.settle = line.record.settle.saturating_sub(age);
            let position = (self.apply)(&line.record);
            self.log.positions.lock().advance(position);
        }
    }

    /// Skips records that will not be read, all older than `before`, and invalidates everything in their place.
    fn skip_to(&mut self, cursor: Cursor, before: Moment) {
        if cursor == self.log.positions.lock().seen {
            return;
        }
        // An instance that is starting has missed nothing that it relies on.
        if !self.log.is_starting() {
            tracing::warn!(
                "the log in Redis has lost records, or has too many to read in time; everything will be fetched again"
            );
            (self.on_gap)(LogGap::LostRecords);
        }
        self.restart(cursor);
        self.coverage = self.coverage.map(|coverage| LogCoverage { since: before, ..coverage });
    }

    fn restart(&self, cursor: Cursor) {
        // Hold the lock, so that no cursor is translated with the old positions after everything has been invalidated.
        let mut positions = self.log.positions.lock();
        positions.restart(cursor, (self.apply)(&Record::everything()));
    }

    fn synced(&self, sent: Moment) {
        let log = self.log;
        if log.is_cut_off() {
            tracing::info!("Redis is in reach again");
            // Other instances may still have new ids in their outboxes.
            (self.on_gap)(LogGap::Outage);
        }
        *log.coverage.write() = self.coverage;
        log.synced_at.store(sent);
        log.cut_off.store(false, Ordering::Release);
    }
}
