//! One request and its response, between a connection of either protocol and the service.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body::Body as _;

use super::activity::{Activity, InFlight, InputState, LastResponse, RecentEvent, RequestBodyState};
use super::bodies::{Incoming, OutgoingBody, with_body};
use super::max_forwards;
use super::memory::{self, MemoryDemand};
use super::reserve::ReservedSlot;
use super::service::Reply;
use super::validate::validate;
use crate::message::body::Body;
use crate::message::cors;
use crate::message::problem::Problem;
use crate::net::Charge;
use crate::upstream::DedicatedConnection;

pub struct Exchange {
    pending: Option<(Reply, InFlight)>,
    charge: Charge,
    reserved: Option<ReservedSlot>,
    version: Version,
    refused: bool,
    /// Set for a GET, whose response may safely be delayed or refused when memory is short.
    may_hold_answer: bool,
}

impl Exchange {
    pub fn begin(mut request: Request<impl Incoming>, activity: &Arc<Activity>) -> Exchange {
        activity.recent.store(RecentEvent::Request);
        if activity.listener().is_draining() {
            activity.listener().saw_request.store(true, Relaxed);
        }
        let version = request.version();
        let may_hold_answer = request.method() == Method::GET;
        let demand = MemoryDemand::of(&request, activity);
        let validity = validate(&mut request, activity);
        let refused = validity.is_err();
        if activity.request_body.load() != RequestBodyState::Abandoned {
            let is_absent = !refused && request.body().is_end_stream();
            activity.request_body.store(if is_absent { RequestBodyState::Absent } else { RequestBodyState::Possible });
        }
        let asking = if demand.is_at_risk { cors::head_for_grant(&request) } else { None };
        let called = catch_unwind(AssertUnwindSafe(|| call(request, validity, activity)));
        let mut reply = called.unwrap_or_else(|_| Reply::Now(after_panic()));
        activity.last_response.store(LastResponse::Immediate);
        let (mut charge, mut reserved) = (Charge::default(), None);
        if let Reply::Later(_) = reply {
            activity.last_response.store(LastResponse::Deferred);
            // Nothing has been sent or changed yet, since the future has not been polled.
            if !demand.has_room() && !activity.listener().service.is_essential() {
                reserved = demand.take_slot();
                if reserved.is_none() {
                    let (service, peer) = (activity.listener().service, activity.peer.clone());
                    reply = demand.when_met(reply.response(), move |refusal| match asking {
                        Some(head) => service.add_cors(&head, refusal, &peer),
                        None => refusal,
                    });
                }
            }
            charge.set(demand.bytes);
        }
        Exchange {
            pending: Some((reply, InFlight::new(activity))),
            charge,
            reserved,
            version,
            refused,
            may_hold_answer,
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.pending, Some((Reply::Now(_), _)))
    }

    /// Whether the response should say `Connection: close`. hyper closes a connection whose request body is abandoned,
    /// and the client must know that before its next request. An early success does not say it, because the client
    /// would stop its upload.
    fn is_last(&self, activity: &Activity, status: StatusCode) -> bool {
        let is_abandoned = activity.request_body.load() == RequestBodyState::Abandoned;
        let loses_body = is_abandoned || (activity.is_body_due() && !status.is_success());
        let lost_login = activity.dedicated.get().is_some_and(DedicatedConnection::is_lost);
        self.refused || loses_body || lost_login || activity.listener().is_draining()
    }
}

fn call(request: Request<impl Incoming>, validity: Result<(), Problem>, activity: &Arc<Activity>) -> Reply {
    let service = activity.listener().service;
    let mut request = with_body(request, activity, validity.is_ok());
    if let Err(problem) = validity {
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
    type Output = Result<Response<OutgoingBody>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        if let Some((reply, _)) = &mut self.pending
            && let Reply::Later(future) = reply
        {
            let polled = catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx)));
            *reply = Reply::Now(ready!(polled.unwrap_or_else(|_| Poll::Ready(after_panic()))));
        }
        let Some((Reply::Now(mut response), open)) = self.pending.take() else { return Poll::Pending };
        if self.may_hold_answer && memory::lacks_room(&response) && !open.0.listener().service.is_essential() {
            self.may_hold_answer = false;
            let granted = cors::headers_of(response.headers());
            let add_cors = move |mut refusal: Response<Body>| {
                cors::add(&granted, refusal.headers_mut());
                refusal
            };
            self.pending = Some((MemoryDemand::LARGE_ANSWER.when_met(async { response }, add_cors), open));
            return self.poll(cx);
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            open.0.input.store(InputState::Switched);
        } else if self.version != Version::HTTP_2 && self.is_last(&open.0, response.status()) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            // Otherwise hyper turns that header into the keep-alive that an HTTP/1.0 client asked for.
            *response.version_mut() = self.version;
        }
        if self.version == Version::HTTP_10 && response.size_hint().exact().is_none() {
            open.0.last_response.store(LastResponse::CloseDelimited);
        }
        let mut charge = std::mem::take(&mut self.charge);
        let is_stream = matches!(response.body(), Body::Stream(_));
        if is_stream {
            charge.add(memory::STREAM_COST);
        }
        let (_reserved, is_paced) = (self.reserved.take(), is_stream && self.version != Version::HTTP_2);
        Poll::Ready(Ok(response.map(|body| OutgoingBody { body, open, charge, _reserved, is_paced, error: None })))
    }
}
