//! A slow body streams to its caller as it comes, and is still stored if it ends in time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;
use http::header;
use http::response::Parts;
use http_body::Frame;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use super::commit::commit;
use super::download::Download;
use super::fill::{Fill, Purpose};
use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;
use crate::cache::storing::Storable;
use crate::message::body::{Body, BodyCollector, BodyError, CollectEnd};
use crate::proxy::parts::Proxy;
use crate::upstream::{Failure, STALL_LIMIT};

/// What a chunk costs in the channel, besides its bytes.
const CHUNK_OVERHEAD: usize = 128;

/// The channel holds all that has been gathered, so a caller that does not read delays nobody.
enum Relayed {
    Chunk(Bytes, Reservation),
    /// All that remains. A channel that closes without it means a cut-off body.
    Rest(Body),
}

pub fn relay(proxy: &'static Proxy, fill: Fill, head: Parts, collector: BodyCollector, storable: Storable) -> Download {
    let (caller, receiver) = unbounded_channel();
    tokio::spawn(read_on(proxy, fill, head.clone(), collector, storable, caller));
    Download::Slow { head, body: Body::stream(RelayedBody { receiver, rest: None }) }
}

async fn read_on(
    proxy: &'static Proxy,
    mut fill: Fill,
    head: Parts,
    mut collector: BodyCollector,
    storable: Storable,
    caller: UnboundedSender<Relayed>,
) {
    // Once nobody waits for it, a body is read on only for its caller, or for as long as a refresh may take.
    let time_without_caller = if fill.miss.previous.is_some() { STALL_LIMIT } else { Duration::ZERO };
    let caller_gone = async {
        caller.closed().await;
        sleep(time_without_caller).await;
    };
    let wait = time_that_others_wait(proxy, &fill, &head);
    let waiters_released = async {
        sleep(wait).await;
        (fill.leader, fill.lease) = (None, None);
    };
    let mut sent = 0;
    let end = tokio::select! {
        end = copy_to(&caller, &mut collector, &mut sent, proxy.cache.max_body()) => end,
        _ = join(caller_gone, waiters_released) => return,
    };
    let (download, rest) = match end {
        Ok(CollectEnd::Complete) => {
            (Download::gathered(head, collector.into_body(0), CollectEnd::Complete, Ok(storable)), Some(Body::empty()))
        }
        Ok(end) => (Download::gathered(head, Body::empty(), end, Ok(storable)), Some(collector.into_body(sent))),
        Err(error) => (Download::Failed(Failure::from_body_error(error)), None),
    };
    // The body ends for its caller only once it is stored, so that the caller's next request finds it.
    let result = commit(proxy, &mut fill, download).await.result;
    fill.finish(&result);
    if let Some(rest) = rest {
        _ = caller.send(Relayed::Rest(rest));
    }
}

/// A body without a length may never end, so nobody waits for it. A refresh keeps others from starting for as long as
/// the old entry answers.
fn time_that_others_wait(proxy: &Proxy, fill: &Fill, head: &Parts) -> Duration {
    let mut until = fill.began;
    if head.headers.contains_key(header::CONTENT_LENGTH) {
        until = fill.began + proxy.forwarder.timeout();
    }
    if let Some(stale) = fill.miss.previous.as_ref().filter(|_| fill.purpose == Purpose::Refresh) {
        until = until.max(stale.lifetime.serve_stale_until);
    }
    until.since(Moment::now())
}

async fn copy_to(
    caller: &UnboundedSender<Relayed>,
    collector: &mut BodyCollector,
    sent: &mut usize,
    max_body: usize,
) -> Result<CollectEnd, BodyError> {
    loop {
        let new = &collector.bytes()[*sent..];
        let Some(room) = BUDGET.try_reserve_spare(new.len() + CHUNK_OVERHEAD) else { return Ok(CollectEnd::NoRoom) };
        _ = caller.send(Relayed::Chunk(Bytes::copy_from_slice(new), room));
        *sent = collector.bytes().len();
        if let Some(end) = collector.step(max_body).await? {
            return Ok(end);
        }
    }
}

struct RelayedBody {
    receiver: UnboundedReceiver<Relayed>,
    rest: Option<Body>,
}

impl http_body::Body for RelayedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        loop {
            if let Some(rest) = &mut self.rest {
                return Pin::new(rest).poll_frame(cx);
            }
            match ready!(self.receiver.poll_recv(cx)) {
                Some(Relayed::Chunk(data, _)) if data.is_empty() => {}
                Some(Relayed::Chunk(data, _room)) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Some(Relayed::Rest(rest)) => self.rest = Some(rest),
                None => return Poll::Ready(Some(Err("the upstream's body was cut off".into()))),
            }
        }
    }
}
