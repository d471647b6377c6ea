//! The key that a caller reads under.

use std::sync::Arc;

use http::request::Parts;

use super::logins::{self, CheckedCaller};
use crate::auth::claim::Claim;
use crate::auth::login::Login;
use crate::base::time::Moment;
use crate::cache::key::{Audience, RequestKey};
use crate::proxy::parts::Proxy;
use crate::proxy::route::Route;
use crate::routes::graphql::GraphqlRequest;
use crate::server::Peer;

/// `None` if the caller has to be checked first.
#[inline]
pub fn known(
    proxy: &'static Proxy,
    route: &Arc<Route>,
    head: &Parts,
    body: &[u8],
    peer: &Peer,
    now: Moment,
) -> Option<RequestKey> {
    let Some(claim) = &route.claim else { return Some(route.key_rules.key(head, body)) };
    let (login_key, has_credentials) = claim.check.key(&head.headers);
    if !has_credentials {
        return Some(route.key_rules.key(head, body));
    }
    let login = logins::remembered(proxy, login_key, now)?;
    if now >= login.entry().lifetime.fresh_until {
        logins::check_in_background(proxy, CheckedCaller { route, claim, headers: &head.headers, peer }, login_key);
    }
    Some(of_login(route, claim, head, body, Some(&login)))
}

/// As `known`, with a check if it takes one.
pub async fn checked(proxy: &'static Proxy, route: &Arc<Route>, head: &Parts, body: &[u8], peer: &Peer) -> RequestKey {
    let Some(claim) = &route.claim else { return route.key_rules.key(head, body) };
    if let Some(key) = known(proxy, route, head, body, peer, Moment::now()) {
        return key;
    }
    let caller = CheckedCaller { route, claim, headers: &head.headers, peer };
    let login = logins::check_for_read(proxy, caller, head, body).await;
    of_login(route, claim, head, body, login.as_ref())
}

#[inline]
pub fn of_login(route: &Route, claim: &Claim, head: &Parts, body: &[u8], login: Option<&Login>) -> RequestKey {
    let group = login.and_then(|login| login.group(claim.grouping));
    for_audience(route, claim.audience(group, is_shareable(claim, head)), head, body)
}

#[inline]
pub fn for_audience(route: &Route, audience: Audience, head: &Parts, body: &[u8]) -> RequestKey {
    route.key_rules_for(audience).key(head, body).for_audience(audience)
}

/// False for a read that is personal whatever its route claims.
fn is_shareable(claim: &Claim, head: &Parts) -> bool {
    !claim.check.is_asked_by(head) && GraphqlRequest::of(head).is_none_or(|query| query.may_be_shared())
}
