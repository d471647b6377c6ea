//! What `explain` says of a route's `shared_by`. It goes by the caller's last check, and makes none.

use http::HeaderMap;
use http::request::Parts;

use crate::auth::claim::{Claim, ClaimState};
use crate::auth::login::{CheckResult, Login};
use crate::base::time::Moment;
use crate::cache::key::{Audience, RequestKey};
use crate::cache::lookup::Lookup;
use crate::proxy::Proxy;
use crate::proxy::route::Route;
use crate::proxy::sharing::keys;

/// The key that the request would be read under. A caller who has yet to be checked is in no group.
pub fn key(proxy: &Proxy, route: &Route, request: &Parts, body: &[u8]) -> RequestKey {
    match route.claim.as_ref().filter(|claim| claim.check.key(&request.headers).1) {
        Some(claim) => keys::of_login(route, claim, request, body, last_login(proxy, claim, request).as_ref()),
        None => route.key_rules.key(request, body),
    }
}

/// A verdict, and the same as a sentence.
pub fn finding(
    proxy: &Proxy,
    route: &Route,
    request: &Parts,
    key: &RequestKey,
) -> Option<(&'static str, &'static str)> {
    let claim = route.claim.as_ref()?;
    Some(match key.audience {
        Audience::Unchecked => ("anonymous", "It has no credentials, and shares only with others that have none."),
        Audience::Group(_) => ("shared", "The caller shares this entry with its group."),
        Audience::OnTrial(_) => ("testing", "The caller has its own copy until shared_by has passed its test."),
        Audience::Member(_) if claim.state() == ClaimState::Refuted => {
            ("refuted", "The caller has its own copy, because shared_by has failed its test.")
        }
        Audience::Member(_) => ("personal", "This read is never shared, so the caller has its own copy."),
        Audience::Ungrouped => match last_login(proxy, claim, request).map(|login| login.result()) {
            None => ("unchecked", "The caller would be checked first, and its group is not known until then."),
            Some(CheckResult::Failed) => ("failed", "The check failed or timed out, so the caller shares with nobody."),
            Some(CheckResult::Denied) => ("denied", "The check was not a 200, so the caller shares with nobody."),
            Some(CheckResult::Grouped | CheckResult::Ungrouped) => {
                ("ungrouped", "The check gave no value, or the anonymous one, so the caller shares with nobody.")
            }
        },
    })
}

fn last_login(proxy: &Proxy, claim: &Claim, request: &Parts) -> Option<Login> {
    let (key, now) = (RequestKey::bare(claim.check.key(&request.headers).0), Moment::now());
    match proxy.cache.judge(proxy.cache.peek(&key, &HeaderMap::new()), now, proxy.outage(now)) {
        Lookup::Fresh(entry) | Lookup::Stale(entry) => Some(Login::of_entry(entry)),
        Lookup::Miss(_) => None,
    }
}
