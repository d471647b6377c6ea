//! The ids that the gate knows of: those of the last two loads, and those it has learned.

use bloomfilter::Bloom;
use foldhash::HashMap;

use super::id::{Id, Print, Shapes};

/// Learned ids that no load has listed yet. This many fill a table of 9 MiB.
pub const MAX_LEARNED: usize = 450_000;
/// A very small filter misses its false positive rate.
const MIN_CAPACITY: usize = 1000;

/// One load. It is never added to, so it cannot overfill.
pub struct Filter {
    bloom: Bloom<Print>,
    shapes: Shapes,
}

impl Filter {
    pub fn build(prints: impl Iterator<Item = Print>, shapes: Shapes, rate: f64) -> Result<Filter, String> {
        // Two filters are asked, so each gets half of the rate.
        let mut bloom = Bloom::new_for_fp_rate(prints.size_hint().0.max(MIN_CAPACITY), rate / 2.0)?;
        prints.for_each(|print| bloom.set(&print));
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
pub struct Known {
    latest: Option<Filter>,
    /// Pages shift under deletes, so one load can miss a row that was there all along.
    previous: Option<Filter>,
    /// Each with the number of loads that had ended when it was learned.
    learned: HashMap<Print, u64>,
    loads: u64,
}

/// What is left for learned ids.
#[derive(Debug, PartialEq, Eq)]
pub enum Room {
    Plenty,
    /// A load should take them into the filter.
    Low,
    /// The id was not kept.
    None,
}

impl Known {
    pub fn is_loaded(&self) -> bool {
        self.latest.is_some()
    }

    pub fn contains(&self, id: &Id) -> bool {
        let listed = |print| self.latest.iter().chain(&self.previous).any(|filter| filter.bloom.check(&print));
        id.prints().any(|print| listed(print) || self.learned.contains_key(&print))
    }

    pub fn shapes(&self) -> Shapes {
        self.latest.as_ref().map(|filter| filter.shapes).unwrap_or_default()
    }

    /// Keeps the id even if a filter claims it: that may be a false positive, which the next filter will not repeat.
    pub fn learn(&mut self, print: Print) -> Room {
        if self.learned.len() >= MAX_LEARNED {
            return Room::None;
        }
        self.learned.insert(print, self.loads);
        if self.is_crowded() { Room::Low } else { Room::Plenty }
    }

    pub fn inherit(&mut self, old: &Known) {
        self.learned.extend(old.learned.keys().map(|print| (*print, self.loads)));
    }

    pub fn learned(&self) -> Vec<Print> {
        self.learned.keys().copied().collect()
    }

    /// Swaps in a load, which holds the learned ids in `listed`. Returns the retired filter, to be freed outside locks.
    pub fn install(&mut self, filter: Filter, listed: &[Print]) -> Option<Filter> {
        self.loads += 1;
        for print in listed {
            self.learned.remove(print);
        }
        // The rest stay while there is room, since a source can lag by any time. One load may have been under way when
        // an id was learned, so it takes three to know that two have missed it.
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
