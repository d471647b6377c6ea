//! What a connection is doing, and the watchdog that judges it.
//!
//! Requests only set flags. A slow timer looks at them, so that no request has to read the clock or move a timer.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::Peer;
use super::serving::{Seat, Site};
use crate::net::{Alarm, Need, Pace};
use crate::upstream::{DedicatedConnection, STALL_LIMIT};

pub const HEAD_LIMIT: Duration = Duration::from_secs(30);
/// Longer than any usual load balancer keeps a connection, so that the balancer is the one to close it.
pub const IDLE_LIMIT: Duration = Duration::from_mins(15);
/// Replaces a longer limit when the memory that the connection holds is needed.
pub const PRESSED_LIMIT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);

/// Shared only by the parts of one connection, which all run on one thread.
#[derive(Default)]
pub struct Flag(AtomicBool);

impl Flag {
    pub fn set(&self, value: bool) {
        self.0.store(value, Relaxed);
    }

    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    fn take(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}

pub struct Activity {
    pub seat: Seat,
    pub peer: Peer,
    pub flags: Flags,
    /// Set by the first request that logs this connection in.
    pub dedicated: OnceLock<DedicatedConnection>,
    /// Requests that are not fully answered, and uploads that are not fully read.
    open: AtomicUsize,
    /// Uploads that are not fully read, those that were given up included.
    pub bodies_due: AtomicUsize,
    /// Bytes of HTTP/1 that were read for the next request: its head, and what came with that.
    pub head_bytes: AtomicUsize,
    pub pace: Pace,
}

#[derive(Default)]
pub struct Flags {
    /// A request began, or bytes were written, since the watchdog last looked.
    pub called: Flag,
    pub wrote: Flag,
    /// The last request was answered without waiting, as a hit is.
    pub answered_at_once: Flag,
    /// The socket took no more of the last write.
    pub blocked: Flag,
    /// The end of a response is still in hyper's buffer.
    pub unflushed: Flag,
    /// Part of a head has arrived.
    pub in_head: Flag,
    /// A head had both `Content-Length` and `Transfer-Encoding`.
    pub ambiguous: Flag,
    /// The client may be sending something that nobody will read.
    pub may_be_sending: Flag,
    /// A body was given up before its end.
    pub left_a_body: Flag,
    /// The answer has no length and its client speaks HTTP/1.0, so a close is its end.
    pub ends_by_close: Flag,
    /// It no longer speaks HTTP/1.
    pub switched: Flag,
}

impl Activity {
    pub fn new(seat: Seat, peer: Peer) -> Arc<Activity> {
        Arc::new(Activity {
            seat,
            peer,
            flags: Flags::default(),
            dedicated: OnceLock::new(),
            open: 0.into(),
            bodies_due: 0.into(),
            head_bytes: 0.into(),
            pace: Pace::default(),
        })
    }

    pub fn site(&self) -> &Site {
        &self.seat.site
    }

    /// Whether it should close once nothing is in flight: the listener has closed, or its login has ended.
    pub fn must_close(&self, cx: &mut Context) -> bool {
        self.site().closing.load(Relaxed) || self.has_lost_login(cx)
    }

    pub fn has_lost_login(&self, cx: &mut Context) -> bool {
        self.dedicated.get().is_some_and(|dedicated| dedicated.poll_lost(cx).is_ready())
    }

    pub fn has_open(&self) -> bool {
        self.open_count() > 0
    }

    pub fn open_count(&self) -> usize {
        self.open.load(Relaxed)
    }

    pub fn is_body_due(&self) -> bool {
        self.bodies_due.load(Relaxed) > 0
    }

    pub fn is_busy(&self) -> bool {
        self.has_open() || self.flags.blocked.get()
    }

    /// A request has come since the watchdog last looked, and hyper is done with all of it and of its answer.
    pub fn has_just_answered(&self) -> bool {
        self.flags.called.get() && self.is_between_requests()
    }

    /// hyper holds nothing but the start of a head.
    pub fn has_unfinished_head(&self) -> bool {
        self.flags.in_head.get() && self.is_between_requests()
    }

    fn is_between_requests(&self) -> bool {
        !self.flags.unflushed.get() && !self.is_body_due() && self.state() == State::Idle
    }

    fn state(&self) -> State {
        match self {
            _ if self.flags.blocked.get() => State::Sending,
            _ if self.has_open() => State::Working,
            _ => State::Idle,
        }
    }
}

/// Keeps a connection from counting as idle.
pub struct Open(pub Arc<Activity>);

impl Open {
    pub fn new(activity: &Arc<Activity>) -> Open {
        activity.open.fetch_add(1, Relaxed);
        Open(activity.clone())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Idle,
    /// Waiting for the service, an upload or an HTTP/2 stream, which have limits of their own.
    Working,
    /// Waiting for the client to read.
    Sending,
}

pub struct Watchdog {
    /// Set at the first poll, which a connection that is done at once never makes.
    tick: Option<Alarm>,
    state: State,
    /// When the current tick began.
    ticked: Instant,
    /// How long that state has lasted without progress.
    lasted: Duration,
}

impl Watchdog {
    /// Only one task may poll it.
    pub fn new() -> Watchdog {
        Watchdog { tick: None, state: State::Idle, ticked: Instant::now(), lasted: Duration::ZERO }
    }

    /// Ready with the state that has outlasted its limit. The caller gives the limit for `Idle`.
    pub fn poll(&mut self, cx: &mut Context, activity: &Activity, idle_limit: Duration) -> Poll<State> {
        if !self.tick.get_or_insert_with(|| Alarm::new(self.ticked + TICK, cx.waker())).has_rung() {
            return Poll::Pending;
        }
        let (now, state) = (Instant::now(), activity.state());
        let has_sent_more = activity.flags.wrote.take() && state == State::Sending;
        if activity.flags.called.take() || has_sent_more || state != self.state {
            (self.state, self.lasted) = (state, Duration::ZERO);
        } else if now - self.ticked < 2 * TICK {
            // A longer tick was a pause of this process, which is no fault of the client.
            self.lasted += TICK;
        }
        self.ticked = now;
        let limit = match state {
            State::Idle => idle_limit,
            State::Working => Duration::MAX,
            State::Sending if Need::Urgent.has_room(0) => STALL_LIMIT,
            State::Sending => PRESSED_LIMIT,
        };
        self.tick = Some(Alarm::new(now + TICK, cx.waker()));
        if self.lasted >= limit { Poll::Ready(state) } else { Poll::Pending }
    }
}
