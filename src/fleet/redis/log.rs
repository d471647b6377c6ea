//! The invalidation log as a stream. One call both appends and reads.
//!
//! A restart, a restore or a failover can lose records, so each must begin a new epoch. They are detected through the
//! script cache, which Redis neither saves nor replicates. The log's head holds a random value, the *witness*, and the
//! script is loaded with that value in its text. Every poll calls the script by its hash, so any other Redis process
//! answers NOSCRIPT. The caller then loads the script with a new witness, which begins an epoch.
//!
//! Where INFO gives a run id, that is compared too. It keeps the epoch after SCRIPT FLUSH, and within a few seconds it
//! detects a failover on a service that does copy its scripts.

use std::time::Duration;

use redis::ToRedisArgs;
use serde::{Deserialize, Serialize};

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
/// Raise this when the format of a record, or the way that tags are computed, changes.
const VERSION: u8 = 3;
const SOFT: u8 = 1;
const LOST_IDS: u8 = 2;
const FROM_DATABASE: u8 = 4;
/// How often an instance announces its sync window and reads the run id. log.lua remembers a window for 20 s.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(5);
/// A call is repeated only when another instance has just replaced the witness.
const MAX_TRIES: usize = 4;

/// A position in the fleet's log, the same for every instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Changes whenever Redis may have lost records.
    pub epoch: u64,
    /// Records are numbered from 1, with no holes.
    pub sequence: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogRecord {
    pub record: Record,
    /// This record replaces records that were dropped, and some of those named new rows.
    pub lost_ids: bool,
}

pub struct LogPage {
    /// Where the log ends, which may be past the last of `lines`.
    pub end: Cursor,
    /// The largest sync window in the fleet.
    pub window: Duration,
    /// Each record with its sequence number and its age.
    pub lines: Vec<(u64, Duration, LogRecord)>,
}

/// A record's format in the stream: version, flags, settle in microseconds, tags, created rows and seals.
type EncodedRecord = (u8, u8, u64, Vec<[u8; 8]>, Vec<Created>, Vec<u64>);

impl LogRecord {
    /// Invalidates every entry, in place of records that were dropped or cannot be decoded.
    pub fn everything(lost_ids: bool) -> LogRecord {
        LogRecord { record: Record { settle: DEFAULT_SETTLE, ..Record::everything() }, lost_ids }
    }

    fn encode(&self) -> Vec<u8> {
        let Record { tags, soft, settle, created, seals, is_from_database } = self.record.clone();
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(soft, SOFT) | flag(self.lost_ids, LOST_IDS) | flag(is_from_database, FROM_DATABASE);
        let settle = settle.as_micros().try_into().unwrap_or(u64::MAX);
        let tags = tags.iter().map(|tag| tag.0.to_le_bytes()).collect();
        postcard::to_allocvec::<EncodedRecord>(&(VERSION, flags, settle, tags, created, seals)).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<LogRecord> {
        let (VERSION, flags, settle, tags, created, seals) = postcard::from_bytes::<EncodedRecord>(bytes).ok()? else {
            return None;
        };
        let tags = tags.into_iter().map(|tag| Tag(u64::from_le_bytes(tag))).collect();
        let (soft, is_from_database) = (flags & SOFT != 0, flags & FROM_DATABASE != 0);
        let record = Record { tags, soft, settle: Duration::from_micros(settle), created, seals, is_from_database };
        Some(LogRecord { record, lost_ids: flags & LOST_IDS != 0 })
    }
}

pub struct LogClient {
    redis: Redis,
    head: String,
    stream: String,
    clock: String,
    window: Duration,
    announced: Moment,
    /// The name of the witness's field in the head. Each version of the script has its own, so versions can coexist.
    witness_field: String,
    /// Empty until a witness has been read from the head, or written to it.
    witness: Vec<u8>,
    script_hash: String,
    /// Kept after a refusal, so that retries do not fill the script cache.
    next_witness: u64,
    /// The last record that was read, and its time stamp. The stamp reveals a log that was rolled back and regrew.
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

    /// Appends `lines`, and reads the records after `seen`, or from the start if the epoch has changed.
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
            let line = LogRecord::decode(&bytes).unwrap_or_else(|| LogRecord::everything(true));
            lines.push((sequence, Duration::from_millis(age), line));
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
            Err(error) if error.has_code("NOSCRIPT") => Ok(None),
            result => result,
        }
    }

    /// `None` if another instance replaced the witness first.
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
            // The script deletes a head of the wrong type.
            Err(error) if error.has_code("WRONGTYPE") => Ok(Vec::new()),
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
    use crate::cache::record::NewId;
    use crate::seeded;

    #[test]
    fn the_format_of_a_record_is_fixed() {
        let created =
            [NewId::Hash(300), NewId::Unknown, NewId::Deferred].map(|id| Created { gate: "/a".into(), id }).into();
        let record = Record {
            tags: vec![Tag(7)],
            soft: false,
            settle: Duration::from_micros(128),
            created,
            seals: vec![9],
            is_from_database: true,
        };
        let bytes = b"\x03\x06\x80\x01\x01\x07\0\0\0\0\0\0\0\x03\x02/a\0\xac\x02\x02/a\x01\x02/a\x02\x01\x09";
        assert_eq!(LogRecord { record, lost_ids: true }.encode(), bytes);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_line_comes_back_whole_or_not_at_all(tags: Vec<u64>, soft: bool, settle: u32, seals: Vec<u64>, cut: usize) {
            let (tags, created) = (tags.into_iter().map(Tag).collect(), vec![Created { gate: "/a/{id}".into(), id: NewId::Hash(settle.into()) }]);
            let record = Record { tags, soft, settle: Duration::from_millis(settle.into()), created, seals, is_from_database: soft };
            let line = LogRecord { record, lost_ids: !soft };
            let bytes = line.encode();
            prop_assert_eq!(LogRecord::decode(&bytes), Some(line));
            prop_assert_eq!(LogRecord::decode(&bytes[..cut % bytes.len()]), None);
        }
    }
}
