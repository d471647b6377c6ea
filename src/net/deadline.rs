//! Time limits that do not blame a peer for a pause of this process.
//!
//! After SIGSTOP or CPU throttling, timers fire before the sockets are polled, so data that arrived in time would seem
//! late. A limit therefore expires only after a short grace period.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// Long enough for the runtime to poll its sockets.
const LEAST_GRACE: Duration = Duration::from_millis(10);
const MOST_GRACE: Duration = Duration::from_secs(10);
/// A timer that is this late was held up by a pause.
const PAUSE: Duration = Duration::from_millis(50);
/// A process that is always late must still time out.
const MAX_EXTENSIONS: u8 = 4;

#[derive(Default)]
pub struct Grace {
    extensions: u8,
}

impl Grace {
    /// Call at `due`. Returns the end of the grace period, or `None` if the limit has finally expired.
    pub fn extend(&mut self, due: Instant) -> Option<Instant> {
        let now = Instant::now();
        let lateness = now - due;
        if self.extensions == MAX_EXTENSIONS || (self.extensions > 0 && lateness < PAUSE) {
            return None;
        }
        self.extensions += 1;
        // The peer gets the lost time back, since the pause may also have delayed our message to it.
        Some(now + lateness.clamp(LEAST_GRACE, MOST_GRACE))
    }
}

/// A timer with a grace period. Poll it after the work that it limits.
pub struct Deadline {
    sleep: Pin<Box<Sleep>>,
    grace: Grace,
}

impl Deadline {
    pub fn at(due: Instant) -> Deadline {
        Deadline { sleep: Box::pin(sleep_until(due)), grace: Grace::default() }
    }

    pub fn after(time: Duration) -> Deadline {
        Deadline::at(Instant::now() + time)
    }

    pub fn reset(&mut self, due: Instant) {
        self.sleep.as_mut().reset(due);
        self.grace = Grace::default();
    }

    pub fn poll(&mut self, cx: &mut Context) -> Poll<()> {
        loop {
            ready!(self.sleep.as_mut().poll(cx));
            let Some(later) = self.grace.extend(self.sleep.deadline()) else {
                self.grace.extensions = MAX_EXTENSIONS;
                return Poll::Ready(());
            };
            self.sleep.as_mut().reset(later);
        }
    }
}

/// `None` if the work is not done by then. Work that is done at once costs no timer.
pub async fn timeout_at<T>(due: Instant, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, mut deadline) = (pin!(work), None);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => deadline.get_or_insert_with(|| Deadline::at(due)).poll(cx).map(|()| None),
    })
    .await
}

pub fn timeout<T>(time: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
    timeout_at(Instant::now() + time, work)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;
    use tokio::time::{advance, sleep};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_limit_that_passes_during_a_pause_allows_a_second_look() {
        for pause in [SECOND, 3 * SECOND] {
            let (arrival, arrived) = tokio::sync::oneshot::channel();
            let mut waiting = Box::pin(timeout(SECOND, arrived));
            assert!(waiting.as_mut().now_or_never().is_none());
            advance(pause).await;
            assert!(waiting.as_mut().now_or_never().is_none());
            arrival.send(()).unwrap();
            assert!(waiting.await.is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn without_a_pause_a_limit_is_kept() {
        assert_eq!(timeout(SECOND, sleep(SECOND + PAUSE)).await, None);
    }
}
