//! The bodies of an exchange, as the connection keeps track of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::{Request, Version};
use http_body::{Frame, SizeHint};

use super::activity::{Activity, Open};
use super::lane::PathNode;
use crate::message::body::{Body, BodyError};
use crate::message::fields;
use crate::net::Charge;
use crate::upstream::{STALL_LIMIT, Stall};

type Polled = Poll<Option<Result<Frame<Bytes>, BodyError>>>;

/// A request's body, as either protocol delivers it.
pub trait Incoming: http_body::Body<Data = Bytes, Error: Into<BodyError>> + Send + Sync + Unpin + 'static {}

impl<B: http_body::Body<Data = Bytes, Error: Into<BodyError>> + Send + Sync + Unpin + 'static> Incoming for B {}

pub struct Outgoing {
    body: Body,
    open: Open,
    pub charge: Charge,
    _place: Option<PathNode>,
    /// It must not run ahead of hyper's writes.
    is_paced: bool,
    error: Option<BodyError>,
}

impl Outgoing {
    pub fn new(body: Body, open: Open, charge: Charge, place: Option<PathNode>, is_http1: bool) -> Outgoing {
        Outgoing {
            is_paced: is_http1 && matches!(body, Body::Stream(_)),
            body,
            open,
            charge,
            _place: place,
            error: None,
        }
    }

    pub fn whole(&mut self) -> Option<&mut Bytes> {
        if let Body::Whole(bytes) = &mut self.body { Some(bytes) } else { None }
    }

    pub fn activity(&self) -> &Activity {
        &self.open.0
    }
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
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
            // An error drops what is buffered. A pause lets the client have the head and the part that came.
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

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.open.0.flags.unflushed.set(true);
    }
}

/// The body of a request that is not admitted is never read.
pub fn with_body(request: Request<impl Incoming>, activity: &Arc<Activity>, is_admitted: bool) -> Request<Body> {
    if request.body().is_end_stream() {
        return request.map(|_| Body::empty());
    }
    activity.bodies_due.fetch_add(1, Relaxed);
    if !is_admitted {
        return request.map(|_| Body::empty());
    }
    // A gRPC call may be quiet for as long as it likes.
    let stall = Stall::after((!fields::is_event_stream(request.headers())).then_some(STALL_LIMIT));
    let is_http1 = request.version() != Version::HTTP_2;
    request.map(|body| Body::stream(Arriving { body, stall, open: Some(Open::new(activity)), is_http1 }))
}

struct Arriving<B: Incoming> {
    body: B,
    stall: Stall,
    open: Option<Open>,
    is_http1: bool,
}

impl<B: Incoming> Arriving<B> {
    fn note<E>(&mut self, frame: &Option<Result<Frame<Bytes>, E>>) {
        match frame {
            Some(Err(_)) => self.give_up(),
            Some(Ok(_)) if !self.body.is_end_stream() => {}
            _ => _ = self.open.take().map(|open| open.0.bodies_due.fetch_sub(1, Relaxed)),
        }
    }

    fn give_up(&mut self) {
        if let Some(open) = self.open.take() {
            open.0.flags.left_a_body.set(true);
        }
    }
}

/// A small body that nobody wanted has usually come with its head, and need not cost the connection.
impl<B: Incoming> Drop for Arriving<B> {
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

impl<B: Incoming> http_body::Body for Arriving<B> {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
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
