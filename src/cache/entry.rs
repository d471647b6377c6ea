//! A stored response.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderName, StatusCode};

pub use super::content::EntryContent;
use super::record::Position;
use super::tag::Tags;
use crate::base::charge::BodyCharge;
use crate::base::digest::Key;
use crate::base::time::Moment;

#[derive(Debug)]
pub struct Entry {
    /// The key of the requests that it fits: the base key, narrowed by `selector`.
    pub key: Key,
    pub selector: Selector,
    pub status: StatusCode,
    pub content: EntryContent,
    pub lifetime: Lifetime,
    /// The response says that the row does not exist.
    pub is_null: bool,
    /// Whether seawall may compress the body.
    pub compressible: bool,
    pub tags: Tags,
    pub stamp: Stamp,
    /// The body in each of `Coding::ALL`, made once the entry is reused.
    pub compressed: OnceLock<Box<[Bytes; 2]>>,
    pub compression_ordered: AtomicBool,
}

impl Entry {
    /// Touches each of the entry's CPU cache lines, so that their loads overlap.
    pub fn preload(&self) {
        std::hint::black_box((
            self.key.0[0],
            self.lifetime.born,
            self.tags.len(),
            self.is_null,
            self.stamp.read(),
            self.selector.by_credential,
        ));
    }

    /// The bytes that count towards the memory budget for as long as any client holds the entry.
    pub fn charged(&self) -> usize {
        let compressed = self.compressed.get().into_iter().flat_map(|bodies| bodies.iter());
        self.content.charged() + compressed.map(|body| BodyCharge::size_for(body.len())).sum::<usize>()
    }

    /// The bytes of memory that the entry holds.
    pub fn weight(&self) -> usize {
        let compressed =
            self.compressed.get().map_or(0, |bodies| bodies.iter().map(|b| b.len() + size_of_val(b)).sum());
        size_of::<Entry>()
            + self.content.weight()
            + if self.tags.spilled() { size_of_val(&*self.tags) } else { 0 }
            + self.selector.weight()
            + compressed
    }
}

/// The secondary key (RFC 9111 4.1): what tells the variants of one base key apart. It comes from a response.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// The headers that `Vary` names and the base key lacks, sorted. Behind a pointer, since most entries have none.
    vary: Option<Arc<Vec<HeaderName>>>,
    /// Each caller's credentials have an answer of their own.
    pub by_credential: bool,
}

impl Selector {
    pub fn new(vary: Vec<HeaderName>, by_credential: bool) -> Selector {
        Selector { vary: (!vary.is_empty()).then(|| Arc::new(vary)), by_credential }
    }

    pub fn vary(&self) -> &[HeaderName] {
        self.vary.as_ref().map_or(&[], |names| names)
    }

    pub fn weight(&self) -> usize {
        self.vary().iter().map(|name| size_of_val(name) + name.as_str().len()).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// When the entry's age was zero.
    pub born: Moment,
    /// The end of the freshness lifetime, after jitter.
    pub fresh_until: Moment,
    /// The end of stale-while-revalidate.
    pub serve_stale_until: Moment,
    /// The end of stale-if-error.
    pub stale_if_error_until: Moment,
    /// When the entry is evicted. Until then its validators are still useful.
    pub keep_until: Moment,
    /// The entry was fetched just after a write, so it may come from a lagging replica.
    pub unsettled: bool,
}

impl Lifetime {
    /// A lifetime of zero length.
    pub fn spent(now: Moment) -> Lifetime {
        Lifetime {
            born: now,
            fresh_until: now,
            serve_stale_until: now,
            stale_if_error_until: now,
            keep_until: now,
            unsettled: false,
        }
    }

    /// False for an entry that may answer no request but the one that fetched or validated it.
    pub fn is_reusable(&self) -> bool {
        self.born < self.serve_stale_until || self.unsettled
    }

    /// The whole seconds of freshness left; negative once the entry is stale.
    pub fn ttl(&self, now: Moment) -> i64 {
        self.fresh_until.0.saturating_sub(now.0).div_euclid(1_000_000)
    }

    /// The same lifetime, with every period cut off at `until`, and marked as unsettled.
    pub fn unsettled(self, until: Moment) -> Lifetime {
        Lifetime {
            born: self.born,
            fresh_until: self.fresh_until.min(until),
            serve_stale_until: self.serve_stale_until.min(until),
            stale_if_error_until: self.stale_if_error_until.min(until),
            keep_until: self.keep_until.min(until),
            unsettled: true,
        }
    }
}

/// The log position up to which the entry is known not to be invalidated. It starts where the entry's fetch began.
#[derive(Debug)]
pub struct Stamp(AtomicU64);

impl Stamp {
    pub fn new(position: Position) -> Stamp {
        Stamp(AtomicU64::new(position.0 << 1))
    }

    /// The position, and whether a soft record up to it names the entry.
    pub fn read(&self) -> (Position, bool) {
        let both = self.0.load(Ordering::Acquire);
        (Position(both >> 1), both & 1 == 1)
    }

    /// The highest position wins, since a check up to a later position has seen every soft record that earlier ones
    /// saw.
    pub fn advance(&self, position: Position, softened: bool) {
        self.0.fetch_max(position.0 << 1 | u64::from(softened), Ordering::Release);
    }
}
