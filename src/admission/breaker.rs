//! A circuit breaker that counts failing URLs, not failures, so that a few broken rows cannot cut off the rest.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::time::Moment;

/// Each newly failing URL adds one to the score, and each success takes one off.
const OPENING_SCORE: u32 = 32;
/// After this many newly failing URLs in a row, a 500 from a URL that never worked counts as a failure too.
const CONVINCING_STREAK: u32 = 4;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// URLs that have already probed have a schedule of their own, so that busy URLs cannot keep others from probing.
const REPEAT_INTERVAL: Duration = Duration::from_millis(500);
const REPEAT_REST: Duration = Duration::from_secs(4);
const PROBES_REMEMBERED: usize = 64;
const WORDS: usize = 32;

#[derive(Default)]
pub struct Breaker {
    open: AtomicBool,
    score: AtomicU32,
    /// Newly failing URLs since the last success.
    streak: AtomicU32,
    /// A bit for each URL whose last fetch failed. URLs that share one count once.
    failing: [AtomicU64; WORDS],
    /// 32-bit hashes of URLs that have worked. A new one overwrites an older one in the same slot.
    worked: Box<[[AtomicU32; WORDS]; WORDS]>,
    /// `Some` while the breaker is open.
    probes: Mutex<Option<Probes>>,
}

struct Probes {
    next: Moment,
    next_repeat: Moment,
    made: VecDeque<(u64, Moment)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerPass {
    Closed,
    /// A trial request through an open breaker. Its success closes the breaker.
    Probe,
}

/// `url` is a hash of the request's target.
impl Breaker {
    pub fn is_open(&self) -> bool {
        self.open.load(Relaxed)
    }

    /// What `admit` would say, without using up a probe.
    pub fn would_admit(&self, url: u64, now: Moment) -> bool {
        !self.is_open() || self.probes.lock().as_ref().is_none_or(|probes| probes.may_probe(url, now))
    }

    pub fn admit(&self, url: u64, now: Moment) -> Option<BreakerPass> {
        if !self.is_open() {
            return Some(BreakerPass::Closed);
        }
        match &mut *self.probes.lock() {
            Some(probes) => probes.try_probe(url, now).then_some(BreakerPass::Probe),
            None => Some(BreakerPass::Closed),
        }
    }

    /// Whether a 500 from this URL counts against the route. A junk URL could cause one too.
    pub fn believes_an_error_of(&self, url: u64) -> bool {
        let (place, mark) = self.mark(url);
        place.load(Relaxed) == mark || self.streak.load(Relaxed) >= CONVINCING_STREAK
    }

    /// Returns true if this success closed the breaker.
    pub fn succeeded(&self, url: u64, pass: BreakerPass) -> bool {
        let (place, mark) = self.mark(url);
        place.store(mark, Relaxed);
        self.streak.store(0, Relaxed);
        let (word, bit) = self.bit(url);
        if word.load(Relaxed) & bit != 0 {
            word.fetch_and(!bit, Relaxed);
        }
        _ = self.score.try_update(Relaxed, Relaxed, |score| score.checked_sub(1));
        if pass == BreakerPass::Closed {
            return false;
        }
        let mut probes = self.probes.lock();
        self.failing.iter().for_each(|word| word.store(0, Relaxed));
        self.score.store(0, Relaxed);
        self.open.store(false, Relaxed);
        probes.take().is_some()
    }

    /// Returns true if this failure opened the breaker.
    pub fn failed(&self, url: u64, now: Moment) -> bool {
        let (word, bit) = self.bit(url);
        let is_newly_failing = !self.is_open() && word.fetch_or(bit, Relaxed) & bit == 0;
        self.streak.fetch_add(is_newly_failing.into(), Relaxed);
        if !is_newly_failing || self.score.fetch_add(1, Relaxed) + 1 < OPENING_SCORE {
            return false;
        }
        let mut probes = self.probes.lock();
        probes.get_or_insert(Probes { next: now + PROBE_INTERVAL, next_repeat: now, made: VecDeque::new() });
        !self.open.swap(true, Relaxed)
    }

    fn mark(&self, url: u64) -> (&AtomicU32, u32) {
        let marks = self.worked.as_flattened();
        (&marks[url as usize % marks.len()], (url >> 32) as u32 | 1)
    }

    fn bit(&self, url: u64) -> (&AtomicU64, u64) {
        (&self.failing[(url / 64) as usize % WORDS], 1 << (url % 64))
    }
}

impl Probes {
    fn may_probe(&self, url: u64, now: Moment) -> bool {
        match self.made.iter().find(|(made, _)| *made == url) {
            Some((_, when)) => now >= self.next_repeat.max(*when + REPEAT_REST),
            None => now >= self.next,
        }
    }

    /// Probes are scheduled by the clock, so one that hangs delays no other.
    fn try_probe(&mut self, url: u64, now: Moment) -> bool {
        if !self.may_probe(url, now) {
            return false;
        }
        match self.made.iter().position(|(made, _)| *made == url).and_then(|index| self.made.remove(index)) {
            Some(_) => self.next_repeat = now + REPEAT_INTERVAL,
            None => self.next = now + PROBE_INTERVAL,
        }
        self.made.push_front((url, now));
        self.made.truncate(PROBES_REMEMBERED);
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn at(millis: u64) -> Moment {
        Moment(0) + Duration::from_millis(millis)
    }

    /// Whether the request went to the upstream.
    fn ask(breaker: &Breaker, url: u64, works: bool, now: Moment) -> bool {
        let pass = breaker.admit(url, now);
        match pass {
            Some(pass) if works => breaker.succeeded(url, pass),
            Some(_) => breaker.failed(url, now),
            None => false,
        };
        pass.is_some()
    }

    fn opened() -> Breaker {
        let breaker = Breaker::default();
        assert_eq!((1000..2000).filter(|url| ask(&breaker, *url, false, at(0))).count(), 32);
        breaker
    }

    #[test]
    fn a_minute_of_outage_costs_one_probe_a_second() {
        let breaker = opened();
        assert_eq!((0..60_000).filter(|millis| ask(&breaker, *millis, false, at(*millis))).count(), 59);
        assert!(ask(&breaker, 7, true, at(60_000)) && !breaker.is_open());
        assert_eq!((1000..2000).filter(|url| ask(&breaker, *url, false, at(60_000))).count(), 32);
    }

    #[test]
    fn it_takes_no_stranger_for_a_url_that_has_worked() {
        let (breaker, mut random) = (Breaker::default(), fastrand::Rng::with_seed(1));
        for _ in 0..10_000 {
            let (real, junk) = (random.u64(..), random.u64(..));
            breaker.succeeded(real, BreakerPass::Closed);
            assert!(breaker.believes_an_error_of(real) && !breaker.believes_an_error_of(junk));
        }
    }

    #[test]
    fn it_believes_strangers_only_while_nothing_works() {
        let (breaker, junk) = (Breaker::default(), 99);
        (0..3).cycle().take(30).for_each(|url| _ = ask(&breaker, url, false, at(0)));
        assert!(!breaker.believes_an_error_of(junk));
        ask(&breaker, 3, false, at(0));
        assert!(breaker.believes_an_error_of(junk));
        ask(&breaker, 4, true, at(0));
        assert!(!breaker.believes_an_error_of(junk));
    }

    #[test]
    fn only_a_probe_closes_it() {
        let breaker = opened();
        assert!(!breaker.succeeded(1, BreakerPass::Closed) && breaker.is_open());
    }

    #[test]
    fn it_opens_on_a_majority_of_failures_and_not_on_a_minority() {
        let opens = |percent: u8| {
            let (breaker, mut random) = (Breaker::default(), fastrand::Rng::with_seed(1));
            (0..20_000).any(|_| !ask(&breaker, random.u64(..), random.u8(..100) >= percent, at(0)))
        };
        assert_eq!([10, 35, 60, 90].map(opens), [false, false, true, true]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_few_broken_urls_never_open_it(broken in prop::collection::vec(any::<u64>(), 1..32)) {
            let breaker = Breaker::default();
            prop_assert!(broken.iter().cycle().take(1000).all(|url| ask(&breaker, *url, false, at(0))));
        }

        #[test]
        fn busy_broken_urls_do_not_keep_it_open(broken in 1..4u64, back in 0..12_000u64) {
            let (breaker, rare) = (opened(), 99);
            for millis in (0..back + 5000).step_by(10) {
                (0..broken).for_each(|url| _ = ask(&breaker, url, false, at(millis)));
                if millis % 250 == 0 {
                    ask(&breaker, rare, millis >= back, at(millis));
                }
            }
            prop_assert!(!breaker.is_open());
        }
    }
}
