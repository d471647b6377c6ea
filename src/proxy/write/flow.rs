//! A write, from its lock to its answer.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, Method, Response, StatusCode};

use super::effects::WriteEffects;
use super::graphql;
use super::reach::WriteOutcome;
use crate::admission::abandoned::WritePermit;
use crate::admission::rate_limit::RateLimit;
use crate::admission::refusal::Refusal;
use crate::base::detach::run_to_completion;
use crate::base::time::Moment;
use crate::cache::outcome::Outcome;
use crate::config;
use crate::locks::write_locks::{LockGuard, may_still_commit};
use crate::message::body::{Body, CollectEnd};
use crate::message::coding::Unreadable;
use crate::message::fields::is_event_stream;
use crate::message::problem::{Problem, Refuser};
use crate::observe::counters::RouteCounters;
use crate::proxy::answer::Answer;
use crate::proxy::forwarder::ClientRequest;
use crate::proxy::parts::Proxy;
use crate::proxy::routes::{GraphqlWrite, Routes};
use crate::routes::overrides;
use crate::server::Peer;
use crate::upstream::inspect::{gather_briefly, gather_upload, inspect, no_room, read_upload};
use crate::upstream::{Failure, Retry};

type Sent = Result<Response<Body>, Failure>;

impl Proxy {
    pub(in crate::proxy) async fn write(
        &'static self,
        counters: &'static RouteCounters,
        routes: Arc<Routes>,
        rule: Option<Arc<config::WriteSettings>>,
        head: Parts,
        body: Body,
        peer: Peer,
    ) -> Answer {
        // 1. Read what the rule needs of the body, pass the rate limit, and take the locks.
        let mut effects = WriteEffects::new(routes, rule, &head);
        let (body, permit, lock) = match admit(self, &mut effects, &head, body, &peer).await {
            Ok(admitted) => admitted,
            Err(problem) => {
                return self.forwarder.refuse(ClientRequest { counters, head: &head, peer: &peer }, &problem);
            }
        };
        // From here on, the write runs to its end even if its client leaves.
        let in_flight = self.writes.begin();
        let response = run_to_completion(permit, || async move {
            // 2. Send it, once.
            let request = ClientRequest { counters, head: &head, peer: &peer };
            let add_token = |head: &mut Parts| lock.iter().for_each(|lock| lock.add_fencing_token(&mut head.headers));
            let (body, body_start) = overrides::keep_start(&head, body);
            let sent = self.forwarder.send(request, add_token, body, Retry::Never).await;
            if let Some(start) = body_start {
                overrides::for_each_in_fields(&start.lock(), |method| effects.add_method(method));
            }
            let may_still_commit = may_still_commit(&sent);

            // 3. Invalidate what it may have changed, on every instance.
            if let Ok(response) = &sent {
                self.invalidator().note_status(&head.headers, response.status()).await;
                self.unseen.saw_write(&head, response.status(), Moment::now());
            }
            let sent = match effects.graphql.clone() {
                Some(request) => Box::pin(invalidate_if_it_ran(self, effects, &request, sent)).await,
                None => invalidate(self, effects, sent).await,
            };

            // 4. Only now may the next write have the locks, and the client its answer.
            if let Some(lock) = lock {
                lock.release(may_still_commit).await;
            }
            drop(in_flight);
            sent.unwrap_or_else(|failure| self.forwarder.failed(request, &failure))
        });
        Answer::new(response.await, Outcome::Written)
    }

    /// A POST that its route lists as a read, and whose body has turned out to name the method of a write.
    pub(in crate::proxy) async fn write_by_override(&'static self, head: Parts, body: Body, peer: Peer) -> Answer {
        let routes = self.routes.snapshot();
        let counters = routes.route_of_get(head.uri.path()).counters;
        let rule = routes.write_rule(head.uri.path(), &head.method).cloned();
        self.write(counters, routes, rule, head, body, peer).await
    }
}

async fn admit(
    proxy: &'static Proxy,
    effects: &mut WriteEffects,
    head: &Parts,
    mut body: Body,
    peer: &Peer,
) -> Result<(Body, WritePermit, Option<LockGuard>), Problem> {
    let other_methods = if overrides::may_be_in_body(head) { effects.methods_with_other_rules() } else { Vec::new() };
    let is_in_memory = body.whole().is_some_and(|bytes| !bytes.is_empty()) && effects.graphql.is_none();
    // With its body read, a slow upload holds no lock, and a waiter's hanging up is noticed.
    if is_in_memory || effects.reads_request() || effects.is_locked() || !other_methods.is_empty() {
        body = Box::pin(read_request(proxy, effects, other_methods, head, body)).await?;
    }
    let permit = proxy.writes.admit(peer).await?;
    let rules: Vec<&config::WriteSettings> = effects.rules().map(Arc::as_ref).collect();
    // The limit comes before the lock, so that a caller who is over it takes no place in the lock's queue.
    if let Some(limit) = effects.limit_as_a_read() {
        let body = body.whole().unwrap_or_default();
        Box::pin(limit.charge_read(&proxy.admission.buckets, head, &body)).await.map_err(Refusal::problem)?;
    }
    for config::WriteSettings { limit, path, methods, .. } in &rules {
        let Some(settings) = limit else { continue };
        let charging =
            RateLimit { settings, path, methods }.charge(&proxy.admission.buckets, head, effects.request.as_ref());
        Box::pin(charging).await.map_err(Refusal::problem)?;
    }
    let mut lock = None;
    if effects.is_locked() {
        lock = Some(Box::pin(proxy.locks.acquire(&rules, head, effects.request.as_ref())).await?);
    }
    Ok((body, permit, lock))
}

/// A write whose body cannot be read is still sent, and invalidates broadly, unless the body names its lock or limit.
async fn read_request(
    proxy: &Proxy,
    effects: &mut WriteEffects,
    other_methods: Vec<Method>,
    head: &Parts,
    body: Body,
) -> Result<Body, Problem> {
    let (body, end) = gather_upload(body, proxy.cache.max_body()).await?;
    match (&body, &end) {
        _ if !overrides::may_be_in_body(head) => {}
        (Body::Whole(bytes), CollectEnd::Complete) => {
            overrides::for_each_in_fields(bytes, |method| effects.add_method(method));
        }
        // What was not read may name any method.
        _ => other_methods.into_iter().for_each(|method| effects.add_method(method)),
    }
    if !effects.reads_request() {
        return Ok(body);
    }
    let read = match (&body, end) {
        (Body::Whole(bytes), CollectEnd::Complete) => {
            read_upload(&head.headers, bytes, &effects.wanted_of_request()).await
        }
        (_, CollectEnd::NoRoom) => Err(Unreadable::NoRoom(0)),
        (_, CollectEnd::TooLarge) => Err(Unreadable::TooLarge),
        _ => Err(Unreadable::NotJson),
    };
    match read {
        Ok(document) => effects.request = Some(document),
        Err(Unreadable::NoRoom(_)) if effects.is_guarded_by_request() => return Err(no_room()),
        Err(Unreadable::TooLarge) if effects.is_locked_by_request() => {
            let detail = "The body is too large to be read for the name of its lock.";
            return Err(Problem::refusal(StatusCode::PAYLOAD_TOO_LARGE, detail).by(Refuser::Lock));
        }
        Err(_) => {}
    }
    Ok(body)
}

async fn invalidate_if_it_ran(
    proxy: &'static Proxy,
    effects: WriteEffects,
    request: &GraphqlWrite,
    sent: Sent,
) -> Sent {
    let judged = match sent {
        Ok(response) => graphql::has_run(proxy, request, response).await,
        Err(failure) => Err(failure),
    };
    let mut response = match judged {
        Ok((response, true)) => invalidate(proxy, effects.clone(), Ok(response)).await?,
        Ok((response, false)) => return Ok(response),
        Err(failure) => return invalidate(proxy, effects, Err(failure)).await,
    };
    if response.body().whole().is_none() {
        graphql::invalidate_as_it_arrives(proxy, effects, &mut response);
    }
    Ok(response)
}

/// Routes that a reload brought meanwhile have their say too: they may hold what was read, or loaded into a gate,
/// before the upstream committed.
async fn invalidate(proxy: &Proxy, effects: WriteEffects, mut sent: Sent) -> Sent {
    let mut next = Some(effects);
    while let Some(effects) = next.map(Arc::new) {
        sent = invalidate_once(proxy, &effects, sent).await;
        next = effects.after_reload(proxy.routes.snapshot());
    }
    sent
}

async fn invalidate_once(proxy: &Proxy, effects: &Arc<WriteEffects>, sent: Sent) -> Sent {
    let (head, body) = match sent {
        Ok(response) => response.into_parts(),
        Err(failure) => {
            if failure.maybe_delivered() {
                let record = effects.record(WriteOutcome::Unknown, &HeaderMap::new(), effects.findings(None));
                proxy.invalidator().publish_write(record).await;
            }
            return Err(failure);
        }
    };
    let Some(outcome) = effects.outcome(head.status) else { return Ok(Response::from_parts(head, body)) };
    let reads_body =
        head.status.is_success() && effects.reads_response(&head.headers) && !is_event_stream(&head.headers);
    let body = if reads_body { gather_briefly(body, proxy.cache.max_body()).await } else { Ok(body) };
    let mut findings = None;
    if reads_body && let Ok(Body::Whole(bytes)) = &body {
        let (reader, wanted) = (effects.clone(), effects.wanted_of_response());
        findings = inspect(&head.headers, bytes, &wanted, move |document| reader.findings(Some(&document))).await.ok();
    }
    let findings = findings.unwrap_or_else(|| effects.findings(None));
    if !findings.is_rejected {
        let record = effects.record(outcome, &head.headers, findings);
        if outcome == WriteOutcome::Conflict {
            proxy.invalidator().publish(record).await;
        } else {
            proxy.invalidator().publish_write(record).await;
        }
    }
    body.map(|body| Response::from_parts(head, body))
}
