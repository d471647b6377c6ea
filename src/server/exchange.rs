//! One request and its response, between hyper and the service.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Version, header};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;

use super::activity::{Activity, Open};
use super::admit::admit;
use super::{Reply, max_forwards};
use crate::model::body::{Body, BodyError};
use crate::model::fields;
use crate::upstream::{DedicatedConnection, STALL_LIMIT, Stall};

type Polled = Poll<Option<Result<Frame<Bytes>, BodyError>>>;

pub struct Handler(pub Arc<Activity>);

impl hyper::service::Service<Request<Incoming>> for Handler {
    type Response = Response<Outgoing>;
    type Error = Infallible;
    type Future = Exchange;

    fn call(&self, mut request: Request<Incoming>) -> Exchange {
        let activity = &self.0;
        activity.flags.called.set(true);
        if activity.site().draining.load(Relaxed) {
            activity.site().asked.store(true, Relaxed);
        }
        let version = request.version();
        let admitted = admit(&mut request, activity);
        let refused = admitted.is_err();
        activity.flags.may_be_sending.set(refused || !request.body().is_end_stream());
        if !request.body().is_end_stream() {
            activity.bodies_due.fetch_add(1, Relaxed);
        }
        let service = activity.site().service;
        let reply = match admitted {
            Ok(()) => {
                let mut request = with_body(request, activity);
                match max_forwards::count_hop(&mut request, service.methods()) {
                    Some(answer) => Reply::Now(answer),
                    None => service.call(request, &activity.peer),
                }
            }
            Err(problem) => service.refuse(&request.into_parts().0, &problem, &activity.peer),
        };
        Exchange { pending: Some((reply, Open::new(activity))), version, refused }
    }
}

pub struct Exchange {
    pending: Option<(Reply, Open)>,
    version: Version,
    refused: bool,
}

impl Exchange {
    /// hyper closes a connection whose body is given up, and a client that is not told sends its next request there.
    /// But one that is told stops sending, which after an early success would cut its upload short.
    fn is_last(&self, activity: &Activity, status: StatusCode) -> bool {
        let loses_body = activity.flags.left_a_body.get() || (activity.is_body_due() && !status.is_success());
        let lost_login = activity.dedicated.get().is_some_and(DedicatedConnection::is_lost);
        self.refused || loses_body || lost_login || activity.site().draining.load(Relaxed)
    }
}

impl Future for Exchange {
    type Output = Result<Response<Outgoing>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        if let Some((reply, _)) = &mut self.pending
            && let Reply::Later(future) = reply
        {
            *reply = Reply::Now(ready!(future.as_mut().poll(cx)));
        }
        let Some((Reply::Now(mut response), open)) = self.pending.take() else { return Poll::Pending };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            open.0.flags.switched.set(true);
        } else if self.version != Version::HTTP_2 && self.is_last(&open.0, response.status()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            // Otherwise hyper turns that header into the keep-alive that an HTTP/1.0 client asked for.
            *response.version_mut() = self.version;
        }
        open.0.flags.ends_by_close.set(self.version == Version::HTTP_10 && response.size_hint().exact().is_none());
        Poll::Ready(Ok(response.map(|body| Outgoing { body, open, unread: false, error: None })))
    }
}

pub struct Outgoing {
    body: Body,
    open: Open,
    /// hyper has taken a frame and not come back for the next.
    unread: bool,
    error: Option<BodyError>,
}

impl Outgoing {
    fn set_unread(&mut self, unread: bool) {
        match (std::mem::replace(&mut self.unread, unread), unread) {
            (false, true) => self.open.0.unread.fetch_add(1, Relaxed),
            (true, false) => self.open.0.unread.fetch_sub(1, Relaxed),
            _ => 0,
        };
    }
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        let unread = polled.is_ready() && !self.body.is_end_stream();
        self.set_unread(unread);
        let Poll::Ready(Some(Err(error))) = polled else { return polled };
        // On an error hyper drops what it has buffered. A pause lets the client have the head and the part that came.
        self.error = Some(error);
        cx.waker().wake_by_ref();
        Poll::Pending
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
        self.set_unread(false);
        self.open.0.flags.unflushed.set(true);
    }
}

fn with_body(request: Request<Incoming>, activity: &Arc<Activity>) -> Request<Body> {
    if request.body().is_end_stream() {
        return request.map(|_| Body::empty());
    }
    // A gRPC call may be quiet for as long as it likes.
    let stall = Stall::after((!fields::is_event_stream(request.headers())).then_some(STALL_LIMIT));
    request.map(|body| Body::stream(Arriving { body, stall, open: Some(Open::new(activity)) }))
}

struct Arriving {
    body: Incoming,
    stall: Stall,
    open: Option<Open>,
}

impl Arriving {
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
impl Drop for Arriving {
    fn drop(&mut self) {
        while self.open.is_some()
            && let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(&mut Context::from_waker(Waker::noop()))
        {
            self.note(&frame);
        }
        self.give_up();
    }
}

impl http_body::Body for Arriving {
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
