//! Shadow mode: each read is forwarded as it came, and the cache only records what it would have done.

mod prediction;
mod rehearsal;

use std::sync::Arc;

use http::{Method, Response};
use http_body::Body as _;

use self::prediction::{Prediction, RealAnswer, RealBody};
use self::rehearsal::Rehearsal;
use super::answer::Answer;
use super::parts::Proxy;
use super::read::request::Read;
use crate::cache::lookup::Lookup;
use crate::cache::outcome::{Cause, Class, Detail, Outcome, Reason};
use crate::cache::storing::whole_status;
use crate::message::body::Body;
use crate::message::fields::is_event_stream;
use crate::observe::shapes;
use crate::upstream::inspect::gather_briefly;
use crate::upstream::{Failure, Retry};

pub async fn forward(proxy: &'static Proxy, read: Arc<Read>, found: Lookup) -> Answer {
    let response = forward_and_record(proxy, &read, found).await.unwrap_or_else(|failure| {
        read.route.counters.mine().shadow[Class::Uncached as usize].add(1);
        proxy.forwarder.failed(read.as_client_request(), &failure)
    });
    Answer::new(response, Outcome::passed(Cause::Bypass, None).with_detail(Detail::Shadow))
}

async fn forward_and_record(proxy: &'static Proxy, read: &Arc<Read>, found: Lookup) -> Result<Response<Body>, Failure> {
    let (route, request, max_body) = (&read.route, &read.request, proxy.cache.max_body());
    let (prediction, rehearsal) = (Prediction::new(read, found), Rehearsal::begin(proxy, read));

    let sent = proxy.forwarder.send(read.as_client_request(), |_| {}, request.body.clone().into(), Retry::Allowed);
    let (head, mut body) = sent.await?.into_parts();
    let mut whole_head = head.clone();
    whole_head.status = whole_status(head.status);
    let is_partial = request.head.method == Method::HEAD || whole_head.status != head.status;
    let is_wanted =
        prediction.needs_body(&whole_head) || rehearsal.as_ref().is_some_and(|it| it.needs_body(&whole_head));
    if is_wanted && !is_partial && !is_event_stream(&head.headers) {
        body = gather_briefly(body, max_body).await?;
    }
    let real_body = match body.whole() {
        _ if is_partial => RealBody::Partial,
        Some(bytes) if bytes.len() <= max_body => RealBody::Whole(bytes),
        _ if body.size_hint().lower() > max_body as u64 => RealBody::Unread(Reason::TooLarge),
        _ => RealBody::Unread(Reason::Slow),
    };
    let real = RealAnswer { head: whole_head, body: real_body };

    let as_configured = prediction.conclude(proxy, &real).await;
    if as_configured.comparison.is_some_and(|it| it.is_another_caller && it.has_differed) {
        route.advice.differed_for_another_caller();
    }
    let shape = route.counters.has_shapes.then(|| shapes::of_answered(request.head.uri.path(), Some(head.status)));
    let as_suggested = match rehearsal.zip(shape) {
        Some((rehearsal, shape)) => rehearsal.conclude(proxy, &real, shape, as_configured).await,
        None => as_configured,
    };
    if let Some(shape) = shape {
        as_suggested.add_to(shape.counts.mine());
    }
    // Where there is no route, only the suggested ones are worth a prediction.
    if route.is_configured { as_configured } else { as_suggested }.add_to(route.counters.mine());
    Ok(Response::from_parts(head, body))
}
