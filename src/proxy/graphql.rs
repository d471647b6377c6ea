//! A request to a GraphQL endpoint: it is read, and then goes on as a read, a write or a pass.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Response, header};
use tokio::time::timeout;

use super::answer::Answer;
use super::forwarder::ClientRequest;
use super::parts::Proxy;
use super::pass::bypass;
use super::route::Route;
use super::routes::{BypassCause, GraphqlMatch, GraphqlWrite};
use crate::base::memory::BUDGET;
use crate::base::time::Moment;
use crate::cache::outcome::{Class, Outcome};
use crate::message::body::{Body, CollectEnd};
use crate::observe::graphql::count_operations;
use crate::routes::graphql::response::persisted_query_not_found;
use crate::routes::graphql::{GraphqlEndpoint, GraphqlRequest, GraphqlVerdict, MAX_REQUEST_LENGTH, WriteCause};
use crate::server::Peer;
use crate::upstream::inspect::{INLINE_LIMIT, PARSERS, ROOM_WAIT, gather_upload};

pub async fn serve(proxy: &'static Proxy, found: GraphqlMatch, mut head: Parts, body: Body, peer: Peer) -> Answer {
    let route = &found.route;
    let (body, end) = match gather_upload(body, MAX_REQUEST_LENGTH.min(proxy.cache.max_body())).await {
        Ok(gathered) => gathered,
        Err(problem) => return Answer::problem(&problem),
    };
    let request = Arc::new(match (&body, end) {
        (Body::Whole(bytes), CollectEnd::Complete) => classify(route, &head, bytes).await,
        _ => GraphqlRequest::with(GraphqlVerdict::Write(WriteCause::TooLarge)),
    });
    head.extensions.insert(request.clone());

    let answer = match (request.verdict, found.bypass_cause(&request), body) {
        (GraphqlVerdict::Read(_), None, Body::Whole(body)) => {
            proxy.read(route, head, body, &peer, Moment::now()).response().await
        }
        (GraphqlVerdict::Read(_) | GraphqlVerdict::Pass, cause, body) => {
            Box::pin(bypass(proxy, route.clone(), head, body, peer, cause.unwrap_or(BypassCause::Unkeyable))).await
        }
        (GraphqlVerdict::PersistedQueryNotFound, ..) if !route.rules.shadow => {
            ask_for_documents(proxy, ClientRequest { counters: route.counters, head: &head, peer: &peer }, &request)
        }
        (.., body) => {
            head.extensions.insert(GraphqlWrite { route: route.clone(), request: request.clone() });
            Box::pin(write(proxy, &found, head, body, peer)).await
        }
    };
    observe(proxy, route, &request, answer.outcome.class());
    answer
}

fn observe(proxy: &Proxy, route: &Route, request: &GraphqlRequest, class: Class) {
    count_operations(route.label(), request, class);
    // Only a success is stored.
    if class == Class::Miss || class.saves_a_call() {
        route.graphql.note_success(request);
    }
    let gains_by_listing = proxy.database.is_some() || !route.rules.shared_by.is_empty();
    if class == Class::Miss && gains_by_listing && !request.is_listed() {
        route.graphql_advice.fetched_unlisted(request);
    }
}

/// A large request is read away from the workers, and within the memory budget.
async fn classify(route: &Arc<Route>, head: &Parts, body: &Bytes) -> GraphqlRequest {
    let length = body.len() + head.uri.query().map_or(0, str::len);
    if length <= INLINE_LIMIT {
        return route.graphql.classify(head, body);
    }
    let classified = Box::pin(async {
        let room = timeout(ROOM_WAIT, BUDGET.reserve(GraphqlEndpoint::memory_to_classify(length))).await.ok()?;
        let turn = PARSERS.acquire().await;
        let (route, head, body) = (route.clone(), head.clone(), body.clone());
        let work = move || {
            let _held = (room, turn);
            route.graphql.classify(&head, &body)
        };
        tokio::task::spawn_blocking(work).await.ok()
    });
    classified.await.unwrap_or_else(|| GraphqlRequest::with(GraphqlVerdict::Write(WriteCause::TooLarge)))
}

/// The route's limit counts writes too, or a query could escape it by looking like one.
async fn write(proxy: &'static Proxy, found: &GraphqlMatch, head: Parts, body: Body, peer: Peer) -> Answer {
    let counters = found.route.counters;
    if let Some(limit) = found.route.limit()
        && let Err(refusal) =
            limit.charge_read(&proxy.admission.buckets, &head, &body.whole().unwrap_or_default()).await
    {
        return proxy.forwarder.refuse(ClientRequest { counters, head: &head, peer: &peer }, &refusal.problem());
    }
    proxy.write(counters, proxy.routes.snapshot(), found.write_rule.clone(), head, body, peer).await
}

fn ask_for_documents(proxy: &Proxy, client: ClientRequest, request: &GraphqlRequest) -> Answer {
    let mut response = Response::new(persisted_query_not_found(request.batch).into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Answer::new(proxy.forwarder.with_grant(client, response), Outcome::Refused(None))
}
