//! The gate's own answers, built once, with the CORS headers that the upstream gives each origin.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use parking_lot::RwLock;

use crate::config;
use crate::model::body::Body;
use crate::model::fields::members;
use crate::model::problem::Problem;
use crate::model::time::Moment;

const MAX_ORIGINS: usize = 256;
/// Longer than any scheme, host and port.
const MAX_ORIGIN_LENGTH: usize = 300;
/// An origin that the upstream stops allowing is granted for no longer than this.
const GRANT_LIFE: Duration = Duration::from_secs(300);
/// No header can have this value. It is not empty, as `memcmp` is slow on an empty slice's dangling pointer.
const NO_ORIGIN: &[u8] = b"\n";
const CORS: [HeaderName; 4] = [
    header::ACCESS_CONTROL_ALLOW_ORIGIN,
    header::ACCESS_CONTROL_ALLOW_CREDENTIALS,
    header::ACCESS_CONTROL_EXPOSE_HEADERS,
    header::VARY,
];

pub struct Replies {
    absent: Prepared,
    unsure: Prepared,
    grants: RwLock<Grants>,
}

struct Prepared {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

#[derive(Default)]
struct Grants {
    by_origin: HashMap<Box<[u8]>, Grant>,
    /// The upstream says `*`, and that `Origin` makes no difference.
    everyone: Option<Grant>,
}

/// The CORS headers of one null. A refused origin has a grant without any.
#[derive(Clone)]
struct Grant {
    headers: Vec<(HeaderName, HeaderValue)>,
    until: Moment,
}

impl Replies {
    pub fn new(reply: Option<&config::Reply>) -> Replies {
        let absent = Problem::own(StatusCode::NOT_FOUND, "gate", "There is nothing with this id.");
        let absent = match reply {
            Some(reply) => reply.in_place_of(absent, StatusCode::NOT_FOUND),
            None => absent.response(),
        };
        let why = "Too many unknown ids are being asked for to check this one.";
        let unsure = Problem::own(StatusCode::SERVICE_UNAVAILABLE, "gate", why).retry_after(Duration::from_secs(2));
        Replies { absent: absent.into(), unsure: unsure.response().into(), grants: RwLock::default() }
    }

    pub fn absent(&self, request: &HeaderMap, now: Moment) -> Response<Body> {
        self.send(&self.absent, request, now)
    }

    pub fn unsure(&self, request: &HeaderMap, now: Moment) -> Response<Body> {
        self.send(&self.unsure, request, now)
    }

    pub fn is_new_origin(&self, request: &HeaderMap, now: Moment) -> bool {
        request.contains_key(header::ORIGIN) && self.grants.read().find(request, now).is_none()
    }

    pub fn observe(&self, request: &HeaderMap, null: &HeaderMap, now: Moment) {
        let origin = origin(request);
        if origin.len() > MAX_ORIGIN_LENGTH {
            return;
        }
        // Copied, so as not to pin the connection's buffer.
        let copies = null.iter().filter(|(name, _)| CORS.contains(name));
        let copies = copies.filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)));
        let grant = Grant { headers: copies.collect(), until: now + GRANT_LIFE };
        let universal = null.get(header::ACCESS_CONTROL_ALLOW_ORIGIN).is_some_and(|allowed| allowed == "*")
            && !members(null, header::VARY).any(|name| name.eq_ignore_ascii_case(b"origin"));

        let mut grants = self.grants.write();
        // Many stacks send no CORS headers unless asked, so a request without `Origin` disproves nothing.
        if universal || origin != NO_ORIGIN {
            grants.everyone = universal.then(|| grant.clone());
        }
        grants.by_origin.insert(origin.into(), grant);
        if grants.by_origin.len() > MAX_ORIGINS {
            let oldest = grants.by_origin.values().map(|grant| grant.until).min();
            grants.by_origin.retain(|_, grant| Some(grant.until) != oldest);
        }
    }

    fn send(&self, prepared: &Prepared, request: &HeaderMap, now: Moment) -> Response<Body> {
        let mut response = Response::new(Body::Whole(prepared.body.clone()));
        *response.status_mut() = prepared.status;
        *response.headers_mut() = prepared.headers.clone();
        for (name, value) in self.grants.read().find(request, now).into_iter().flat_map(|grant| &grant.headers) {
            if !prepared.headers.contains_key(name) {
                response.headers_mut().append(name, value.clone());
            }
        }
        response
    }
}

impl Grants {
    fn find(&self, request: &HeaderMap, now: Moment) -> Option<&Grant> {
        self.by_origin.get(origin(request)).into_iter().chain(&self.everyone).find(|grant| grant.until > now)
    }
}

fn origin(request: &HeaderMap) -> &[u8] {
    request.get(header::ORIGIN).map_or(NO_ORIGIN, HeaderValue::as_bytes)
}

impl From<Response<Body>> for Prepared {
    fn from(response: Response<Body>) -> Prepared {
        let (head, body) = response.into_parts();
        let body = if let Body::Whole(bytes) = body { bytes } else { Bytes::new() };
        Prepared { status: head.status, headers: head.headers, body }
    }
}
