//! Remembers whether the last response for a key could be stored, like Varnish's hit-for-miss objects.
//!
//! Every miss reads and writes one, so a hint is a single word in a table without locks. A lost or mistaken hint costs
//! a wait or a fetch, and never gives a wrong answer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::outcome::Reason;
use crate::base::digest::Key;
use crate::base::time::Moment;

const SETS: usize = 4096;
/// A word holds 32 bits of its key, the hint, how often it was repeated, and the tick in which it was last given.
const REPEAT_BITS: u32 = 2;
const MAX_REPEATS: u32 = (1 << REPEAT_BITS) - 1;
const TICK_BITS: u32 = 24;
const TICK_MASK: u32 = (1 << TICK_BITS) - 1;
const MICROS_A_TICK: i64 = 100_000;
/// Ten seconds.
const LIFETIME: u32 = 100;
/// For one second, a refusal that keeps being repeated is taken for granted.
const PASS_TICKS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Requests need not wait on each other.
    Unstorable(Reason),
    /// The next request should ask for the whole answer, which can be stored.
    Storable,
}

pub struct Hints(Box<[Set]>);

/// One CPU cache line of hints. When it is full, the oldest hint is replaced.
#[derive(Default)]
#[repr(align(64))]
struct Set([AtomicU64; 8]);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Word(u64);

impl Word {
    fn new(key: Key, hint: Hint, repeats: u32, now: Moment) -> Word {
        let code = match hint {
            Hint::Storable => 0,
            Hint::Unstorable(reason) => reason as u32 + 1,
        };
        Word(fingerprint(key) << 32 | u64::from((code << REPEAT_BITS | repeats) << TICK_BITS | tick(now)))
    }

    fn at(place: &AtomicU64) -> Word {
        Word(place.load(Relaxed))
    }

    fn is_for(self, key: Key) -> bool {
        self.0 >> 32 == fingerprint(key)
    }

    fn hint(self) -> Hint {
        let reason = ((self.0 as u32 >> (REPEAT_BITS + TICK_BITS)) as usize).checked_sub(1);
        reason.map_or(Hint::Storable, |index| Hint::Unstorable(Reason::ALL[index]))
    }

    /// In how many later ticks the same hint was given.
    fn repeats(self) -> u32 {
        self.0 as u32 >> TICK_BITS & MAX_REPEATS
    }

    /// The age in ticks; negative for a hint that is newer than `now`.
    fn age(self, now: Moment) -> i32 {
        let spare = u32::BITS - TICK_BITS;
        (tick(now).wrapping_sub(self.0 as u32) << spare).cast_signed() >> spare
    }
}

/// Never zero, which marks an empty place.
fn fingerprint(key: Key) -> u64 {
    key.short() >> 32 | 1
}

fn tick(now: Moment) -> u32 {
    (now.0 / MICROS_A_TICK) as u32 & TICK_MASK
}

impl Default for Hints {
    fn default() -> Hints {
        Hints((0..SETS).map(|_| Set::default()).collect())
    }
}

impl Hints {
    pub fn get(&self, key: Key, now: Moment) -> Option<Hint> {
        let word = self.word(key)?;
        Some(word.hint()).filter(|hint| *hint == Hint::Storable || word.age(now).unsigned_abs() < LIFETIME)
    }

    /// Why the key's responses are not stored, if that need not be checked this time: Varnish's hit-for-pass.
    pub fn reason_to_pass(&self, key: Key, now: Moment) -> Option<Reason> {
        let word = self.word(key)?;
        let Hint::Unstorable(reason) = word.hint() else { return None };
        (word.repeats() == MAX_REPEATS && word.age(now).unsigned_abs() < PASS_TICKS).then_some(reason)
    }

    /// The last hint, however old.
    pub fn peek(&self, key: Key) -> Option<Hint> {
        self.word(key).map(Word::hint)
    }

    pub fn set(&self, key: Key, hint: Hint, now: Moment) {
        let places = self.places(key);
        let staleness = |word: Word| if word.0 == 0 { u32::MAX } else { word.age(now).unsigned_abs() };
        let own = places.iter().find(|place| Word::at(place).is_for(key));
        let repeats = match own.map(Word::at).filter(|held| held.hint() == hint) {
            Some(held) if held.age(now) > 0 => MAX_REPEATS.min(held.repeats() + 1),
            Some(held) => held.repeats(),
            None => 0,
        };
        let new = Word::new(key, hint, repeats, now);
        let place = own.or_else(|| places.iter().max_by_key(|place| staleness(Word::at(place))));
        // Write only on a change, at most once a tick, so that workers seldom contend for the CPU cache line.
        if let Some(place) = place.filter(|place| Word::at(place) != new) {
            place.store(new.0, Relaxed);
        }
    }

    pub fn clear(&self, key: Key) {
        let own = self.places(key).iter().filter(|place| Word::at(place).is_for(key));
        own.for_each(|place| place.store(0, Relaxed));
    }

    fn word(&self, key: Key) -> Option<Word> {
        self.places(key).iter().map(Word::at).find(|word| word.is_for(key))
    }

    fn places(&self, key: Key) -> &[AtomicU64] {
        &self.0[key.short() as usize % SETS].0
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_refusal_expires_also_where_the_ticks_wrap() {
        let (hints, key) = (Hints::default(), Key::of("a"));
        for given in [Moment(0), Moment(i64::from(TICK_MASK) * MICROS_A_TICK)] {
            let after = |seconds| hints.get(key, given + Duration::from_secs(seconds));
            for hint in Reason::ALL.map(Hint::Unstorable) {
                hints.set(key, hint, given);
                assert_eq!((after(9), after(10), hints.peek(key)), (Some(hint), None, Some(hint)));
            }
            hints.set(key, Hint::Storable, given);
            assert_eq!(after(1_000_000), Some(Hint::Storable));
            hints.clear(key);
            assert_eq!(after(0), None);
        }
    }

    #[test]
    fn only_a_refusal_that_keeps_being_repeated_is_taken_for_granted_and_only_for_a_second() {
        let (hints, key) = (Hints::default(), Key::of("a"));
        let at = |tenths| Moment(tenths * MICROS_A_TICK);
        for tenths in [0, 0, 0, 0, 1, 2, 30] {
            assert_eq!(hints.reason_to_pass(key, at(tenths)), None);
            hints.set(key, Hint::Unstorable(Reason::NoStore), at(tenths));
        }
        assert_eq!([39, 40].map(|tenths| hints.reason_to_pass(key, at(tenths))), [Some(Reason::NoStore), None]);
        hints.set(key, Hint::Unstorable(Reason::SetCookie), at(31));
        assert_eq!(hints.reason_to_pass(key, at(31)), None);
    }

    #[test]
    fn a_busy_key_keeps_its_hint_through_a_flood() {
        let (hints, busy, hint) = (Hints::default(), Key::of("busy"), Hint::Unstorable(Reason::NoStore));
        hints.set(busy, hint, Moment(0));
        for number in 0..100_000i64 {
            let (stranger, now) = (Key::of(number.to_le_bytes()), Moment(number * 20));
            assert_eq!(hints.get(stranger, now), None);
            hints.set(stranger, Hint::Storable, now);
            if number % 1000 == 0 {
                assert_eq!(hints.get(busy, now), Some(hint));
                hints.set(busy, hint, now);
            }
        }
    }
}
