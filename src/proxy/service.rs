//! Where a request enters: it is sorted by its kind, and a hit is answered on the spot.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt as _;
use http::request::Parts;
use http::{Request, Response};

use super::answer::Answer;
use super::forwarder::ClientRequest;
use super::parts::Proxy;
use super::pass::{bypass, pass, reason_to_pass};
use super::read::prefetch::prefetch;
use super::read::refresh;
use super::read::request::Read;
use super::read::serve::serve_hit;
use super::route::Route;
use super::routes::{BypassCause, RequestKind, Routes};
use super::sharing::{keys, spot_check};
use super::{graphql, shadow};
use crate::base::time::Moment;
use crate::cache::key::RequestKey;
use crate::cache::lookup::{Lookup, Miss};
use crate::cache::outcome::{Cause, Outcome};
use crate::cache::request::CacheRequest;
use crate::cache::respond::HeaderSource;
use crate::message::body::{Body, CollectEnd};
use crate::message::problem::Problem;
use crate::observe::counters::RouteCounters;
use crate::observe::request_log::RequestLog;
use crate::routes::graphql::GraphqlRequest;
use crate::routes::overrides::{body_names_a_write, may_be_in_body};
use crate::routes::request::drop_connection_options;
use crate::server::{Peer, Reply, Service};
use crate::upstream::inspect::gather_upload;

impl Service for Proxy {
    fn call(&'static self, request: Request<Body>, peer: &Peer) -> Reply {
        let (mut head, body) = request.into_parts();
        drop_connection_options(&mut head.headers);
        let routes = self.routes.load();
        let kind = routes.classify(&head, &body);
        let counters = counters_of(&routes, &kind, &head);
        let log = RequestLog::begin(counters, routes.access_log, &head, peer);
        let reply = match kind {
            RequestKind::Read(route) => self.read(route, head, Bytes::new(), peer, log.arrived),
            RequestKind::ReadWithBody(route) => {
                later(self.read_with_body(route.clone(), head, body, peer.clone(), None))
            }
            RequestKind::Bypass(route, cause) if may_be_in_body(&head) => {
                later(self.read_with_body(route.clone(), head, body, peer.clone(), Some(cause)))
            }
            RequestKind::Bypass(route, cause) => later(bypass(self, route.clone(), head, body, peer.clone(), cause)),
            RequestKind::Pass(route) => {
                later(pass(self, route.clone(), head, body, peer.clone(), Outcome::passed(Cause::Method, None)))
            }
            RequestKind::Graphql(found) => later(graphql::serve(self, found, head, body, peer.clone())),
            RequestKind::Write(rule) => {
                later(self.write(counters, Arc::clone(&routes), rule.cloned(), head, body, peer.clone()))
            }
        };
        logged(log, reply)
    }

    fn add_cors(&self, head: &Parts, response: Response<Body>, peer: &Peer) -> Response<Body> {
        let routes = self.routes.load();
        let counters = counters_of(&routes, &routes.classify(head, &Body::empty()), head);
        self.forwarder.with_grant(ClientRequest { counters, head, peer }, response)
    }

    fn refuse(&self, request: &Parts, problem: &Problem, peer: &Peer) -> Reply {
        let routes = self.routes.load();
        let counters = routes.route_of_get(request.uri.path()).counters;
        let answer = Answer::new(self.add_cors(request, problem.response(), peer), Outcome::Refused(problem.refuser));
        logged(RequestLog::begin(counters, routes.access_log, request, peer), Reply::Now(answer))
    }
}

impl Proxy {
    /// In a fleet, memory may be trusted only after a recent look at the log.
    pub(super) fn read(
        &'static self,
        route: &Arc<Route>,
        head: Parts,
        body: Bytes,
        peer: &Peer,
        now: Moment,
    ) -> Reply<Answer> {
        if self.fleet.as_ref().is_none_or(|fleet| fleet.log().is_current(now)) {
            return self.read_from_memory(route, head, body, peer, now);
        }
        let (route, peer) = (route.clone(), peer.clone());
        later(async move {
            if let Some(answer) = prefetch(self, &route, &head, &body, &peer, now).await {
                return answer;
            }
            self.read_from_memory(&route, head, body, &peer, Moment::now()).response().await
        })
    }

    /// Under `shared_by`, the key depends on who is calling, and that may take a check.
    fn read_from_memory(
        &'static self,
        route: &Arc<Route>,
        head: Parts,
        body: Bytes,
        peer: &Peer,
        now: Moment,
    ) -> Reply<Answer> {
        if let Some(key) = keys::known(self, route, &head, &body, peer, now) {
            return self.read_by_key(route, key, head, body, peer, now);
        }
        let (route, peer) = (route.clone(), peer.clone());
        later(async move {
            let key = keys::checked(self, &route, &head, &body, &peer).await;
            self.read_by_key(&route, key, head, body, &peer, Moment::now()).response().await
        })
    }

    /// A hit is answered right here, with no await. Anything else goes on as a `Read`.
    #[inline]
    fn read_by_key(
        &'static self,
        route: &Arc<Route>,
        key: RequestKey,
        head: Parts,
        body: Bytes,
        peer: &Peer,
        now: Moment,
    ) -> Reply<Answer> {
        let go_on = |head, body| Read::new(route, CacheRequest::new(head, body, key, now, self.cache.position()), peer);
        let entry = match self.look_up(&key, &head.headers, now) {
            // A POST that is listed as a read may name another method in its body. It is never stored, so it misses.
            Lookup::Miss(_) if body_names_a_write(&head, &body) && GraphqlRequest::of(&head).is_none() => {
                return later(self.write_by_override(head, body.into(), peer.clone()));
            }
            found if route.rules.shadow => return later(shadow::forward(self, go_on(head, body), found)),
            Lookup::Fresh(entry) | Lookup::Stale(entry) => entry,
            Lookup::Miss(miss) => {
                if let Some(reason) = reason_to_pass(self, route, &key, &miss, now) {
                    let outcome = Outcome::passed(miss.cause, Some(reason));
                    return later(pass(self, route.clone(), head, body.into(), peer.clone(), outcome));
                }
                return match route.screen(&head) {
                    Ok(suspect) => Reply::Later(self.answer_miss(go_on(head, body), miss, suspect)),
                    Err(refusal) => Reply::Now(Answer::of_gate(*refusal)),
                };
            }
        };
        // While writes may go unheard, light traffic asks the upstream, and only the rest gets the copy.
        let is_in_outage = self.outage(now).affects(&entry);
        if is_in_outage && self.outage_reads.try_spend(now).is_ok() {
            let miss = Miss { is_outage_check: true, ..Miss::despite(entry) };
            return Reply::Later(self.answer_miss(go_on(head, body), miss, None));
        }
        if refresh::count_hit_and_claim(self, route, &entry, &head, &body, now) {
            let read = go_on(head, body);
            refresh::spawn(self, &read, &entry);
            return Reply::Now(serve_hit(self, &read, &entry));
        }
        if let Some(turn) = spot_check::is_due(route, &key) {
            tokio::spawn(spot_check::run(self, go_on(head.clone(), body), entry.clone(), turn));
        }
        let representation = self.cache.select(&entry, &head);
        // The request's header table is done with, and saves the response an allocation.
        let response = representation.response(HeaderSource::Spare(head.headers), now);
        Reply::Now(Answer::new(response, Outcome::hit(&entry, now).stale_if(is_in_outage)))
    }

    async fn read_with_body(
        &'static self,
        route: Arc<Route>,
        head: Parts,
        body: Body,
        peer: Peer,
        bypass_cause: Option<BypassCause>,
    ) -> Answer {
        match gather_upload(body, self.cache.max_body()).await {
            Ok((Body::Whole(body), CollectEnd::Complete)) => match bypass_cause {
                None => self.read(&route, head, body, &peer, Moment::now()).response().await,
                Some(_) if body_names_a_write(&head, &body) => {
                    Box::pin(self.write_by_override(head, body.into(), peer)).await
                }
                Some(cause) => bypass(self, route, head, body.into(), peer, cause).await,
            },
            Ok((body, CollectEnd::NoRoom)) => bypass(self, route, head, body, peer, BypassCause::NoRoomForBody).await,
            Ok((body, _)) => bypass(self, route, head, body, peer, BypassCause::BodyTooLarge).await,
            Err(problem) => Answer::problem(&problem),
        }
    }
}

#[inline]
fn counters_of(routes: &Routes, kind: &RequestKind, head: &Parts) -> &'static RouteCounters {
    match kind {
        RequestKind::Graphql(found) => found.route.counters,
        RequestKind::Read(route) | RequestKind::ReadWithBody(route) => route.counters,
        RequestKind::Bypass(route, _) | RequestKind::Pass(route) => route.counters,
        RequestKind::Write(Some(rule)) => RouteCounters::of(rule.path.as_str()),
        RequestKind::Write(None) => routes.route_of_get(head.uri.path()).counters,
    }
}

fn later(answer: impl Future<Output = Answer> + Send + 'static) -> Reply<Answer> {
    Reply::Later(Box::pin(answer))
}

#[inline]
fn logged(log: RequestLog, reply: Reply<Answer>) -> Reply {
    match reply {
        Reply::Now(answer) => {
            log.answered_at_once(answer.outcome, answer.response.status());
            Reply::Now(answer.into_response())
        }
        Reply::Later(answer) => {
            let mut waiting = log.waiting();
            Reply::Later(Box::pin(answer.map(move |answer| {
                waiting.answered(answer.outcome, answer.response.status());
                answer.into_response()
            })))
        }
    }
}
