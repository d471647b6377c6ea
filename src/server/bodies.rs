//! Wrappers for request and response bodies that keep the connection's `Activity` up to date.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::{Request, Version};
use http_body::{Frame, SizeHint};

use super::activity::{Activity, InFlight, OutputState, RequestBodyState};
use super::reserve::ReservedSlot;
use crate::message::body::{Body, BodyError, PollFrame};
use crate::message::fields;
use crate::net::Charge;
use crate::upstream::{STALL_LIMIT, Stall};

/// A request's body, as either protocol delivers it.
pub trait Incoming: http_body::Body<Data = Bytes, Error: Into<BodyError>> + Send + Sync + Unpin + 'static {}

impl<B: http_body::Body<Data = Bytes, Error: Into<BodyError>> + Send + Sync + Unpin + 'static> Incoming for B {}

pub struct OutgoingBody {
    pub body: Body,
    pub open: InFlight,
    pub charge: Charge,
    pub _reserved: Option<ReservedSlot>,
    /// Set for a streamed HTTP/1 body, which must not run ahead of hyper's writes.
    pub is_paced: bool,
    /// An error of `body` that has not been passed on yet.
    pub error: Option<BodyError>,
}

impl OutgoingBody {
    pub fn activity(&self) -> &Activity {
        &self.open.0
    }
}

impl http_body::Body for OutgoingBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        if self.is_paced {
            ready!(self.activity().pace.poll_room());
        }
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let polled = catch_unwind(AssertUnwindSafe(|| Pin::new(&mut self.body).poll_frame(cx)));
        match ready!(polled.unwrap_or_else(|_| Poll::Ready(Some(Err("the body panicked".into()))))) {
            Some(Ok(frame)) if self.is_paced => {
                self.activity().pace.note_queued(frame.data_ref().map_or(0, Bytes::len));
                Poll::Ready(Some(Ok(frame)))
            }
            // hyper discards its buffer on an error. Yielding once lets it first send the head and the data so far.
            Some(Err(error)) => {
                self.error = Some(error);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            frame => Poll::Ready(frame),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.error.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for OutgoingBody {
    fn drop(&mut self) {
        if !self.activity().is_blocked() {
            self.activity().output.store(OutputState::Buffered);
        }
    }
}

/// Wraps a request's body. The body of an invalid request is never read.
pub fn with_body(request: Request<impl Incoming>, activity: &Arc<Activity>, is_valid: bool) -> Request<Body> {
    if request.body().is_end_stream() {
        return request.map(|_| Body::empty());
    }
    activity.bodies_due.fetch_add(1, Relaxed);
    if !is_valid {
        return request.map(|_| Body::empty());
    }
    // A gRPC call may be quiet for as long as it likes.
    let stall = Stall::after((!fields::is_event_stream(request.headers())).then_some(STALL_LIMIT));
    let is_http1 = request.version() != Version::HTTP_2;
    request.map(|body| Body::stream(IncomingBody { body, stall, open: Some(InFlight::new(activity)), is_http1 }))
}

struct IncomingBody<B: Incoming> {
    body: B,
    stall: Stall,
    open: Option<InFlight>,
    is_http1: bool,
}

impl<B: Incoming> IncomingBody<B> {
    fn note<E>(&mut self, frame: &Option<Result<Frame<Bytes>, E>>) {
        match frame {
            Some(Err(_)) => self.give_up(),
            Some(Ok(_)) if !self.body.is_end_stream() => {}
            _ => _ = self.open.take().map(|open| open.0.bodies_due.fetch_sub(1, Relaxed)),
        }
    }

    fn give_up(&mut self) {
        if let Some(open) = self.open.take() {
            open.0.request_body.store(RequestBodyState::Abandoned);
        }
    }
}

/// Discards an unread body if it has already arrived, as a small one usually has, so that the connection can be reused.
impl<B: Incoming> Drop for IncomingBody<B> {
    fn drop(&mut self) {
        while self.is_http1
            && self.open.is_some()
            && let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(Waker::noop()))
        {
            self.note(&frame);
        }
        self.give_up();
    }
}

impl<B: Incoming> http_body::Body for IncomingBody<B> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        let frame = ready!(self.stall.check(cx, polled));
        self.note(&frame);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
