//! The suspects that were refused lately: a table of fixed size, with no lock.

use std::hash::BuildHasher as _;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::quality::RandomState;

/// The table takes 4 MiB, and almost always remembers a suspect through 400,000 later ones.
const BUCKETS: usize = 1 << 16;

/// One cache line of fingerprints, the latest first. Zero is an empty slot.
#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU32; 16]);

#[derive(Default)]
pub struct Refusals {
    /// Allocated at the first refusal, which most gates never have.
    buckets: OnceLock<Box<[Bucket]>>,
    /// Randomly seeded, so that a client cannot choose ids that evict a given one.
    hasher: RandomState,
}

impl Refusals {
    pub fn contains(&self, suspect: u64) -> bool {
        let (index, fingerprint) = self.locate(suspect);
        let Some(buckets) = self.buckets.get() else { return false };
        buckets[index].0.iter().any(|slot| slot.load(Ordering::Relaxed) == fingerprint)
    }

    /// Two threads in one bucket may lose a fingerprint, which costs its client one more retry.
    pub fn insert(&self, suspect: u64) {
        let (index, fingerprint) = self.locate(suspect);
        let buckets = self.buckets.get_or_init(|| (0..BUCKETS).map(|_| Bucket::default()).collect());
        let mut moving = fingerprint;
        for slot in &buckets[index].0 {
            let displaced = slot.load(Ordering::Relaxed);
            slot.store(moving, Ordering::Relaxed);
            if displaced == fingerprint {
                break;
            }
            moving = displaced;
        }
    }

    fn locate(&self, suspect: u64) -> (usize, u32) {
        let hash = self.hasher.hash_one(suspect);
        (hash as usize % BUCKETS, ((hash >> 32) as u32).max(1))
    }
}
