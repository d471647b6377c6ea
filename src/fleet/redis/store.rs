//! Values that one instance makes for all. Under each key are the value, its lease and a signpost, and all expire.
//!
//! Redis runs nothing else while a script copies a value, and the log would wait. So only small values pass through
//! scripts. A large one has a key of its own, and travels by plain commands, few at a time and on another connection.
//! The scripts see a pointer to it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::link::{LinkKind, pause_safe_timeout};
pub use super::value::{EncodedValue, StoredValue};
use super::value::{MAX_VALUE, millis, pointer_to};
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
    "local life = math.max(ARGV[2], redis.call('PTTL', KEYS[1]))
    return redis.call('SET', KEYS[1], ARGV[1], 'PX', string.format('%.0f', life))",
);
static GET: Script =
    Script::new("return { redis.call('GETRANGE', KEYS[1], '0', ARGV[1]), redis.call('PTTL', KEYS[1]) }");

/// How long nobody waits for a key whose holder had nothing to share: enough for every waiter to look once more.
pub const OPEN_FOR: Duration = Duration::from_millis(500);
/// The largest value that passes through a script. Scripts read no more than this, whatever a key holds.
const MAX_SMALL: usize = 32 << 10;
/// The bytes of large values that may be in transit at once, both ways together.
const IN_TRANSIT: usize = 2 * MAX_VALUE;
/// A value in transit is held this many times: in a command or a reply, and in the connection's buffer.
const COPIES_IN_TRANSIT: usize = 2;
/// The bytes that may wait to be sent, and what each write counts for besides its value.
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
    /// The key has variants, and this is how they are told apart.
    VaryIndex(Vec<u8>),
    Won,
    /// With the holder's token.
    Held(String),
    /// The last holder had nothing to share, or there is no room for the value, so nobody waits for anybody.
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

    /// Passes over the value whose id is `seen`, and over a signpost unless it `follows` them. It takes the lease for
    /// the first of the `tokens` if it is free, or held by the second.
    pub async fn claim(
        &self,
        key: Key,
        seen: &[u8],
        follows: bool,
        tokens: (&str, &str),
        life: Duration,
    ) -> Result<ClaimResult, Error> {
        let [value, lease, vary_index] = ["value", "lease", "vary"].map(|kind| self.redis.key(kind, key));
        let (asked, arguments) = (Moment::now(), (seen, follows, tokens, millis(life), MAX_SMALL - 1));
        let (kind, bytes, left): (String, _, _) =
            self.bulk.run(&CLAIM, &[&value, &lease, &vary_index], arguments).await?;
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
        let (bytes, left): (Vec<u8>, _) =
            self.bulk.run(&GET, &[&self.redis.key("value", key)], MAX_SMALL - 1).await.ok()?;
        if bytes.is_empty() {
            return None;
        }
        self.receive(key, bytes, asked, left).await
    }

    /// False if the lease has been lost.
    pub async fn renew(&self, key: Key, token: &str, life: Duration) -> Result<bool, Error> {
        self.redis.run(&RENEW, &[&self.redis.key("lease", key)], (token, millis(life))).await
    }

    /// A place in the queue of parcels. A Redis that cannot keep up goes without some.
    pub fn reserve(&self, value: &EncodedValue) -> Option<OwnedSemaphorePermit> {
        let bytes = u32::try_from(value.bytes().map_or(0, <[u8]>::len) + WRITE_OVERHEAD).ok()?;
        self.backlog.clone().try_acquire_many_owned(bytes).ok()
    }

    /// Stores a value and ends the lease of `token`, unless another holds it. False if nothing was stored.
    pub async fn put(&self, key: Key, token: Option<&str>, value: &EncodedValue) -> bool {
        if let Some(bytes) = value.bytes() {
            if bytes.len() <= MAX_SMALL {
                if let Some(_room) = BUDGET.try_reserve(bytes.len() * COPIES_IN_TRANSIT) {
                    return self.finish(key, token, bytes, value.life, Duration::ZERO).await;
                }
            } else if self.send_large(key, bytes, value.life).await {
                return self.finish(key, token, &pointer_to(bytes), value.life, Duration::ZERO).await;
            }
        }
        // The value that it was to replace is outdated, and those who wait must make their own.
        self.remove(key).await;
        if let Some(token) = token {
            self.release(key, token, OPEN_FOR).await;
        }
        false
    }

    /// Ends a lease with no value. The key is then open for as long as is given.
    pub async fn release(&self, key: Key, token: &str, open_for: Duration) {
        self.finish(key, Some(token), &[], Duration::ZERO, open_for).await;
    }

    /// A signpost lives as long as the last of its variants.
    pub async fn put_vary_index(&self, key: Key, directions: &[u8], life: Duration) {
        _ = self.bulk.run::<()>(&PUT_VARY_INDEX, &[&self.redis.key("vary", key)], (directions, millis(life))).await;
    }

    pub async fn vary_index(&self, key: Key) -> Option<Vec<u8>> {
        let (index, _): (Vec<u8>, i64) =
            self.bulk.run(&GET, &[&self.redis.key("vary", key)], MAX_SMALL - 1).await.ok()?;
        Some(index).filter(|index| !index.is_empty())
    }

    pub async fn remove(&self, key: Key) {
        let [value, large] = ["value", "large"].map(|kind| self.redis.key(kind, key));
        _ = self.bulk.query::<()>(&value, redis::cmd("DEL").arg(&value).arg(&large)).await;
    }

    /// One step through a set of the user's own, which lies outside the namespace. The cursor 0 begins and ends it.
    pub async fn scan(&self, set: &str, cursor: u64) -> Result<(u64, Vec<String>), Error> {
        self.bulk.query(set, redis::cmd("SSCAN").arg(set).arg(cursor).arg("COUNT").arg(2000)).await
    }

    /// Takes what a script has read, and follows it if it is a pointer. `None` if there is no room or time for it.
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

    async fn send_large(&self, key: Key, bytes: &[u8], life: Duration) -> bool {
        let Some(_admission) = self.admit_large(bytes.len()).await else { return false };
        let large = self.redis.key("large", key);
        let mut command = redis::Cmd::with_capacity(5, large.len() + bytes.len() + 32);
        command.arg("SET").arg(&large).arg(bytes).arg("PX").arg(millis(life));
        self.large.query::<()>(&large, &command).await.is_ok()
    }

    async fn admit_large(&self, length: usize) -> Option<(SemaphorePermit<'_>, Reservation)> {
        let turn = self.in_transit.acquire_many(u32::try_from(length).ok()?);
        let permit = pause_safe_timeout(self.redis.timeout(), turn).await?.ok()?;
        Some((permit, BUDGET.try_reserve(length * COPIES_IN_TRANSIT)?))
    }

    async fn finish(&self, key: Key, token: Option<&str>, bytes: &[u8], life: Duration, open_for: Duration) -> bool {
        let [value, lease] = ["value", "lease"].map(|kind| self.redis.key(kind, key));
        let token = token.unwrap_or_default();
        let arguments = (token, bytes, millis(life), open_for.as_millis() as u64);
        self.bulk.run(&FINISH, &[&value, &lease], arguments).await.unwrap_or(false)
    }
}
