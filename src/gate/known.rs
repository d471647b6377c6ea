//! The ids that the gate knows of: those of the last two loads, and those it has learned.

use bloomfilter::Bloom;
use foldhash::HashMap;

use super::id::{Id, IdHash, Shapes};

/// The most learned ids that no load has listed yet. They take 9 MiB.
pub const MAX_LEARNED: usize = 450_000;
/// A very small filter misses its false positive rate.
const MIN_CAPACITY: usize = 1000;

/// The Bloom filter of one load. Nothing is added later, so its false positive rate holds.
pub struct Filter {
    bloom: Bloom<IdHash>,
    shapes: Shapes,
}

impl Filter {
    pub fn build(id_hashes: impl Iterator<Item = IdHash>, shapes: Shapes, rate: f64) -> Result<Filter, String> {
        // The latest and the previous filter are both consulted, so each gets half of the rate.
        let mut bloom = Bloom::new_for_fp_rate(id_hashes.size_hint().0.max(MIN_CAPACITY), rate / 2.0)?;
        id_hashes.for_each(|id_hash| bloom.set(&id_hash));
        Ok(Filter { bloom, shapes })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [self.bloom.as_slice(), &[self.shapes.0]].concat()
    }

    pub fn from_bytes(mut bytes: Vec<u8>) -> Option<Filter> {
        let shapes = Shapes(bytes.pop()?);
        Some(Filter { bloom: Bloom::from_bytes(bytes).ok()?, shapes })
    }
}

#[derive(Default)]
pub struct KnownIds {
    latest: Option<Filter>,
    /// Pages shift under deletes, so one load can miss a row that was there all along.
    previous: Option<Filter>,
    /// Each id with the number of loads that had ended when it was learned.
    learned: HashMap<IdHash, u64>,
    loads: u64,
}

/// How much space is left for learned ids.
#[derive(Debug, PartialEq, Eq)]
pub enum SpaceLeft {
    Plenty,
    /// An early load should move the learned ids into the filter.
    Low,
    /// The id was not kept.
    None,
}

impl KnownIds {
    pub fn is_loaded(&self) -> bool {
        self.latest.is_some()
    }

    pub fn contains(&self, id: &Id) -> bool {
        let listed = |id_hash| self.latest.iter().chain(&self.previous).any(|filter| filter.bloom.check(&id_hash));
        id.id_hashes().any(|id_hash| listed(id_hash) || self.learned.contains_key(&id_hash))
    }

    pub fn shapes(&self) -> Shapes {
        self.latest.as_ref().map(|filter| filter.shapes).unwrap_or_default()
    }

    /// Keeps the id even if a filter contains it, since that may be a false positive that the next filter lacks.
    pub fn learn(&mut self, id_hash: IdHash) -> SpaceLeft {
        if self.learned.len() >= MAX_LEARNED {
            return SpaceLeft::None;
        }
        self.learned.insert(id_hash, self.loads);
        if self.is_crowded() { SpaceLeft::Low } else { SpaceLeft::Plenty }
    }

    pub fn inherit(&mut self, old: &KnownIds) {
        self.learned.extend(old.learned.keys().map(|id_hash| (*id_hash, self.loads)));
    }

    pub fn learned(&self) -> Vec<IdHash> {
        self.learned.keys().copied().collect()
    }

    /// Installs a new filter, which contains the learned ids in `listed`. Returns the old one, to be freed outside
    /// locks.
    pub fn install(&mut self, filter: Filter, listed: &[IdHash]) -> Option<Filter> {
        self.loads += 1;
        for id_hash in listed {
            self.learned.remove(id_hash);
        }
        // Unlisted ids stay while there is space, since a source can lag by any time. Otherwise they go after three
        // loads: one may have been under way when the id was learned, and two more have missed it.
        if self.is_crowded() {
            self.learned.retain(|_, since| self.loads - *since < 3);
        }
        self.learned.shrink_to_fit();
        std::mem::replace(&mut self.previous, self.latest.replace(filter))
    }

    fn is_crowded(&self) -> bool {
        self.learned.len() > MAX_LEARNED / 4
    }
}
