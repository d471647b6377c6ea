//! Cleartext HTTP/2, for clients that open with its preface.
//!
//! This uses h2 directly. hyper would hide what the limits need: the size of the window, and each stream's progress.

mod flow_control;
mod frames;
mod request_body;
mod respond;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::Reason;
use h2::server::{Builder, Connection};
use tokio::io::{Join, join};

use self::flow_control::{ReceiveWindow, STREAM_WINDOW};
use self::frames::{CountingReader, FrameTracker};
use self::request_body::RequestBody;
use self::respond::DataChunk;
use super::activity::{Activity, HEAD_LIMIT, IDLE_LIMIT, LIMIT_UNDER_PRESSURE, Phase, RecentEvent, Watchdog};
use super::stream::{ClientStream, Stage};
use super::validate::MAX_HEAD;
use crate::net::{Charge, Deadline, Need, Socket, timeout};
use crate::upstream::STALL_LIMIT;

const MAX_STREAMS: u32 = 256;
/// More resets than one read can contain, so cancelling streams never costs a client its connection.
const MAX_CANCELLED_UNSEEN: usize = 4096;
/// h2's two buffers, its tables of headers and its state.
const CONNECTION_COST: usize = 48 * 1024;
/// How long an idle client has to act on GOAWAY.
const GOAWAY_WAIT: Duration = Duration::from_secs(1);
/// An empty SETTINGS, and a GOAWAY that says that no stream was acted on.
const REFUSAL_FRAMES: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";

pub async fn serve(stream: ClientStream) -> Stage {
    let mut charge = Charge::default();
    if !charge.try_set(CONNECTION_COST, Need::Urgent) {
        return Stage::Linger(stream, REFUSAL_FRAMES.to_vec());
    }
    stream.switch();
    let (activity, socket, frames) = (stream.activity.clone(), stream.socket.clone(), Arc::new(FrameTracker::new()));
    let handshake = Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_concurrent_reset_streams(MAX_STREAMS as usize)
        .max_pending_accept_reset_streams(MAX_CANCELLED_UNSEEN)
        .max_header_list_size(MAX_HEAD as u32)
        .initial_window_size(STREAM_WINDOW as u32)
        .data_frame_budget(flow_control::MAX_FRAME_OVERHEAD)
        .handshake(join(
            CountingReader { stream, frames: frames.clone() },
            ClientStream::new(socket.clone(), activity.clone()),
        ));
    let Some(Ok(connection)) = timeout(HEAD_LIMIT, handshake).await else { return Stage::Nothing };
    let mut connection = Http2Connection {
        connection,
        activity,
        socket,
        frames,
        window: ReceiveWindow::new(),
        watchdog: Watchdog::new(),
        head: None,
        sent_goaway: false,
        has_expired: false,
    };
    poll_fn(|cx| connection.poll(cx)).await;
    Stage::Nothing
}

struct Http2Connection {
    connection: Connection<Join<CountingReader, ClientStream>, DataChunk>,
    activity: Arc<Activity>,
    socket: Socket,
    frames: Arc<FrameTracker>,
    window: ReceiveWindow,
    watchdog: Watchdog,
    /// The sequence number of an unfinished head, and its time limit.
    head: Option<(usize, Deadline)>,
    sent_goaway: bool,
    has_expired: bool,
}

impl Http2Connection {
    /// Ready when the connection is to be closed.
    fn poll(&mut self, cx: &mut Context) -> Poll<()> {
        loop {
            if !self.sent_goaway && self.should_send_goaway(cx) {
                self.sent_goaway = true;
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
                Phase::Idle if !self.sent_goaway => self.has_expired = true,
                _ => return Poll::Ready(()),
            }
        }
    }

    fn should_send_goaway(&self, cx: &mut Context) -> bool {
        let activity = &self.activity;
        let is_refused = activity.slot.over_limit && activity.recent.load() == RecentEvent::Request;
        self.has_expired || is_refused || activity.has_lost_login(cx) || activity.listener().is_draining()
    }

    /// Begins the streams that have arrived. Ready when the connection has ended.
    fn poll_streams(&mut self, cx: &mut Context) -> Poll<()> {
        let mut begun = 0;
        while let Poll::Ready(stream) = self.connection.poll_accept(cx) {
            let Some(Ok((request, responder))) = stream else { return Poll::Ready(()) };
            respond::begin(RequestBody::wrap(request, &self.frames), responder, &self.activity);
            begun += 1;
        }
        if let Some(window) = self.window.adjust(&self.frames, begun.max(self.activity.open_count()), cx) {
            self.connection.set_target_window_size(window as u32);
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Nothing else can arrive in the middle of a head, so a late one ends the whole connection.
    fn poll_head_limit(&mut self, cx: &mut Context) -> Poll<()> {
        // h2 does not read while it cannot write.
        let Some(number) = self.frames.unfinished_head().filter(|_| !self.activity.is_blocked()) else {
            self.head = None;
            return Poll::Pending;
        };
        self.head.take_if(|(timed, _)| *timed != number);
        let (_, deadline) = self.head.get_or_insert_with(|| (number, Deadline::after(HEAD_LIMIT)));
        deadline.poll(cx)
    }

    fn idle_limit(&self) -> Duration {
        let is_hurried = self.has_expired || self.activity.slot.over_limit || self.activity.listener().is_closing();
        if is_hurried && self.socket.is_backed_up() {
            // The connection is not really idle: the end of a response is waiting for a slow reader.
            STALL_LIMIT
        } else if is_hurried {
            GOAWAY_WAIT
        } else if !Need::Bulk.has_room(0) {
            LIMIT_UNDER_PRESSURE
        } else {
            IDLE_LIMIT
        }
    }
}
