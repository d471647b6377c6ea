//! After a quiet spell, a read waits for a look at the fleet's log. If it is going to miss, it asks Redis for its entry
//! in the same round trip.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;

use super::refresh::serve_from_redis;
use super::request::Read;
use super::result::FetchResult;
use crate::admission::refusal::Refusal;
use crate::base::time::Moment;
use crate::cache::flights::Joined;
use crate::cache::hints::Hint;
use crate::cache::key::RequestKey;
use crate::cache::lookup::Lookup;
use crate::cache::request::CacheRequest;
use crate::gate::screen::verdict;
use crate::proxy::answer::Answer;
use crate::proxy::parts::Proxy;
use crate::proxy::route::Route;
use crate::server::Peer;

/// Resolves once the log has been read. `None` unless Redis had the answer.
pub async fn prefetch(
    proxy: &'static Proxy,
    route: &Arc<Route>,
    head: &Parts,
    body: &Bytes,
    peer: &Peer,
    arrived: Moment,
) -> Option<Answer> {
    let (fleet, key) = (proxy.fleet.as_ref()?, route.key_rules.key(head, body));
    let mut asking = None;
    if let Lookup::Miss(miss) = proxy.look_up(&key, &head.headers, arrived)
        && may_be_in_redis(proxy, route, head, &key, arrived)
        && let Joined::Leader(leader) = proxy.flights.join(miss.key, proxy.cache.position(), |_| false)
    {
        // In a task of its own, or a client that left would send those who wait to the upstream.
        asking = Some(tokio::spawn(async move {
            let stored = fleet.store().get(miss.key).await;
            leader.finish(FetchResult::Refused(Refusal::Unwanted));
            Some((miss.key, stored?))
        }));
    }
    fleet.log().catch_up(arrived).await;
    let (found_key, stored) = asking?.await.ok()??;
    let request = CacheRequest::new(head.clone(), body.clone(), key, arrived, proxy.cache.position());
    let entry = fleet.take(&proxy.cache, &request, found_key, &stored)?;
    Some(serve_from_redis(proxy, &Read::new(route, request, peer), &entry, None))
}

fn may_be_in_redis(proxy: &Proxy, route: &Route, head: &Parts, key: &RequestKey, now: Moment) -> bool {
    let is_suspect =
        route.gate.as_ref().and_then(|gated| verdict(gated, head)).is_some_and(|verdict| !verdict.passes());
    let is_unstorable = matches!(proxy.cache.hint(key, now), Some(Hint::Unstorable(_)));
    !route.rules.shadow
        && (route.claim.is_none() || !key.caller.has_credentials)
        && route.rules.ttl != Some(Duration::ZERO)
        && !is_suspect
        && !is_unstorable
        && !proxy.is_in_outage(&route.rules)
}
