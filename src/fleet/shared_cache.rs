//! What Redis adds to the cache: the invalidation log, a second place to look, and one fetch for all instances.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;

use super::leases::{Lease, LeaseAttempt, LeaseOutcome};
use super::log::Log;
use super::redis::reader::{LeaseRequest, ReaderLease};
use super::redis::store::RedisStore;
use super::redis::value::StoredValue;
use super::redis::{Redis, entries};
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::key::RequestKey;
use crate::cache::lookup::{Lookup, Outage};
use crate::cache::memory_cache::MemoryCache;
use crate::cache::record::Position;
use crate::cache::request::CacheRequest;
use crate::cache::tag_table::Validity;
use crate::config;

/// The longest wait for another instance's fetch. Its upstream may be stuck while this instance's works.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// At most four Redis lookups: Vary index, expired entry, invalidated entry, last try.
const MAX_LOOKUPS: usize = 4;
/// The most by which an entry's age can differ between two reads from Redis.
const TRANSFER_ERROR: Duration = Duration::from_millis(50);
/// An entry that a write has already invalidated stays in Redis this long, for the instances that wait for it.
const INVALIDATED_ENTRY_TTL: Duration = Duration::from_secs(1);

pub struct Fleet {
    /// Tells this instance from the others.
    id: u64,
    redis: Redis,
    log: Log,
    store: RedisStore,
    outage_ttl: Duration,
}

pub enum GetOrLease {
    /// Another instance has fetched it.
    Got { entry: Arc<Entry>, has_waited: bool },
    /// This instance fetches. With a lease, the others wait for it.
    Fetch(Option<Lease>),
}

pub struct SharedLookup<'a> {
    pub request: &'a CacheRequest,
    pub key: Key,
    /// For a refresh: only an entry that is newer than this will do.
    pub replaces: Option<&'a Entry>,
    pub wait_until: Option<Moment>,
}

impl Fleet {
    pub fn new(redis: &Redis, settings: &config::RedisSettings) -> Fleet {
        let log = Log::new(redis.clone(), settings);
        Fleet {
            id: fastrand::u64(..),
            redis: redis.clone(),
            log,
            store: RedisStore::new(redis),
            outage_ttl: settings.outage_ttl,
        }
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn store(&self) -> &RedisStore {
        &self.store
    }

    /// The greatest age of an entry while Redis is out of reach. `None` while it is not.
    #[inline]
    pub fn outage_ttl(&self) -> Option<Duration> {
        self.log.is_cut_off().then_some(self.outage_ttl)
    }

    /// Gets an entry from Redis into memory, or else the right to fetch it for all instances.
    pub async fn get_or_lease(&self, cache: &MemoryCache, lookup: SharedLookup<'_>) -> GetOrLease {
        let SharedLookup { request, key, replaces, wait_until } = lookup;
        if self.log.is_cut_off() {
            return GetOrLease::Fetch(None);
        }
        let began = cache.position();
        let mut attempt = LeaseAttempt::new(&self.store, key, wait_until.unwrap_or(Moment::now() + LONGEST_WAIT));
        attempt.follows_vary_index = key == request.key.base && replaces.is_none();
        attempt.began = self.log.cursor_at(began);
        let is_outdated = |cursor| self.log.position_of(cursor).is_some_and(|at| cache.is_outdated(request, at));
        for _ in 0..MAX_LOOKUPS {
            let outcome = attempt.next(is_outdated).await;
            // Catch up first: a fetch that starts from an old log position would be invalid for the other instances.
            let is_late = attempt.has_waited || replaces.is_some();
            self.log.catch_up(if is_late { Moment::now() } else { request.arrived }).await;
            let selector = match outcome {
                LeaseOutcome::Lead(lease) => return GetOrLease::Fetch(Some(lease)),
                LeaseOutcome::Alone => break,
                LeaseOutcome::VaryIndex(encoded) => entries::decode_selector(&encoded),
                LeaseOutcome::Value(stored) => {
                    let Some(entry) = self.decode(&stored, attempt.key) else { continue };
                    if request.fits(&entry) {
                        // Without memory for the entry, stream from the upstream, so that a slow client cannot pin the
                        // body.
                        if !cache.has_room(entry.content.charged()) {
                            break;
                        }
                        if replaces.is_none_or(|old| is_newer(&entry, old)) && self.adopt(cache, request, &entry, began)
                        {
                            return GetOrLease::Got { entry, has_waited: attempt.has_waited };
                        }
                        continue;
                    }
                    Some(entry.selector.clone())
                }
            };
            if let Some(selector) = selector {
                attempt.key = request.key.narrow(&selector, &request.head.headers);
            }
            attempt.follows_vary_index = false;
        }
        GetOrLease::Fetch(None)
    }

    /// Takes a value from Redis into memory, and returns its entry if that may answer the request now.
    pub fn take(
        &self,
        cache: &MemoryCache,
        request: &CacheRequest,
        key: Key,
        stored: &StoredValue,
    ) -> Option<Arc<Entry>> {
        let entry = self.decode(stored, key)?;
        let is_usable = request.fits(&entry) && cache.has_room(entry.content.charged());
        (is_usable && self.adopt(cache, request, &entry, cache.position())).then_some(entry)
    }

    /// What Redis holds for a request, usable or not. It takes no lease, and puts nothing in memory.
    pub async fn peek(&self, key: &RequestKey, request: &HeaderMap) -> Option<Arc<Entry>> {
        if self.log.is_cut_off() {
            return None;
        }
        let selector = self.store.vary_index(key.base).await.and_then(|index| entries::decode_selector(&index));
        let narrowed = selector.map_or(key.base, |selector| key.narrow(&selector, request));
        let entry = self.decode(&self.store.get(narrowed).await?, narrowed)?;
        (key.narrow(&entry.selector, request) == entry.key).then_some(entry)
    }

    fn decode(&self, stored: &StoredValue, key: Key) -> Option<Arc<Entry>> {
        entries::unpack(stored, key, |cursor| self.log.position_of(cursor)).map(Arc::new)
    }

    /// Puts an entry in memory, if only for stale-if-error. True if it may answer requests that arrived by `began`.
    fn adopt(&self, cache: &MemoryCache, request: &CacheRequest, entry: &Arc<Entry>, began: Position) -> bool {
        let (fetched_from, now) = (entry.stamp.read().0, Moment::now());
        let (validity, is_alive) = (cache.validity(entry), now < entry.lifetime.serve_stale_until);
        let outage = Outage { redis_ttl: self.outage_ttl(), stream: None };
        let beats_memory = || match cache.look_up(&request.key, &request.head.headers, now, outage) {
            Lookup::Miss(miss) => miss.previous.is_none_or(|held| held.lifetime.born < entry.lifetime.born),
            Lookup::Fresh(_) | Lookup::Stale(_) => false,
        };
        if (validity == Validity::Valid && is_alive) || (validity != Validity::Invalid && beats_memory()) {
            cache.insert(&request.key, entry);
        }
        is_alive && (validity == Validity::Valid || fetched_from >= began)
    }

    /// Sends an entry to Redis in the background. `fetched_from` is the log's position when its fetch began. False if
    /// no other instance could use the entry.
    pub fn share(
        &'static self,
        cache: &MemoryCache,
        base: Key,
        entry: &Arc<Entry>,
        fetched_from: Position,
        lease: Option<Lease>,
    ) -> bool {
        let useful_until = entry.lifetime.serve_stale_until.max(entry.lifetime.stale_if_error_until);
        let mut ttl = useful_until.since(Moment::now());
        let Some(cursor) = self.log.cursor_at(fetched_from) else { return false };
        if !entry.lifetime.is_reusable() || ttl.is_zero() {
            return false;
        }
        if cache.validity(entry) != Validity::Valid {
            ttl = ttl.min(INVALIDATED_ENTRY_TTL);
        }
        let entry = entry.clone();
        tokio::spawn(async move {
            let value = entries::pack(&entry, cursor, ttl);
            let Some(_room) = self.store.reserve(&value) else { return };
            let (own_lease, other_lease) = match lease {
                Some(lease) if lease.key == entry.key => (Some(lease), None),
                other => (None, other),
            };
            let is_stored = match own_lease {
                Some(lease) => lease.fulfil(&value).await,
                None => self.store.put(entry.key, None, &value).await,
            };
            if is_stored && entry.key != base {
                self.store.put_vary_index(base, &entries::encode_selector(&entry.selector), ttl).await;
            }
            if let Some(lease) = other_lease.filter(|lease| is_stored && lease.key == base) {
                lease.release().await;
            }
        });
        true
    }

    /// Removes an entry that a fetch has made obsolete, so that it cannot come back from Redis.
    pub fn withdraw(&'static self, key: Key) {
        if !self.log.is_cut_off() {
            tokio::spawn(self.store.remove(key));
        }
    }

    /// Records that this login has an entry, which a 401 on any instance must invalidate.
    pub fn remember_login(&'static self, login: Key, until: Moment) {
        tokio::spawn(self.redis.remember_login(login, until.since(Moment::now())));
    }

    /// True if some instance has an entry for the login.
    pub async fn forget_login(&self, login: Key) -> bool {
        !self.log.is_cut_off() && self.redis.forget_login(login).await
    }

    /// Instances with the same `group` share one reader of the database. `None` if Redis is out of reach.
    pub async fn reader_lease(&self, group: Key, request: LeaseRequest) -> Option<ReaderLease> {
        self.redis.reader_lease(group, self.id, request).await.ok()
    }
}

fn is_newer(entry: &Entry, old: &Entry) -> bool {
    entry.lifetime.fresh_until > (old.lifetime.fresh_until + TRANSFER_ERROR).max(Moment::now())
}
