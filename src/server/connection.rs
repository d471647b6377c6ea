//! A connection's life. It waits without buffers, and is given to hyper only while it has something to say.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use http::HeaderValue;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::activity::{Activity, IDLE_LIMIT};
use super::http1::{self, Next};
use super::serving::{Seat, Site};
use super::wire::Wire;
use super::{Peer, http2};
use crate::net::{Socket, Stream};
use crate::upstream::STALL_LIMIT;

pub async fn serve(stream: Stream, from: Option<IpAddr>, seat: Seat) {
    let address = from.and_then(|from| HeaderValue::try_from(from.to_canonical().to_string()).ok());
    // One that will only be refused does not get to hold a descriptor for long.
    let idle_limit = if seat.over_limit { http1::LINGER } else { IDLE_LIMIT };
    let activity = Activity::new(seat, Peer { address });
    let life = pin!(async {
        let mut wire = Wire::new(Socket::new(stream), activity.clone());
        let mut idle = pin!(sleep(idle_limit));
        while poll_fn(|cx| poll_request(&wire, idle.as_mut(), cx)).await {
            wire = match Box::pin(http1::serve(wire)).await {
                Next::Wait(wire) => wire,
                Next::Http2(wire) => return Box::pin(http2::serve(wire)).await,
                Next::Close(wire) => return close(wire).await,
                Next::Nothing => return,
            };
            idle.as_mut().reset(Instant::now() + idle_limit);
        }
        close(wire).await;
    });
    woken_by_drain(activity.site(), life).await;
}

/// The end of the last answer may still be waiting for a slow reader.
async fn close(wire: Wire) {
    let gave_up = timeout(STALL_LIMIT, wire.socket.sent()).await.is_err();
    if gave_up || wire.is_guarded {
        wire.socket.reset_on_close(gave_up);
    }
}

/// False if no request will come.
fn poll_request(wire: &Wire, idle: Pin<&mut Sleep>, cx: &mut Context) -> Poll<bool> {
    match wire.poll_readable(cx) {
        Poll::Ready(result) => Poll::Ready(result.is_ok()),
        Poll::Pending if wire.activity.must_close(cx) => Poll::Ready(false),
        Poll::Pending => idle.poll(cx).map(|()| false),
    }
}

/// Also polls `work` at each step of a drain. Unlike `select!`, this takes no shared lock on the polls between.
async fn woken_by_drain(site: &Site, mut work: Pin<&mut impl Future<Output = ()>>) {
    let mut changed = pin!(site.changed.notified());
    let mut seen = None;
    poll_fn(|cx| {
        let phase = || Some((site.draining.load(Relaxed), site.closing.load(Relaxed)));
        while seen != phase() {
            seen = phase();
            changed.set(site.changed.notified());
            while changed.as_mut().poll(cx).is_ready() {
                changed.set(site.changed.notified());
            }
        }
        work.as_mut().poll(cx)
    })
    .await
}
