//! The format of a value in Redis: a header and metadata (both in postcard), a raw payload, and a CRC-32.
//! Values count towards the memory budget while this process holds them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;

/// A larger value is not shared.
pub const MAX_VALUE: usize = 2 << 20;
/// Raise this when any metadata, or the way that tags are computed, changes. Other versions are misses.
const VERSION: u8 = 3;
/// Marks a pointer to a large value, in the place of `VERSION`.
const POINTER: u8 = 0x80 | VERSION;
const ID_LENGTH: usize = 8;
pub(super) const MAX_TTL: Duration = Duration::from_secs(24 * 3600);
/// The usual size of a value without its payload.
const USUAL_OVERHEAD: usize = 1024;

#[derive(Serialize, Deserialize)]
struct ValueFrame {
    /// Random. claim.lua reads it to skip a value that the caller has already seen.
    id: [u8; ID_LENGTH],
    version: u8,
    ttl_millis: u64,
    /// On the writer's clock.
    written: i64,
}

/// A value that was read from Redis.
pub struct StoredValue {
    bytes: Vec<u8>,
    expires: Moment,
    _room: Reservation,
}

/// A value that is ready to be written to Redis.
pub struct EncodedValue {
    /// `None` if the value is too large, or the memory budget had no room for it.
    contents: Option<(Vec<u8>, Reservation)>,
    pub(super) ttl: Duration,
}

/// How many microseconds this process's clock is ahead of the clock of a value's writer.
#[derive(Clone, Copy)]
pub struct ClockOffset(i64);

impl ClockOffset {
    pub fn to_local(self, writers_moment: i64) -> Moment {
        Moment(writers_moment.saturating_add(self.0))
    }
}

impl EncodedValue {
    pub fn new(ttl: Duration, metadata: &impl Serialize, payload: &[u8]) -> EncodedValue {
        EncodedValue { contents: encode(ttl, metadata, payload), ttl }
    }

    pub(super) fn bytes(&self) -> Option<&[u8]> {
        self.contents.as_ref().map(|(bytes, _)| &bytes[..])
    }
}

fn encode(ttl: Duration, metadata: &impl Serialize, payload: &[u8]) -> Option<(Vec<u8>, Reservation)> {
    let estimate = payload.len() + USUAL_OVERHEAD;
    if estimate > MAX_VALUE {
        return None;
    }
    let mut room = BUDGET.try_reserve(estimate)?;
    let id = fastrand::u64(..).to_le_bytes();
    let header = ValueFrame { id, version: VERSION, ttl_millis: millis(ttl), written: Moment::now().0 };
    let mut bytes = postcard::to_extend(&(header, metadata), Vec::with_capacity(estimate)).ok()?;
    bytes.extend_from_slice(payload);
    bytes.extend(checksum(&bytes));
    let fits = bytes.len() <= MAX_VALUE && room.try_grow(bytes.capacity().saturating_sub(estimate));
    fits.then_some((bytes, room))
}

/// The pointer that is stored in place of a large value: its id, `POINTER` and its length.
pub(super) fn pointer_to(value: &[u8]) -> Vec<u8> {
    postcard::to_extend(&(POINTER, value.len()), value[..ID_LENGTH].to_vec()).unwrap_or_default()
}

impl StoredValue {
    /// The TTL counts from `asked`, so a slow reply cannot make a value younger. `None` if the budget has no room.
    pub(super) fn new(bytes: Vec<u8>, asked: Moment, millis_left: i64) -> Option<StoredValue> {
        let expires = u64::try_from(millis_left).map_or(Moment::NEVER, |left| asked + Duration::from_millis(left));
        Some(StoredValue { _room: BUDGET.try_reserve(bytes.len())?, bytes, expires })
    }

    pub fn id(&self) -> &[u8] {
        &self.bytes[..ID_LENGTH.min(self.bytes.len())]
    }

    /// Returns the metadata and the payload. `None` for damaged bytes, a pointer or another version.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Option<(T, &'a [u8], ClockOffset)> {
        let (bytes, sum) = self.bytes.split_last_chunk()?;
        let (header, rest) = postcard::take_from_bytes::<ValueFrame>(bytes).ok()?;
        // Hosts share no clock, so the time of writing is derived from the TTL that Redis has counted down.
        let written = self.expires - Duration::from_millis(header.ttl_millis);
        if header.version != VERSION || checksum(bytes) != *sum || written > Moment::now() {
            return None;
        }
        let (metadata, payload) = postcard::take_from_bytes(rest).ok()?;
        Some((metadata, payload, ClockOffset(written.0.saturating_sub(header.written))))
    }

    /// If this is a pointer, the length of the value that it points to.
    pub(super) fn pointed_length(&self) -> Option<usize> {
        match postcard::from_bytes(self.bytes.get(ID_LENGTH..)?) {
            Ok((POINTER, length @ 1..=MAX_VALUE)) => Some(length),
            _ => None,
        }
    }

    /// Replaces a pointer with its value, unless that value has been evicted or overwritten.
    pub(super) fn resolve(self, bytes: Vec<u8>, room: Reservation) -> StoredValue {
        if bytes.starts_with(self.id()) { StoredValue { bytes, expires: self.expires, _room: room } } else { self }
    }
}

/// A TTL as Redis takes it: at least 1 ms, and at most `MAX_TTL`.
pub(super) fn millis(ttl: Duration) -> u64 {
    (ttl.min(MAX_TTL).as_millis() as u64).max(1)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut sum = flate2::Crc::new();
    sum.update(bytes);
    sum.sum().to_le_bytes()
}

#[cfg(any(test, fuzzing))]
impl EncodedValue {
    /// The value as Redis would return it after `age`.
    pub fn aged(self, age: Duration) -> StoredValue {
        let (bytes, room) = self.contents.unwrap_or((Vec::new(), BUDGET.empty()));
        StoredValue { bytes, expires: Moment::now() + (Duration::from_millis(millis(self.ttl)) - age), _room: room }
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
            let mut stored = EncodedValue::new(MAX_TTL, &7u8, &contents).aged(Duration::ZERO);
            prop_assert_eq!(stored.decode().map(|(metadata, payload, _)| (metadata, payload)), Some((7u8, &contents[..])));
            let at = at % stored.bytes.len();
            stored.bytes[at] ^= flip;
            prop_assert!(stored.decode::<()>().is_none());
            stored.bytes.truncate(at);
            prop_assert!(stored.decode::<()>().is_none());
        }
    }

    #[test]
    fn a_value_that_is_too_large_is_not_encoded() {
        assert!(EncodedValue::new(MAX_TTL, &(), &vec![0; MAX_VALUE]).bytes().is_none());
        assert!(EncodedValue::new(MAX_TTL, &vec![0u8; MAX_VALUE], &[]).bytes().is_none());
    }

    #[test]
    fn a_pointer_leads_only_to_its_own_value() {
        let [own, other] = [(); 2].map(|()| EncodedValue::new(MAX_TTL, &(), &[]).bytes().unwrap().to_vec());
        let pointer = || StoredValue::new(pointer_to(&own), Moment::now(), 1000).unwrap();
        assert_eq!(pointer().pointed_length(), Some(own.len()));
        assert!(pointer().resolve(other, BUDGET.empty()).decode::<()>().is_none());
        assert!(pointer().resolve(own.clone(), BUDGET.empty()).decode::<()>().is_some());
    }

    #[test]
    fn another_version_does_not_open() {
        let mut stored = EncodedValue::new(MAX_TTL, &(), &[]).aged(Duration::ZERO);
        stored.bytes.truncate(stored.bytes.len() - 4);
        stored.bytes[ID_LENGTH] = VERSION - 1;
        stored.bytes.extend(checksum(&stored.bytes));
        assert!(stored.decode::<()>().is_none());
    }
}
