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
    absent: Prepared,
    unsure: Prepared,
    grants: Grants,
}

struct Prepared {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Replies {
    pub fn new(reply: Option<&config::Reply>, verify: config::Rate) -> Replies {
        let absent = Problem::own(StatusCode::NOT_FOUND, Refuser::Gate, "There is nothing with this id.");
        let absent = match reply {
            Some(reply) => reply.in_place_of(absent, StatusCode::NOT_FOUND),
            None => absent.response(),
        };
        // By then the budget has room for a retry.
        let wait = verify.per.checked_div(verify.count).unwrap_or_default().min(MAX_RETRY_AFTER);
        let unsure =
            Problem::own(StatusCode::TOO_MANY_REQUESTS, Refuser::Gate, "Too many unknown ids.").retry_after(wait);
        Replies { absent: absent.into(), unsure: unsure.response().into(), grants: Grants::default() }
    }

    pub fn absent(&self, request: &HeaderMap, now: Moment) -> Response<Body> {
        self.send(&self.absent, request, now)
    }

    pub fn unsure(&self, request: &HeaderMap, now: Moment) -> Response<Body> {
        self.send(&self.unsure, request, now)
    }

    pub fn is_new_origin(&self, request: &HeaderMap, now: Moment) -> bool {
        self.grants.is_new_origin(Asker::of(request), now)
    }

    pub fn observe(&self, request: &HeaderMap, null: &HeaderMap, now: Moment) {
        self.grants.learn(Asker::of(request), null, now);
    }

    fn send(&self, prepared: &Prepared, request: &HeaderMap, now: Moment) -> Response<Body> {
        let mut response = Response::new(Body::Whole(prepared.body.clone()));
        *response.status_mut() = prepared.status;
        *response.headers_mut() = prepared.headers.clone();
        self.grants.apply(Asker::of(request), response.headers_mut(), now);
        response
    }
}

impl From<Response<Body>> for Prepared {
    fn from(response: Response<Body>) -> Prepared {
        let (head, body) = response.into_parts();
        Prepared { status: head.status, headers: head.headers, body: body.whole().unwrap_or_default() }
    }
}
