//! A connection's life. It waits without buffers, and is given to hyper only while it has something to say.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::HeaderValue;
use tokio::io::{AsyncRead as _, AsyncWriteExt as _, ReadBuf};
use tokio::time::Instant;

use super::activity::{Activity, IDLE_LIMIT, PRESSED_LIMIT};
use super::serving::{Seat, Site};
use super::wire::Wire;
use super::{Peer, http1, http2, lobby};
use crate::net::{Deadline, Socket, Stream, timeout};
use crate::upstream::STALL_LIMIT;

/// How long a closing connection waits for its client to stop sending.
const LINGER: Duration = Duration::from_secs(5);

pub enum Next {
    Wait(Wire),
    Http2(Wire),
    Close(Wire),
    /// Sends these last bytes, and closes a connection whose client may still be sending.
    Linger(Wire, Vec<u8>),
    /// It has become a tunnel, or there is nobody left to write to.
    Nothing,
}

pub async fn serve(stream: Stream, from: Option<IpAddr>, seat: Seat) {
    let address = from.and_then(|from| HeaderValue::try_from(from.to_canonical().to_string()).ok());
    // One that will only be refused does not get to hold a descriptor for long.
    let idle_limit = if seat.over_limit { LINGER } else { IDLE_LIMIT };
    let activity = Activity::new(seat, Peer { address });
    let life = pin!(async {
        let mut next = Next::Wait(Wire::new(Socket::new(stream), activity.clone()));
        let mut idle = Deadline::after(idle_limit);
        // Each stage is boxed, so that a connection at rest is small.
        loop {
            next = match next {
                Next::Wait(wire) => {
                    let since = Instant::now();
                    idle.reset(since + idle_limit);
                    if !poll_fn(|cx| poll_request(&wire, since, &mut idle, cx)).await {
                        Next::Close(wire)
                    } else if lobby::is_needed(&wire) {
                        Box::pin(lobby::serve(wire)).await
                    } else {
                        Box::pin(http1::serve(wire)).await
                    }
                }
                Next::Http2(wire) => Box::pin(http2::serve(wire)).await,
                Next::Linger(wire, last) => Box::pin(linger(wire, last)).await,
                Next::Close(wire) => return Box::pin(close(wire)).await,
                Next::Nothing => return,
            };
        }
    });
    woken_by_changes(activity.site(), life).await;
}

/// Closing a socket with unread bytes resets it, and the client may lose the answer (RFC 9112 9.6).
async fn linger(mut wire: Wire, last: Vec<u8>) -> Next {
    wire.switch();
    drop(wire.take_unread());
    let farewell = async {
        wire.write_all(&last).await?;
        wire.shutdown().await?;
        poll_fn(|cx| poll_discard(&mut wire, cx)).await
    };
    timeout(LINGER, farewell).await;
    Next::Close(wire)
}

fn poll_discard(wire: &mut Wire, cx: &mut Context) -> Poll<io::Result<()>> {
    let mut space = [MaybeUninit::uninit(); 16 * 1024];
    loop {
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *wire).poll_read(cx, &mut buffer))?;
        if buffer.filled().is_empty() {
            return Poll::Ready(Ok(()));
        }
    }
}

/// The end of the last answer may still be waiting for a slow reader.
async fn close(wire: Wire) {
    let gave_up = timeout(STALL_LIMIT, wire.socket.sent()).await.is_none();
    if gave_up || wire.is_guarded {
        wire.socket.reset_on_close(gave_up);
    }
}

/// False if no request will come.
fn poll_request(wire: &Wire, since: Instant, idle: &mut Deadline, cx: &mut Context) -> Poll<bool> {
    let must_make_room = || wire.activity.site().crowded.load(Relaxed) && since.elapsed() >= PRESSED_LIMIT;
    match wire.poll_readable(cx) {
        Poll::Ready(result) => Poll::Ready(result.is_ok()),
        Poll::Pending if wire.activity.must_close(cx) || must_make_room() => Poll::Ready(false),
        Poll::Pending => idle.poll(cx).map(|()| false),
    }
}

/// Also polls `work` at each change of the site. Unlike `select!`, this takes no shared lock on the polls between.
async fn woken_by_changes(site: &Site, mut work: Pin<&mut impl Future<Output = ()>>) {
    let mut changed = pin!(site.changed.notified());
    let mut seen = None;
    poll_fn(|cx| {
        let changes = || Some(site.changes.load(Acquire));
        while seen != changes() {
            seen = changes();
            changed.set(site.changed.notified());
            while changed.as_mut().poll(cx).is_ready() {
                changed.set(site.changed.notified());
            }
        }
        work.as_mut().poll(cx)
    })
    .await
}
