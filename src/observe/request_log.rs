//! The one place where a request is counted and logged, and where calls to the upstream are.

use std::time::Duration;

use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, StatusCode};

use super::counters::{Counter, Counts, RouteCounters, code};
use super::pulse::{CallEnd, PULSE};
use super::shapes::{self, PathShape};
use crate::base::time::Moment;
use crate::cache::outcome::{Class, Outcome};
use crate::message::target::without_session;
use crate::server::Peer;
use crate::upstream::Failure;

const MAX_LOGGED_PATH: usize = 1024;

pub struct RequestLog {
    pub arrived: Moment,
    counters: &'static RouteCounters,
    shape: Option<RequestShape>,
    line: Option<Box<AccessLine>>,
}

enum RequestShape {
    Known(&'static PathShape),
    /// The answer decides whether it is worth a place in the table.
    New(PathAndQuery),
}

/// A request that waits for its answer. It is dropped without one if the client leaves.
pub struct WaitingRequest {
    log: RequestLog,
    answer: Option<(Outcome, StatusCode)>,
}

/// What the access log says of a request. It holds no query and no header that a secret could be in.
struct AccessLine {
    method: Method,
    path: String,
    client: Option<HeaderValue>,
    trace_id: Option<String>,
}

/// Counted when it is dropped, since a call that is given up has reached the upstream too.
pub struct UpstreamCall {
    counters: &'static RouteCounters,
    began: Moment,
    status: Option<StatusCode>,
    end: CallEnd,
}

impl RequestLog {
    #[inline]
    pub fn begin(counters: &'static RouteCounters, has_access_log: bool, request: &Parts, peer: &Peer) -> RequestLog {
        let line = has_access_log.then(|| AccessLine::new(request, peer));
        let shape = counters.has_shapes.then(|| match shapes::find(request.uri.path()) {
            Some(shape) => Some(RequestShape::Known(shape)),
            None => request.uri.path_and_query().cloned().map(RequestShape::New),
        });
        RequestLog { arrived: Moment::now(), counters, shape: shape.flatten(), line }
    }

    #[inline]
    pub fn answered_at_once(self, outcome: Outcome, status: StatusCode) {
        // The request waited for nothing, and reading the clock again would cost more than all the counting.
        self.count(Some((outcome, status))).waits.buckets[0].add(1);
    }

    pub fn waiting(self) -> WaitingRequest {
        PULSE.begin_waiting(self.arrived);
        WaitingRequest { log: self, answer: None }
    }

    /// Returns the route's counts.
    #[inline]
    fn count(&self, answer: Option<(Outcome, StatusCode)>) -> &Counts<Counter> {
        let (outcome, status) = answer.unzip();
        let (class, reason) = (outcome.map_or(Class::Abandoned, Outcome::class), outcome.and_then(Outcome::reason));
        let add_to = |counts: &Counts<Counter>| {
            counts.requests[class as usize].add(1);
            if status.is_some() {
                counts.responses[code(status)].add(1);
            }
            if let Some(reason) = reason {
                counts.not_stored[reason as usize].add(1);
            }
        };
        match &self.shape {
            Some(RequestShape::Known(shape)) => add_to(shape.counts.mine()),
            Some(RequestShape::New(target)) => add_to(shapes::of_answered(target.path(), status).counts.mine()),
            None => {}
        }
        if let Some(line) = &self.line {
            line.write(self, answer);
        }
        let counts = self.counters.mine();
        add_to(counts);
        counts
    }
}

impl WaitingRequest {
    /// It is counted when it is dropped, which follows at once.
    pub fn answered(&mut self, outcome: Outcome, status: StatusCode) {
        self.answer = Some((outcome, status));
    }
}

impl Drop for WaitingRequest {
    fn drop(&mut self) {
        PULSE.end_waiting(self.log.arrived);
        self.log.count(self.answer).waits.observe(Moment::now().since(self.log.arrived));
    }
}

impl AccessLine {
    #[cold]
    fn new(request: &Parts, peer: &Peer) -> Box<AccessLine> {
        let path = without_session(request.uri.path());
        let trace_id = request.headers.get("traceparent").and_then(|parent| parent.to_str().ok()?.split('-').nth(1));
        Box::new(AccessLine {
            method: request.method.clone(),
            path: path[..path.floor_char_boundary(MAX_LOGGED_PATH)].to_owned(),
            client: peer.address.clone(),
            trace_id: trace_id.filter(|id| id.len() == 32 && u128::from_str_radix(id, 16).is_ok()).map(str::to_owned),
        })
    }

    #[cold]
    fn write(&self, log: &RequestLog, answer: Option<(Outcome, StatusCode)>) {
        let (outcome, status) = answer.unzip();
        tracing::info!(
            target: "seawall::access",
            method = self.method.as_str(),
            path = self.path,
            route = log.counters.route,
            status = status.map(|status| status.as_u16()),
            outcome = outcome.map_or(Class::Abandoned, Outcome::class).name(),
            detail = outcome.and_then(Outcome::detail).map(|detail| detail.name()),
            millis = Moment::now().since(log.arrived).div_duration_f64(Duration::from_millis(1)),
            client = self.client.as_ref().and_then(|client| client.to_str().ok()),
            trace_id = self.trace_id,
            "request"
        );
    }
}

impl UpstreamCall {
    pub fn begin(counters: &'static RouteCounters) -> UpstreamCall {
        UpstreamCall { counters, began: Moment::now(), status: None, end: CallEnd::GivenUp }
    }

    pub fn answered(&mut self, status: StatusCode) {
        self.status = Some(status);
        self.end = if status.is_server_error() { CallEnd::Failed } else { CallEnd::Answered };
    }

    pub fn failed(&mut self, failure: &Failure) {
        if !failure.is_clients_fault() {
            self.end = CallEnd::Failed;
        }
    }
}

impl Drop for UpstreamCall {
    fn drop(&mut self) {
        let (counts, now) = (self.counters.mine(), Moment::now());
        counts.upstream_calls[code(self.status)].add(1);
        counts.upstream_waits.observe(now.since(self.began));
        PULSE.call_ended(self.end, now);
    }
}
