//! Values that one instance makes for all. Under each key are the value, its lease and a signpost, and all expire.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::wire::{Reader, Writer};
use super::{Error, Redis, Script};
use crate::model::digest::Key;
use crate::model::time::Moment;

static CLAIM: Script = Script::new(include_str!("claim.lua"));
static FINISH: Script = Script::new(include_str!("finish.lua"));
static RENEW: Script = Script::new(
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('PEXPIRE', KEYS[1], ARGV[2]) end return 0",
);
static POST: Script =
    Script::new("return redis.call('SET', KEYS[1], ARGV[1], 'PX', math.max(ARGV[2], redis.call('PTTL', KEYS[1])))");

/// It covers the form of every kind of value.
const VERSION: u8 = 1;
const ID_LENGTH: usize = 8;
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// The bytes that may be on their way to Redis, and what each write counts for besides its value.
const BACKLOG: usize = 64 << 20;
const WRITE_OVERHEAD: usize = 4096;

#[derive(Clone)]
pub struct Shelf {
    redis: Redis,
    bulk: Redis,
    backlog: Arc<Semaphore>,
}

pub enum Claim {
    Value(Stored),
    /// The key has variants, and this is how they are told apart.
    Signpost(Vec<u8>),
    Won,
    /// With the holder's token.
    Held(String),
    /// The last holder had nothing to share, so nobody waits for anybody.
    Open,
}

/// A value as Redis gave it: an id, the version, its life, the contents and a checksum.
pub struct Stored {
    bytes: Vec<u8>,
    expires: Moment,
}

/// A value that is ready to be stored.
pub struct Parcel {
    bytes: Vec<u8>,
    life: Duration,
}

impl Parcel {
    /// `fill` is given the present, from which it must measure any moment that it writes.
    pub fn new(life: Duration, fill: impl FnOnce(&mut Writer, Moment)) -> Parcel {
        let life = Duration::from_millis(millis(life));
        let mut out = Writer(fastrand::u64(..).to_le_bytes().into());
        fill(out.byte(VERSION).duration(life), Moment::now());
        out.0.extend(checksum(&out.0));
        Parcel { bytes: out.0, life }
    }
}

impl Stored {
    /// It differs between any two values that are stored.
    pub fn id(&self) -> &[u8] {
        &self.bytes[..ID_LENGTH.min(self.bytes.len())]
    }

    /// The contents, and when they were written. `None` for junk or another version.
    pub fn open(&self) -> Option<(Reader<'_>, Moment)> {
        let (bytes, _) = self.bytes.split_last_chunk().filter(|(bytes, sum)| checksum(bytes) == **sum)?;
        let mut from = Reader(bytes.get(ID_LENGTH..)?);
        from.byte().filter(|version| *version == VERSION)?;
        let written = self.expires - from.duration()?;
        (written <= Moment::now()).then_some((from, written))
    }

    /// Counted from before the question, so that no transfer makes a value younger.
    fn new(bytes: Vec<u8>, asked: Moment, millis_left: i64) -> Stored {
        let expires = u64::try_from(millis_left).map_or(Moment::NEVER, |left| asked + Duration::from_millis(left));
        Stored { bytes, expires }
    }
}

impl Shelf {
    pub fn new(redis: &Redis) -> Shelf {
        Shelf { redis: redis.clone(), bulk: redis.bulk(), backlog: Arc::new(Semaphore::new(BACKLOG)) }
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
    ) -> Result<Claim, Error> {
        let [value, lease, signpost] = ["value", "lease", "vary"].map(|kind| self.redis.key(kind, key));
        let (asked, arguments) = (Moment::now(), (seen, follows, tokens, millis(life)));
        let (kind, bytes, left): (String, _, _) =
            self.bulk.run(&CLAIM, &[&value, &lease, &signpost], arguments).await?;
        Ok(match &*kind {
            "value" => Claim::Value(Stored::new(bytes, asked, left)),
            "signpost" => Claim::Signpost(bytes),
            "won" => Claim::Won,
            "held" => Claim::Held(String::from_utf8_lossy(&bytes).into_owned()),
            _ => Claim::Open,
        })
    }

    pub async fn get(&self, key: Key) -> Option<Stored> {
        static GET: Script = Script::new("return { redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1]) }");
        let asked = Moment::now();
        let (bytes, left): (Option<_>, _) = self.bulk.run(&GET, &[&self.redis.key("value", key)], 0).await.ok()?;
        Some(Stored::new(bytes?, asked, left))
    }

    /// False if the lease has been lost.
    pub async fn renew(&self, key: Key, token: &str, life: Duration) -> Result<bool, Error> {
        self.redis.run(&RENEW, &[&self.redis.key("lease", key)], (token, millis(life))).await
    }

    /// Leave to send a parcel. A Redis that cannot keep up goes without some.
    pub fn reserve(&self, parcel: &Parcel) -> Option<OwnedSemaphorePermit> {
        let bytes = u32::try_from(parcel.bytes.len() + WRITE_OVERHEAD).ok()?;
        self.backlog.clone().try_acquire_many_owned(bytes).ok()
    }

    /// Stores a value and ends the lease of `token`, unless another holds it. False if nothing was stored.
    pub async fn put(&self, key: Key, token: Option<&str>, parcel: &Parcel) -> bool {
        self.finish(key, token, &parcel.bytes, parcel.life, Duration::ZERO).await
    }

    /// Ends a lease with no value. The key is then open for as long as is given.
    pub async fn release(&self, key: Key, token: &str, open_for: Duration) {
        self.finish(key, Some(token), &[], Duration::ZERO, open_for).await;
    }

    /// A signpost lives as long as the last of its variants.
    pub async fn post(&self, key: Key, directions: &[u8], life: Duration) {
        _ = self.bulk.run::<()>(&POST, &[&self.redis.key("vary", key)], (directions, millis(life))).await;
    }

    pub async fn remove(&self, key: Key) {
        let value = self.redis.key("value", key);
        _ = self.bulk.query::<()>(&value, redis::cmd("DEL").arg(&value)).await;
    }

    /// One step through a set of the user's own, which lies outside the namespace. The cursor 0 begins and ends it.
    pub async fn scan(&self, set: &str, cursor: u64) -> Result<(u64, Vec<String>), Error> {
        self.bulk.query(set, redis::cmd("SSCAN").arg(set).arg(cursor).arg("COUNT").arg(2000)).await
    }

    async fn finish(&self, key: Key, token: Option<&str>, bytes: &[u8], life: Duration, open_for: Duration) -> bool {
        let [value, lease] = ["value", "lease"].map(|kind| self.redis.key(kind, key));
        let token = token.unwrap_or_default();
        let arguments = (token, bytes, millis(life), open_for.as_millis() as u64);
        self.bulk.run(&FINISH, &[&value, &lease], arguments).await.unwrap_or(false)
    }
}

fn millis(life: Duration) -> u64 {
    (life.min(LONGEST_LIFE).as_millis() as u64).max(1)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut sum = flate2::Crc::new();
    sum.update(bytes);
    sum.sum().to_le_bytes()
}

#[cfg(any(test, fuzzing))]
impl Parcel {
    /// As it would come back from Redis after `age`.
    pub fn aged(self, age: Duration) -> Stored {
        Stored::new(self.bytes, Moment::now(), (self.life - age).as_millis() as i64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_value_does_not_open(contents: Vec<u8>, at: usize, flip in 1..=255u8) {
            let mut stored = Parcel::new(LONGEST_LIFE, |out, _| _ = out.bytes(&contents)).aged(Duration::ZERO);
            prop_assert_eq!(stored.open().and_then(|(mut from, _)| from.bytes()), Some(&contents[..]));
            let at = at % stored.bytes.len();
            stored.bytes[at] ^= flip;
            prop_assert!(stored.open().is_none());
            stored.bytes.truncate(at);
            prop_assert!(stored.open().is_none());
        }
    }

    #[test]
    fn another_version_does_not_open() {
        let mut stored = Parcel::new(LONGEST_LIFE, |_, _| {}).aged(Duration::ZERO);
        stored.bytes.truncate(stored.bytes.len() - 4);
        stored.bytes[ID_LENGTH] = VERSION + 1;
        stored.bytes.extend(checksum(&stored.bytes));
        assert!(stored.open().is_none());
    }
}
