//! HTTP/1.0 and 1.1, from the first byte of a request until the connection rests, changes protocol or closes.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;

use super::activity::{Activity, State, Watchdog};
use super::admit::{MAX_HEAD, head_too_large};
use super::bodies::Outgoing;
use super::connection::Next;
use super::exchange::Exchange;
use super::wire::Wire;
use crate::message::problem::Problem;
use crate::net::{Charge, is_memory_short};

/// After this long without a request, a connection gives up its buffers.
const REST_AFTER: Duration = Duration::from_secs(1);
/// Among more connections than this on a thread, one gives them up at once. Its own would have left the processor's
/// cache by its next request, and fetching them back costs more than making new ones.
pub(super) const CROWD: usize = 256;
/// hyper's two buffers and its state.
const AWAKE_COST: usize = 20 * 1024;

enum End {
    Closed,
    Failed(hyper::Error),
    TooLong(State),
}

thread_local! {
    pub(super) static AWAKE: Cell<usize> = const { Cell::new(0) };
}

/// Counts a connection that has buffers.
struct Awake {
    _charge: Charge,
}

impl Awake {
    fn count() -> Awake {
        AWAKE.set(AWAKE.get() + 1);
        Awake { _charge: Charge::of(AWAKE_COST) }
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        AWAKE.set(AWAKE.get().saturating_sub(1));
    }
}

struct Handler(Arc<Activity>);

impl hyper::service::Service<Request<Incoming>> for Handler {
    type Response = Response<Outgoing>;
    type Error = Infallible;
    type Future = Exchange;

    fn call(&self, request: Request<Incoming>) -> Exchange {
        Exchange::begin(request, &self.0)
    }
}

fn should_rest_at_once(activity: &Activity) -> bool {
    activity.has_unfinished_head() || ((AWAKE.get() > CROWD || is_memory_short()) && activity.has_just_answered())
}

pub async fn serve(wire: Wire) -> Next {
    let _awake = Awake::count();
    let activity = wire.activity.clone();
    let handler = Handler(activity.clone());
    let mut connection =
        Builder::new().max_header_size(MAX_HEAD).serve_connection(TokioIo::new(wire), handler).with_upgrades();
    let mut watchdog = Watchdog::new();
    activity.flags.called.set(false);
    let end = poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
        Poll::Ready(result) => Poll::Ready(result.map_or_else(End::Failed, |()| End::Closed)),
        Poll::Pending if activity.must_close(cx) && !activity.is_busy() => Poll::Ready(End::Closed),
        Poll::Pending if should_rest_at_once(&activity) => Poll::Ready(End::TooLong(State::Idle)),
        Poll::Pending => watchdog.poll(cx, &activity, REST_AFTER).map(End::TooLong),
    })
    .await;
    // After an upgrade there are no parts: the tunnel has the wire.
    let Some((mut wire, unused)) = connection.into_parts().map(|parts| (parts.io.into_inner(), parts.read_buf)) else {
        return Next::Nothing;
    };
    match end {
        End::TooLong(State::Idle) => {
            wire.rest(&unused);
            return Next::Wait(wire);
        }
        End::Failed(error) if error.is_parse() && unused.starts_with(b"PRI * HTTP/2") => {
            wire.unread(&unused);
            return Next::Http2(wire);
        }
        End::Failed(error) if wire.owes_refusal => return refuse(wire, &unreadable(&error)),
        End::Failed(error) if !error.is_user() && !wire.is_guarded => {}
        End::Closed => {}
        End::Failed(_) | End::TooLong(_) => {
            // A response was cut off. To an HTTP/1.0 client, an orderly close would say that it is complete.
            if activity.flags.ends_by_close.get() {
                wire.socket.reset_on_close(true);
                wire.is_guarded = false;
            }
            // An earlier, complete answer may still be on its way.
            return if matches!(end, End::Failed(_)) { Next::Close(wire) } else { Next::Nothing };
        }
    }
    if activity.flags.may_be_sending.get() { Next::Linger(wire, Vec::new()) } else { Next::Close(wire) }
}

fn unreadable(error: &hyper::Error) -> Problem {
    if error.is_parse_too_large() {
        return head_too_large();
    }
    Problem::refusal(StatusCode::BAD_REQUEST, format!("The request is not valid HTTP: {error}."))
}

pub fn refuse(wire: Wire, problem: &Problem) -> Next {
    Next::Linger(wire, encode(problem))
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
