//! Serves HTTP/1.0 and 1.1, from a request's first byte until the connection goes idle, changes protocol or closes.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use super::activity::{Activity, LastResponse, Phase, RecentEvent, RequestBodyState, Watchdog};
use super::exchange::Exchange;
use super::stream::{ClientStream, Stage};
use super::validate::{MAX_HEAD, head_too_large};
use crate::message::problem::Problem;
use crate::net::{Charge, is_memory_short};

/// After this long without a request, a connection gives up its buffers.
const RELEASE_BUFFERS_AFTER: Duration = Duration::from_secs(1);
/// With more active connections than this on a thread, each releases its buffers after every response. They would have
/// left the CPU's cache by the next request, and reloading them costs more than allocating new ones.
pub(super) const CROWD: usize = 256;
/// hyper's two buffers and its state.
const BUFFERS_COST: usize = 20 * 1024;

enum End {
    Closed,
    Failed(hyper::Error),
    TooLong(Phase),
}

thread_local! {
    pub(super) static WITH_BUFFERS: Cell<usize> = const { Cell::new(0) };
}

/// Counts a connection that has buffers.
struct BufferCount {
    _charge: Charge,
}

impl BufferCount {
    fn count() -> BufferCount {
        WITH_BUFFERS.set(WITH_BUFFERS.get() + 1);
        BufferCount { _charge: Charge::of(BUFFERS_COST) }
    }
}

impl Drop for BufferCount {
    fn drop(&mut self) {
        WITH_BUFFERS.set(WITH_BUFFERS.get().saturating_sub(1));
    }
}

fn should_release_buffers(activity: &Activity) -> bool {
    activity.has_unfinished_head()
        || ((WITH_BUFFERS.get() > CROWD || is_memory_short()) && activity.has_just_answered())
}

pub async fn serve(stream: ClientStream) -> Stage {
    let _counted = BufferCount::count();
    let activity = stream.activity.clone();
    let handler = service_fn(|request| Exchange::begin(request, &activity));
    let mut connection =
        Builder::new().max_header_size(MAX_HEAD).serve_connection(TokioIo::new(stream), handler).with_upgrades();
    let mut watchdog = Watchdog::new();
    activity.recent.store(RecentEvent::Nothing);
    let end = poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
        Poll::Ready(result) => Poll::Ready(result.map_or_else(End::Failed, |()| End::Closed)),
        Poll::Pending if activity.must_close(cx) && activity.phase() == Phase::Idle => Poll::Ready(End::Closed),
        Poll::Pending if should_release_buffers(&activity) => Poll::Ready(End::TooLong(Phase::Idle)),
        Poll::Pending => watchdog.poll(cx, &activity, RELEASE_BUFFERS_AFTER).map(End::TooLong),
    })
    .await;
    // After an upgrade there are no parts, because the tunnel owns the stream.
    let Some((mut stream, unused)) = connection.into_parts().map(|parts| (parts.io.into_inner(), parts.read_buf))
    else {
        return Stage::Nothing;
    };
    match end {
        End::TooLong(Phase::Idle) => {
            stream.release_buffers(&unused);
            return Stage::Wait(stream);
        }
        End::Failed(error) if error.is_parse() && unused.starts_with(b"PRI * HTTP/2") => {
            stream.unread(&unused);
            return Stage::Http2(stream);
        }
        End::Failed(error) if stream.owes_refusal => return refuse(stream, &unreadable(&error)),
        End::Failed(error) if !error.is_user() && !stream.resets_on_close => {}
        End::Closed => {}
        End::Failed(_) | End::TooLong(_) => {
            // A response was cut off. To an HTTP/1.0 client, an orderly close would say that it is complete.
            if activity.last_response.load() == LastResponse::CloseDelimited {
                stream.socket.reset_on_close(true);
                stream.resets_on_close = false;
            }
            // An earlier, complete answer may still be on its way.
            return if matches!(end, End::Failed(_)) { Stage::Close(stream) } else { Stage::Nothing };
        }
    }
    match activity.request_body.load() {
        RequestBodyState::Absent => Stage::Close(stream),
        _ => Stage::Linger(stream, Vec::new()),
    }
}

fn unreadable(error: &hyper::Error) -> Problem {
    if error.is_parse_too_large() {
        return head_too_large();
    }
    Problem::refusal(StatusCode::BAD_REQUEST, format!("The request is not valid HTTP: {error}."))
}

pub fn refuse(stream: ClientStream, problem: &Problem) -> Stage {
    Stage::Linger(stream, encode(problem))
}

fn encode(problem: &Problem) -> Vec<u8> {
    let (head, body) = problem.response().into_parts();
    let body = body.whole().unwrap_or_default();
    let (status, date, length) = (head.status, httpdate::fmt_http_date(SystemTime::now()), body.len());
    let mut bytes =
        format!("HTTP/1.1 {status}\r\ndate: {date}\r\nconnection: close\r\ncontent-length: {length}\r\n").into_bytes();
    for (name, value) in &head.headers {
        bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    [&bytes[..], b"\r\n", &body].concat()
}
