//! A request's journey, one file a step.

pub mod cors;
pub mod janitor;
pub mod logins;
pub mod parts;
pub mod pass;
pub mod read;
pub mod reload;
pub mod routes;
pub mod shadow;
pub mod warm;
pub mod write;

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http::request::Parts;

use self::read::Read;
use self::routes::{Kind, Route, Uncached};
use crate::base::time::Moment;
use crate::cache::lookup::Found;
use crate::cache::outcome::{Cause, Outcome, Reason};
use crate::cache::respond::{Answer, Fields, Selection};
use crate::message::body::{Body, Gathered};
use crate::message::problem::Problem;
use crate::observe::request_log::Visit;
use crate::server::{Peer, Reply, Service};

pub use self::parts::Proxy;
pub use self::read::refresh::Warmth;
pub use self::write::purge::Purge;
pub use crate::admin::state::{RouteState, Stats};
pub use crate::observe::suggest::Suggestion;

impl Service for Proxy {
    fn call(&'static self, request: Request<Body>, peer: &Peer) -> Reply {
        let (mut head, body) = request.into_parts();
        read::drop_connection_options(&mut head.headers);
        let routes = self.routes.load();
        let kind = routes.classify(&head, &body);
        let visit = Visit::begin(&routes, &kind, &head, peer);
        let Visit { tally, arrived, .. } = visit;
        visit.end(match kind {
            Kind::Read(route) => self.read(route, head, Bytes::new(), peer, arrived),
            Kind::ReadWithBody(route) => later(self.read_with_body(route.clone(), head, body, peer.clone())),
            Kind::Write(rule) => later(self.write(tally, Arc::clone(&routes), rule.cloned(), head, body, peer.clone())),
            Kind::Bypass(Uncached { route, is_respelled }) => {
                later(self.bypass(route.clone(), head, body, peer.clone(), Reason::Request, is_respelled))
            }
            Kind::Pass(route) => {
                let (route, peer) = (route.clone(), peer.clone());
                later(async move { self.pass(&route, &head, body, &peer, Outcome::passed(Cause::Method, None)).await })
            }
        })
    }

    fn refuse(&self, request: &Parts, problem: &Problem, peer: &Peer) -> Reply {
        let routes = self.routes.load();
        let visit = Visit::begin(&routes, &Kind::Pass(routes.route_of_get(request.uri.path())), request, peer);
        visit.end(Reply::Now(Answer::own(problem.response())))
    }
}

impl Proxy {
    fn read(&'static self, route: &Arc<Route>, head: Parts, body: Bytes, peer: &Peer, now: Moment) -> Reply<Answer> {
        match &self.fleet {
            Some(fleet) if !fleet.log.is_current(now) => {
                later(self.read_once_synced(fleet, (route.clone(), head, body), peer.clone(), now))
            }
            _ => self.read_synced(route, head, body, peer, now),
        }
    }

    /// A hit is answered right here, with no task and no await. A miss goes on to a flight, Redis and the upstream.
    pub(crate) fn read_synced(
        &'static self,
        route: &Arc<Route>,
        head: Parts,
        body: Bytes,
        peer: &Peer,
        now: Moment,
    ) -> Reply<Answer> {
        let key = route.keying.key(&head, &body);
        let begin = |head, body| Read::new(self, route.clone(), head, body, peer, key, now);
        match self.look_up(&key, &head.headers, now) {
            found if route.rules.shadow => later(begin(head, body).shadow(found)),
            Found::Fresh(entry) | Found::Stale(entry) if self.is_cut_off() => {
                later(begin(head, body).answer_in_outage(entry))
            }
            Found::Fresh(entry) | Found::Stale(entry) if self.is_due(&entry, route, &head, &body, now) => {
                let read = begin(head, body);
                read.begin_refresh(entry.clone());
                Reply::Now(read.serve(&entry, Outcome::hit(&entry, now)))
            }
            Found::Fresh(entry) | Found::Stale(entry) => {
                let selection = Selection::new(&entry, &head, &self.compressor);
                // The request's header table is done with, and saves the response an allocation.
                let response = selection.response(Fields::Spare(head.headers), now);
                Reply::Now(Answer::new(response, Outcome::hit(&entry, now)))
            }
            Found::Miss(miss) => match route.screen(&head) {
                Ok(suspect) => {
                    Reply::Later(crate::base::detach::boxed(|| begin(head, body).answer_miss(miss, suspect)))
                }
                Err(refusal) => Reply::Now(Answer::own(*refusal)),
            },
        }
    }

    /// QUERY and POST on a route that lists them. The body is part of the key.
    async fn read_with_body(&'static self, route: Arc<Route>, head: Parts, body: Body, peer: Peer) -> Answer {
        match crate::upstream::inspect::gather_upload(body, self.max_body).await {
            Ok((Body::Whole(body), Gathered::Complete)) => {
                self.read(&route, head, body, &peer, Moment::now()).response().await
            }
            Ok((body, Gathered::NoRoom)) => self.bypass(route, head, body, peer, Reason::NoRoom, false).await,
            Ok((body, _)) => self.bypass(route, head, body, peer, Reason::TooLarge, false).await,
            Err(problem) => Answer::own(problem.response()),
        }
    }
}

fn later(answer: impl Future<Output = Answer> + Send + 'static) -> Reply<Answer> {
    Reply::Later(Box::pin(answer))
}
