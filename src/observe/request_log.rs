//! The one place where a request is counted and logged, and where calls to the upstream are.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};

use super::counters::{Counter, Counts, Tally, code};
use crate::base::time::Moment;
use crate::cache::outcome::{Class, Outcome};
use crate::cache::respond::Answer;
use crate::message::body::Body;
use crate::message::fields::PROXY_STATUS;
use crate::message::target::without_session;
use crate::proxy::Proxy;
use crate::proxy::routes::{Kind, Routes, Uncached};
use crate::server::{Peer, Reply};
use crate::upstream::{Adapt, Failure, Retry};

const MAX_LOGGED_PATH: usize = 1024;

pub struct Visit {
    pub tally: &'static Tally,
    pub arrived: Moment,
    is_write: bool,
    line: Option<Box<Line>>,
}

/// What the access log says of a request. It holds no query and no header that a secret could be in.
struct Line {
    method: Method,
    path: String,
    client: Option<HeaderValue>,
    trace_id: Option<String>,
}

/// A visit that waits for its answer. It is dropped without one if the client leaves.
struct Waiting {
    visit: Visit,
    is_answered: bool,
}

impl Visit {
    #[inline]
    pub fn begin(routes: &Routes, kind: &Kind, request: &Parts, peer: &Peer) -> Visit {
        let tally = match kind {
            Kind::Read(route)
            | Kind::ReadWithBody(route)
            | Kind::Bypass(Uncached { route, .. })
            | Kind::Pass(route) => route.tally,
            Kind::Write(Some(rule)) => Tally::of(rule.path.as_str()),
            Kind::Write(None) => routes.route_of_get(request.uri.path()).tally,
        };
        let line = routes.access_log.then(|| Line::new(request, peer));
        Visit { tally, arrived: Moment::now(), is_write: matches!(kind, Kind::Write(_)), line }
    }

    #[inline]
    pub fn end(self, reply: Reply<Answer>) -> Reply {
        match reply {
            Reply::Now(answer) => {
                // It waited for nothing, and reading the clock again would cost more than all the counting.
                self.count(&answer).waits.buckets[0].add(1);
                Reply::Now(answer.into_response())
            }
            Reply::Later(answer) => {
                let mut waiting = Waiting { visit: self, is_answered: false };
                Reply::Later(Box::pin(futures_util::FutureExt::map(answer, move |answer| waiting.answered(answer))))
            }
        }
    }

    #[inline]
    fn count(&self, answer: &Answer) -> &Counts<Counter> {
        let class = match answer.outcome.map(Outcome::class) {
            Some(Class::Pass) if self.is_write => Class::Write,
            Some(class) => class,
            None => refusing_part(&answer.response),
        };
        let (counts, status) = (self.tally.mine(), answer.response.status());
        counts.requests[class as usize].add(1);
        counts.responses[code(Some(status))].add(1);
        if let Some(reason) = answer.outcome.and_then(Outcome::reason) {
            counts.not_stored[reason as usize].add(1);
        }
        if let Some(line) = &self.line {
            line.log(self, class, Some(status), answer.outcome);
        }
        counts
    }
}

impl Waiting {
    fn answered(&mut self, answer: Answer) -> Response<Body> {
        self.is_answered = true;
        self.visit.count(&answer);
        answer.into_response()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let Visit { tally, arrived, line, .. } = &self.visit;
        if !self.is_answered {
            tally.mine().requests[Class::Abandoned as usize].add(1);
            line.iter().for_each(|line| line.log(&self.visit, Class::Abandoned, None, None));
        }
        tally.mine().waits.observe(Moment::now().since(*arrived));
    }
}

/// What seawall answers by itself is counted under the name that the client is told.
fn refusing_part(response: &Response<Body>) -> Class {
    let said = response.headers().get(PROXY_STATUS).and_then(|said| said.as_bytes().strip_suffix(b"\""));
    let is_named = |part: &Class| said.is_some_and(|said| said.ends_with(part.name().as_bytes()));
    let parts = [Class::Gate, Class::Limit, Class::Breaker, Class::Overload, Class::Lock];
    parts.into_iter().find(is_named).unwrap_or(Class::Refused)
}

impl Line {
    #[cold]
    fn new(request: &Parts, peer: &Peer) -> Box<Line> {
        let path = without_session(request.uri.path());
        let trace_id = request.headers.get("traceparent").and_then(|parent| parent.to_str().ok()?.split('-').nth(1));
        Box::new(Line {
            method: request.method.clone(),
            path: path[..path.floor_char_boundary(MAX_LOGGED_PATH)].to_owned(),
            client: peer.address.clone(),
            trace_id: trace_id.filter(|id| id.len() == 32 && u128::from_str_radix(id, 16).is_ok()).map(str::to_owned),
        })
    }

    #[cold]
    fn log(&self, visit: &Visit, class: Class, status: Option<StatusCode>, outcome: Option<Outcome>) {
        tracing::info!(
            target: "seawall::access",
            method = self.method.as_str(),
            path = self.path,
            route = visit.tally.route,
            status = status.map(|status| status.as_u16()),
            outcome = class.name(),
            detail = outcome.and_then(Outcome::detail).map(|detail| detail.name()),
            millis = Moment::now().since(visit.arrived).div_duration_f64(Duration::from_millis(1)),
            client = self.client.as_ref().and_then(|client| client.to_str().ok()),
            trace_id = self.trace_id,
            "request"
        );
    }
}

impl Proxy {
    /// Sends a request on a route's account.
    pub(crate) async fn send(
        &self,
        tally: &'static Tally,
        head: &Parts,
        adapt: Adapt<'_>,
        body: Body,
        retry: Retry,
    ) -> Result<Response<Body>, Failure> {
        let mut call = Call { tally, began: Moment::now(), status: None };
        let result = self.upstream.send(head, adapt, body, retry).await;
        if let Ok(response) = &result {
            self.learn_grant(tally, head, response);
        }
        call.status = result.as_ref().ok().map(Response::status);
        result
    }
}

/// Counted when it is dropped, since a call that is given up has reached the upstream too.
struct Call {
    tally: &'static Tally,
    began: Moment,
    status: Option<StatusCode>,
}

impl Drop for Call {
    fn drop(&mut self) {
        let counts = self.tally.mine();
        counts.upstream_calls[code(self.status)].add(1);
        counts.upstream_waits.observe(Moment::now().since(self.began));
    }
}
