//! The cache in this process: the store, the tag table that invalidates it, and the hints for keys without an entry.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderMap;
use http::request::Parts;

use super::compression::Compressor;
use super::entry::{Entry, Lifetime, Stamp};
use super::hints::{Hint, Hints};
use super::hot_keys::{HotKey, HotKeys};
use super::key::RequestKey;
use super::lookup::{Lookup, Miss, Outage};
use super::outcome::{Cause, Reason};
use super::record::{Position, Record};
use super::refreshes::{TimelyRefresh, TimelyRefreshes};
use super::request::CacheRequest;
use super::respond::Representation;
use super::store::{Store, StoreLookup, StoreUsage};
use super::tag::Tag;
use super::tag_table::{TagTable, Validity};
use crate::base::digest::Key;
use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;
use crate::config;

const SHORTEST_SWEEP_PAUSE: Duration = Duration::from_secs(5);
/// Pausing this many times as long as a sweep took keeps sweeps under 1% of a core.
const SWEEP_PAUSE_FACTOR: u32 = 100;

pub struct MemoryCache {
    store: Arc<Store>,
    tags: TagTable,
    hints: Hints,
    compressor: Compressor,
    hot_keys: HotKeys,
    timely_refreshes: TimelyRefreshes,
    max_body: usize,
}

impl MemoryCache {
    pub fn new(settings: &config::CacheSettings) -> Result<MemoryCache, String> {
        let store = Arc::new(Store::new(settings.memory, settings.max_body));
        Ok(MemoryCache {
            compressor: Compressor::start(store.clone()).map_err(|error| format!("cannot start a thread: {error}"))?,
            store,
            tags: TagTable::new(settings.tracked_tags),
            hints: Hints::default(),
            hot_keys: HotKeys::default(),
            timely_refreshes: TimelyRefreshes::default(),
            max_body: settings.max_body,
        })
    }

    #[inline]
    pub fn look_up(&self, key: &RequestKey, request: &HeaderMap, now: Moment, outage: Outage) -> Lookup {
        self.judge(self.store.get(key.base, |selector| key.narrow(selector, request)), now, outage)
    }

    /// What the store holds, usable or not, without counting it as used.
    pub fn peek(&self, key: &RequestKey, request: &HeaderMap) -> StoreLookup {
        self.store.peek(key.base, |selector| key.narrow(selector, request))
    }

    /// Classifies an entry as fresh, stale or a miss. Serving, shadow mode and `explain` all use this.
    pub fn judge(&self, found: StoreLookup, now: Moment, outage: Outage) -> Lookup {
        let StoreLookup { key, is_known, .. } = found;
        let miss = |cause, previous| Lookup::Miss(Miss { key, cause, previous, is_known, is_outage_check: false });
        let Some(entry) = found.entry else {
            return miss(if is_known { Cause::VaryMiss } else { Cause::UriMiss }, None);
        };
        let (validity, lifetime) = (self.validity(&entry), &entry.lifetime);
        if validity == Validity::Valid && outage.allows(&entry, now) {
            if now < lifetime.fresh_until {
                return Lookup::Fresh(entry);
            }
            let is_being_refreshed =
                || now < lifetime.stale_if_error_until && self.timely_refreshes.is_running(entry.key);
            if now < lifetime.serve_stale_until || is_being_refreshed() {
                return Lookup::Stale(entry);
            }
        }
        if validity != Validity::Invalid && now < lifetime.keep_until {
            return miss(Cause::Stale, Some(entry));
        }
        miss(Cause::UriMiss, None)
    }

    /// The form of an entry that a request asks for.
    #[inline]
    pub fn select<'a>(&self, entry: &'a Arc<Entry>, request: &Parts) -> Representation<'a> {
        Representation::new(entry, request, &self.compressor)
    }

    /// Counts a hit. True if the entry is stale, or so hot that it should be refreshed ahead of its expiry.
    #[inline]
    pub fn count_hit(&self, entry: &Entry, path: &str, now: Moment) -> bool {
        self.hot_keys.hit(entry, path, now) || now >= entry.lifetime.fresh_until
    }

    pub fn begin_timely_refresh(&'static self, key: Key) -> Option<TimelyRefresh> {
        self.timely_refreshes.begin(key)
    }

    /// False if the entry is too large for the memory.
    pub fn insert(&self, key: &RequestKey, entry: &Arc<Entry>) -> bool {
        let is_personal = key.caller.has_credentials && entry.selector.by_credential;
        self.store.insert(key.base, entry, is_personal)
    }

    pub fn remove(&self, entry: &Arc<Entry>) {
        self.store.remove(entry);
    }

    pub fn max_body(&self) -> usize {
        self.max_body
    }

    pub fn has_room(&self, length: usize) -> bool {
        self.store.has_room(length)
    }

    /// Reserves memory for copying a body into an entry.
    pub fn reserve(&self, length: usize) -> Result<Reservation, Reason> {
        if length > BUDGET.large_limit() / 2 {
            return Err(Reason::TooLarge);
        }
        self.store.reserve(length).ok_or(Reason::NoRoom)
    }

    pub fn position(&self) -> Position {
        self.tags.position()
    }

    pub fn invalidate(&self, record: &Record) -> Position {
        self.tags.append(record, Moment::now())
    }

    #[inline]
    pub fn validity(&self, entry: &Entry) -> Validity {
        self.tags.check(&entry.tags, &entry.stamp)
    }

    /// Whether a write to the request's path came between `began` and the request.
    pub fn is_outdated(&self, request: &CacheRequest, began: Position) -> bool {
        if began >= request.position {
            return false;
        }
        let tags: Vec<Tag> = request.path_tags(false).collect();
        self.tags.check(&tags, &Stamp::new(began)) != Validity::Valid
    }

    /// Shortens a lifetime if a write to one of the tags had not yet settled when the fetch `began`.
    pub fn settle(&self, lifetime: Lifetime, tags: &[Tag], began: Moment, now: Moment) -> Lifetime {
        self.tags.settle(lifetime, tags, began, now)
    }

    pub fn hint(&self, key: &RequestKey, now: Moment) -> Option<Hint> {
        self.hints.get(key.of_hint(), now)
    }

    pub fn reason_to_pass(&self, key: &RequestKey, now: Moment) -> Option<Reason> {
        self.hints.reason_to_pass(key.of_hint(), now)
    }

    /// The last hint, however old.
    pub fn last_hint(&self, key: &RequestKey) -> Option<Hint> {
        self.hints.peek(key.of_hint())
    }

    pub fn set_hint(&self, key: &RequestKey, hint: Hint, now: Moment) {
        self.hints.set(key.of_hint(), hint, now);
    }

    pub fn clear_hint(&self, key: &RequestKey) {
        self.hints.clear(key.of_hint());
    }

    pub fn usage(&self) -> StoreUsage {
        self.store.usage()
    }

    pub fn hot_keys(&self) -> Vec<HotKey> {
        self.hot_keys.hottest(Moment::now())
    }

    /// Periodically drops dead entries, and restamps the others so that the tag table can forget old writes.
    pub async fn keep_sweeping(&'static self) {
        let mut pause = SHORTEST_SWEEP_PAUSE;
        loop {
            _ = tokio::time::timeout(pause, self.tags.crowded()).await;
            let began = Instant::now();
            _ = tokio::task::spawn_blocking(|| self.tags.tidy(|| self.sweep(Moment::now()))).await;
            pause = SHORTEST_SWEEP_PAUSE.max(began.elapsed() * SWEEP_PAUSE_FACTOR);
        }
    }

    fn sweep(&self, now: Moment) {
        self.store.sweep(now, |entry| entry.lifetime.keep_until <= now || self.validity(entry) == Validity::Invalid);
        self.store.overflow();
        // By itself the allocator returns freed memory only while the process is busy.
        mimalloc::collect(true);
    }
}
