//! Sends a fill to the upstream, and reads the body if it is worth reading.

use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header, request};
use http_body::Body as _;

use super::download::{CompleteResponse, Download};
use super::fill::Fill;
use super::plan::Extent;
use super::slow_body;
use crate::admission::permit::Permit;
use crate::cache::conditional::{PARTIAL_HEADERS, confirms, update_from_not_modified};
use crate::cache::outcome::Reason;
use crate::cache::personal::take_personal;
use crate::cache::storing::{Storable, is_null, is_trouble, may_share_error};
use crate::cache::tag_table::Validity;
use crate::message::body::{Body, BodyCollector};
use crate::message::fields::{has_any, is_event_stream};
use crate::proxy::parts::Proxy;
use crate::upstream::inspect::SLOW_BODY_AFTER;
use crate::upstream::{Failure, Retry};

pub async fn fetch(proxy: &'static Proxy, fill: &mut Fill, permit: &Permit<'_>) -> Download {
    (fill.position, fill.began) = (proxy.cache.position(), permit.issued);
    let (response, is_revalidated) = match exchange(proxy, fill).await {
        Ok(exchanged) => exchanged,
        Err(failure) => return Download::Failed(failure),
    };
    let (head, body) = response.into_parts();
    let (request, storable) = (&fill.read.request, fill.judge(head.status, &head.headers, is_null(head.status)));
    let lacks_body = request.head.method == Method::HEAD || storable == Err(Reason::Partial);
    if fill.extent() == Extent::AsRequested && lacks_body && request.is_partial() {
        return Download::Partial { head, body };
    }
    if is_trouble(head.status) && fill.has_stale_copy() {
        return Download::Unread { head, body, reason: Reason::Status };
    }
    if let Err(reason) = storable
        && !needs_body_anyway(fill, &head)
    {
        return Download::Unread { head, body, reason };
    }
    match body {
        Body::Whole(body) if body.len() <= proxy.cache.max_body() => {
            Download::Complete(CompleteResponse { head, body, storable, is_revalidated })
        }
        body => Box::pin(gather(proxy, fill, head, body, storable)).await,
    }
}

/// The route's rules may find an error or a null in a body, and a server error goes to those who wait too.
fn needs_body_anyway(fill: &Fill, head: &Parts) -> bool {
    let rules = &fill.read.route.rules;
    let is_read_by_rules = head.status.is_success() && rules.has_json_rules() && !is_event_stream(&head.headers);
    is_read_by_rules || (fill.leader.is_some() && may_share_error(rules, head.status, &head.headers))
}

async fn gather(
    proxy: &'static Proxy,
    fill: &mut Fill,
    head: Parts,
    body: Body,
    storable: Result<Storable, Reason>,
) -> Download {
    let (max_body, announced) =
        (proxy.cache.max_body(), usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX));
    // A body that could not be stored would only take the room of one that can.
    if storable.is_ok() && announced <= max_body && !proxy.cache.has_room(announced) {
        return Download::Unread { head, body, reason: Reason::NoRoom };
    }
    let mut collector = BodyCollector::within_budget(body);
    match (tokio::time::timeout(SLOW_BODY_AFTER, collector.gather(max_body)).await, storable) {
        (Ok(Ok(end)), _) => Download::gathered(head, collector.into_body(0), end, storable),
        (Ok(Err(error)), _) => Download::Failed(Failure::from_body_error(error)),
        (Err(_), Ok(storable)) => slow_body::relay(proxy, fill.hand_over(), head, collector, storable),
        (Err(_), Err(reason)) => Download::Unread { head, body: collector.into_body(0), reason },
    }
}

/// A 304 to seawall's own validators comes back as the full response that it stands for, and with `true`.
async fn exchange(proxy: &Proxy, fill: &Fill) -> Result<(Response<Body>, bool), Failure> {
    let (read, conditions) = (&fill.read, conditions(proxy, fill));
    let (mut response, mut is_revalidated) = (send(proxy, fill, &conditions).await?, false);
    if let Some(previous) = &fill.miss.previous
        && !conditions.is_empty()
        && response.status() == StatusCode::NOT_MODIFIED
    {
        is_revalidated = confirms(response.headers(), |name| previous.content.header(name));
        if is_revalidated {
            let mut headers = previous.content.headers().collect();
            update_from_not_modified(&mut headers, response.headers());
            response = Response::new(previous.content.body().into());
            *response.status_mut() = previous.status;
            *response.headers_mut() = headers;
        } else {
            response = Box::pin(send(proxy, fill, &HeaderMap::new())).await?;
        }
    }
    if read.route.rules.ttl != Some(Duration::ZERO) {
        read.route.key_rules.omissions.drop_set_cookies(response.headers_mut());
    }
    if read.loses_credentials() {
        // A session begun for nobody must not replace the caller's.
        if response.status().is_server_error() || read.route.rules.drop_set_cookie {
            take_personal(response.headers_mut(), true);
        }
    } else if response.status() == StatusCode::UNAUTHORIZED && !read.may_lose_access() {
        proxy.invalidator().note_status(&read.request.head.headers, response.status()).await;
    }
    Ok((response, is_revalidated))
}

async fn send(proxy: &Proxy, fill: &Fill, conditions: &HeaderMap) -> Result<Response<Body>, Failure> {
    let read = &fill.read;
    let adapt = |head: &mut request::Parts| {
        if read.route.rules.ttl != Some(Duration::ZERO) {
            read.route.key_rules.omissions.apply(head);
        }
        if fill.extent() == Extent::Whole {
            ask_for_whole(head);
        }
        for (name, value) in conditions {
            head.headers.insert(name, value.clone());
        }
    };
    proxy.forwarder.send(read.as_client_request(), adapt, read.request.body.clone().into(), Retry::Allowed).await
}

fn ask_for_whole(head: &mut request::Parts) {
    if has_any(&head.headers, &PARTIAL_HEADERS) {
        for name in PARTIAL_HEADERS {
            head.headers.remove(name);
        }
    }
    if head.method == Method::HEAD {
        head.method = Method::GET;
    }
}

/// The previous entry's validators. They are not sent if a write may have come since, because a `Last-Modified` from
/// the same second as the write would confirm the old body.
fn conditions(proxy: &Proxy, fill: &Fill) -> HeaderMap {
    let mut conditions = HeaderMap::new();
    let Some(previous) = &fill.miss.previous else { return conditions };
    let is_whole_get =
        fill.extent() == Extent::Whole && matches!(fill.read.request.head.method, Method::GET | Method::HEAD);
    let may_have_changed = previous.lifetime.unsettled
        || proxy.is_in_outage(&fill.read.route.rules)
        || proxy.cache.validity(previous) != Validity::Valid;
    if !is_whole_get || previous.status != StatusCode::OK || may_have_changed {
        return conditions;
    }
    for (validator, condition) in
        [(header::ETAG, header::IF_NONE_MATCH), (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)]
    {
        if let Some(Ok(value)) = previous.content.header(&validator).map(HeaderValue::from_bytes) {
            conditions.insert(condition, value);
        }
    }
    conditions
}
