//! Shadow mode: each read is forwarded as it came, and the cache only records what it would have done.
//!
//! The copies are ordinary entries, so they expire, are evicted and are invalidated as real ones would be. A key holds
//! its route's settings, `shadow` among them, so no route that serves can ever find one.

use std::sync::Arc;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header};
use http_body::Body as _;

use super::answer::Answer;
use super::parts::Proxy;
use super::read::commit::commit;
use super::read::download::{CompleteResponse, FetchedResponse};
use super::read::fill::{Fill, Purpose};
use super::read::request::Read;
use super::read::same_content::is_same_content;
use crate::base::digest::Digest;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::header_kinds::{HeaderKind, header_kind, is_negotiating};
use crate::cache::lookup::{Lookup, Miss};
use crate::cache::outcome::{Cause, Class, Detail, Outcome, Reason};
use crate::cache::storing::{is_null, is_trouble, whole_status};
use crate::cache::tag_table::Validity;
use crate::message::body::Body;
use crate::message::fields::is_event_stream;
use crate::upstream::inspect::gather_briefly;
use crate::upstream::{Failure, Retry};

/// In a copy: a digest of whoever fetched it. A copy made from an answer that lacked its body has none.
const FETCHED_BY: HeaderName = HeaderName::from_static("seawall-shadow-caller");

pub async fn forward(proxy: &'static Proxy, read: Arc<Read>, found: Lookup) -> Answer {
    let response = forward_and_record(proxy, &read, found).await.unwrap_or_else(|failure| {
        read.route.counters.mine().shadow[Class::Uncached as usize].add(1);
        proxy.forwarder.failed(read.as_client_request(), &failure)
    });
    Answer::new(response, Outcome::passed(Cause::Bypass, None).with_detail(Detail::Shadow))
}

async fn forward_and_record(proxy: &'static Proxy, read: &Arc<Read>, found: Lookup) -> Result<Response<Body>, Failure> {
    let (route, request, max_body) = (&read.route, &read.request, proxy.cache.max_body());
    let (mut class, miss) = match found {
        Lookup::Fresh(copy) => (Class::Hit, Miss::despite(copy)),
        Lookup::Stale(copy) => (Class::Stale, Miss::despite(copy)),
        Lookup::Miss(miss) => (Class::Miss, miss),
    };
    let mut copy = miss.previous.clone().filter(|_| class != Class::Miss);
    let mut fill = Fill::new(read, miss, Purpose::Shadow, None);

    let sent = proxy.forwarder.send(read.as_client_request(), |_| {}, request.body.clone().into(), Retry::Allowed);
    let (head, mut body) = sent.await?.into_parts();
    let status = whole_status(head.status);
    let is_partial = request.head.method == Method::HEAD || status != head.status;
    let storable = fill.judge(status, &head.headers, is_null(status));
    let is_wanted = storable.is_ok() || route.rules.has_json_rules() || copy.is_some();
    if is_wanted && !is_partial && !is_event_stream(&head.headers) {
        body = gather_briefly(body, max_body).await?;
    }
    let whole_body = body.whole().filter(|bytes| !is_partial && bytes.len() <= max_body);

    // A fetch that was under way on arrival has ended, and this request would have waited for it.
    if class == Class::Miss
        && let Lookup::Fresh(entry) | Lookup::Stale(entry) =
            proxy.look_up(&request.key, &request.head.headers, Moment::now())
    {
        (class, copy) = (Class::Collapsed, Some(entry));
    }
    if let Some((copy, real_body)) = copy.zip(whole_body.clone()) {
        compare(proxy, read, &copy, &head, real_body).await;
    }

    let mut not_stored = None;
    if matches!(class, Class::Miss | Class::Stale) {
        let mut head = head.clone();
        head.status = status;
        head.headers.remove(FETCHED_BY);
        if whole_body.is_some() {
            head.headers.insert(FETCHED_BY, caller(&request.head.headers));
        }
        let download = match whole_body.or(is_partial.then(Bytes::new)) {
            Some(body) if !status.is_server_error() || storable.is_ok() => {
                FetchedResponse::Complete(CompleteResponse { head, body, storable, is_revalidated: false })
            }
            _ => {
                let why_not_whole =
                    if body.size_hint().lower() > max_body as u64 { Reason::TooLarge } else { Reason::Slow };
                FetchedResponse::Unread { head, body: Body::empty(), reason: storable.err().unwrap_or(why_not_whole) }
            }
        };
        not_stored = commit(proxy, &mut fill, download).await.result.not_stored();
    }
    if let Some(reason) = not_stored.filter(|_| class == Class::Miss) {
        route.counters.mine().not_stored[reason as usize].add(1);
        class = Class::Uncached;
    }
    route.counters.mine().shadow[class as usize].add(1);
    // A catch-all says no more about a path than no route does.
    let lacks_route = if route.is_configured { route.rules.path.is_catch_all() } else { not_stored.is_some() };
    if lacks_route && status == StatusCode::OK {
        proxy.suggestions.saw(request, &head.headers, not_stored);
    }
    Ok(Response::from_parts(head, body))
}

/// An error says nothing about the copy, and nor does an answer that a write has overtaken.
async fn compare(proxy: &Proxy, read: &Read, copy: &Entry, real: &Parts, body: Bytes) {
    if real.status.is_server_error() || is_trouble(real.status) || proxy.cache.validity(copy) != Validity::Valid {
        return;
    }
    let Some(fetched_by) = copy.content.header(&FETCHED_BY) else { return };
    let Some(has_same_content) = is_same_content(copy, &real.headers, body).await else { return };
    let is_another = fetched_by != caller(&read.request.head.headers).as_bytes();
    let location = real.headers.get(header::LOCATION).map(HeaderValue::as_bytes);
    let is_same = copy.status == real.status && copy.content.header(&header::LOCATION) == location && has_same_content;
    let counts = read.route.counters.mine();
    counts.compared[usize::from(is_another)].add(1);
    counts.differed[usize::from(is_another)].add(u64::from(!is_same));
    if is_another && !is_same {
        read.route.advice.differed_for_another_caller();
    }
}

/// A digest of every header that could name a caller, whatever the route makes of it: the route is what is on trial.
fn caller(request: &HeaderMap) -> HeaderValue {
    let may_name_caller = |name: &HeaderName| {
        matches!(header_kind(name), HeaderKind::Credential | HeaderKind::Other)
            && name != "referer"
            && !is_negotiating(name)
    };
    let mut fields: Vec<_> = request.iter().filter(|(name, _)| may_name_caller(name)).collect();
    fields.sort_by_key(|(name, _)| name.as_str());
    let mut digest = Digest::default();
    for (name, value) in fields {
        digest.part(name).part(value);
    }
    digest.finish().short().into()
}
