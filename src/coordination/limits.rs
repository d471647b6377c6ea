//! The token buckets of every rate limit, in one bounded table.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;

use crate::config::Rate;
use crate::model::digest::Key;
use crate::model::time::Moment;
use crate::policy::budget::Budget;

/// A bucket that is forgotten starts full again. Those in use outlast a flood of new keys.
const MAX_BUCKETS: usize = 100_000;

pub struct Buckets(Cache<Key, Arc<Budget>>);

impl Default for Buckets {
    fn default() -> Buckets {
        Buckets(Cache::new(MAX_BUCKETS))
    }
}

impl Buckets {
    /// The error is the time until the bucket has a token again.
    pub fn take(&self, bucket: Key, rate: Rate, now: Moment) -> Result<(), Duration> {
        let Ok(budget) = self.0.get_or_insert_with(&bucket, || Ok::<_, Infallible>(Arc::new(Budget::new(rate))));
        budget.try_spend(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_keys_neither_grows_the_table_nor_refills_a_busy_bucket() {
        let (buckets, rate) = (Buckets::default(), Rate { count: 1, per: Duration::from_secs(60) });
        let take = |number: usize| buckets.take(Key((number as u128).to_le_bytes()), rate, Moment(0));
        assert_eq!(take(0), Ok(()));
        for number in 1..MAX_BUCKETS * 3 / 2 {
            assert_eq!(take(number), Ok(()));
            assert!(number % 1000 != 0 || take(0) == Err(rate.per));
        }
        assert!(buckets.0.len() <= MAX_BUCKETS + MAX_BUCKETS / 100);
    }
}
