//! Cleartext HTTP/2, for clients that open with its preface.
//!
//! This uses h2 directly. hyper would hide what the limits need: the size of the window, and each stream's progress.

mod frames;
mod intake;
mod received;
mod respond;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::Reason;
use h2::server::{Builder, Connection};

use self::frames::{Inflow, Metered};
use self::intake::{Intake, STREAM_WINDOW};
use self::received::Received;
use self::respond::Piece;
use super::activity::{Activity, HEAD_LIMIT, IDLE_LIMIT, PRESSED_LIMIT, State, Watchdog};
use super::admit::MAX_HEAD;
use super::connection::Next;
use super::wire::Wire;
use crate::net::{Charge, Deadline, Need, Socket, timeout};
use crate::upstream::STALL_LIMIT;

const MAX_STREAMS: u32 = 256;
/// More than fit in what is read at one time, so cancelling streams never costs a client its connection.
const MAX_CANCELLED_UNSEEN: usize = 4096;
/// h2's two buffers, its tables of headers and its state.
const CONNECTION_COST: usize = 48 * 1024;
/// How long an idle client has to act on GOAWAY.
const FAREWELL: Duration = Duration::from_secs(1);
/// An empty SETTINGS, and a GOAWAY that says that no stream was acted on.
const TURN_AWAY: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";

pub async fn serve(wire: Wire) -> Next {
    let mut charge = Charge::default();
    if !charge.try_set(CONNECTION_COST, Need::Urgent) {
        return Next::Linger(wire, TURN_AWAY.to_vec());
    }
    wire.switch();
    let (activity, socket, inflow) = (wire.activity.clone(), wire.socket.clone(), Arc::new(Inflow::new()));
    let handshake = Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_concurrent_reset_streams(MAX_STREAMS as usize)
        .max_pending_accept_reset_streams(MAX_CANCELLED_UNSEEN)
        .max_header_list_size(MAX_HEAD as u32)
        .initial_window_size(STREAM_WINDOW as u32)
        .data_frame_budget(intake::MAX_FRAME_OVERHEAD)
        .handshake(Metered::new(wire, inflow.clone()));
    let Some(Ok(connection)) = timeout(HEAD_LIMIT, handshake).await else { return Next::Nothing };
    let mut session = Session {
        connection,
        activity,
        socket,
        intake: Intake::new(inflow),
        watchdog: Watchdog::new(),
        head: None,
        is_leaving: false,
        has_expired: false,
    };
    poll_fn(|cx| session.poll(cx)).await;
    Next::Nothing
}

struct Session {
    connection: Connection<Metered, Piece>,
    activity: Arc<Activity>,
    socket: Socket,
    intake: Intake,
    watchdog: Watchdog,
    head: Option<UnfinishedHead>,
    /// GOAWAY has been sent.
    is_leaving: bool,
    has_expired: bool,
}

struct UnfinishedHead {
    number: usize,
    deadline: Deadline,
}

impl Session {
    /// Ready when the connection is to be closed.
    fn poll(&mut self, cx: &mut Context) -> Poll<()> {
        loop {
            if !self.is_leaving && self.should_leave(cx) {
                self.is_leaving = true;
                self.connection.graceful_shutdown();
            }
            if self.poll_streams(cx).is_ready() {
                return Poll::Ready(());
            }
            if self.poll_head_limit(cx).is_ready() {
                self.connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
                _ = self.connection.poll_closed(cx);
                return Poll::Ready(());
            }
            let idle_limit = self.idle_limit();
            match ready!(self.watchdog.poll(cx, &self.activity, idle_limit)) {
                State::Idle if !self.is_leaving => self.has_expired = true,
                _ => return Poll::Ready(()),
            }
        }
    }

    fn should_leave(&self, cx: &mut Context) -> bool {
        let activity = &self.activity;
        let is_refused = activity.seat.over_limit && activity.flags.called.get();
        self.has_expired || is_refused || activity.has_lost_login(cx) || activity.site().draining.load(Relaxed)
    }

    /// Begins the streams that have arrived. Ready when the connection has ended.
    fn poll_streams(&mut self, cx: &mut Context) -> Poll<()> {
        let mut begun = 0;
        while let Poll::Ready(stream) = self.connection.poll_accept(cx) {
            let Some(Ok((request, responder))) = stream else { return Poll::Ready(()) };
            respond::begin(Received::wrap(request, &self.intake.inflow), responder, &self.activity);
            begun += 1;
        }
        if let Some(window) = self.intake.adjust(begun.max(self.activity.open_count()), cx) {
            self.connection.set_target_window_size(window as u32);
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Nothing else can arrive in the middle of a head, so a late one ends the whole connection.
    fn poll_head_limit(&mut self, cx: &mut Context) -> Poll<()> {
        // h2 does not read while it cannot write.
        let Some(number) = self.intake.inflow.unfinished_head().filter(|_| !self.activity.flags.blocked.get()) else {
            self.head = None;
            return Poll::Pending;
        };
        self.head.take_if(|head| head.number != number);
        self.head
            .get_or_insert_with(|| UnfinishedHead { number, deadline: Deadline::after(HEAD_LIMIT) })
            .deadline
            .poll(cx)
    }

    fn idle_limit(&self) -> Duration {
        let is_hurried =
            self.has_expired || self.activity.seat.over_limit || self.activity.site().closing.load(Relaxed);
        if is_hurried && self.socket.is_backed_up() {
            // It only looks idle: the end of an answer is waiting for a slow reader.
            STALL_LIMIT
        } else if is_hurried {
            FAREWELL
        } else if !Need::Bulk.has_room(0) {
            PRESSED_LIMIT
        } else {
            IDLE_LIMIT
        }
    }
}
