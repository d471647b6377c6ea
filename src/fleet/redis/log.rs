//! The invalidation log as a stream. One call both appends and reads.
//!
//! A restart, a restore or a failover can lose records, so each must begin a new epoch. Redis neither saves nor
//! replicates its script cache, which makes that cache a sign of the process. The log's head names a random *witness*,
//! and the script is loaded once, on one server, with the witness in its text. Every poll calls it by its hash, so any
//! other process answers NOSCRIPT. The caller then loads it with a new witness, which begins an epoch.
//!
//! Where INFO gives a run id, that is compared too. It spares the epoch after SCRIPT FLUSH, and within a few seconds it
//! catches a service that does copy its scripts.

use std::time::Duration;

use redis::ToRedisArgs;

use super::wire::{Reader, Writer};
use super::{Error, Redis};
use crate::base::time::Moment;
use crate::cache::record::{Created, Record};
use crate::cache::tag::Tag;
use crate::config::DEFAULT_SETTLE;

const SCRIPT: &str = concat!(include_str!("clock.lua"), include_str!("log.lua"));

/// The records that the stream keeps.
pub const RETAINED: usize = 20_000;
/// The most records that one call carries, each way.
pub const BATCH: usize = 500;
/// It covers the form of a record, and how its tags are made.
const VERSION: u8 = 2;
/// How often an instance tells of its sync window, which the script remembers four times as long, and reads the run id.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(5);
/// Each further try means that another instance has just replaced the witness.
const MAX_TRIES: usize = 4;

/// A place in the log, the same for every instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// Changes whenever Redis may have lost records.
    pub epoch: u64,
    /// Records are numbered from 1, with no holes.
    pub sequence: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogRecord {
    pub record: Record,
    /// It stands for records that were given up, and some of those named new rows.
    pub lost_ids: bool,
}

pub struct LogPage {
    /// Where the log ends, which may be past the last of `lines`.
    pub end: Cursor,
    /// The largest sync window in the fleet.
    pub window: Duration,
    /// Each with its sequence number and its age. One that cannot be read stands for anything.
    pub lines: Vec<(u64, Duration, LogRecord)>,
}

impl LogRecord {
    pub fn anything() -> LogRecord {
        LogRecord { record: Record { settle: DEFAULT_SETTLE, ..Record::everything() }, lost_ids: true }
    }

    fn encode(&self) -> Vec<u8> {
        let Record { tags, soft, settle, created } = &self.record;
        let mut out = Writer::default();
        out.byte(VERSION).flags([*soft, self.lost_ids]).duration(*settle).tags(tags).number(created.len() as u64);
        for row in created {
            out.bytes(&row.gate).flags([row.id_hash.is_some()]).number(row.id_hash.unwrap_or_default());
        }
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Option<LogRecord> {
        let mut from = Reader(bytes);
        from.byte().filter(|version| *version == VERSION)?;
        let ([soft, lost_ids], settle, tags): (_, _, Vec<Tag>) = (from.flags()?, from.duration()?, from.tags()?);
        let created = from.list(|from| {
            let (gate, [was_seen], id_hash) = (from.text()?, from.flags()?, from.number()?);
            Some(Created { gate, id_hash: was_seen.then_some(id_hash) })
        })?;
        Some(LogRecord { record: Record { tags, soft, settle, created }, lost_ids })
    }
}

/// One instance's calls to the log.
pub struct LogClient {
    redis: Redis,
    head: String,
    stream: String,
    clock: String,
    window: Duration,
    announced: Moment,
    /// The head's field for the witness. Each version of the script has its own, or they would replace each other's.
    witness_field: String,
    /// Empty until the head names one.
    witness: Vec<u8>,
    script_hash: String,
    /// Kept after a refusal, so that retries do not fill the script cache.
    next_witness: u64,
    /// The last record that was read, and its time stamp, which tells it from another with the same number.
    last_read: (Cursor, Vec<u8>),
}

/// The epoch, the last sequence number, the largest window, and each record with its number, stamp and age.
type ScriptReply = (u64, u64, u64, Vec<(u64, Vec<u8>, u64, Vec<u8>)>);

impl LogClient {
    pub fn new(redis: &Redis, window: Duration) -> LogClient {
        LogClient {
            redis: redis.clone(),
            head: redis.key("head", "log"),
            stream: redis.key("log", "log"),
            clock: redis.key("clock", "log"),
            window,
            announced: Moment::LONG_AGO,
            witness_field: format!("witness:{}", &hash(SCRIPT)[..8]),
            witness: Vec::new(),
            script_hash: String::new(),
            next_witness: fastrand::u64(..),
            last_read: Default::default(),
        }
    }

    /// Appends `lines`, and reads on from `seen`; in another epoch, from the start.
    pub async fn exchange(&mut self, seen: Cursor, lines: &[LogRecord]) -> Result<LogPage, Error> {
        let began = Moment::now();
        let announces = began >= self.announced + ANNOUNCE_EVERY;
        let stamp = if self.last_read.0 == seen { self.last_read.1.clone() } else { Vec::new() };
        let records: Vec<Vec<u8>> = lines.iter().map(LogRecord::encode).collect();
        let position = (seen.epoch, seen.sequence, stamp, fastrand::u64(1..));
        let arguments = (position, self.window.as_micros() as u64, announces, RETAINED, BATCH, records);
        let reply = self.call(announces, arguments).await;
        if reply.is_err() {
            self.announced = Moment::LONG_AGO;
        } else if announces {
            self.announced = began;
        }

        let (epoch, last, window, records) = reply?;
        let mut lines = Vec::new();
        for (sequence, stamp, age, bytes) in records {
            lines.push((
                sequence,
                Duration::from_millis(age),
                LogRecord::decode(&bytes).unwrap_or_else(LogRecord::anything),
            ));
            self.last_read = (Cursor { epoch, sequence }, stamp);
        }
        Ok(LogPage { end: Cursor { epoch, sequence: last }, window: Duration::from_micros(window), lines })
    }

    async fn call(&mut self, checks_run_id: bool, arguments: impl ToRedisArgs) -> Result<ScriptReply, Error> {
        for _ in 0..MAX_TRIES {
            if let Some(reply) = self.call_by_hash(checks_run_id, &arguments).await? {
                return Ok(reply);
            }
            let named = self.named_witness().await?;
            let is_untried = !named.is_empty() && named != self.witness;
            self.set_witness(named);
            if !is_untried && let Some(reply) = self.call_with_new_witness(&arguments).await? {
                return Ok(reply);
            }
        }
        Err(Error::Unreachable)
    }

    /// `None` if the server does not know the witness, or the head names another.
    async fn call_by_hash(
        &self,
        checks_run_id: bool,
        arguments: impl ToRedisArgs,
    ) -> Result<Option<ScriptReply>, Error> {
        if self.witness.is_empty() {
            return Ok(None);
        }
        let run_id = if checks_run_id { self.redis.run_id(&self.head).await? } else { None };
        let arguments = (&self.witness_field, &self.witness, "", run_id.unwrap_or_default(), arguments);
        match self.redis.evaluate("EVALSHA", &self.script_hash, &self.keys(), arguments).await {
            Err(error) if error.is_unknown_script() => Ok(None),
            result => result,
        }
    }

    /// `None` if another instance was first.
    async fn call_with_new_witness(&mut self, arguments: impl ToRedisArgs) -> Result<Option<ScriptReply>, Error> {
        let run_id = self.redis.run_id(&self.head).await?.unwrap_or_default();
        let new = self.next_witness.to_string().into_bytes();
        let arguments = (&self.witness_field, &self.witness, &new, run_id, arguments);
        let result = self.redis.evaluate("EVAL", &script_with(&new), &self.keys(), arguments).await;
        if !matches!(result, Err(Error::Refused(_))) {
            self.next_witness = fastrand::u64(..);
        }
        if let Ok(Some(_)) = result {
            self.set_witness(new);
        }
        result
    }

    async fn named_witness(&self) -> Result<Vec<u8>, Error> {
        match self.redis.query(&self.head, redis::cmd("HGET").arg(&self.head).arg(&self.witness_field)).await {
            // The script clears junk away.
            Err(Error::Refused(error)) if error.code() == Some("WRONGTYPE") => Ok(Vec::new()),
            result => result.map(Option::unwrap_or_default),
        }
    }

    fn keys(&self) -> [&str; 3] {
        [&self.head, &self.stream, &self.clock]
    }

    fn set_witness(&mut self, witness: Vec<u8>) {
        self.script_hash = hash(&script_with(&witness));
        self.witness = witness;
    }
}

fn script_with(witness: &[u8]) -> String {
    format!("{SCRIPT}-- {}\n", witness.escape_ascii())
}

fn hash(script: &str) -> String {
    redis::Script::new(script).get_hash().to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_line_comes_back_whole_or_not_at_all(tags: Vec<u64>, soft: bool, settle: u32, id_hash: Option<u64>, cut: usize) {
            let (tags, created) = (tags.into_iter().map(Tag).collect(), vec![Created { gate: "/a/{id}".into(), id_hash }]);
            let record = Record { tags, soft, settle: Duration::from_millis(settle.into()), created };
            let line = LogRecord { record, lost_ids: !soft };
            let bytes = line.encode();
            prop_assert_eq!(LogRecord::decode(&bytes), Some(line));
            prop_assert_eq!(LogRecord::decode(&bytes[..cut % bytes.len()]), None);
        }
    }
}
