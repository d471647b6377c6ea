//! Cache keys: 128 bits of SHA-256, the same on every instance.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher as _, RandomState};
use std::ops::RangeInclusive;

use polyval::Polyval;
use polyval::universal_hash::UniversalHash as _;
use sha2::{Digest as _, Sha256};

const REMEMBERED_LENGTHS: RangeInclusive<usize> = 512..=4096;
/// For each thread, in a table of 600 KB.
const REMEMBERED: usize = 14_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub [u8; 16]);

impl Key {
    pub fn of(bytes: impl AsRef<[u8]>) -> Key {
        Digest::default().part(bytes).finish()
    }

    /// A share from 0 to 1 that is the same for this key on every instance.
    pub fn fraction(self) -> f64 {
        f64::from(self.0[0]) / 256.0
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

/// Hashes the parts of a key. Each part includes its length, so no two lists of parts give the same bytes.
#[derive(Clone, Default)]
pub struct Digest(Sha256);

impl Digest {
    pub fn part(&mut self, bytes: impl AsRef<[u8]>) -> &mut Digest {
        let bytes = bytes.as_ref();
        self.length(bytes.len());
        self.0.update(bytes);
        self
    }

    pub fn list(&mut self, parts: impl IntoIterator<Item: AsRef<[u8]>>) -> &mut Digest {
        for part in parts {
            self.part([1]).part(part);
        }
        self.part([0])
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

/// `Key::of`, in a third of the time for bytes that the thread has seen lately.
///
/// The memo identifies bytes by their length and their POLYVAL (RFC 8452) under a secret that never leaves the thread.
/// Any two values that a client picks collide with a probability of at most one in 2^120.
fn remembered_key(bytes: &[u8]) -> Key {
    thread_local! {
        static SECRET: Polyval = {
            let random = RandomState::new();
            Polyval::new(&std::array::from_fn(|at| random.hash_one(at) as u8).into())
        };
        // The table's own keyed hash keeps a lookup's time from telling anything about the secret.
        static KEYS: RefCell<HashMap<([u8; 16], u32), Key>> = RefCell::default();
    }
    let mut print = SECRET.with(Polyval::clone);
    print.update_padded(bytes);
    KEYS.with_borrow_mut(|keys| {
        if keys.len() >= REMEMBERED {
            keys.clear();
        }
        *keys.entry((print.finalize().into(), bytes.len() as u32)).or_insert_with(|| Key::of(bytes))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_key_is_that_of_its_own_bytes() {
        let mut chance = fastrand::Rng::with_seed(1);
        for _ in 0..2 * REMEMBERED {
            // Zeros at the end look like padding.
            let mut token = vec![0; chance.usize(40..70)];
            token[chance.usize(..40)] = chance.u8(..32);
            assert_eq!(remembered_key(&token), Key::of(token));
        }
    }
}
