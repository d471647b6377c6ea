//! Sends requests to the upstream on a route's account, and answers in its place when it cannot.
//!
//! A browser app can read seawall's own answers only with CORS headers. They get those that the upstream last gave the
//! same origin, on the same route and host.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, Method, Response, StatusCode, header};

use super::answer::Answer;
use crate::base::time::Moment;
use crate::cache::conditional::restore_etags;
use crate::cache::outcome::Outcome;
use crate::config;
use crate::locks::write_locks::remove_fencing_token;
use crate::message::body::Body;
use crate::message::cors::{Asker, Grants};
use crate::message::fields::has_any;
use crate::message::problem::Problem;
use crate::observe::counters::RouteCounters;
use crate::observe::request_log::UpstreamCall;
use crate::server::Peer;
use crate::upstream::{self, Failure, Retry, Upstream};

pub struct Forwarder {
    upstream: Upstream,
    timeout: Duration,
    grants: Grants,
}

/// A client's request, on its way to the upstream.
#[derive(Clone, Copy)]
pub struct ClientRequest<'a> {
    pub counters: &'static RouteCounters,
    pub head: &'a Parts,
    pub peer: &'a Peer,
}

impl Forwarder {
    pub fn new(settings: &config::UpstreamSettings) -> Result<Forwarder, String> {
        Ok(Forwarder { upstream: Upstream::new(settings)?, timeout: settings.timeout, grants: Grants::default() })
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Sends the request as it came, apart from what any proxy changes and what `adapt` does.
    pub async fn send(
        &self,
        request: ClientRequest<'_>,
        adapt: impl Fn(&mut Parts) + Sync,
        body: Body,
        retry: Retry,
    ) -> Result<Response<Body>, Failure> {
        let adapt = |head: &mut Parts| {
            restore_etags(&mut head.headers);
            remove_fencing_token(&mut head.headers);
            upstream::prepare(head, request.peer.address.as_ref());
            adapt(head);
        };
        let mut call = UpstreamCall::begin(request.counters);
        let response = self.upstream.send(request.head, &adapt, body, retry).await.inspect_err(|it| call.failed(it))?;
        call.answered(response.status());
        self.learn_grant(request, &response);
        Ok(response)
    }

    /// The response to a request that the upstream did not answer.
    pub fn failed(&self, request: ClientRequest, failure: &Failure) -> Response<Body> {
        self.with_grant(request, failure.problem().response())
    }

    pub fn refuse(&self, request: ClientRequest, problem: &Problem) -> Answer {
        Answer::new(self.with_grant(request, problem.response()), Outcome::Refused(problem.refuser))
    }

    pub fn with_grant(&self, request: ClientRequest, mut response: Response<Body>) -> Response<Body> {
        if let Some(asker) = asker(request.counters, &request.head.headers) {
            self.grants.apply(asker, response.headers_mut(), Moment::now());
        }
        response
    }

    /// A preflight's answer speaks of another request, and a 304 or a server error often leaves the headers out.
    fn learn_grant(&self, request: ClientRequest, response: &Response<Body>) {
        if let Some(asker) = asker(request.counters, &request.head.headers)
            && request.head.method != Method::OPTIONS
            && response.status() != StatusCode::NOT_MODIFIED
            && !response.status().is_server_error()
        {
            self.grants.learn(asker, response.headers(), Moment::now());
        }
    }
}

fn asker(counters: &RouteCounters, request: &HeaderMap) -> Option<Asker> {
    has_any(request, &[header::ORIGIN]).then(|| Asker::of(request).within((counters.route, request.get(header::HOST))))
}
