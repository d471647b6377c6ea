//! Finds the keys with the most hits, from a sample, in a fixed number of counters (the Space-Saving algorithm).

use std::cell::Cell;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::entry::{Entry, Lifetime};
use crate::base::time::Moment;
use crate::message::target::without_session;

/// Each thread samples one hit in this interval, weighted by the hits since. Other hits touch no shared memory.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// The most hits that one sample stands for, so that a burst does not make the key that follows it hot.
const MAX_WEIGHT: u64 = 1000;
const COUNTERS: usize = 256;
const HALF_LIFE: Duration = Duration::from_secs(10);
/// A key with this many samples is refreshed ahead of expiry.
const HOT: u64 = 32;
/// A key with this many samples is listed by the admin API.
const WARM: u64 = 4;
const SHORTEST_LEAD: Duration = Duration::from_millis(200);
const LISTED: usize = 20;
const MAX_PATH: usize = 200;

#[derive(Default)]
pub struct HotKeys(Mutex<CounterTable>);

#[derive(Default)]
struct CounterTable {
    /// Kept apart from the counters, so that a search reads little memory.
    keys: Vec<u64>,
    counters: Vec<KeyCounter>,
    /// The number of half-lives that the counts have been through.
    age: u64,
}

struct KeyCounter {
    /// The samples, plus the rank inherited from the key that this one evicted.
    rank: u64,
    samples: u64,
    hits: u64,
    path: String,
    schedule: Schedule,
}

#[derive(Debug, Serialize)]
pub struct HotKey {
    /// The path without its query, which may hold secrets.
    pub path: String,
    /// Recent hits: the count halves every ten seconds.
    pub hits: u64,
    pub refreshed_ahead: bool,
}

/// Decides when a key is refreshed ahead of its expiry.
#[derive(Default)]
pub struct Schedule {
    /// The expiry of its present entry, and the time for the refresh.
    plan: Option<(Moment, Moment)>,
    /// The last expiry that a refresh was started for.
    refreshed_for: Option<Moment>,
}

impl Schedule {
    /// When to refresh. The lead is a share of the jittered lifetime, so entries that were filled together stay spread
    /// out. An unsettled entry is not refreshed early.
    pub fn time(&mut self, lifetime: &Lifetime, now: Moment) -> Moment {
        let (expiry, left) = (lifetime.fresh_until, lifetime.fresh_until.since(now));
        let lead = if lifetime.unsettled { Duration::ZERO } else { (left / 10).max(SHORTEST_LEAD.min(left / 4)) };
        let (_, time) = self.plan.filter(|(planned, _)| *planned == expiry).unwrap_or((expiry, expiry - lead));
        self.plan = Some((expiry, time));
        // Refresh early only once for each expiry: an upstream that is itself a cache would keep sending the same old
        // copy.
        self.refreshed_for.map_or(time, |refreshed_for| time.max(refreshed_for).min(expiry))
    }

    /// Whether the refresh is due. If so, the caller must start it.
    pub fn begins(&mut self, lifetime: &Lifetime, now: Moment) -> bool {
        let is_due = now >= self.time(lifetime, now);
        if is_due {
            self.refreshed_for = Some(lifetime.fresh_until);
        }
        is_due
    }
}

impl HotKeys {
    /// Counts a hit. True if the entry is hot, and should be refreshed now.
    #[inline]
    pub fn hit(&self, entry: &Entry, path: &str, now: Moment) -> bool {
        thread_local!(static SAMPLER: Cell<(Moment, u64)> = const { Cell::new((Moment::LONG_AGO, 0)) });
        let (next, skipped) = SAMPLER.get();
        if now < next {
            SAMPLER.set((next, skipped + 1));
            return false;
        }
        SAMPLER.set((now + SAMPLE_INTERVAL, 0));
        let weight = MAX_WEIGHT.min(skipped + 1);
        self.0.try_lock().is_some_and(|mut table| table.count(entry.key.short(), path, weight, &entry.lifetime, now))
    }

    /// Keys that differ only in their query or their headers are listed as one path.
    pub fn hottest(&self, now: Moment) -> Vec<HotKey> {
        let mut table = self.0.lock();
        table.decay(now);
        let mut counters: Vec<_> = table.counters.iter().collect();
        counters.sort_by_key(|counter| &counter.path);
        let paths = counters.chunk_by(|a, b| a.path == b.path);
        let warm = paths.filter(|keys| keys.iter().map(|key| key.samples).sum::<u64>() >= WARM);
        let listed = |keys: &[&KeyCounter]| HotKey {
            path: keys[0].path.clone(),
            hits: keys.iter().map(|key| key.hits).sum(),
            refreshed_ahead: keys.iter().any(|key| key.samples >= HOT),
        };
        let mut hottest: Vec<HotKey> = warm.map(listed).collect();
        hottest.sort_by_key(|key| std::cmp::Reverse(key.hits));
        hottest.truncate(LISTED);
        hottest
    }
}

impl CounterTable {
    fn count(&mut self, key: u64, path: &str, weight: u64, lifetime: &Lifetime, now: Moment) -> bool {
        self.decay(now);
        let index = self.keys.iter().position(|held| *held == key).unwrap_or_else(|| self.admit(key, path));
        let counter = &mut self.counters[index];
        counter.rank += 1;
        counter.samples += 1;
        counter.hits += weight;
        counter.schedule.time(lifetime, now);
        counter.samples >= HOT && counter.schedule.begins(lifetime, now)
    }

    fn admit(&mut self, key: u64, path: &str) -> usize {
        let path = without_session(&path[..path.floor_char_boundary(MAX_PATH)]).to_owned();
        let counter = KeyCounter { rank: 0, samples: 0, hits: 0, path, schedule: Schedule::default() };
        let least = self.counters.iter().enumerate().min_by_key(|(_, counter)| counter.rank);
        match least.filter(|_| self.keys.len() == COUNTERS) {
            Some((index, least)) => {
                (self.keys[index], self.counters[index]) = (key, KeyCounter { rank: least.rank, ..counter });
                index
            }
            None => {
                self.keys.push(key);
                self.counters.push(counter);
                self.keys.len() - 1
            }
        }
    }

    fn decay(&mut self, now: Moment) {
        let age = self.age.max(now.since(Moment(0)).as_secs() / HALF_LIFE.as_secs());
        let halvings = (age - std::mem::replace(&mut self.age, age)).min(63);
        if halvings > 0 {
            for KeyCounter { rank, samples, hits, .. } in &mut self.counters {
                [rank, samples, hits].into_iter().for_each(|count| *count >>= halvings);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: i64) -> Moment {
        Moment(millis * 1000)
    }

    fn lifetime(seconds: i64) -> Lifetime {
        Lifetime { fresh_until: at(seconds * 1000), ..Lifetime::spent(at(0)) }
    }

    #[test]
    fn a_hot_key_stands_out_from_a_scan_and_then_cools() {
        let hot = HotKeys::default();
        for number in 1..20_000 {
            let (key, path) = if number % 50 == 0 { (0, "/hot;jsessionid=1") } else { (number, "/cold") };
            hot.0.lock().count(key, path, 1, &lifetime(60), at(0));
        }
        let listed = hot.hottest(at(0));
        assert!(matches!(&listed[0], HotKey { path, hits: 399, refreshed_ahead: true } if path == "/hot"));
        assert!(listed[1..].iter().all(|key| !key.refreshed_ahead));
        assert_eq!(hot.0.lock().counters.len(), COUNTERS);
        assert!(hot.hottest(at(100_000)).is_empty());
    }

    #[test]
    fn a_hot_key_is_due_once_near_its_expiry_unless_a_write_cut_its_life() {
        let due = |lifetime: Lifetime, step| {
            let mut table = CounterTable::default();
            (0..5000).step_by(step).filter(|millis| table.count(1, "/", 1, &lifetime, at(*millis))).collect::<Vec<_>>()
        };
        assert_eq!(due(lifetime(5), 10), [4500]);
        assert!(due(lifetime(5), 250).is_empty());
        assert!(due(lifetime(60).unsettled(at(5000)), 10).is_empty());
    }
}
