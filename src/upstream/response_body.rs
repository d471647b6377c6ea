//! The body of an HTTP/1.1 response. It returns its connection to the pool at the end.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;

use super::http1::Http1Connection;
use super::pool::Pool;
use super::stall::{STALL_LIMIT, Stall};
use crate::message::body::{Body, BodyError, PollFrame};
use crate::message::fields;

/// A body of unannounced length may be a feed of changes, which is quiet for as long as nothing changes.
const FEED_STALL_LIMIT: Duration = Duration::from_mins(60);

struct ResponseBody {
    /// A frame that was read while checking whether the body had arrived whole.
    first: Option<hyper::Result<Frame<Bytes>>>,
    rest: Incoming,
    connection: Option<Box<Http1Connection>>,
    pool: Pool,
    stall: Stall,
}

/// A body that arrived together with its head is `Whole`, and its connection is free at once.
pub fn wrap(
    headers: &HeaderMap,
    mut rest: Incoming,
    connection: Box<Http1Connection>,
    pool: Pool,
    timeout: Duration,
) -> Body {
    let mut first = None;
    let announced = rest.size_hint().exact();
    if announced.is_some_and(|length| length > 0)
        && let Poll::Ready(frame) = Pin::new(&mut rest).poll_frame(&mut Context::from_waker(Waker::noop()))
    {
        first = frame;
    }
    if rest.is_end_stream() {
        pool.put(connection);
        return Body::Whole(first.and_then(|frame| frame.ok()?.into_data().ok()).unwrap_or_default());
    }
    let limit = match announced {
        Some(_) => Some(STALL_LIMIT.max(timeout)),
        None if fields::is_event_stream(headers) => None,
        None => Some(FEED_STALL_LIMIT.max(timeout)),
    };
    Body::stream(ResponseBody { first, rest, connection: Some(connection), pool, stall: Stall::after(limit) })
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let ResponseBody { first, rest, connection, pool, stall } = self.get_mut();
        let polled = match (first.take(), &connection) {
            (Some(first), _) => Poll::Ready(Some(first)),
            (None, Some(_)) => Pin::new(&mut *rest).poll_frame(cx),
            (None, None) => return Poll::Ready(None),
        };
        let frame = ready!(stall.check(cx, polled)).transpose()?;
        // hyper does not poll a body again after its last byte or its trailers.
        if (frame.as_ref().is_none_or(Frame::is_trailers) || rest.is_end_stream())
            && let Some(connection) = connection.take()
        {
            pool.put(connection);
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.connection.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let first = self.first.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()).map_or(0, Bytes::len);
        self.rest.size_hint().exact().map(|rest| SizeHint::with_exact(rest + first as u64)).unwrap_or_default()
    }
}
