//! Lets a browser app read seawall's own answers, if the upstream lets it read those on that route and host.

use http::request::Parts;
use http::{HeaderMap, Method, Response, StatusCode, header};

use super::Proxy;
use crate::base::time::Moment;
use crate::cache::respond::Answer;
use crate::message::body::Body;
use crate::message::cors::Asker;
use crate::message::fields::has_any;
use crate::observe::counters::Tally;
use crate::upstream::Failure;

impl Proxy {
    /// A preflight's answer speaks of another request, and a 304 or a server error often leaves the headers out.
    pub(crate) fn learn_grant(&self, tally: &Tally, request: &Parts, response: &Response<Body>) {
        if let Some(asker) = asker(tally, &request.headers)
            && request.method != Method::OPTIONS
            && response.status() != StatusCode::NOT_MODIFIED
            && !response.status().is_server_error()
        {
            self.routes.load().grants.learn(asker, response.headers(), Moment::now());
        }
    }

    pub(crate) fn refusal(&self, tally: &Tally, request: &HeaderMap, response: Response<Body>) -> Answer {
        Answer::own(self.granted(tally, request, response))
    }

    /// The response to a request that the upstream did not answer.
    pub(crate) fn failed(&self, tally: &Tally, request: &HeaderMap, failure: &Failure) -> Response<Body> {
        self.granted(tally, request, failure.problem().response())
    }

    fn granted(&self, tally: &Tally, request: &HeaderMap, mut response: Response<Body>) -> Response<Body> {
        if let Some(asker) = asker(tally, request) {
            self.routes.load().grants.apply(asker, response.headers_mut(), Moment::now());
        }
        response
    }
}

fn asker(tally: &Tally, request: &HeaderMap) -> Option<Asker> {
    has_any(request, &[header::ORIGIN]).then(|| Asker::of(request).within((tally.route, request.get(header::HOST))))
}
