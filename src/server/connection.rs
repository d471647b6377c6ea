//! The main loop of a client's connection. An idle connection has no buffers, and goes to hyper only when data arrives.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::HeaderValue;
use tokio::io::{AsyncRead as _, AsyncWriteExt as _, ReadBuf};
use tokio::time::Instant;

use super::activity::{Activity, IDLE_LIMIT, LIMIT_UNDER_PRESSURE};
use super::listener_state::{ConnectionSlot, ListenerState};
use super::service::Peer;
use super::stream::{ClientStream, Stage};
use super::{head_wait, http1, http2};
use crate::net::{Deadline, Socket, timeout};
use crate::upstream::STALL_LIMIT;

/// How long a closing connection waits for its client to stop sending.
const LINGER: Duration = Duration::from_secs(5);

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub async fn serve(socket: Socket, from: Option<IpAddr>, slot: ConnectionSlot) {
    let address = from.and_then(|from| HeaderValue::try_from(from.to_canonical().to_string()).ok());
    // A connection over the limit will only be refused, so it may not hold a descriptor for long.
    let idle_limit = if slot.over_limit { LINGER } else { IDLE_LIMIT };
    let activity = Activity::new(slot, Peer { connection_id: NEXT_ID.fetch_add(1, Relaxed), address });
    let life = pin!(async {
        let mut next = Stage::Wait(ClientStream::new(socket, activity.clone()));
        let mut idle = Deadline::after(idle_limit);
        // Each stage is boxed, so that an idle connection's future is small.
        loop {
            next = match next {
                Stage::Wait(stream) => {
                    let since = Instant::now();
                    idle.reset(since + idle_limit);
                    if !poll_fn(|cx| poll_request(&stream, since, &mut idle, cx)).await {
                        Stage::Close(stream)
                    } else if head_wait::is_needed(&stream) {
                        Box::pin(head_wait::serve(stream)).await
                    } else {
                        Box::pin(http1::serve(stream)).await
                    }
                }
                Stage::Http2(stream) => Box::pin(http2::serve(stream)).await,
                Stage::Linger(stream, last) => Box::pin(linger(stream, last)).await,
                Stage::Close(stream) => return Box::pin(close(stream)).await,
                Stage::Nothing => return,
            };
        }
    });
    woken_by_changes(activity.listener(), life).await;
}

/// Closing a socket with unread bytes resets it, and the client may lose the answer (RFC 9112 9.6).
async fn linger(mut stream: ClientStream, last: Vec<u8>) -> Stage {
    stream.switch();
    drop(stream.take_unread());
    let closing = async {
        stream.write_all(&last).await?;
        stream.shutdown().await?;
        poll_fn(|cx| poll_discard(&mut stream, cx)).await
    };
    timeout(LINGER, closing).await;
    Stage::Close(stream)
}

fn poll_discard(stream: &mut ClientStream, cx: &mut Context) -> Poll<io::Result<()>> {
    let mut space = [MaybeUninit::uninit(); 16 * 1024];
    loop {
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *stream).poll_read(cx, &mut buffer))?;
        if buffer.filled().is_empty() {
            return Poll::Ready(Ok(()));
        }
    }
}

/// Waits for a slow reader to take the end of the last response, and resets the connection if it does not.
async fn close(stream: ClientStream) {
    let gave_up = timeout(STALL_LIMIT, stream.socket.sent()).await.is_none();
    if gave_up || stream.resets_on_close {
        stream.socket.reset_on_close(gave_up);
    }
}

/// Waits for a request's first byte. Returns false if the connection should close instead.
fn poll_request(stream: &ClientStream, since: Instant, idle: &mut Deadline, cx: &mut Context) -> Poll<bool> {
    let must_make_room = || stream.activity.listener().crowded.load(Relaxed) && since.elapsed() >= LIMIT_UNDER_PRESSURE;
    match stream.poll_readable(cx) {
        Poll::Ready(result) => Poll::Ready(result.is_ok()),
        Poll::Pending if stream.activity.must_close(cx) || must_make_room() => Poll::Ready(false),
        Poll::Pending => idle.poll(cx).map(|()| false),
    }
}

/// Also polls `work` whenever the listener's state changes. Unlike `select!`, other polls take no shared lock.
async fn woken_by_changes(listener: &ListenerState, mut work: Pin<&mut impl Future<Output = ()>>) {
    let mut changed = pin!(listener.changed.notified());
    let mut seen = None;
    poll_fn(|cx| {
        let changes = || Some(listener.changes.load(Acquire));
        while seen != changes() {
            seen = changes();
            changed.set(listener.changed.notified());
            while changed.as_mut().poll(cx).is_ready() {
                changed.set(listener.changed.notified());
            }
        }
        work.as_mut().poll(cx)
    })
    .await
}
