//! What has happened on each route. Every thread counts in memory of its own, and a reader adds them up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;
use parking_lot::RwLock;
use thread_local::ThreadLocal;

use crate::auth::login::CheckResult;
use crate::cache::outcome::{Class, Reason};

#[rustfmt::skip]
pub const BOUNDS_MICROS: [u64; 13] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 10_000_000, 30_000_000,
];
/// Classes of status. `error` is a call that got no response.
pub const CODES: [&str; 6] = ["error", "1xx", "2xx", "3xx", "4xx", "5xx"];
/// Whose request a shadow copy was compared with: the caller who fetched it, or another.
pub const CALLERS: [&str; 2] = ["same", "other"];
/// What came of comparing the answers of two callers in one group.
pub const TRIALS: [&str; 2] = ["same", "different"];
/// Reloads may bring ever new patterns. Those past this many share one label.
const MAX_ROUTES: usize = 20_000;
pub const NO_ROUTE: &str = "(no route)";

/// By label, and never dropped, so that counts outlast a reload.
static COUNTERS: RwLock<BTreeMap<&'static str, &'static RouteCounters>> = RwLock::new(BTreeMap::new());

pub struct RouteCounters {
    pub route: &'static str,
    /// It serves many endpoints, so its requests are also counted by the shape of their paths.
    pub has_shapes: bool,
    counts: ThreadCounts,
}

#[derive(Default)]
pub struct ThreadCounts(ThreadLocal<Box<Counts<Counter>>>);

/// Aligned so that no two threads share a cache line, or a pair that is prefetched together.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Counts<T> {
    pub responses: [T; CODES.len()],
    pub requests: [T; Class::ALL.len()],
    pub not_stored: [T; Reason::ALL.len()],
    pub waits: Histogram<T>,
    pub upstream_calls: [T; CODES.len()],
    pub upstream_waits: Histogram<T>,
    pub shadow: [T; Class::ALL.len()],
    pub compared: [T; CALLERS.len()],
    pub differed: [T; CALLERS.len()],
    pub checks: [T; CheckResult::ALL.len()],
    pub trials: [T; TRIALS.len()],
}

#[derive(Default)]
pub struct Histogram<T> {
    pub buckets: [T; BOUNDS_MICROS.len() + 1],
    pub micros: T,
}

/// Only its own thread writes it, so adding needs no locked instruction.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

impl RouteCounters {
    pub fn of(route: &str) -> &'static RouteCounters {
        if let Some(counters) = COUNTERS.read().get(route) {
            return counters;
        }
        let mut all = COUNTERS.write();
        let route = if all.len() < MAX_ROUTES { route } else { "(other routes)" };
        if !all.contains_key(route) {
            let route = String::leak(route.to_owned());
            let has_shapes = route == NO_ROUTE || route.contains("{*");
            let counters = RouteCounters { route, has_shapes, counts: ThreadCounts::default() };
            all.insert(route, Box::leak(Box::new(counters)));
        }
        all[route]
    }

    /// Those that have counted anything, by label.
    pub fn used() -> Vec<&'static RouteCounters> {
        COUNTERS.read().values().copied().filter(|counters| counters.counts.is_used()).collect()
    }

    /// This thread's counters. They must not be held across an `await`.
    #[inline]
    pub fn mine(&self) -> &Counts<Counter> {
        self.counts.mine()
    }

    pub fn sum(&self) -> Counts<u64> {
        self.counts.sum()
    }
}

impl ThreadCounts {
    #[inline]
    pub fn mine(&self) -> &Counts<Counter> {
        self.0.get_or_default()
    }

    pub fn is_used(&self) -> bool {
        self.0.iter().next().is_some()
    }

    pub fn sum(&self) -> Counts<u64> {
        let mut sum = Counts::default();
        for counts in self.0.iter() {
            sum.merge(counts, |counter| counter.0.load(Relaxed));
        }
        sum
    }
}

#[inline]
pub fn code(status: Option<StatusCode>) -> usize {
    status.map_or(0, |status| usize::from(status.as_u16() / 100).min(CODES.len() - 1))
}

impl Histogram<Counter> {
    pub fn observe(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.buckets[BOUNDS_MICROS.partition_point(|bound| *bound < micros)].add(1);
        self.micros.add(micros);
    }
}

impl Counts<u64> {
    pub fn merge<T>(&mut self, other: &Counts<T>, read: impl Fn(&T) -> u64) {
        let add = |sums: &mut [u64], more: &[T]| sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += read(more));
        add(&mut self.responses, &other.responses);
        add(&mut self.requests, &other.requests);
        add(&mut self.not_stored, &other.not_stored);
        add(&mut self.upstream_calls, &other.upstream_calls);
        add(&mut self.shadow, &other.shadow);
        add(&mut self.compared, &other.compared);
        add(&mut self.differed, &other.differed);
        add(&mut self.checks, &other.checks);
        add(&mut self.trials, &other.trials);
        for (sum, more) in [(&mut self.waits, &other.waits), (&mut self.upstream_waits, &other.upstream_waits)] {
            add(&mut sum.buckets, &more.buckets);
            sum.micros += read(&more.micros);
        }
    }

    pub fn total(&self) -> u64 {
        self.requests.iter().sum()
    }

    pub fn saved(&self) -> u64 {
        among(&self.requests, Class::saves_a_call)
    }
}

/// Of the reads that the cache looked up, the share that it held an answer for. `None` before the first.
pub fn hit_ratio(counts: &[u64; Class::ALL.len()]) -> Option<f64> {
    let lookups = among(counts, Class::is_lookup);
    (lookups > 0).then(|| among(counts, Class::is_hit) as f64 / lookups as f64)
}

fn among(counts: &[u64; Class::ALL.len()], counts_in: fn(Class) -> bool) -> u64 {
    Class::ALL.into_iter().filter(|class| counts_in(*class)).map(|class| counts[class as usize]).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_count_is_lost_between_threads() {
        let count =
            || (0..50_000).for_each(|_| RouteCounters::of("/counters").mine().requests[Class::Hit as usize].add(1));
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(count))));
        let sum = RouteCounters::of("/counters").sum();
        assert_eq!((sum.total(), hit_ratio(&sum.requests)), (200_000, Some(1.0)));
    }

    #[test]
    fn a_bound_belongs_to_its_bucket() {
        let histogram = Histogram::<Counter>::default();
        [1_000, 1_001, 99_000_000].into_iter().for_each(|micros| histogram.observe(Duration::from_micros(micros)));
        let buckets = histogram.buckets.map(|counter| counter.0.into_inner());
        assert_eq!((buckets[0], buckets[1], buckets[BOUNDS_MICROS.len()]), (1, 1, 1));
    }
}
