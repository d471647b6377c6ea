//! The gate's own answers, built once, with the CORS headers that the upstream gives each origin.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};

use crate::base::time::Moment;
use crate::config;
use crate::message::body::Body;
use crate::message::cors::{Asker, Grants};
use crate::message::problem::{Problem, Refuser};

const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Replies {
    /// The 404, for an id that certainly does not exist.
    pub absent: Response<Bytes>,
    /// The 429, for an unknown id that the budget cannot check.
    pub unsure: Response<Bytes>,
    grants: Grants,
}

impl Replies {
    pub fn new(reply: Option<&config::ReplySettings>, verify: config::Rate) -> Replies {
        let absent = Problem::own(StatusCode::NOT_FOUND, Refuser::Gate, "There is nothing with this id.");
        let absent = match reply {
            Some(reply) => reply.in_place_of(absent, StatusCode::NOT_FOUND),
            None => absent.response(),
        };
        // After this wait the budget has room for a retry.
        let wait = verify.per.checked_div(verify.count).unwrap_or_default().min(MAX_RETRY_AFTER);
        let unsure =
            Problem::own(StatusCode::TOO_MANY_REQUESTS, Refuser::Gate, "Too many unknown ids.").retry_after(wait);
        Replies { absent: cloneable(absent), unsure: cloneable(unsure.response()), grants: Grants::default() }
    }

    pub fn is_new_origin(&self, request: &HeaderMap, now: Moment) -> bool {
        self.grants.is_new_origin(Asker::of(request), now)
    }

    pub fn observe(&self, request: &HeaderMap, null: &HeaderMap, now: Moment) {
        self.grants.learn(Asker::of(request), null, now);
    }

    pub fn send(&self, reply: &Response<Bytes>, request: &HeaderMap, now: Moment) -> Response<Body> {
        let mut response = reply.clone().map(Body::Whole);
        self.grants.apply(Asker::of(request), response.headers_mut(), now);
        response
    }
}

fn cloneable(response: Response<Body>) -> Response<Bytes> {
    response.map(|body| body.whole().unwrap_or_default())
}
