//! The state of a client's connection, and the watchdog that enforces its time limits.
//!
//! Requests only record states, which a slow timer checks. No request has to read the clock or reset a timer.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use tokio::time::Instant;

use super::listener_state::{ConnectionSlot, ListenerState};
use super::service::Peer;
use crate::net::{Alarm, Need, Pace};
use crate::upstream::{DedicatedConnection, STALL_LIMIT};

pub const HEAD_LIMIT: Duration = Duration::from_secs(30);
/// Longer than any usual load balancer keeps a connection, so that the balancer is the one to close it.
pub const IDLE_LIMIT: Duration = Duration::from_mins(15);
/// Replaces the longer time limits while the connection's memory is needed elsewhere.
pub const LIMIT_UNDER_PRESSURE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);

/// Only the parts of one connection share this, and they all run on one thread.
pub struct Activity {
    pub slot: ConnectionSlot,
    pub peer: Peer,
    pub input: AtomicCell<InputState>,
    pub output: AtomicCell<OutputState>,
    pub request_body: AtomicCell<RequestBodyState>,
    pub last_response: AtomicCell<LastResponse>,
    pub recent: AtomicCell<RecentEvent>,
    /// A head had both `Content-Length` and `Transfer-Encoding`.
    pub saw_ambiguous_head: AtomicCell<bool>,
    /// Set by the first request that authenticates the connection itself, as NTLM does.
    pub dedicated: OnceLock<DedicatedConnection>,
    /// Counts requests that are not fully answered, and uploads that are not fully read.
    open: AtomicUsize,
    /// Counts uploads that are not fully read, including abandoned ones.
    pub bodies_due: AtomicUsize,
    /// HTTP/1 bytes read for the next request: its head, and whatever arrived with the head.
    pub head_bytes: AtomicUsize,
    pub pace: Pace,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InputState {
    OutsideHead,
    /// Part of an HTTP/1 head has arrived.
    InHead,
    /// The bytes are no longer HTTP/1: the connection is HTTP/2, a tunnel, or closing.
    Switched,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputState {
    Flushed,
    /// Part of a response may still be in hyper's buffer.
    Buffered,
    /// The socket had no room for the last write.
    Blocked,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RequestBodyState {
    /// The last request was valid and had no body.
    Absent,
    /// The client may still be sending when the connection closes.
    Possible,
    /// A body was dropped before its end. This state is final.
    Abandoned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LastResponse {
    /// The service answered without waiting, as it does for a hit.
    Immediate,
    Deferred,
    /// The response has no length and the client speaks HTTP/1.0, so closing the connection ends it.
    CloseDelimited,
}

/// The most significant event since the watchdog's last tick.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecentEvent {
    Nothing,
    Write,
    Request,
}

impl Activity {
    pub fn new(slot: ConnectionSlot, peer: Peer) -> Arc<Activity> {
        Arc::new(Activity {
            slot,
            peer,
            input: InputState::OutsideHead.into(),
            output: OutputState::Flushed.into(),
            request_body: RequestBodyState::Absent.into(),
            last_response: LastResponse::Deferred.into(),
            recent: RecentEvent::Nothing.into(),
            saw_ambiguous_head: false.into(),
            dedicated: OnceLock::new(),
            open: 0.into(),
            bodies_due: 0.into(),
            head_bytes: 0.into(),
            pace: Pace::default(),
        })
    }

    pub fn listener(&self) -> &ListenerState {
        &self.slot.listener
    }

    /// Whether to close once nothing is in flight, because the listener has closed or the upstream login has ended.
    pub fn must_close(&self, cx: &mut Context) -> bool {
        self.listener().is_closing() || self.has_lost_login(cx)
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

    pub fn is_switched(&self) -> bool {
        self.input.load() == InputState::Switched
    }

    pub fn is_blocked(&self) -> bool {
        self.output.load() == OutputState::Blocked
    }

    /// Whether a request came since the watchdog's last tick, and hyper has finished both it and its response.
    pub fn has_just_answered(&self) -> bool {
        self.recent.load() == RecentEvent::Request && self.is_between_requests()
    }

    /// Whether hyper holds nothing but the start of a head.
    pub fn has_unfinished_head(&self) -> bool {
        self.input.load() == InputState::InHead && self.is_between_requests()
    }

    fn is_between_requests(&self) -> bool {
        self.output.load() == OutputState::Flushed && !self.is_body_due() && !self.has_open()
    }

    pub fn phase(&self) -> Phase {
        match self {
            _ if self.is_blocked() => Phase::Sending,
            _ if self.has_open() => Phase::Working,
            _ => Phase::Idle,
        }
    }
}

/// Keeps a connection from counting as idle.
pub struct InFlight(pub Arc<Activity>);

impl InFlight {
    pub fn new(activity: &Arc<Activity>) -> InFlight {
        activity.open.fetch_add(1, Relaxed);
        InFlight(activity.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// Waiting for the service, an upload or an HTTP/2 stream, which have limits of their own.
    Working,
    /// Waiting for the client to read.
    Sending,
}

pub struct Watchdog {
    /// Created at the first poll, so a connection that finishes at once needs no timer.
    tick: Option<Alarm>,
    state: Phase,
    /// When the current tick began.
    ticked: Instant,
    /// How long that state has lasted without progress.
    lasted: Duration,
}

impl Watchdog {
    /// Only one task may poll a watchdog.
    pub fn new() -> Watchdog {
        Watchdog { tick: None, state: Phase::Idle, ticked: Instant::now(), lasted: Duration::ZERO }
    }

    /// Resolves to the phase that has exceeded its time limit. The caller gives the limit for `Idle`.
    pub fn poll(&mut self, cx: &mut Context, activity: &Activity, idle_limit: Duration) -> Poll<Phase> {
        if !self.tick.get_or_insert_with(|| Alarm::new(self.ticked + TICK, cx.waker())).has_rung() {
            return Poll::Pending;
        }
        let (now, state) = (Instant::now(), activity.phase());
        let event = activity.recent.swap(RecentEvent::Nothing);
        let has_sent_more = event == RecentEvent::Write && state == Phase::Sending;
        if event == RecentEvent::Request || has_sent_more || state != self.state {
            (self.state, self.lasted) = (state, Duration::ZERO);
        } else if now - self.ticked < 2 * TICK {
            // A longer tick was a pause of this process, which is no fault of the client.
            self.lasted += TICK;
        }
        self.ticked = now;
        let limit = match state {
            Phase::Idle => idle_limit,
            Phase::Working => Duration::MAX,
            Phase::Sending if Need::Urgent.has_room(0) => STALL_LIMIT,
            Phase::Sending => LIMIT_UNDER_PRESSURE,
        };
        self.tick = Some(Alarm::new(now + TICK, cx.waker()));
        if self.lasted >= limit { Poll::Ready(state) } else { Poll::Pending }
    }
}
