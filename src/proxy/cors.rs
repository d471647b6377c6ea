//! Lets a browser app read a refusal, if the upstream lets it read the answers on that route and host.

use http::{HeaderMap, Method, Request, Response, StatusCode, header};

use super::Proxy;
use super::respond::Answer;
use crate::metrics::tally::Tally;
use crate::model::body::Body;
use crate::model::time::Moment;
use crate::policy::cors::Asker;
use crate::upstream::Failure;

impl Proxy {
    /// Who is asking, if the response will show what they are granted. A preflight's speaks of another request.
    pub(super) fn asker_of(tally: &Tally, request: &Request<Body>) -> Option<Asker> {
        asker(tally, request.headers()).filter(|_| request.method() != Method::OPTIONS)
    }

    /// A 304 or a server error often leaves the headers out, and so teaches nothing.
    pub(super) fn learn_grant(&self, asker: Option<Asker>, result: &Result<Response<Body>, Failure>) {
        let (Some(asker), Ok(response)) = (asker, result) else { return };
        if response.status() != StatusCode::NOT_MODIFIED && !response.status().is_server_error() {
            self.routes.load().grants.learn(asker, response.headers(), Moment::now());
        }
    }

    pub(super) fn refusal(&self, tally: &Tally, request: &HeaderMap, mut response: Response<Body>) -> Answer {
        if let Some(asker) = asker(tally, request) {
            self.routes.load().grants.apply(asker, response.headers_mut(), Moment::now());
        }
        Answer::own(response)
    }
}

fn asker(tally: &Tally, request: &HeaderMap) -> Option<Asker> {
    request.contains_key(header::ORIGIN).then(|| Asker::of(request).within((tally.route, request.get(header::HOST))))
}
