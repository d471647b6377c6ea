//! The values that instances share. Each cache key has a value, a lease and a Vary index in Redis, and all expire.
//!
//! Redis blocks while a script copies a value, which would delay the log. So only small values pass through scripts. A
//! large value has a key of its own, and is sent with plain commands, a few at a time, on another connection. The
//! scripts see only a pointer to it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::endpoint::pause_safe_timeout;
use super::link::LinkKind;
use super::value::{EncodedValue, MAX_VALUE, StoredValue, millis, pointer_to};
use super::{Error, Redis, Script};
use crate::base::digest::Key;
use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;

static CLAIM: Script = Script::new(include_str!("claim.lua"));
static FINISH: Script = Script::new(include_str!("finish.lua"));
static RENEW: Script = Script::new(
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('PEXPIRE', KEYS[1], ARGV[2]) end return 0",
);
static PUT_VARY_INDEX: Script = Script::new(
    "local ttl = math.max(ARGV[2], redis.call('PTTL', KEYS[1]))
    return redis.call('SET', KEYS[1], ARGV[1], 'PX', string.format('%.0f', ttl))",
);
static GET: Script =
    Script::new("return { redis.call('GETRANGE', KEYS[1], '0', ARGV[1]), redis.call('PTTL', KEYS[1]) }");

/// A holder that dies delays the others by this long at most.
pub const LEASE_TTL: Duration = Duration::from_secs(2);
/// How long a lease stays open after its holder stored nothing: long enough for every waiter to poll once more.
pub const OPEN_FOR: Duration = Duration::from_millis(500);
/// The largest value that passes through a script. Scripts read no more than this, whatever a key holds.
const MAX_SMALL: usize = 32 << 10;
/// The bytes of large values that may be in transit at once, both ways together.
const IN_TRANSIT: usize = 2 * MAX_VALUE;
/// A value in transit is held this many times: in a command or a reply, and in the connection's buffer.
const COPIES_IN_TRANSIT: usize = 2;
/// The bytes that may be queued for writing, and what each write counts for besides its value.
const BACKLOG: usize = 16 << 20;
const WRITE_OVERHEAD: usize = 4096;

#[derive(Clone)]
pub struct RedisStore {
    redis: Redis,
    bulk: Redis,
    large: Redis,
    backlog: Arc<Semaphore>,
    in_transit: Arc<Semaphore>,
}

pub enum ClaimResult {
    Value(StoredValue),
    /// The key has variants. Holds the encoded selector that tells them apart.
    VaryIndex(Vec<u8>),
    Won,
    /// Another instance holds the lease. Holds its token.
    Held(String),
    /// Fetch without a lease: the last holder stored nothing, or there is no memory for the value.
    Open,
}

impl RedisStore {
    pub fn new(redis: &Redis) -> RedisStore {
        RedisStore {
            redis: redis.clone(),
            bulk: redis.with_link_kind(LinkKind::Bulk),
            large: redis.with_link_kind(LinkKind::Large),
            backlog: Arc::new(Semaphore::new(BACKLOG)),
            in_transit: Arc::new(Semaphore::new(IN_TRANSIT)),
        }
    }

    /// Returns the value unless its id is `seen`; else the Vary index, if asked; else tries to take the lease. `tokens`
    /// are the caller's own, and that of a holder whom it may replace.
    pub async fn claim(
        &self,
        key: Key,
        seen: &[u8],
        follows_vary_index: bool,
        tokens: (&str, &str),
    ) -> Result<ClaimResult, Error> {
        let [value, lease, index] = ["value", "lease", "vary"].map(|kind| self.redis.key(kind, key));
        let (asked, arguments) = (Moment::now(), (seen, follows_vary_index, tokens, millis(LEASE_TTL), MAX_SMALL - 1));
        let (kind, bytes, left): (String, _, _) = self.bulk.run(&CLAIM, &[&value, &lease, &index], arguments).await?;
        Ok(match &*kind {
            "value" => self.receive(key, bytes, asked, left).await.map_or(ClaimResult::Open, ClaimResult::Value),
            "vary_index" => ClaimResult::VaryIndex(bytes),
            "won" => ClaimResult::Won,
            "held" => ClaimResult::Held(String::from_utf8_lossy(&bytes).into_owned()),
            _ => ClaimResult::Open,
        })
    }

    pub async fn get(&self, key: Key) -> Option<StoredValue> {
        let asked = Moment::now();
        let (bytes, left) = self.read_small("value", key).await?;
        self.receive(key, bytes, asked, left).await
    }

    /// False if the lease has been lost.
    pub async fn renew(&self, key: Key, token: &str) -> Result<bool, Error> {
        self.redis.run(&RENEW, &[&self.redis.key("lease", key)], (token, millis(LEASE_TTL))).await
    }

    /// Reserves room in the write queue. `None` if Redis is not keeping up, and the value should be dropped.
    pub fn reserve(&self, value: &EncodedValue) -> Option<OwnedSemaphorePermit> {
        let bytes = u32::try_from(value.bytes().map_or(0, <[u8]>::len) + WRITE_OVERHEAD).ok()?;
        self.backlog.clone().try_acquire_many_owned(bytes).ok()
    }

    /// Stores a value and ends the lease of `token`, unless another instance holds it. False if nothing was stored.
    pub async fn put(&self, key: Key, token: Option<&str>, value: &EncodedValue) -> bool {
        if let Some(bytes) = value.bytes() {
            if bytes.len() <= MAX_SMALL {
                if let Some(_room) = BUDGET.try_reserve(bytes.len() * COPIES_IN_TRANSIT) {
                    return self.finish(key, token, bytes, value.ttl, Duration::ZERO).await;
                }
            } else if self.send_large(key, bytes, value.ttl).await {
                return self.finish(key, token, &pointer_to(bytes), value.ttl, Duration::ZERO).await;
            }
        }
        // The old value is outdated, and the waiting instances must fetch for themselves.
        self.remove(key).await;
        if let Some(token) = token {
            self.release(key, token, OPEN_FOR).await;
        }
        false
    }

    /// Ends a lease without storing a value. For `open_for`, instances then fetch without waiting for each other.
    pub async fn release(&self, key: Key, token: &str, open_for: Duration) {
        self.finish(key, Some(token), &[], Duration::ZERO, open_for).await;
    }

    /// The index lives as long as its longest-lived variant.
    pub async fn put_vary_index(&self, key: Key, selector: &[u8], ttl: Duration) {
        _ = self.bulk.run::<()>(&PUT_VARY_INDEX, &[&self.redis.key("vary", key)], (selector, millis(ttl))).await;
    }

    pub async fn vary_index(&self, key: Key) -> Option<Vec<u8>> {
        self.read_small("vary", key).await.map(|(index, _)| index)
    }

    pub async fn remove(&self, key: Key) {
        let [value, large] = ["value", "large"].map(|kind| self.redis.key(kind, key));
        _ = self.bulk.query::<()>(&value, redis::cmd("DEL").arg(&value).arg(&large)).await;
    }

    /// One SSCAN step over a set of the user's, outside the namespace. The first and the last cursor are 0.
    pub async fn scan(&self, set: &str, cursor: u64) -> Result<(u64, Vec<String>), Error> {
        self.bulk.query(set, redis::cmd("SSCAN").arg(set).arg(cursor).arg("COUNT").arg(2000)).await
    }

    /// A key's bytes, and the milliseconds that it has left.
    async fn read_small(&self, kind: &str, key: Key) -> Option<(Vec<u8>, i64)> {
        let (bytes, left): (Vec<u8>, _) =
            self.bulk.run(&GET, &[&self.redis.key(kind, key)], MAX_SMALL - 1).await.ok()?;
        if bytes.is_empty() { None } else { Some((bytes, left)) }
    }

    /// Wraps the bytes that a script returned, following a pointer if need be. `None` without memory or time for that.
    async fn receive(&self, key: Key, bytes: Vec<u8>, asked: Moment, millis_left: i64) -> Option<StoredValue> {
        let stored = StoredValue::new(bytes, asked, millis_left)?;
        let Some(length) = stored.pointed_length() else { return Some(stored) };
        let (_permit, room) = self.admit_large(length).await?;
        let large = self.redis.key("large", key);
        match self.large.query(&large, redis::cmd("GETRANGE").arg(&large).arg(0).arg(length - 1)).await {
            Ok(bytes) => Some(stored.resolve(bytes, room)),
            Err(Error::Refused(_)) => Some(stored),
            Err(_) => None,
        }
    }

    async fn send_large(&self, key: Key, bytes: &[u8], ttl: Duration) -> bool {
        let Some(_admission) = self.admit_large(bytes.len()).await else { return false };
        let large = self.redis.key("large", key);
        let mut command = redis::Cmd::with_capacity(5, large.len() + bytes.len() + 32);
        command.arg("SET").arg(&large).arg(bytes).arg("PX").arg(millis(ttl));
        self.large.query::<()>(&large, &command).await.is_ok()
    }

    async fn admit_large(&self, length: usize) -> Option<(SemaphorePermit<'_>, Reservation)> {
        let turn = self.in_transit.acquire_many(u32::try_from(length).ok()?);
        let permit = pause_safe_timeout(self.redis.timeout(), turn).await?.ok()?;
        Some((permit, BUDGET.try_reserve(length * COPIES_IN_TRANSIT)?))
    }

    async fn finish(&self, key: Key, token: Option<&str>, bytes: &[u8], ttl: Duration, open_for: Duration) -> bool {
        let [value, lease] = ["value", "lease"].map(|kind| self.redis.key(kind, key));
        let token = token.unwrap_or_default();
        let arguments = (token, bytes, millis(ttl), open_for.as_millis() as u64);
        self.bulk.run(&FINISH, &[&value, &lease], arguments).await.unwrap_or(false)
    }
}
