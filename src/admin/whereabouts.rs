//! Finds the answer to a request that memory lacks: in Redis, or under other headers. Nothing is changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, header};

use super::sharing;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::tag_table::Validity;
use crate::observe::history::keyed_headers;
use crate::proxy::Proxy;
use crate::proxy::route::Route;

/// What the usual clients send.
const USUAL_ACCEPTS: [Option<&str>; 4] =
    [None, Some("*/*"), Some("application/json"), Some("application/json, text/plain, */*")];

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Memory,
    Redis,
}

/// An entry for the same URL that the request does not get.
pub struct OtherVariant {
    pub tier: Tier,
    /// The names of the headers that keep the request from it.
    pub differs: Vec<String>,
}

/// An entry that may be served, and that another instance has put in Redis.
pub async fn in_redis(proxy: &Proxy, route: &Route, request: &Parts, body: &[u8]) -> Option<Arc<Entry>> {
    let fleet = proxy.fleet.as_ref().filter(|_| !route.rules.shadow)?;
    let entry = fleet.peek(&sharing::key(proxy, route, request, body), &request.headers).await?;
    is_servable(proxy, &entry).then_some(entry)
}

pub async fn other_variant(proxy: &Proxy, route: &Route, request: &Parts, body: &[u8]) -> Option<OtherVariant> {
    // The last entry for the URL may be for another body.
    if let Some(differs) = differs_from_last_entry(proxy, route, request).filter(|_| body.is_empty()) {
        return Some(OtherVariant { tier: Tier::Memory, differs });
    }
    // The URL's last entry has been forgotten, or another instance made it.
    for accept in USUAL_ACCEPTS {
        let mut other = request.clone();
        other.headers.remove(header::ACCEPT);
        other.headers.extend(accept.map(|accept| (header::ACCEPT, HeaderValue::from_static(accept))));
        let in_memory = proxy.cache.peek(&sharing::key(proxy, route, &other, body), &other.headers).entry;
        let tier = if in_memory.is_some_and(|entry| is_servable(proxy, &entry)) {
            Tier::Memory
        } else if in_redis(proxy, route, &other, body).await.is_some() {
            Tier::Redis
        } else {
            continue;
        };
        return Some(OtherVariant { tier, differs: vec![header::ACCEPT.to_string()] });
    }
    None
}

fn differs_from_last_entry(proxy: &Proxy, route: &Route, request: &Parts) -> Option<Vec<String>> {
    let last = route.advice.url(request).last_variant()?;
    let entry = last.entry.upgrade().filter(|entry| is_servable(proxy, entry))?;
    let key_rules = route.key_rules_for(sharing::key(proxy, route, request, &[]).audience);
    let own = keyed_headers(key_rules, request, &entry);
    let in_only_one =
        own.iter().chain(&last.parts).filter(|header| own.contains(header) != last.parts.contains(header));
    let names: BTreeSet<String> = in_only_one.map(|header| header.name.to_string()).collect();
    (!names.is_empty()).then(|| names.into_iter().collect())
}

fn is_servable(proxy: &Proxy, entry: &Entry) -> bool {
    Moment::now() < entry.lifetime.serve_stale_until && proxy.cache.validity(entry) == Validity::Valid
}
