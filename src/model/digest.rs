//! Cache keys: 128 bits of SHA-256, the same on every instance.

use std::cell::RefCell;
use std::fmt;
use std::hash::BuildHasher as _;
use std::ops::RangeInclusive;

use foldhash::quality::RandomState;
use sha2::{Digest as _, Sha256};

const REMEMBERED_LENGTHS: RangeInclusive<usize> = 512..=4096;
/// For each thread, so at most 1 MiB.
const REMEMBERED: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub [u8; 16]);

impl Key {
    pub fn of(bytes: impl AsRef<[u8]>) -> Key {
        Digest::default().part(bytes).finish()
    }

    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// Takes the parts of a key. Each carries its length, so no two lists of parts give the same bytes.
#[derive(Clone, Default)]
pub struct Digest(Sha256);

impl Digest {
    pub fn part(&mut self, bytes: impl AsRef<[u8]>) -> &mut Digest {
        let bytes = bytes.as_ref();
        self.length(bytes.len());
        self.0.update(bytes);
        self
    }

    /// For a part that may be long and come again soon, as a token does.
    pub fn recurring_part(&mut self, bytes: &[u8]) -> &mut Digest {
        if !REMEMBERED_LENGTHS.contains(&bytes.len()) {
            return self.part(bytes);
        }
        self.length(bytes.len());
        self.0.update(remembered_key(bytes).0);
        self
    }

    fn length(&mut self, length: usize) {
        match u8::try_from(length) {
            Ok(short) if short < u8::MAX => self.0.update([short]),
            _ => {
                self.0.update([u8::MAX]);
                self.0.update((length as u64).to_le_bytes());
            }
        }
    }

    pub fn finish(&mut self) -> Key {
        let mut key = Key::default();
        key.0.copy_from_slice(&self.0.finalize_reset()[..16]);
        key
    }
}

#[derive(Clone, Default)]
struct Remembered {
    hash: u64,
    bytes: Box<[u8]>,
    key: Key,
}

/// `Key::of`, at the price of a comparison for bytes that the thread has seen lately.
fn remembered_key(bytes: &[u8]) -> Key {
    thread_local! {
        static TABLE: (RandomState, RefCell<Vec<Remembered>>) =
            (RandomState::default(), vec![Remembered::default(); REMEMBERED].into());
    }
    TABLE.with(|(hasher, table)| {
        let hash = hasher.hash_one(bytes);
        let place = &mut table.borrow_mut()[hash as usize % REMEMBERED];
        // The hash comes first, so that a comparison's time tells nobody how near a guess is to another's token.
        if place.hash != hash || *place.bytes != *bytes {
            *place = Remembered { hash, bytes: bytes.into(), key: Key::of(bytes) };
        }
        place.key
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_key_is_that_of_its_own_bytes() {
        let mut chance = fastrand::Rng::with_seed(1);
        for _ in 0..20 * REMEMBERED {
            let mut token = [b'x'; 600];
            token[chance.usize(..600)] = b'y';
            assert_eq!(remembered_key(&token), Key::of(token));
        }
    }
}
