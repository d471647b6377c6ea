//! How the upstream has answered lately, and how many requests are waiting now.
//!
//! Each thread keeps the last seconds in a ring of its own, so counting takes no lock.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use serde::Serialize;
use thread_local::ThreadLocal;

use crate::base::time::Moment;

const SECONDS: usize = 16;
const RECENT_SECONDS: i64 = 10;
/// A request is overdue once it has waited longer than this.
pub const OVERDUE_SECONDS: i64 = 2;
/// The upstream is judged by its latest seconds, taken together until they hold this many calls.
const CALLS_TO_JUDGE: i64 = 5;

pub static PULSE: Pulse = Pulse(ThreadLocal::new());

pub struct Pulse(ThreadLocal<Box<Ring>>);

#[derive(Clone, Copy)]
pub enum CallEnd {
    Answered,
    /// With a 5xx, or with no response.
    Failed,
    /// Its client left first.
    GivenUp,
}

#[derive(Default)]
#[repr(align(128))]
struct Ring {
    seconds: [Second; SECONDS],
    /// Requests that still wait, and whose second has left the ring.
    waiting_longer: Gauge,
    last_answer: Gauge,
    last_failure: Gauge,
}

#[derive(Default)]
struct Second {
    number: Gauge,
    /// Of the requests that arrived in it.
    waiting: Gauge,
    /// By `CallEnd`.
    calls: [Gauge; 3],
}

/// Only its own thread writes it.
#[derive(Default)]
struct Gauge(AtomicI64);

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Waiting {
    pub requests: i64,
    pub overdue: i64,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Calls {
    pub answered: i64,
    pub failed: i64,
    pub given_up: i64,
}

/// Most of the latest calls have failed.
#[derive(Debug, PartialEq, Eq)]
pub struct Failing {
    pub calls: Calls,
    pub seconds_ago: i64,
}

impl Pulse {
    pub fn begin_waiting(&self, arrived: Moment) {
        self.0.get_or_default().second(arrived).waiting.add(1);
    }

    pub fn end_waiting(&self, arrived: Moment) {
        let (ring, number) = (self.0.get_or_default(), second_of(arrived));
        let second = &ring.seconds[number as usize % SECONDS];
        if second.number.get() > number { &ring.waiting_longer } else { &ring.second(arrived).waiting }.add(-1);
    }

    pub fn call_ended(&self, end: CallEnd, now: Moment) {
        let ring = self.0.get_or_default();
        ring.second(now).calls[end as usize].add(1);
        match end {
            CallEnd::Answered => ring.last_answer.set(now.0),
            CallEnd::Failed => ring.last_failure.set(now.0),
            CallEnd::GivenUp => {}
        }
    }

    pub fn waiting(&self, now: Moment) -> Waiting {
        let longer: i64 = self.0.iter().map(|ring| ring.waiting_longer.get()).sum();
        let (mut requests, mut overdue) = (longer, longer);
        for second in self.seconds() {
            let waiting = second.waiting.get();
            requests += waiting;
            if second_of(now) - second.number.get() > OVERDUE_SECONDS {
                overdue += waiting;
            }
        }
        Waiting { requests: requests.max(0), overdue: overdue.max(0) }
    }

    /// The calls that ended in the last ten seconds.
    pub fn recent_calls(&self, now: Moment) -> Calls {
        let mut calls = Calls::default();
        let recent = self.seconds().filter(|second| second_of(now) - second.number.get() <= RECENT_SECONDS);
        recent.for_each(|second| calls.add(second));
        calls
    }

    /// A failure stands until a call succeeds, since a cache or an open breaker may make no calls for a long time.
    pub fn failing(&self, now: Moment) -> Option<Failing> {
        let last_failure = self.0.iter().map(|ring| ring.last_failure.get()).max()?;
        let last_answer = self.0.iter().map(|ring| ring.last_answer.get()).max()?;
        let seconds_ago = second_of(now) - second_of(Moment(last_failure));
        if last_answer > last_failure && seconds_ago > 1 {
            return None;
        }
        let mut seconds: Vec<_> = self.seconds().map(|second| (second.number.get(), second)).collect();
        seconds.retain(|(number, _)| second_of(Moment(last_failure)) - number <= RECENT_SECONDS);
        seconds.sort_by_key(|(number, _)| Reverse(*number));
        let mut calls = Calls::default();
        for of_each_thread in seconds.chunk_by(|a, b| a.0 == b.0) {
            if calls.completed() < CALLS_TO_JUDGE {
                of_each_thread.iter().for_each(|(_, second)| calls.add(second));
            }
        }
        (calls.failed > calls.answered).then_some(Failing { calls, seconds_ago })
    }

    fn seconds(&self) -> impl Iterator<Item = &Second> {
        self.0.iter().flat_map(|ring| &ring.seconds)
    }
}

impl Ring {
    fn second(&self, moment: Moment) -> &Second {
        let number = second_of(moment);
        let second = &self.seconds[number as usize % SECONDS];
        if second.number.get() < number {
            self.waiting_longer.add(second.waiting.get());
            second.waiting.set(0);
            second.calls.iter().for_each(|count| count.set(0));
            second.number.set(number);
        }
        second
    }
}

impl Calls {
    pub fn completed(&self) -> i64 {
        self.answered + self.failed
    }

    fn add(&mut self, second: &Second) {
        self.answered += second.calls[CallEnd::Answered as usize].get();
        self.failed += second.calls[CallEnd::Failed as usize].get();
        self.given_up += second.calls[CallEnd::GivenUp as usize].get();
    }
}

impl Gauge {
    fn get(&self) -> i64 {
        self.0.load(Relaxed)
    }

    fn set(&self, value: i64) {
        self.0.store(value, Relaxed);
    }

    fn add(&self, amount: i64) {
        self.set(self.get() + amount);
    }
}

fn second_of(moment: Moment) -> i64 {
    moment.0 / 1_000_000
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Moment {
        Moment(second * 1_000_000)
    }

    #[test]
    fn a_request_waits_until_it_ends_however_long_that_takes() {
        let pulse = Pulse(ThreadLocal::new());
        pulse.begin_waiting(at(1));
        assert_eq!(pulse.waiting(at(2)), Waiting { requests: 1, overdue: 0 });
        pulse.begin_waiting(at(1 + SECONDS as i64));
        assert_eq!(pulse.waiting(at(18)), Waiting { requests: 2, overdue: 1 });
        pulse.end_waiting(at(1));
        std::thread::scope(|scope| drop(scope.spawn(|| pulse.end_waiting(at(1 + SECONDS as i64)))));
        assert_eq!(pulse.waiting(at(99)), Waiting::default());
    }

    #[test]
    fn the_latest_calls_decide_and_a_failure_stands_until_one_succeeds() {
        let pulse = Pulse(ThreadLocal::new());
        let calls = |count, end, second| (0..count).for_each(|_| pulse.call_ended(end, at(second)));
        calls(1000, CallEnd::Answered, 1);
        calls(1, CallEnd::Failed, 2);
        assert_eq!(pulse.failing(at(2)), None);
        calls(4, CallEnd::Failed, 3);
        calls(50, CallEnd::GivenUp, 4);
        assert_eq!(pulse.failing(at(300)).map(|it| (it.calls.failed, it.seconds_ago)), Some((5, 297)));
        assert_eq!(pulse.recent_calls(at(300)), Calls::default());
        calls(1, CallEnd::Answered, 301);
        assert_eq!(pulse.failing(at(301)), None);
    }
}
