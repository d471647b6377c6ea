//! Why the answer to a request is not stored. Only what is known of that very URL counts.

use http::request::Parts;
use http::{Method, StatusCode};

use crate::cache::entry::Entry;
use crate::cache::hints::Hint;
use crate::cache::key::RequestKey;
use crate::cache::outcome::Reason;
use crate::observe::history::UnstoredAnswer;
use crate::observe::signs::Signs;
use crate::proxy::Proxy;
use crate::proxy::route::Route;
use crate::routes::request::is_probe;

pub struct Obstacle {
    pub reason: &'static str,
    pub summary: String,
    pub fix: Option<String>,
}

pub fn obstacle(
    proxy: &Proxy,
    route: &Route,
    request: &Parts,
    key: &RequestKey,
    held: Option<&Entry>,
) -> Option<Obstacle> {
    let path = request.uri.path();
    if !route.is_configured && is_probe(path) && held.is_none() {
        let summary = "It looks like a health check, which --ttl and a catch-all route leave uncached on purpose.";
        let fix = Some("if it is not one, give its path a route of its own".to_owned());
        return Some(Obstacle { reason: "health-check", summary: summary.to_owned(), fix });
    }
    // Reads with a body share their URL, and only the hint is their own.
    let has_own_url = matches!(request.method, Method::GET | Method::HEAD);
    let last = route.advice.url(request).last_unstored(key.caller.has_credentials).filter(|_| has_own_url);
    let (reason, signs) = match (last, proxy.cache.last_hint(key)) {
        _ if route.rules.ttl.is_some_and(|ttl| ttl.is_zero()) => (Reason::Disabled, Signs::default()),
        (Some(UnstoredAnswer { status, reason, .. }), _) if !status.is_success() && reason != Reason::LoginRequired => {
            return Some(of_status(status, reason));
        }
        (Some(last), _) => (last.reason, last.signs),
        (None, Some(Hint::Unstorable(reason))) => (reason, Signs::default()),
        _ if held.is_some_and(|entry| !entry.lifetime.is_reusable()) => (Reason::NoCache, Signs::default()),
        _ => return None,
    };
    let summary = "It is not cached, and its answer is unlikely to be.".to_owned();
    Some(Obstacle { reason: reason.name(), summary, fix: route.advice.fix(path, reason, signs) })
}

/// The headers of an error or a redirect are beside the point, so no setting is proposed for them.
fn of_status(status: StatusCode, reason: Reason) -> Obstacle {
    let (reason, why) = match status.as_u16() {
        401 | 403 => (Reason::Status, "a refusal is not stored; send the credentials that the client sends"),
        429 | 500.. => (Reason::Status, "an error is not stored"),
        _ => (reason, "that answer was not stored"),
    };
    let summary = format!("The upstream last answered it with {}, and {why}.", status.as_u16());
    Obstacle { reason: reason.name(), summary, fix: None }
}
