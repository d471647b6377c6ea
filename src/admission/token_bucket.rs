//! A token bucket that holds one period of its rate. It may be overdrawn, and is then repaid from later seconds.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use crate::base::time::Moment;
use crate::config::Rate;

pub struct TokenBucket {
    per: Duration,
    /// The time that pays for one use. `None`: the rate is zero.
    cost: Option<Duration>,
    /// The `Moment` at which every use so far is paid for.
    paid: AtomicI64,
}

impl TokenBucket {
    pub fn new(rate: Rate) -> TokenBucket {
        TokenBucket { per: rate.per, cost: rate.per.checked_div(rate.count), paid: AtomicI64::new(Moment::LONG_AGO.0) }
    }

    pub fn has_room(&self, now: Moment) -> bool {
        self.cost.is_some_and(|cost| Moment(self.paid.load(Ordering::Relaxed)) + cost <= now + self.per)
    }

    /// Never overdraws. The error is the time until there is room.
    pub fn try_spend(&self, now: Moment) -> Result<(), Duration> {
        let cost = self.cost.ok_or(self.per)?;
        let after = |paid| Moment(paid).max(now) + cost;
        let spend = |paid| (after(paid) <= now + self.per).then_some(after(paid).0);
        let spent = self.paid.try_update(Ordering::Relaxed, Ordering::Relaxed, spend);
        spent.map(drop).map_err(|paid| after(paid).since(now + self.per))
    }

    /// Gives up what has been saved. A debt stays.
    pub fn drain(&self, now: Moment) {
        self.paid.fetch_max((now + self.per).0, Ordering::Relaxed);
    }

    pub fn spend(&self, now: Moment) {
        let cost = self.cost.unwrap_or_default();
        self.paid.update(Ordering::Relaxed, Ordering::Relaxed, |paid| (Moment(paid).max(now) + cost).0);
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
