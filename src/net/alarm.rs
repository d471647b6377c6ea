//! A connection's timer. It always wakes the same task, so a request need only look at it.

use std::pin::Pin;
use std::task::{Context, Waker};

use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

pub struct Alarm(Pin<Box<Sleep>>);

impl Alarm {
    pub fn new(at: Instant, waker: &Waker) -> Alarm {
        let mut sleep = Box::pin(sleep_until(at));
        // tokio would not set it for a task that is over its budget.
        _ = Pin::new(&mut unconstrained(&mut sleep)).poll(&mut Context::from_waker(waker));
        Alarm(sleep)
    }

    pub fn has_rung(&self) -> bool {
        self.0.is_elapsed()
    }
}
