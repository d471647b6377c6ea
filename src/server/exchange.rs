//! One request and its response, between a connection of either protocol and the service.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body::Body as _;

use super::activity::{Activity, Open};
use super::admit::admit;
use super::bodies::{Incoming, Outgoing, with_body};
use super::lane::PathNode;
use super::room::{self, Demand};
use super::{Reply, max_forwards};
use crate::message::body::Body;
use crate::message::problem::Problem;
use crate::net::Charge;
use crate::upstream::DedicatedConnection;

pub struct Exchange {
    pending: Option<(Reply, Open)>,
    charge: Charge,
    place: Option<PathNode>,
    version: Version,
    refused: bool,
    /// A read loses nothing if its answer is held back for want of memory, and then refused.
    may_hold_answer: bool,
}

impl Exchange {
    pub fn begin(mut request: Request<impl Incoming>, activity: &Arc<Activity>) -> Exchange {
        activity.flags.called.set(true);
        if activity.site().draining.load(Relaxed) {
            activity.site().asked.store(true, Relaxed);
        }
        let version = request.version();
        let may_hold_answer = request.method() == Method::GET;
        let demand = Demand::of(&request, activity);
        let admitted = admit(&mut request, activity);
        let refused = admitted.is_err();
        activity.flags.may_be_sending.set(refused || !request.body().is_end_stream());
        let called = catch_unwind(AssertUnwindSafe(|| call(request, admitted, activity)));
        let mut reply = called.unwrap_or_else(|_| Reply::Now(after_panic()));
        activity.flags.answered_at_once.set(matches!(reply, Reply::Now(_)));
        let (mut charge, mut place) = (Charge::default(), None);
        if let Reply::Later(_) = reply {
            // Nothing has been sent or changed yet, since the future has not been polled.
            if !demand.has_room() && !activity.site().service.is_essential() {
                place = demand.take_place();
                if place.is_none() {
                    reply = demand.when_met(reply.response());
                }
            }
            charge.set(demand.bytes);
        }
        Exchange { pending: Some((reply, Open::new(activity))), charge, place, version, refused, may_hold_answer }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.pending, Some((Reply::Now(_), _)))
    }

    /// hyper closes a connection whose body is given up, and a client that is not told sends its next request there.
    /// But one that is told stops sending, which after an early success would cut its upload short.
    fn is_last(&self, activity: &Activity, status: StatusCode) -> bool {
        let loses_body = activity.flags.left_a_body.get() || (activity.is_body_due() && !status.is_success());
        let lost_login = activity.dedicated.get().is_some_and(DedicatedConnection::is_lost);
        self.refused || loses_body || lost_login || activity.site().draining.load(Relaxed)
    }
}

fn call(request: Request<impl Incoming>, admitted: Result<(), Problem>, activity: &Arc<Activity>) -> Reply {
    let service = activity.site().service;
    let mut request = with_body(request, activity, admitted.is_ok());
    if let Err(problem) = admitted {
        return service.refuse(&request.into_parts().0, &problem, &activity.peer);
    }
    match max_forwards::count_hop(&mut request, service.methods()) {
        Some(answer) => Reply::Now(answer),
        None => service.call(request, &activity.peer),
    }
}

fn after_panic() -> Response<Body> {
    let detail = "seawall failed on this request. Its log has the cause.";
    Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "proxy_internal_error", detail).response()
}

impl Future for Exchange {
    type Output = Result<Response<Outgoing>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        if let Some((reply, _)) = &mut self.pending
            && let Reply::Later(future) = reply
        {
            let polled = catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx)));
            *reply = Reply::Now(ready!(polled.unwrap_or_else(|_| Poll::Ready(after_panic()))));
        }
        let Some((Reply::Now(mut response), open)) = self.pending.take() else { return Poll::Pending };
        if self.may_hold_answer && room::lacks_room(&response) && !open.0.site().service.is_essential() {
            self.may_hold_answer = false;
            self.pending = Some((Demand::LARGE_ANSWER.when_met(async { response }), open));
            return self.poll(cx);
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            open.0.flags.switched.set(true);
        } else if self.version != Version::HTTP_2 && self.is_last(&open.0, response.status()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            // Otherwise hyper turns that header into the keep-alive that an HTTP/1.0 client asked for.
            *response.version_mut() = self.version;
        }
        open.0.flags.ends_by_close.set(self.version == Version::HTTP_10 && response.size_hint().exact().is_none());
        let mut charge = std::mem::take(&mut self.charge);
        room::charge_for(&response, &mut charge);
        let (place, is_http1) = (self.place.take(), self.version != Version::HTTP_2);
        Poll::Ready(Ok(response.map(|body| Outgoing::new(body, open, charge, place, is_http1))))
    }
}
