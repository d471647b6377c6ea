//! Remembers the CORS headers that the upstream sent to each origin, to add them to seawall's own responses.

use std::hash::{BuildHasher as _, Hash, RandomState};
use std::sync::LazyLock;
use std::time::Duration;

use foldhash::HashMap;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request, header};
use parking_lot::RwLock;

use super::fields::lists;
use crate::base::time::Moment;

const MAX_GRANTS: usize = 1024;
/// Longer than any scheme, host and port.
const MAX_ORIGIN_LENGTH: usize = 300;
/// An origin that the upstream stops allowing is granted for no longer than this.
const GRANT_LIFE: Duration = Duration::from_secs(300);
const RENEWAL: Duration = Duration::from_secs(1);
const CORS: [HeaderName; 4] = [
    header::ACCESS_CONTROL_ALLOW_ORIGIN,
    header::ACCESS_CONTROL_ALLOW_CREDENTIALS,
    header::ACCESS_CONTROL_EXPOSE_HEADERS,
    header::VARY,
];

#[derive(Default)]
pub struct Grants(RwLock<HashMap<Grantee, Grant>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Grantee {
    Origin {
        scope: u64,
        origin: Option<u64>,
    },
    /// The upstream says `*`, and that `Origin` makes no difference.
    Everyone {
        scope: u64,
    },
}

/// The CORS headers of one response. A refused origin has a grant without any.
#[derive(Clone)]
struct Grant {
    headers: Vec<(HeaderName, HeaderValue)>,
    until: Moment,
}

/// A request's `Origin`, and the scope within which a grant to it holds.
#[derive(Clone, Copy)]
pub struct Asker {
    scope: u64,
    origin: Option<u64>,
    is_too_long: bool,
}

impl Asker {
    pub fn of(request: &HeaderMap) -> Asker {
        let origin = request.get(header::ORIGIN);
        Asker {
            scope: 0,
            origin: origin.map(hashed),
            is_too_long: origin.is_some_and(|it| it.len() > MAX_ORIGIN_LENGTH),
        }
    }

    pub fn within(self, scope: impl Hash) -> Asker {
        Asker { scope: hashed(scope), ..self }
    }

    /// The keys to look up: this origin's first, then the wildcard's.
    fn grantees(self) -> [Grantee; 2] {
        [Grantee::Origin { scope: self.scope, origin: self.origin }, Grantee::Everyone { scope: self.scope }]
    }
}

/// With a secret key, so that nobody can make up an origin that passes for another.
fn hashed(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}

impl Grants {
    pub fn learn(&self, asker: Asker, response: &HeaderMap, now: Moment) {
        let said = || response.iter().filter(|(name, _)| CORS.contains(name));
        // A busy origin gets the same headers in every response, so an unchanged grant skips the write lock.
        let is_known = |held: &Grant| {
            let mut said = said();
            held.until + RENEWAL > now + GRANT_LIFE
                && held.headers.iter().all(|(name, value)| said.next() == Some((name, value)))
                && said.next().is_none()
        };
        if asker.is_too_long || self.0.read().get(&asker.grantees()[0]).is_some_and(is_known) {
            return;
        }
        // Copied, so as not to pin the connection's buffer.
        let copies = said().filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)));
        let grant = Grant { headers: copies.collect(), until: now + GRANT_LIFE };
        let universal = response.get(header::ACCESS_CONTROL_ALLOW_ORIGIN).is_some_and(|allowed| allowed == "*")
            && !lists(response, header::VARY, b"origin");

        let ([itself, everyone], mut grants) = (asker.grantees(), self.0.write());
        if universal {
            grants.insert(everyone, grant.clone());
        } else if asker.origin.is_some() {
            // Many stacks send no CORS headers unless asked, so a request without `Origin` disproves nothing.
            grants.remove(&everyone);
        }
        grants.insert(itself, grant);
        while grants.len() > MAX_GRANTS {
            let oldest = grants.values().map(|grant| grant.until).min();
            grants.retain(|_, grant| Some(grant.until) != oldest);
        }
    }

    pub fn is_new_origin(&self, asker: Asker, now: Moment) -> bool {
        asker.origin.is_some() && find(&self.0.read(), asker, now).is_none()
    }

    /// Adds what was granted to a response, apart from the headers that it has already.
    pub fn apply(&self, asker: Asker, response: &mut HeaderMap, now: Moment) {
        if let Some(grant) = find(&self.0.read(), asker, now) {
            add(&grant.headers, response);
        }
    }
}

/// As much of a request as is needed to find its grant later. `None` if it has no `Origin`.
pub fn head_for_grant<B>(request: &Request<B>) -> Option<Box<Parts>> {
    let origin = request.headers().get(header::ORIGIN)?;
    let (mut head, ()) = Request::new(()).into_parts();
    (head.method, head.uri) = (request.method().clone(), request.uri().clone());
    head.headers.insert(header::ORIGIN, origin.clone());
    head.headers.extend(request.headers().get(header::HOST).map(|host| (header::HOST, host.clone())));
    Some(Box::new(head))
}

pub fn headers_of(response: &HeaderMap) -> Vec<(HeaderName, HeaderValue)> {
    let granted = response.iter().filter(|(name, _)| CORS.contains(name));
    granted.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Adds CORS headers to a response, apart from those that it has already.
pub fn add(granted: &[(HeaderName, HeaderValue)], response: &mut HeaderMap) {
    if granted.is_empty() {
        return;
    }
    let own = CORS.map(|name| response.contains_key(&name).then_some(name));
    for (name, value) in granted.iter().filter(|(name, _)| !own.iter().flatten().any(|own| own == name)) {
        response.append(name, value.clone());
    }
    // A script may read this header only if it is named.
    if response.contains_key(header::RETRY_AFTER) && response.contains_key(header::ACCESS_CONTROL_ALLOW_ORIGIN) {
        response.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After"));
    }
}

fn find(grants: &HashMap<Grantee, Grant>, asker: Asker, now: Moment) -> Option<&Grant> {
    asker.grantees().iter().filter_map(|grantee| grants.get(grantee)).find(|grant| grant.until > now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::headers;

    #[test]
    fn grants_are_bounded_in_scope_time_and_number() {
        let (grants, any) = (Grants::default(), headers(&[("access-control-allow-origin", "*")]));
        let asker = |scope: usize| Asker::of(&headers(&[("origin", "https://a")])).within(scope);
        grants.learn(asker(0), &any, Moment(0));
        assert!(!grants.is_new_origin(asker(0), Moment(0)) && grants.is_new_origin(asker(1), Moment(0)));
        assert!(grants.is_new_origin(asker(0), Moment(0) + GRANT_LIFE));
        (1..MAX_GRANTS).for_each(|scope| grants.learn(asker(scope), &any, Moment(scope as i64)));
        assert_eq!(grants.0.read().len(), MAX_GRANTS);
    }
}
