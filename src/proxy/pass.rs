//! Requests that change nothing, and that the cache has no part in.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;

use super::answer::{Answer, Existence};
use super::forwarder::ClientRequest;
use super::parts::Proxy;
use super::read::verify::verified;
use super::route::Route;
use super::routes::BypassCause;
use crate::admission::refusal::Refusal;
use crate::admission::slots::Slot;
use crate::base::time::Moment;
use crate::cache::key::{Audience, RequestKey};
use crate::cache::lookup::Miss;
use crate::cache::outcome::{Cause, Outcome, Reason};
use crate::message::body::Body;
use crate::server::Peer;
use crate::upstream::Retry;

/// For a safe method that is no read, such as OPTIONS, and for a read with a `reason_to_pass`.
pub async fn pass(proxy: &Proxy, route: Arc<Route>, head: Parts, body: Body, peer: Peer, outcome: Outcome) -> Answer {
    send_as_it_came(proxy, &route, &head, body, &peer, outcome).await
}

/// Why a miss may go straight to the upstream: its answer is known not to be stored, and nothing has to admit it.
#[inline]
pub fn reason_to_pass(proxy: &Proxy, route: &Route, key: &RequestKey, miss: &Miss, now: Moment) -> Option<Reason> {
    let is_guarded = route.gate.is_some() || route.limit().is_some() || route.load.is_breaker_open();
    if is_guarded || miss.previous.is_some() || matches!(key.audience, Audience::OnTrial(_)) {
        return None;
    }
    proxy.cache.reason_to_pass(key, now)
}

/// A read that cannot be cached is no way round its route's gate and limit.
pub async fn bypass(
    proxy: &'static Proxy,
    route: Arc<Route>,
    head: Parts,
    body: Body,
    peer: Peer,
    cause: BypassCause,
) -> Answer {
    let mut suspect = None;
    if route.gate.is_some() && !route.rules.shadow {
        proxy.catch_up().await;
        suspect = match route.screen(&head) {
            Ok(suspect) => suspect,
            Err(refusal) => return Answer::of_gate(*refusal),
        };
    }
    let reason = match cause {
        BypassCause::Unkeyable | BypassCause::Spelling => Reason::Request,
        BypassCause::BodyTooLarge => Reason::TooLarge,
        BypassCause::NoRoomForBody => Reason::NoRoom,
    };
    let answer = async {
        let _slot = match admit(proxy, &route, &head, cause).await {
            Ok(slot) => slot,
            Err(refusal) => {
                let request = ClientRequest { counters: route.counters, head: &head, peer: &peer };
                return proxy.forwarder.refuse(request, &refusal.problem());
            }
        };
        send_as_it_came(proxy, &route, &head, body, &peer, Outcome::passed(Cause::Bypass, Some(reason))).await
    };
    if suspect.is_none() {
        return answer.await;
    }
    Box::pin(verified(&route, &head.headers, suspect, answer)).await
}

/// Another spelling would be a fill if it could be stored. The others may be tunnels or uploads, and take no slot.
async fn admit(
    proxy: &'static Proxy,
    route: &Route,
    head: &Parts,
    cause: BypassCause,
) -> Result<Option<Slot>, Refusal> {
    if let Some(limit) = route.limit() {
        limit.charge_read(&proxy.admission.buckets, head, &Bytes::new()).await?;
    }
    if cause == BypassCause::Spelling && route.rules.has_lifetime() && !route.rules.shadow {
        return proxy.admission.take_slot(&route.load).await.map(Some);
    }
    Ok(None)
}

pub async fn send_as_it_came(
    proxy: &Proxy,
    route: &Route,
    head: &Parts,
    body: Body,
    peer: &Peer,
    outcome: Outcome,
) -> Answer {
    let request = ClientRequest { counters: route.counters, head, peer };
    let result = proxy.forwarder.send(request, |_| {}, body, Retry::Allowed).await;
    let response = result.unwrap_or_else(|failure| proxy.forwarder.failed(request, &failure));
    proxy.invalidator().note_status(&head.headers, response.status()).await;
    Answer { existence: Existence::by_status(&route.rules, response.status()), response, outcome }
}
