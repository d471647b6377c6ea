//! When an entry may next be refetched, so that a failing upstream is not asked again by every request.

use std::time::Duration;

use quick_cache::sync::Cache;

use super::slots::QUEUE_WAIT;
use crate::base::digest::Key;
use crate::base::time::Moment;

const CAPACITY: usize = 32_768;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause is 4 s, which is how late a key can notice that the upstream is back.
const MAX_DOUBLINGS: u32 = 2;
/// After this many failures in a row, clients get the stale copy during a pause, without a fetch.
const CLIENT_TRIES: u32 = 10;

pub struct Backoff(Cache<Key, Pause>);

#[derive(Clone, Copy)]
struct Pause {
    failures: u32,
    /// How many times the pause has doubled.
    pauses: u32,
    until: Moment,
}

impl Default for Backoff {
    fn default() -> Backoff {
        Backoff(Cache::new(CAPACITY))
    }
}

impl Backoff {
    /// Whether a refresh may begin. If so, other refreshes of the key are refused for as long as this one may be
    /// queued.
    pub fn claim(&self, key: Key, now: Moment) -> bool {
        let pause = self.pause(key);
        if now < pause.until {
            return false;
        }
        self.0.insert(key, Pause { until: now + QUEUE_WAIT, ..pause });
        true
    }

    /// Undoes `claim` for a refresh that reported neither failure nor success.
    pub fn unclaim(&self, key: Key, claimed: Moment) {
        let pause = self.pause(key);
        if pause.until == claimed + QUEUE_WAIT {
            self.0.insert(key, Pause { until: claimed, ..pause });
        }
    }

    pub fn holds_clients(&self, key: Key, now: Moment) -> bool {
        let pause = self.pause(key);
        pause.failures >= CLIENT_TRIES && now < pause.until
    }

    /// `chance` is a random number from 0 to 1, for the jitter.
    pub fn failed(&self, key: Key, is_refresh: bool, now: Moment, chance: f64) {
        let mut pause = self.pause(key);
        pause.failures = pause.failures.saturating_add(1);
        if is_refresh || pause.failures >= CLIENT_TRIES {
            pause.until = now + (FIRST_PAUSE * (1 << pause.pauses)).mul_f64(1.0 - chance / 2.0);
            pause.pauses = MAX_DOUBLINGS.min(pause.pauses + 1);
        }
        self.0.insert(key, pause);
    }

    pub fn succeeded(&self, key: Key) {
        self.0.remove(&key);
    }

    fn pause(&self, key: Key) -> Pause {
        self.0.get(&key).unwrap_or(Pause { failures: 0, pauses: 0, until: Moment::LONG_AGO })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_a_success_ends_them() {
        let (backoff, key, mut now) = (Backoff::default(), Key::of("a"), Moment(0));
        for seconds in [1, 2, 4, 4] {
            backoff.failed(key, true, now, 0.0);
            now = now + Duration::from_secs(seconds);
            assert!(!backoff.claim(key, Moment(now.0 - 1)) && backoff.claim(key, now) && !backoff.claim(key, now));
        }
        backoff.succeeded(key);
        assert!(backoff.claim(key, now));
        backoff.failed(key, true, now, 1.0);
        backoff.unclaim(key, now);
        assert!(!backoff.claim(key, now) && backoff.claim(key, now + FIRST_PAUSE / 2));
    }

    #[test]
    fn clients_keep_trying_for_a_while() {
        let (backoff, key, now) = (Backoff::default(), Key::of("a"), Moment(0));
        let tries = (0..100).take_while(|_| !backoff.holds_clients(key, now));
        assert_eq!(tries.map(|_| backoff.failed(key, false, now, 0.0)).count(), 10);
        assert!(!backoff.holds_clients(key, now + FIRST_PAUSE));
    }
}
