//! Reads one stream until it fails.
//!
//! A commit can reach the stream before queries see it, and a fill in between would store the old row. So each change is
//! invalidated twice: at once, and again when the server confirms that it is visible.
//!
//! ```text
//! read_events --> fresh --> invalidate --> unconfirmed --> confirm --> the barrier may pass
//! ```
//!
//! Each step takes all that has gathered for it, so a busy database makes larger records and not more of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::changes::Changes;
use super::driver::{ChangeStream, Commit, Error, Event, LogPosition};
use super::lag::Lag;
use super::part::Database;
use super::queries::within;
use super::recorder::Recorder;
use super::state::StreamProgress;
use super::translate::Translator;
use crate::base::time::Moment;

/// Opening a stream can wait for the app's open transactions.
const OPEN_TIMEOUT: Duration = Duration::from_secs(120);
/// A silent stream counts as down long before this, but it may still catch up, which costs no entry.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
/// A transaction that takes longer than this to arrive holds the stream up.
const LARGE_TRANSACTION: Duration = Duration::from_millis(40);
const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(1);
/// Between questions about a commit that is not visible yet, as while a synchronous standby is absent.
const LONGEST_RECHECK: Duration = Duration::from_millis(50);
const MAX_UNCONFIRMED: usize = 16;
const MAX_COMMITS: usize = 10_000;

struct StreamReader<'a> {
    database: &'a Database,
    recorder: Recorder<'a>,
    fresh: BatchQueue,
    unconfirmed: BatchQueue,
}

#[derive(Default)]
struct ChangeBatch {
    changes: Changes,
    /// The commits that made these changes.
    commits: Vec<Commit>,
    position: LogPosition,
    timing: Option<Timing>,
}

/// What the last event said about the stream.
#[derive(Clone, Copy)]
enum Timing {
    Arrived { at: Moment, lag: Duration },
    HeldUp,
}

#[derive(Default)]
struct BatchQueue {
    batch: Mutex<ChangeBatch>,
    filled: Notify,
}

/// Opens a stream and follows it. Returns why it ended.
pub async fn read(recorder: Recorder<'_>) -> Error {
    let database = recorder.database;
    let stream = match open(recorder).await {
        Ok(stream) => stream,
        Err(error) => return error,
    };
    let reader = StreamReader { database, recorder, fresh: BatchQueue::default(), unconfirmed: BatchQueue::default() };
    tokio::select! {
        Err(error) = reader.read_events(stream) => error,
        error = database.tables.failure() => error,
        never = reader.invalidate() => never,
        never = reader.confirm() => never,
    }
}

/// A stream never resumes an earlier one, so anything may have changed before it.
async fn open(recorder: Recorder<'_>) -> Result<Box<dyn ChangeStream>, Error> {
    let database = recorder.database;
    let stream = within(OPEN_TIMEOUT, database.driver.stream()).await?;
    recorder.refresh_catalogue().await?;
    let is_first = database.state.current_at() == Moment::LONG_AGO;
    (recorder.log)(database.everything(if is_first { Duration::ZERO } else { database.settings.settle }));
    tracing::info!(database = %database.settings.url, "following the database");
    Ok(stream)
}

impl StreamReader<'_> {
    async fn read_events(&self, mut stream: Box<dyn ChangeStream>) -> Result<(), Error> {
        let database = self.database;
        let (mut translator, mut lag, mut changes) = (database.translator(), Lag::default(), Changes::default());
        let held_up = || ChangeBatch { timing: Some(Timing::HeldUp), ..ChangeBatch::default() };
        let mut transaction_began = None;
        loop {
            // Events that are already buffered would never let the other steps run.
            tokio::task::consume_budget().await;
            let event = within(GIVE_UP_AFTER, stream.next()).await?;
            if is_news_to_catalogue(&event, &translator) {
                self.recorder.refresh_catalogue().await?;
            }
            if !translator.is_for(&database.tables.index(), &database.interests()) {
                translator = database.translator();
            }
            let now = Moment::now();
            if matches!(event, Event::Commit(_) | Event::Keepalive(_)) {
                transaction_began = None;
            } else if now.since(*transaction_began.get_or_insert(now)) > LARGE_TRANSACTION {
                // Report each transaction only once.
                transaction_began = Some(Moment::NEVER);
                self.fresh.add(held_up());
            }
            match event {
                Event::Backlog => self.fresh.add(held_up()),
                Event::Rows(relation, rows) => translator.rows(&relation, &rows, &mut changes),
                Event::Table(name) => translator.table(&name, &mut changes),
                Event::Everything => translator.everything(&mut changes),
                Event::Commit(commit) => {
                    let changes = std::mem::take(&mut changes);
                    let commits = if changes.is_empty() { Vec::new() } else { vec![commit] };
                    let timing = Some(Timing::Arrived { at: now, lag: lag.commit(commit.time, now) });
                    self.fresh.add(ChangeBatch { changes, commits, position: commit.position, timing });
                }
                Event::Keepalive(position) => {
                    let timing = Some(Timing::Arrived { at: now, lag: lag.keepalive() });
                    self.fresh.add(ChangeBatch { position, timing, ..ChangeBatch::default() });
                }
            }
        }
    }

    async fn invalidate(&self) -> Error {
        let (database, mut last_record) = (self.database, Moment::LONG_AGO);
        loop {
            self.fresh.filled.notified().await;
            let (mut batch, now) = (self.fresh.take(), Moment::now());
            let mut is_busy = false;
            if !batch.changes.is_empty() {
                self.recorder.append(&batch.changes);
                database.note_activity(batch.changes.tables().map(Arc::as_ref), now);
                batch.changes.forget_ids();
                is_busy = now.since(std::mem::replace(&mut last_record, now)) < 2 * PAUSE_WHEN_BUSY;
            }
            if let Some(timing) = batch.timing {
                self.report(timing);
            }
            self.unconfirmed.add(batch);
            if is_busy {
                sleep(PAUSE_WHEN_BUSY).await;
            }
        }
    }

    fn report(&self, timing: Timing) {
        let state = &self.database.state;
        match (timing, state.progress()) {
            (Timing::Arrived { at, lag }, before) => {
                let passed = before.map(|progress| progress.passed).unwrap_or_default();
                state.advance(StreamProgress { passed, current_at: at - lag, lag, is_held_up: false });
            }
            (Timing::HeldUp, Some(before)) => state.advance(StreamProgress { is_held_up: true, ..before }),
            (Timing::HeldUp, None) => {}
        }
    }

    /// Batches stay apart, since with a synchronous standby and steady writes the latest one is never visible yet.
    async fn confirm(&self) -> Error {
        let (mut held, mut pause) = (VecDeque::<ChangeBatch>::new(), Duration::ZERO);
        loop {
            if held.is_empty() {
                self.unconfirmed.filled.notified().await;
            }
            let (latest, is_full) = (self.unconfirmed.take(), held.len() >= MAX_UNCONFIRMED);
            match held.back_mut() {
                Some(last) if is_full || latest.commits.is_empty() => last.merge(latest),
                _ => held.push_back(latest),
            }
            let commits: Vec<Commit> = held.iter().flat_map(|batch| &batch.commits).copied().collect();
            let mut visible = self.visible(&commits).await.into_iter();
            for batch in &mut held {
                let waiting = batch.commits.len();
                batch.commits.retain(|_| visible.next() == Some(false));
                if batch.commits.len() < waiting {
                    self.recorder.append(&batch.changes);
                }
            }
            while let Some(batch) = held.pop_front_if(|batch| batch.commits.is_empty()) {
                self.pass(batch.position);
                pause = Duration::ZERO;
            }
            if !held.is_empty() {
                sleep(pause).await;
                pause = (pause * 2).clamp(PAUSE_WHEN_BUSY, LONGEST_RECHECK);
            }
        }
    }

    async fn visible(&self, commits: &[Commit]) -> Vec<bool> {
        if commits.is_empty() {
            return Vec::new();
        }
        match self.database.queries.run(async |session| session.visible(commits).await).await {
            Ok(visible) => visible,
            // If it lasts, the catalogue's poll fails too, and that ends the stream.
            Err(_) => {
                sleep(LONGEST_RECHECK).await;
                vec![true; commits.len()]
            }
        }
    }

    fn pass(&self, position: LogPosition) {
        let state = &self.database.state;
        if let Some(progress) = state.progress().filter(|progress| progress.passed < position) {
            state.advance(StreamProgress { passed: position, ..progress });
        }
    }
}

fn is_news_to_catalogue(event: &Event, translator: &Translator) -> bool {
    match event {
        Event::Rows(relation, _) => !translator.knows(&relation.table),
        Event::Table(name) => !translator.knows(name),
        Event::Everything => true,
        Event::Commit(_) | Event::Keepalive(_) | Event::Backlog => false,
    }
}

impl ChangeBatch {
    fn merge(&mut self, later: ChangeBatch) {
        self.changes.merge(later.changes);
        // Commits become visible nearly in order, so the earliest and the latest stand for those between.
        self.commits.truncate(MAX_COMMITS);
        self.commits.extend(later.commits);
        self.position = self.position.max(later.position);
        self.timing = later.timing.or(self.timing);
    }
}

impl BatchQueue {
    fn add(&self, batch: ChangeBatch) {
        self.batch.lock().merge(batch);
        self.filled.notify_one();
    }

    fn take(&self) -> ChangeBatch {
        std::mem::take(&mut self.batch.lock())
    }
}
