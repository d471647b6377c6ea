//! The invalidation log as a stream. One call both appends and reads.

use std::time::Duration;

use super::wire::{Reader, Writer};
use super::{Error, Redis, Script};
use crate::model::record::{Created, Record};
use crate::model::tag::Tag;

static EXCHANGE: Script = Script::new(include_str!("log.lua"));

/// The records that the stream keeps.
pub const RETAINED: usize = 20_000;
/// The most records that one call carries, each way.
pub const BATCH: usize = 500;
const VERSION: u8 = 1;

/// A place in the log, the same for every instance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// Changes whenever Redis may have lost records.
    pub epoch: u64,
    /// Records are numbered from 1, with no holes.
    pub sequence: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    pub record: Record,
    /// It stands for records that were given up, and some of those named new rows.
    pub lost_ids: bool,
}

pub struct Page {
    /// Where the log ends, which may be past the last of `lines`.
    pub end: Cursor,
    /// The largest sync window in the fleet.
    pub window: Duration,
    /// Each with its sequence number and its age. One that cannot be read stands for anything.
    pub lines: Vec<(u64, Duration, Line)>,
}

impl Line {
    pub fn anything() -> Line {
        Line { record: Record::everything(), lost_ids: true }
    }

    fn encode(&self) -> Vec<u8> {
        let Record { tags, soft, settle, created } = &self.record;
        let mut out = Writer::default();
        out.byte(VERSION).flags([*soft, self.lost_ids]).duration(*settle).tags(tags).number(created.len() as u64);
        for row in created {
            out.bytes(&row.gate).flags([row.print.is_some()]).number(row.print.unwrap_or_default());
        }
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Option<Line> {
        let mut from = Reader(bytes);
        from.byte().filter(|version| *version == VERSION)?;
        let ([soft, lost_ids], settle, tags): (_, _, Vec<Tag>) = (from.flags()?, from.duration()?, from.tags()?);
        let created = from.list(|from| {
            let (gate, [was_seen], print) = (from.text()?, from.flags()?, from.number()?);
            Some(Created { gate, print: was_seen.then_some(print) })
        })?;
        Some(Line { record: Record { tags, soft, settle, created }, lost_ids })
    }
}

impl Redis {
    /// Appends `lines`, and reads on from `seen`; in another epoch, from the start.
    pub async fn exchange(&self, seen: Cursor, window: Duration, lines: &[Line]) -> Result<Page, Error> {
        let keys = [&*self.key("head", "log"), &*self.key("log", "log")];
        let lines: Vec<Vec<u8>> = lines.iter().map(Line::encode).collect();
        let arguments =
            (seen.epoch, seen.sequence, window.as_micros() as u64, fastrand::u64(1..), RETAINED, BATCH, lines);
        let (epoch, sequence, window, lines): (_, _, _, Vec<(u64, u64, Vec<u8>)>) =
            self.run(&EXCHANGE, &keys, arguments).await?;
        let read = |(sequence, age, bytes): (_, _, Vec<u8>)| {
            (sequence, Duration::from_millis(age), Line::decode(&bytes).unwrap_or_else(Line::anything))
        };
        let lines = lines.into_iter().map(read).collect();
        Ok(Page { end: Cursor { epoch, sequence }, window: Duration::from_micros(window), lines })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_line_comes_back_whole_or_not_at_all(tags: Vec<u64>, soft: bool, settle: u32, print: Option<u64>, cut: usize) {
            let (tags, created) = (tags.into_iter().map(Tag).collect(), vec![Created { gate: "/a/{id}".into(), print }]);
            let record = Record { tags, soft, settle: Duration::from_millis(settle.into()), created };
            let line = Line { record, lost_ids: !soft };
            let bytes = line.encode();
            prop_assert_eq!(Line::decode(&bytes), Some(line));
            prop_assert_eq!(Line::decode(&bytes[..cut % bytes.len()]), None);
        }
    }
}
