//! HTTP/1.0 and 1.1, from the first byte of a request until the connection rests, changes protocol or closes.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt as _;
use tokio::time::timeout;

use super::activity::{HEAD_LIMIT, State, Watchdog};
use super::admit::{MAX_HEAD, head_too_large};
use super::exchange::Handler;
use super::wire::Wire;
use crate::model::problem::Problem;

/// After this long without a request, a connection gives up its buffers.
const REST_AFTER: Duration = Duration::from_secs(1);
/// Among more connections than this on a thread, one gives them up at once. Its own would have left the processor's
/// cache by its next request, and fetching them back costs more than making new ones.
pub(super) const CROWD: usize = 256;
/// How long a closing connection waits for its client to stop sending.
pub const LINGER: Duration = Duration::from_secs(5);

pub enum Next {
    Wait(Wire),
    Http2(Wire),
    Close(Wire),
    /// It has become a tunnel, or its client has stopped reading.
    Nothing,
}

enum End {
    Closed,
    Failed(hyper::Error),
    TooLong(State),
}

thread_local! {
    pub(super) static AWAKE: Cell<usize> = const { Cell::new(0) };
}

/// Counts a connection that has buffers.
struct Awake;

impl Awake {
    fn count() -> Awake {
        AWAKE.set(AWAKE.get() + 1);
        Awake
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        AWAKE.set(AWAKE.get().saturating_sub(1));
    }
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
        Poll::Pending if AWAKE.get() > CROWD && activity.has_just_answered() => Poll::Ready(End::TooLong(State::Idle)),
        Poll::Pending => watchdog.poll(cx, &activity, REST_AFTER).map(End::TooLong),
    })
    .await;
    // After an upgrade there are no parts: the tunnel has the wire.
    let Some((mut wire, unused)) = connection.into_parts().map(|parts| (parts.io.into_inner(), parts.read_buf)) else {
        return Next::Nothing;
    };
    let refusal = match end {
        End::TooLong(State::Idle) => {
            // A blank line after a request is no start of another (RFC 9112 2.2).
            wire.unread(if unused.iter().all(|byte| b"\r\n".contains(byte)) { &[] } else { &unused });
            return Next::Wait(wire);
        }
        End::Failed(error) if error.is_parse() && unused.starts_with(b"PRI * HTTP/2") => {
            wire.unread(&unused);
            return Next::Http2(wire);
        }
        End::TooLong(State::ReadingHead) => {
            let detail = format!("A request's head must arrive within {} s.", HEAD_LIMIT.as_secs());
            Some(Problem::refusal(StatusCode::REQUEST_TIMEOUT, detail))
        }
        End::Failed(error) if wire.owes_refusal => Some(unreadable(&error)),
        End::Failed(error) if !error.is_user() && !wire.is_guarded => None,
        End::Closed => None,
        End::Failed(_) | End::TooLong(_) => {
            // A response was cut off. To an HTTP/1.0 client, an orderly close would say that it is complete.
            if activity.flags.ends_by_close.get() {
                wire.socket.reset_on_close(true);
                wire.is_guarded = false;
            }
            // An earlier, complete answer may still be on its way.
            return if matches!(end, End::Failed(_)) { Next::Close(wire) } else { Next::Nothing };
        }
    };
    if refusal.is_some() || activity.flags.may_be_sending.get() {
        timeout(LINGER, close_gently(&mut wire, refusal)).await.ok();
    }
    Next::Close(wire)
}

fn unreadable(error: &hyper::Error) -> Problem {
    if error.is_parse_too_large() {
        return head_too_large();
    }
    Problem::refusal(StatusCode::BAD_REQUEST, format!("The request is not valid HTTP: {error}."))
}

/// Closing a socket with unread bytes resets it, and the client may lose the answer (RFC 9112 9.6).
async fn close_gently(wire: &mut Wire, refusal: Option<Problem>) -> io::Result<u64> {
    wire.switch();
    if let Some(problem) = refusal {
        wire.write_all(&encode(&problem)).await?;
    }
    wire.shutdown().await?;
    tokio::io::copy(wire, &mut tokio::io::sink()).await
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
