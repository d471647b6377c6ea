//! Cleartext HTTP/2, for clients that open with its preface.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hyper::server::conn::http2::Builder;
use hyper_util::rt::TokioIo;

use super::activity::{IDLE_LIMIT, State, Watchdog};
use super::admit::MAX_HEAD;
use super::exchange::Handler;
use super::wire::Wire;
use crate::upstream::STALL_LIMIT;

const MAX_STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 256 * 1024;
/// Room for many streams, so that a few uploads that nobody reads do not hold up the others.
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;
/// How long an idle client has to act on GOAWAY.
const FAREWELL: Duration = Duration::from_secs(1);

pub async fn serve(wire: Wire) {
    wire.switch();
    let (activity, socket) = (wire.activity.clone(), wire.socket.clone());
    let mut connection = pin!(
        Builder::new(Eager)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(TokioIo::new(wire), Handler(activity.clone()))
    );
    let mut watchdog = Watchdog::new();
    let (mut leaving, mut expired) = (false, false);
    poll_fn(|cx| {
        loop {
            let refused = activity.seat.over_limit && activity.flags.called.get();
            if !leaving && (expired || refused || activity.has_lost_login(cx) || activity.site().draining.load(Relaxed))
            {
                leaving = true;
                connection.as_mut().graceful_shutdown();
            }
            if connection.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            let hurried = expired || activity.seat.over_limit || activity.site().closing.load(Relaxed);
            let idle_limit = match hurried {
                // It only looks idle: the end of an answer is waiting for a slow reader.
                true if socket.is_backed_up() => STALL_LIMIT,
                true => FAREWELL,
                false => IDLE_LIMIT,
            };
            match watchdog.poll(cx, &activity, idle_limit) {
                Poll::Ready(State::Idle) if !leaving => expired = true,
                polled => return polled.map(drop),
            }
        }
    })
    .await;
}

/// Runs a stream at once, and makes it a task only if it has to wait. A reply that is ready costs no task.
#[derive(Clone)]
struct Eager;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Eager {
    fn execute(&self, stream: F) {
        let mut stream = Box::pin(stream);
        // No wake-up is lost: a new task is polled once more, with its own waker.
        if stream.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            tokio::spawn(stream);
        }
    }
}
