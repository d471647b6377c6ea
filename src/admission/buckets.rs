//! The token buckets of every rate limit, in one bounded table.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use quick_cache::sync::Cache;

use super::token_bucket::TokenBucket;
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;
use crate::config::Rate;
use crate::fleet::redis::Redis;

/// An evicted bucket starts full again. The cache keeps buckets that are in use through a flood of new keys.
const MAX_BUCKETS: usize = 100_000;
const COUNT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Buckets {
    local: Cache<Key, Arc<TokenBucket>>,
    redis: Option<Redis>,
    /// Until when each bucket in Redis is known to be empty, so that a flood does not reach Redis either.
    empty: Cache<Key, Moment>,
    instances: AtomicU32,
}

impl Buckets {
    pub fn new(redis: Option<Redis>) -> Buckets {
        Buckets { local: Cache::new(MAX_BUCKETS), redis, empty: Cache::new(MAX_BUCKETS), instances: AtomicU32::new(1) }
    }

    /// The error is the time until the bucket has a token again.
    pub fn take(&self, bucket: Key, rate: Rate, now: Moment) -> Result<(), Duration> {
        let Ok(budget) =
            self.local.get_or_insert_with(&bucket, || Ok::<_, Infallible>(Arc::new(TokenBucket::new(rate))));
        budget.try_spend(now)
    }

    /// While Redis is out of reach, each instance has an equal share of the rate.
    pub async fn take_for_fleet(&self, bucket: Key, rate: Rate) -> Result<(), Duration> {
        let now = Moment::now();
        let Some(redis) = &self.redis else { return self.take(bucket, rate, now) };
        if let Some(until) = self.empty.get(&bucket).filter(|until| now < *until) {
            return Err(until.since(now));
        }
        match redis.take_token(bucket, rate).await {
            Ok(Duration::ZERO) => Ok(()),
            Ok(wait) => {
                self.empty.insert(bucket, now + wait);
                Err(wait)
            }
            Err(_) => {
                let instances = self.instances();
                let bucket = Digest::default().part(bucket.0).part(instances.to_le_bytes()).finish();
                self.take(bucket, share(rate, instances), Moment::now())
            }
        }
    }

    pub fn instances(&self) -> u32 {
        self.instances.load(Relaxed)
    }

    /// Counts the fleet's instances whenever `is_needed`, so that the count is known when Redis becomes unreachable.
    pub async fn keep_count(&self, is_needed: impl Fn() -> bool) {
        let Some(redis) = &self.redis else { return };
        let this = fastrand::u64(..);
        loop {
            if is_needed()
                && let Ok(count) = redis.count_instances(this).await
            {
                self.instances.store(count.max(1), Relaxed);
            }
            tokio::time::sleep(COUNT_INTERVAL).await;
        }
    }
}

/// A bucket holds at least one token, so a small rate is shared by stretching its period.
fn share(rate: Rate, instances: u32) -> Rate {
    let count = rate.count.div_ceil(instances);
    let stretch = (f64::from(count) * f64::from(instances) / f64::from(rate.count.max(1))).max(1.0);
    Rate { count, per: rate.per.mul_f64(stretch) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_add_up_to_the_rate() {
        let shared = |count, instances| share(Rate { count, per: Duration::from_secs(1) }, instances);
        let shares = [shared(100, 1), shared(100, 3), shared(2, 50), shared(0, 3)];
        assert_eq!(
            shares.map(|rate| (rate.count, rate.per.as_millis())),
            [(100, 1000), (34, 1020), (1, 25_000), (0, 1000)]
        );
    }

    #[test]
    fn a_flood_of_keys_neither_grows_the_table_nor_refills_a_busy_bucket() {
        let (buckets, rate) = (Buckets::new(None), Rate { count: 1, per: Duration::from_secs(60) });
        let take = |number: usize| buckets.take(Key((number as u128).to_le_bytes()), rate, Moment(0));
        assert_eq!(take(0), Ok(()));
        for number in 1..MAX_BUCKETS * 3 / 2 {
            assert_eq!(take(number), Ok(()));
            assert!(number % 1000 != 0 || take(0) == Err(rate.per));
        }
        assert!(buckets.local.len() <= MAX_BUCKETS + MAX_BUCKETS / 100);
    }
}
