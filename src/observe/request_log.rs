//! The one place where a request is counted and logged, and where calls to the upstream are.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};

use super::counters::{RouteCounters, code};
use crate::base::time::Moment;
use crate::cache::outcome::{Class, Outcome};
use crate::message::target::without_session;
use crate::server::Peer;

const MAX_LOGGED_PATH: usize = 1024;

pub struct RequestLog {
    pub arrived: Moment,
    counters: &'static RouteCounters,
    line: Option<Box<AccessLine>>,
}

/// A request that waits for its answer. It is dropped without one if the client leaves.
pub struct WaitingRequest {
    log: RequestLog,
    is_answered: bool,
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
}

impl RequestLog {
    #[inline]
    pub fn begin(counters: &'static RouteCounters, has_access_log: bool, request: &Parts, peer: &Peer) -> RequestLog {
        let line = has_access_log.then(|| AccessLine::new(request, peer));
        RequestLog { arrived: Moment::now(), counters, line }
    }

    #[inline]
    pub fn answered_at_once(self, outcome: Outcome, status: StatusCode) {
        self.count(outcome, status);
        // The request waited for nothing, and reading the clock again would cost more than all the counting.
        self.counters.mine().waits.buckets[0].add(1);
    }

    pub fn waiting(self) -> WaitingRequest {
        WaitingRequest { log: self, is_answered: false }
    }

    #[inline]
    fn count(&self, outcome: Outcome, status: StatusCode) {
        let counts = self.counters.mine();
        counts.requests[outcome.class() as usize].add(1);
        counts.responses[code(Some(status))].add(1);
        if let Some(reason) = outcome.reason() {
            counts.not_stored[reason as usize].add(1);
        }
        if let Some(line) = &self.line {
            line.write(self, Some((outcome, status)));
        }
    }
}

impl WaitingRequest {
    pub fn answered(&mut self, outcome: Outcome, status: StatusCode) {
        self.is_answered = true;
        self.log.count(outcome, status);
    }
}

impl Drop for WaitingRequest {
    fn drop(&mut self) {
        let counts = self.log.counters.mine();
        counts.waits.observe(Moment::now().since(self.log.arrived));
        if !self.is_answered {
            counts.requests[Class::Abandoned as usize].add(1);
            if let Some(line) = &self.log.line {
                line.write(&self.log, None);
            }
        }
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
        UpstreamCall { counters, began: Moment::now(), status: None }
    }

    pub fn answered(&mut self, status: StatusCode) {
        self.status = Some(status);
    }
}

impl Drop for UpstreamCall {
    fn drop(&mut self) {
        let counts = self.counters.mine();
        counts.upstream_calls[code(self.status)].add(1);
        counts.upstream_waits.observe(Moment::now().since(self.began));
    }
}
