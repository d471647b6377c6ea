//! Fails a body whose sender has stopped sending, and keeps a failed body failed.

use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::message::body::{BodyError, PollFrame};
use crate::net::Deadline;

/// How long a body may go without progress.
pub const STALL_LIMIT: Duration = Duration::from_secs(60);

/// Only time spent waiting for the sender counts, so a slow reader is never taken for a stall.
pub struct Stall {
    limit: Option<Duration>,
    waiting: Option<Deadline>,
    failed: bool,
}

impl Stall {
    pub fn after(limit: Option<Duration>) -> Stall {
        Stall { limit, waiting: None, failed: false }
    }

    /// Passes on what a body's `poll_frame` gave, or a `TimedOut` error if it has been pending for too long.
    pub fn check(&mut self, cx: &mut Context, polled: PollFrame<impl Into<BodyError>>) -> PollFrame {
        if self.failed {
            // After an error hyper reports an orderly end, which a second reader would believe.
            return Poll::Ready(Some(Err("the body was cut off".into())));
        }
        if let (Poll::Pending, Some(limit)) = (&polled, self.limit) {
            ready!(self.waiting.get_or_insert_with(|| Deadline::after(limit)).poll(cx));
            self.failed = true;
            let error = io::Error::new(io::ErrorKind::TimedOut, format!("no progress for {} s", limit.as_secs()));
            return Poll::Ready(Some(Err(error.into())));
        }
        (self.waiting, self.failed) = (None, matches!(polled, Poll::Ready(Some(Err(_)))));
        polled.map_err(Into::into)
    }
}
