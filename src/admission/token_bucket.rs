//! A token bucket that holds one period's tokens. It can be overdrawn, and then refills from below zero.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use crate::base::time::Moment;
use crate::config::Rate;

pub struct TokenBucket {
    per: Duration,
    /// The time in which one token is earned. `None` if the rate is zero.
    cost: Option<Duration>,
    /// The `Moment` at which the bucket is full again.
    full_at: AtomicI64,
}

impl TokenBucket {
    pub fn new(rate: Rate) -> TokenBucket {
        TokenBucket {
            per: rate.per,
            cost: rate.per.checked_div(rate.count),
            full_at: AtomicI64::new(Moment::LONG_AGO.0),
        }
    }

    pub fn has_room(&self, now: Moment) -> bool {
        self.cost.is_some_and(|cost| Moment(self.full_at.load(Ordering::Relaxed)) + cost <= now + self.per)
    }

    /// Takes a token without overdrawing. The error is the time until there is one.
    pub fn try_spend(&self, now: Moment) -> Result<(), Duration> {
        let cost = self.cost.ok_or(self.per)?;
        let after = |full_at| Moment(full_at).max(now) + cost;
        let spend = |full_at| (after(full_at) <= now + self.per).then_some(after(full_at).0);
        let spent = self.full_at.try_update(Ordering::Relaxed, Ordering::Relaxed, spend);
        spent.map(drop).map_err(|full_at| after(full_at).since(now + self.per))
    }

    /// Empties the bucket. An overdraft stays.
    pub fn drain(&self, now: Moment) {
        self.full_at.fetch_max((now + self.per).0, Ordering::Relaxed);
    }

    pub fn spend(&self, now: Moment) {
        let cost = self.cost.unwrap_or_default();
        self.full_at.update(Ordering::Relaxed, Ordering::Relaxed, |full_at| (Moment(full_at).max(now) + cost).0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn at(millis: i64) -> Moment {
        Moment(millis * 1000)
    }

    fn per_second(count: u32) -> TokenBucket {
        TokenBucket::new(Rate { count, per: Duration::from_secs(1) })
    }

    #[test]
    fn an_overdraft_is_repaid_from_later_seconds() {
        let budget = per_second(10);
        (0..32).for_each(|_| budget.spend(at(0)));
        assert!(!budget.has_room(at(2299)));
        assert!(budget.has_room(at(2300)));
    }

    #[test]
    fn a_quiet_hour_saves_up_one_second_only() {
        let (budget, now) = (per_second(10), at(3_600_000));
        budget.spend(at(0));
        assert_eq!((0..100).take_while(|_| budget.has_room(now)).map(|_| budget.spend(now)).count(), 10);
    }

    #[test]
    fn a_rate_of_zero_never_has_room() {
        assert!(!per_second(0).has_room(at(5000)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn traffic_within_the_rate_always_has_room(count in 1..50u32, gaps in prop::collection::vec(0..200i64, 1..200)) {
            let (budget, mut now, mut spent) = (per_second(count), 0, Vec::new());
            for gap in gaps {
                now += gap;
                if spent.iter().filter(|&&then| then > now - 1000).count() < count as usize {
                    prop_assert!(budget.has_room(at(now)));
                    budget.spend(at(now));
                    spent.push(now);
                }
            }
        }
    }
}
