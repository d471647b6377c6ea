//! A value on its way to or from Redis: an id, the version, its life, the contents and a checksum.
//! Its bytes count towards the memory budget.

use std::time::Duration;

use super::wire::{Reader, Writer};
use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;

/// A larger value is not shared.
pub const MAX_VALUE: usize = 2 << 20;
/// It covers the form of every kind of value, and how the tags in an entry are made.
const VERSION: u8 = 2;
/// Stands in a pointer where a value has its version.
const POINTER: u8 = 0x80 | VERSION;
const ID_LENGTH: usize = 8;
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// What a value takes beyond its payload, as a rule.
const USUAL_OVERHEAD: usize = 1024;

/// A value as Redis gave it.
pub struct StoredValue {
    bytes: Vec<u8>,
    expires: Moment,
    _room: Reservation,
}

/// A value that is ready to be stored.
pub struct EncodedValue {
    /// `None` if it is too large, or the memory budget had no room for it.
    contents: Option<(Vec<u8>, Reservation)>,
    pub(super) life: Duration,
}

impl EncodedValue {
    /// `fill` is given the present, from which it must measure any moment that it writes.
    pub fn new(life: Duration, fill: impl FnOnce(&mut Writer, Moment)) -> EncodedValue {
        EncodedValue::with_payload(0, life, fill)
    }

    /// `fill` will write at least `payload` bytes, so it is not called unless those can be shared.
    pub fn with_payload(payload: usize, life: Duration, fill: impl FnOnce(&mut Writer, Moment)) -> EncodedValue {
        let life = Duration::from_millis(millis(life));
        EncodedValue { contents: encode(payload + USUAL_OVERHEAD, life, fill), life }
    }

    pub(super) fn bytes(&self) -> Option<&[u8]> {
        self.contents.as_ref().map(|(bytes, _)| &bytes[..])
    }
}

fn encode(estimate: usize, life: Duration, fill: impl FnOnce(&mut Writer, Moment)) -> Option<(Vec<u8>, Reservation)> {
    if estimate > MAX_VALUE {
        return None;
    }
    let mut room = BUDGET.try_reserve(estimate)?;
    let mut out = Writer(Vec::with_capacity(estimate));
    out.0.extend(fastrand::u64(..).to_le_bytes());
    fill(out.byte(VERSION).duration(life), Moment::now());
    out.0.extend(checksum(&out.0));
    let fits = out.0.len() <= MAX_VALUE && room.try_grow(out.0.capacity().saturating_sub(estimate));
    fits.then_some((out.0, room))
}

/// What stands for a large value under its key: the value's id and its length.
pub(super) fn pointer_to(value: &[u8]) -> Vec<u8> {
    let mut out = Writer(value[..ID_LENGTH].to_vec());
    out.byte(POINTER).number(value.len() as u64);
    out.0
}

impl StoredValue {
    /// Counted from before the question, so that no transfer makes a value younger. `None` if there is no room for it.
    pub(super) fn new(bytes: Vec<u8>, asked: Moment, millis_left: i64) -> Option<StoredValue> {
        let expires = u64::try_from(millis_left).map_or(Moment::NEVER, |left| asked + Duration::from_millis(left));
        Some(StoredValue { _room: BUDGET.try_reserve(bytes.len())?, bytes, expires })
    }

    /// It differs between any two values that are stored.
    pub fn id(&self) -> &[u8] {
        &self.bytes[..ID_LENGTH.min(self.bytes.len())]
    }

    /// The contents, and when they were written. `None` for junk, a pointer or another version.
    pub fn open(&self) -> Option<(Reader<'_>, Moment)> {
        let (bytes, _) = self.bytes.split_last_chunk().filter(|(bytes, sum)| checksum(bytes) == **sum)?;
        let mut from = Reader(bytes.get(ID_LENGTH..)?);
        from.byte().filter(|version| *version == VERSION)?;
        let written = self.expires - from.duration()?;
        (written <= Moment::now()).then_some((from, written))
    }

    /// If this is a pointer, the length of its value.
    pub(super) fn pointed_length(&self) -> Option<usize> {
        let mut from = Reader(self.bytes.get(ID_LENGTH..)?);
        from.byte().filter(|kind| *kind == POINTER)?;
        usize::try_from(from.number()?).ok().filter(|length| (1..=MAX_VALUE).contains(length))
    }

    /// A pointer becomes its value. It stays as it is if that was evicted or replaced.
    pub(super) fn resolve(self, bytes: Vec<u8>, room: Reservation) -> StoredValue {
        if bytes.starts_with(self.id()) { StoredValue { bytes, expires: self.expires, _room: room } } else { self }
    }
}

pub(super) fn millis(life: Duration) -> u64 {
    (life.min(LONGEST_LIFE).as_millis() as u64).max(1)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut sum = flate2::Crc::new();
    sum.update(bytes);
    sum.sum().to_le_bytes()
}

#[cfg(any(test, fuzzing))]
impl EncodedValue {
    /// As it would come back from Redis after `age`.
    pub fn aged(self, age: Duration) -> StoredValue {
        let (bytes, room) = self.contents.unwrap_or((Vec::new(), BUDGET.empty()));
        StoredValue { bytes, expires: Moment::now() + (self.life - age), _room: room }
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
        fn a_damaged_value_does_not_open(contents: Vec<u8>, at: usize, flip in 1..=255u8) {
            let mut stored = EncodedValue::new(LONGEST_LIFE, |out, _| _ = out.bytes(&contents)).aged(Duration::ZERO);
            prop_assert_eq!(stored.open().and_then(|(mut from, _)| from.bytes()), Some(&contents[..]));
            let at = at % stored.bytes.len();
            stored.bytes[at] ^= flip;
            prop_assert!(stored.open().is_none());
            stored.bytes.truncate(at);
            prop_assert!(stored.open().is_none());
        }
    }

    #[test]
    fn a_value_that_is_too_large_is_never_copied() {
        let value = EncodedValue::with_payload(MAX_VALUE, LONGEST_LIFE, |_, _| panic!("it was copied"));
        assert!(value.bytes().is_none());
        assert!(EncodedValue::new(LONGEST_LIFE, |out, _| _ = out.bytes(vec![0; MAX_VALUE])).bytes().is_none());
    }

    #[test]
    fn a_pointer_leads_only_to_its_own_value() {
        let [own, other] = [(); 2].map(|()| EncodedValue::new(LONGEST_LIFE, |_, _| {}).bytes().unwrap().to_vec());
        let pointer = || StoredValue::new(pointer_to(&own), Moment::now(), 1000).unwrap();
        assert_eq!(pointer().pointed_length(), Some(own.len()));
        assert!(pointer().resolve(other, BUDGET.empty()).open().is_none());
        assert!(pointer().resolve(own.clone(), BUDGET.empty()).open().is_some());
    }

    #[test]
    fn another_version_does_not_open() {
        let mut stored = EncodedValue::new(LONGEST_LIFE, |_, _| {}).aged(Duration::ZERO);
        stored.bytes.truncate(stored.bytes.len() - 4);
        stored.bytes[ID_LENGTH] = VERSION + 1;
        stored.bytes.extend(checksum(&stored.bytes));
        assert!(stored.open().is_none());
    }
}
