//! The result of looking a request up in memory.

use std::sync::Arc;
use std::time::Duration;

use super::entry::Entry;
use super::outcome::Cause;
use super::tag::Tag;
use crate::base::digest::Key;
use crate::base::time::Moment;

/// The share of `outage_ttl` that an entry may lose, so that entries do not all end together.
const OUTAGE_JITTER: f64 = 0.2;

pub enum Lookup {
    Fresh(Arc<Entry>),
    /// To be served while a refresh runs.
    Stale(Arc<Entry>),
    Miss(Miss),
}

#[derive(Clone)]
pub struct Miss {
    /// The narrowest key known for the request.
    pub key: Key,
    pub cause: Cause,
    /// The entry that a fetch would replace. It has expired, or a soft record names it.
    pub previous: Option<Arc<Entry>>,
    /// Something has been stored under the base key.
    pub is_known: bool,
    /// `previous` is usable, but a write may have been missed, also since the start of any fetch that is under way.
    pub is_outage_check: bool,
}

impl Miss {
    /// For an entry that is fetched again although it could still be served.
    pub fn despite(entry: Arc<Entry>) -> Miss {
        Miss { key: entry.key, cause: Cause::Stale, previous: Some(entry), is_known: true, is_outage_check: false }
    }

    /// The copy that may answer in place of an error.
    pub fn stale_if_error(&self) -> Option<&Arc<Entry>> {
        self.previous.as_ref().filter(|entry| Moment::now() < entry.lifetime.stale_if_error_until)
    }
}

/// The outages during which this instance may miss writes. The default is none.
#[derive(Clone, Copy, Default)]
pub struct Outage {
    /// The greatest age of an entry, while Redis is out of reach.
    pub redis_ttl: Option<Duration>,
    pub stream: Option<StreamOutage>,
}

/// The database's stream is down or behind.
#[derive(Clone, Copy)]
pub struct StreamOutage {
    /// Every change before this moment has been applied.
    pub since: Moment,
    pub ttl: Duration,
}

impl Outage {
    /// Whether the entry may have missed a write.
    #[inline]
    pub fn affects(&self, entry: &Entry) -> bool {
        self.redis_ttl.is_some() || self.stream_of(entry).is_some()
    }

    /// Whether the entry is still young enough to be served.
    #[inline]
    pub fn allows(&self, entry: &Entry, now: Moment) -> bool {
        let born = entry.lifetime.born;
        let is_within =
            |start: Moment, ttl: Duration| now < start + ttl.mul_f64(1.0 - OUTAGE_JITTER * entry.key.fraction());
        self.redis_ttl.is_none_or(|ttl| is_within(born, ttl))
            && self.stream_of(entry).is_none_or(|stream| is_within(born.max(stream.since), stream.ttl))
    }

    #[inline]
    fn stream_of(&self, entry: &Entry) -> Option<StreamOutage> {
        self.stream.filter(|_| entry.tags.contains(&Tag::ANY_CHANGE) || entry.tags.contains(&Tag::DATABASE))
    }
}
