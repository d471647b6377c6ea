//! The `verify` budget. A flood names each id once while a real client retries, so retries have priority.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use super::refusals::Refusals;
use crate::admission::token_bucket::TokenBucket;
use crate::base::time::Moment;
use crate::config::Rate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckKind {
    First,
    Retry,
}

pub struct VerifyBudget {
    period: Duration,
    /// Every check that finds no row is charged here, but only a first request needs a token.
    all: TokenBucket,
    /// The same rate, for retries only. Since retries are also charged to `all`, they displace first requests.
    retries: TokenBucket,
    refusals: Refusals,
    /// A `Moment`, updated at most twice a period so that a flood seldom writes it.
    last_refusal: AtomicI64,
}

impl VerifyBudget {
    pub fn new(rate: Rate) -> VerifyBudget {
        VerifyBudget {
            period: rate.per,
            all: TokenBucket::new(rate),
            retries: TokenBucket::new(rate),
            refusals: Refusals::default(),
            last_refusal: AtomicI64::new(Moment::LONG_AGO.0),
        }
    }

    /// `None` if the budget has no room to check this suspect.
    pub fn claim(&self, suspect: u64, now: Moment) -> Option<CheckKind> {
        if self.refusals.contains(suspect) && self.retries.has_room(now) {
            return Some(CheckKind::Retry);
        }
        self.all.has_room(now).then_some(CheckKind::First)
    }

    pub fn spend(&self, claim: CheckKind, now: Moment) {
        self.all.spend(now);
        if claim == CheckKind::Retry {
            self.retries.spend(now);
        }
    }

    pub fn refuse(&self, suspect: u64, now: Moment) {
        let quiet = now.since(Moment(self.last_refusal.load(Ordering::Relaxed)));
        if quiet > self.period * 2 {
            // A flood is starting and has already used one full burst, so its retries get no second one.
            self.retries.drain(now);
        }
        if quiet > self.period / 2 {
            self.last_refusal.store(now.0, Ordering::Relaxed);
        }
        self.refusals.insert(suspect);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000;

    /// Whether the suspect was checked.
    fn ask(verify_budget: &VerifyBudget, suspect: u64, exists: bool, micros: i64) -> bool {
        let claim = verify_budget.claim(suspect, Moment(micros));
        match claim {
            Some(_) if exists => {}
            Some(claim) => verify_budget.spend(claim, Moment(micros)),
            None => verify_budget.refuse(suspect, Moment(micros)),
        }
        claim.is_some()
    }

    fn ten_a_second() -> VerifyBudget {
        VerifyBudget::new(Rate { count: 10, per: Duration::from_secs(1) })
    }

    #[test]
    fn a_real_row_is_found_by_its_second_retry_among_150_000_new_ids_a_second() {
        let verify_budget = ten_a_second();
        let mut missing: Vec<u64> = (1..=200).map(|row| u64::MAX - row).collect();
        let mut checks = 0;
        for number in 0..=601_000 {
            let now = number * SECOND / 150_000;
            checks += usize::from(ask(&verify_budget, number as u64, false, now));
            if number % 300_000 == 1000 {
                missing.retain(|row| !ask(&verify_budget, *row, true, now));
            }
        }
        assert_eq!(missing, [0u64; 0]);
        assert!((45..=55).contains(&checks), "{checks} checks in four seconds");
    }

    #[test]
    fn a_flood_that_names_each_id_twice_gets_no_more_checks() {
        for lag in [0, 1500] {
            let verify_budget = ten_a_second();
            let asks = (0..20_000).flat_map(|number| [(number + lag, number), (number, number)]);
            let checks = asks.filter(|(id, millis)| ask(&verify_budget, *id as u64, false, millis * 1000)).count();
            assert!((200..=220).contains(&checks), "{checks} checks in twenty seconds");
        }
    }
}
