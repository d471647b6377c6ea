//! A connection's timer. It registers its waker once, so a request only has to check whether it has fired.

use std::pin::Pin;
use std::task::{Context, Waker};

use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

pub struct Alarm(Pin<Box<Sleep>>);

impl Alarm {
    pub fn new(at: Instant, waker: &Waker) -> Alarm {
        let mut sleep = Box::pin(sleep_until(at));
        // Without `unconstrained`, tokio would not register the timer of a task that has used up its cooperative
        // budget.
        _ = Pin::new(&mut unconstrained(&mut sleep)).poll(&mut Context::from_waker(waker));
        Alarm(sleep)
    }

    pub fn has_rung(&self) -> bool {
        self.0.is_elapsed()
    }
}
