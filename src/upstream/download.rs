//! The body of an HTTP/1.1 response. It drives its connection, and returns it to the pool at the end.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;

use super::link::Link;
use super::pool::Pool;
use super::stall::{STALL_LIMIT, Stall};
use crate::message::body::{Body, BodyError};
use crate::message::fields;

/// A body of unannounced length may be a feed of changes, which is quiet for as long as nothing changes.
const FEED_STALL_LIMIT: Duration = Duration::from_mins(60);

struct Download {
    /// Read while looking for a body that had come whole.
    first: Option<hyper::Result<Frame<Bytes>>>,
    rest: Incoming,
    link: Option<Box<Link>>,
    pool: Pool,
    stall: Stall,
}

/// A body that arrived together with its head is `Whole`, and its connection is free at once.
pub fn body(headers: &HeaderMap, mut rest: Incoming, mut link: Box<Link>, pool: Pool, timeout: Duration) -> Body {
    let mut first = None;
    let announced = rest.size_hint().exact();
    if announced.is_some_and(|length| length > 0)
        && let Poll::Ready(frame) =
            link.drive(&mut Context::from_waker(Waker::noop()), |cx| Pin::new(&mut rest).poll_frame(cx))
    {
        first = frame;
    }
    if rest.is_end_stream() {
        pool.put(link);
        return Body::Whole(first.and_then(|frame| frame.ok()?.into_data().ok()).unwrap_or_default());
    }
    let limit = match announced {
        Some(_) => Some(STALL_LIMIT.max(timeout)),
        None if fields::is_event_stream(headers) => None,
        None => Some(FEED_STALL_LIMIT.max(timeout)),
    };
    Body::stream(Download { first, rest, link: Some(link), pool, stall: Stall::after(limit) })
}

impl http_body::Body for Download {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Download { first, rest, link, pool, stall } = self.get_mut();
        let polled = match (first.take(), link.as_mut()) {
            (Some(first), _) => Poll::Ready(Some(first)),
            (None, Some(link)) => link.drive(cx, |cx| Pin::new(&mut *rest).poll_frame(cx)),
            (None, None) => return Poll::Ready(None),
        };
        let frame = ready!(stall.check(cx, polled)).transpose()?;
        // hyper does not poll a body again after its last byte or its trailers.
        if (frame.as_ref().is_none_or(Frame::is_trailers) || rest.is_end_stream())
            && let Some(link) = link.take()
        {
            pool.put(link);
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.link.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        self.rest.size_hint().exact().map(|rest| SizeHint::with_exact(rest + first as u64)).unwrap_or_default()
    }
}
