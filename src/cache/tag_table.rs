//! The tag table: for each tag, the latest records that named it.
//!
//! An entry is valid while none of its tags is newer than its stamp. So a purge costs the same however much it
//! matches, and a fill that raced a write is born invalid:
//!
//! ```text
//! reader   stamp = 4, fetch ........................ arrives: the mark (5) is newer, so it is never stored
//! writer              upstream commits, mark = 5, answer
//! ```
//!
//! An entry's credentials count as one tag, which a record names only by naming all of them.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::entry::{Lifetime, Stamp};
use super::record::{Position, Record};
use super::tag::Tag;
use crate::base::time::Moment;

const SLOTS: usize = 1 << 14;
/// How far past its capacity a generation may grow while the entries are being restamped.
const OVERFLOW: usize = 4;
/// A write with an unknown outcome may commit at any time, so each fetch after it is fresh for only this long.
const UNSURE_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    Valid,
    /// The entry must be refetched, but can still answer in place of an error.
    Soft,
    Invalid,
}

pub struct TagTable {
    head: AtomicU64,
    /// For each hash slot, the latest position of any tag in it. Hits read these without a lock.
    slots: Box<[AtomicU64]>,
    /// When the last settle time of any tag ends.
    settled_at: AtomicI64,
    generations: RwLock<Generations>,
    capacity: usize,
    crowded: Notify,
}

#[derive(Default)]
struct Generations {
    current: HashMap<Tag, Mark>,
    older: HashMap<Tag, Mark>,
    /// The newest marks in `current`, in `older`, and in the generations that were dropped.
    all_current: Mark,
    all_older: Mark,
    forgotten: Mark,
}

#[derive(Clone, Copy)]
struct Mark {
    hard: Position,
    soft: Position,
    settles: Moment,
    unsure_until: Moment,
}

impl Default for Mark {
    fn default() -> Mark {
        Mark { hard: Position(0), soft: Position(0), settles: Moment::LONG_AGO, unsure_until: Moment::LONG_AGO }
    }
}

impl Mark {
    fn merged(self, other: Mark) -> Mark {
        Mark {
            hard: self.hard.max(other.hard),
            soft: self.soft.max(other.soft),
            settles: self.settles.max(other.settles),
            unsure_until: self.unsure_until.max(other.unsure_until),
        }
    }

    /// An upper bound on the records that named both tags.
    fn common(self, other: Mark) -> Mark {
        Mark {
            hard: self.hard.min(other.hard),
            soft: self.soft.min(other.soft),
            settles: self.settles.min(other.settles),
            unsure_until: self.unsure_until.min(other.unsure_until),
        }
    }
}

impl Generations {
    /// The latest records that may have named an entry with these tags.
    fn latest(&self, tags: impl Iterator<Item = Tag>) -> Mark {
        let (mut any, mut credentials) = (Mark::default(), None::<Mark>);
        for tag in tags {
            let mark = self.mark(tag);
            if tag.is_credential() {
                credentials = Some(credentials.unwrap_or(mark).common(mark));
            } else {
                any = any.merged(mark);
            }
        }
        any.merged(credentials.unwrap_or_default())
    }

    /// Starts from `forgotten`, since a dropped generation may have named any tag.
    fn mark(&self, tag: Tag) -> Mark {
        let marks = [self.current.get(&tag), self.older.get(&tag)];
        marks.into_iter().flatten().fold(self.forgotten, |latest, mark| latest.merged(*mark))
    }

    fn rotate(&mut self) {
        self.forgotten = self.forgotten.merged(self.all_older);
        self.all_older = std::mem::take(&mut self.all_current);
        std::mem::swap(&mut self.current, &mut self.older);
        self.current.clear();
    }
}

impl TagTable {
    /// `capacity` is the number of tags in one of its two generations.
    pub fn new(capacity: usize) -> TagTable {
        TagTable {
            head: AtomicU64::new(0),
            slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(),
            settled_at: AtomicI64::new(Moment::LONG_AGO.0),
            generations: RwLock::default(),
            capacity,
            crowded: Notify::new(),
        }
    }

    pub fn position(&self) -> Position {
        Position(self.head.load(Ordering::Acquire))
    }

    /// Applies a record, and returns its position.
    pub fn append(&self, record: &Record, now: Moment) -> Position {
        let mut generations = self.generations.write();
        let position = Position(self.position().0 + 1);
        let ends = if record.settle.is_zero() { Moment::LONG_AGO } else { now + record.settle };
        let mark = if record.soft {
            Mark { soft: position, unsure_until: ends, ..Mark::default() }
        } else {
            Mark { hard: position, settles: ends, ..Mark::default() }
        };
        if generations.current.len() >= self.capacity * OVERFLOW {
            generations.rotate();
        }
        for &tag in &record.tags {
            generations.current.entry(tag).and_modify(|old| *old = old.merged(mark)).or_insert(mark);
            self.slot(tag).store(position.0, Ordering::Relaxed);
        }
        generations.all_current = generations.all_current.merged(mark);
        self.settled_at.fetch_max(ends.0, Ordering::Relaxed);
        // Stored last, so that a thread that sees this position also sees the slots.
        self.head.store(position.0, Ordering::Release);
        if generations.current.len() >= self.capacity {
            self.crowded.notify_one();
        }
        position
    }

    /// Checks an entry's tags, and advances its stamp to the present unless the entry is invalid.
    pub fn check(&self, tags: &[Tag], stamp: &Stamp) -> Validity {
        let head = self.position();
        let (stamped, mut softened) = stamp.read();
        if stamped < head {
            let is_suspect = |tag: Tag| self.slot(tag).load(Ordering::Relaxed) > stamped.0;
            let is_caller_suspect = tags.iter().all(|&tag| !tag.is_credential() || is_suspect(tag));
            let counts = |&tag: &Tag| if tag.is_credential() { is_caller_suspect } else { is_suspect(tag) };
            let mut suspects = with_all(tags).filter(counts).peekable();
            if suspects.peek().is_some() {
                let latest = self.generations.read().latest(suspects);
                if latest.hard > stamped {
                    return Validity::Invalid;
                }
                softened |= latest.soft > stamped;
            }
            stamp.advance(head, softened);
        }
        if softened { Validity::Soft } else { Validity::Valid }
    }

    /// Shortens the lifetime of what a fetch brought, if a write had not yet settled when the fetch `began`.
    pub fn settle(&self, mut lifetime: Lifetime, tags: &[Tag], began: Moment, now: Moment) -> Lifetime {
        if began.0 >= self.settled_at.load(Ordering::Relaxed) {
            return lifetime;
        }
        let latest = self.generations.read().latest(with_all(tags));
        if began < latest.unsure_until {
            // Keep stale-if-error: such a write often means that the upstream is failing, which is when a stale copy is
            // needed.
            let Lifetime { stale_if_error_until, keep_until, .. } = lifetime;
            lifetime = Lifetime {
                stale_if_error_until,
                keep_until,
                ..lifetime.unsettled(latest.unsure_until.min(now + UNSURE_LIFETIME))
            };
        }
        if began < latest.settles {
            lifetime = lifetime.unsettled(latest.settles);
        }
        lifetime
    }

    /// Resolves once the current generation is full.
    pub async fn crowded(&self) {
        while !self.is_crowded() {
            self.crowded.notified().await;
        }
    }

    /// Runs `restamp`, which must `check` every entry, and then drops the older generation if space is needed. In that
    /// order, dropping it invalidates no entry that was not written to.
    pub fn tidy(&self, restamp: impl FnOnce()) {
        let crowded = self.is_crowded();
        restamp();
        if crowded && self.is_crowded() {
            self.generations.write().rotate();
        }
    }

    fn is_crowded(&self) -> bool {
        self.generations.read().current.len() >= self.capacity
    }

    fn slot(&self, tag: Tag) -> &AtomicU64 {
        &self.slots[tag.0 as usize % SLOTS]
    }
}

fn with_all(tags: &[Tag]) -> impl Iterator<Item = Tag> {
    tags.iter().copied().chain([Tag::ALL])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::digest::Key;
    use crate::seeded;

    fn record(tag: u64, soft: bool, settle: u64) -> Record {
        Record { tags: vec![Tag(tag)], soft, settle: Duration::from_secs(settle), ..Record::default() }
    }

    #[test]
    fn what_is_fetched_while_a_write_settles_lives_only_until_then() {
        let (table, second) = (TagTable::new(8), |seconds: i64| Moment(seconds * 1_000_000));
        table.append(&record(1, false, 5), second(0));
        table.append(&record(2, true, 10), second(0));
        let lifetime =
            Lifetime { fresh_until: second(60), stale_if_error_until: second(90), ..Lifetime::spent(second(0)) };
        let ends = |tag, began| {
            let lifetime = table.settle(lifetime, &[Tag(tag)], second(began), second(began + 1));
            [lifetime.fresh_until, lifetime.stale_if_error_until]
        };
        assert_eq!(ends(1, 1), [second(5), second(5)]);
        assert_eq!(ends(2, 1), [second(3), second(90)]);
        assert_eq!(ends(1, 5), [second(60), second(90)]);
        assert_eq!(ends(3, 1), [second(60), second(90)]);
    }

    #[test]
    fn credentials_end_an_entry_only_together() {
        let [consent, ann, bob, csrf] = ["consent", "ann", "bob", "csrf"].map(|it| Tag::credential(Key::of(it)));
        let (table, stamp) = (TagTable::new(8), Stamp::new(Position(0)));
        table.append(&Record { tags: vec![consent, bob], ..Record::default() }, Moment(0));
        assert_eq!(table.check(&[Tag(1), consent, ann], &stamp), Validity::Valid);
        table.append(&Record { tags: vec![consent, ann, csrf], ..Record::default() }, Moment(0));
        assert_eq!(table.check(&[Tag(1), consent, ann], &stamp), Validity::Invalid);
        assert_eq!(table.check(&[Tag(1)], &Stamp::new(Position(0))), Validity::Valid);
    }

    #[test]
    fn the_table_stays_bounded_and_errs_towards_invalid_when_nobody_restamps() {
        let table = TagTable::new(8);
        let stamp = Stamp::new(table.position());
        for tag in 1..1000 {
            table.append(&record(tag, false, 0), Moment(0));
        }
        assert_eq!(table.check(&[Tag(1)], &stamp), Validity::Invalid);
        let generations = table.generations.read();
        assert!(generations.current.len() + generations.older.len() <= 2 * 8 * OVERFLOW);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn rolling_over_loses_no_write_and_invents_none(writes in prop::collection::vec((1..40u64, any::<bool>()), 0..60)) {
            // Multiples of the slot count all share one slot, so the slots prove nothing.
            let tag = |n: u64| n * SLOTS as u64;
            let table = TagTable::new(4);
            let stamps: Vec<Stamp> = (0..40).map(|_| Stamp::new(table.position())).collect();
            let check = |n: u64| table.check(&[Tag(tag(n))], &stamps[n as usize]);
            for &(n, soft) in &writes {
                table.append(&record(tag(n), soft, 0), Moment(0));
                if table.is_crowded() {
                    table.tidy(|| (1..40).for_each(|n| _ = check(n)));
                }
            }
            for n in 1..40 {
                let expected = match (writes.contains(&(n, false)), writes.contains(&(n, true))) {
                    (true, _) => Validity::Invalid,
                    (false, true) => Validity::Soft,
                    (false, false) => Validity::Valid,
                };
                prop_assert_eq!(check(n), expected);
            }
        }
    }
}
