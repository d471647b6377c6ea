//! The answers that a read can get from an entry.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::request::Read;
use crate::admission::refusal::Refusal;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::lookup::Miss;
use crate::cache::outcome::{Detail, Outcome};
use crate::cache::respond::HeaderSource;
use crate::proxy::answer::{Answer, Existence};
use crate::proxy::parts::Proxy;

/// For an entry that another request has fetched.
pub fn serve(proxy: &Proxy, read: &Read, entry: &Arc<Entry>, outcome: Outcome) -> Answer {
    // In an outage, a write may have gone unheard since the entry's fetch began.
    let outcome = outcome.stale_if(proxy.outage(Moment::now()).affects(entry));
    serve_with(proxy, read, entry, HeaderSource::Spare(HeaderMap::new()), outcome)
}

pub fn serve_with(proxy: &Proxy, read: &Read, entry: &Arc<Entry>, headers: HeaderSource, outcome: Outcome) -> Answer {
    let response = proxy.cache.select(entry, &read.request.head).response(headers, Moment::now());
    Answer { response, outcome, existence: Existence::of(entry.status, entry.is_null) }
}

pub fn serve_hit(proxy: &Proxy, read: &Read, entry: &Arc<Entry>) -> Answer {
    serve(proxy, read, entry, Outcome::hit(entry, Moment::now()))
}

/// A copy that answers in place of an error proves nothing about the present.
pub fn serve_stale(proxy: &Proxy, read: &Read, copy: &Arc<Entry>, outcome: Outcome) -> Answer {
    Answer { existence: Existence::Unknown, ..serve(proxy, read, copy, outcome.with_detail(Detail::Stale)) }
}

/// For a read that was not let through to the upstream: a stale copy, else the route's fallback, else the refusal.
pub fn serve_refused(proxy: &Proxy, read: &Read, miss: &Miss, refusal: Refusal) -> Answer {
    if let Some(copy) = miss.stale_if_error() {
        let ttl = copy.lifetime.ttl(Moment::now()).min(0);
        return serve_stale(proxy, read, copy, Outcome::Hit { ttl, detail: None });
    }
    let problem = refusal.problem();
    let outcome = Outcome::Refused(problem.refuser);
    let response = match &read.route.rules.fallback {
        Some(fallback) if problem.status.is_server_error() => fallback.in_place_of(problem, StatusCode::OK),
        _ => problem.response(),
    };
    Answer::new(proxy.forwarder.with_grant(read.as_client_request(), response), outcome)
}
