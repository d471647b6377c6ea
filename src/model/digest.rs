//! Cache keys: 128 bits of SHA-256, the same on every instance.

use std::fmt;

use sha2::{Digest as _, Sha256};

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
        match u8::try_from(bytes.len()) {
            Ok(short) if short < u8::MAX => self.0.update([short]),
            _ => {
                self.0.update([u8::MAX]);
                self.0.update((bytes.len() as u64).to_le_bytes());
            }
        }
        self.0.update(bytes);
        self
    }

    pub fn finish(&mut self) -> Key {
        let mut key = Key::default();
        key.0.copy_from_slice(&self.0.finalize_reset()[..16]);
        key
    }
}
