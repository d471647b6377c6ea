//! A request's journey, one file a step.

mod cors;
mod finish;
mod inspect;
mod janitor;
mod limit;
mod pass;
mod read;
mod reload;
mod report;
mod respond;
mod routes;
mod write;

use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::Request;
use http::request::Parts;

use self::read::Read;
use self::read::fill::Landed;
use self::read::fleet::Fleet;
use self::read::lookup::Found;
use self::report::suggest::Suggestions;
use self::report::visit::Visit;
use self::respond::{Answer, Fields, Selection};
use self::routes::{Kind, Route, Routes};
use crate::config::Config;
use crate::coordination::backoff::Backoff;
use crate::coordination::flights::Flights;
use crate::coordination::hot::HotKeys;
use crate::coordination::limits::Buckets;
use crate::coordination::locks::Locks;
use crate::coordination::slots::Slots;
use crate::gate::Gate;
use crate::invalidation::TagTable;
use crate::model::body::{Body, Gatherer};
use crate::model::outcome::{Cause, Outcome, Reason};
use crate::model::problem::Problem;
use crate::model::record::{Position, Record};
use crate::model::time::Moment;
use crate::policy::conditional::restore_etags;
use crate::redis_tier::Redis;
use crate::redis_tier::locks::LockNodes;
use crate::server::{Peer, Reply, Service};
use crate::store::Store;
use crate::store::compression::Compressor;
use crate::store::hints::Hints;
use crate::upstream::{self, Failure, Upstream};

pub use self::read::refresh::Warmth;
pub use self::report::stats::{RouteState, Stats};
pub use self::report::suggest::Suggestion;
pub use self::write::purge::Purge;

pub struct Proxy {
    routes: ArcSwap<Routes>,
    /// Keeps a gate from learning an id while a reload hands its knowledge on.
    swapping: parking_lot::RwLock<()>,
    /// Each write holds a receiver until its invalidation is published.
    writes: tokio::sync::watch::Sender<()>,
    store: Arc<Store>,
    hints: Hints,
    compressor: Compressor,
    tags: TagTable,
    flights: Flights<Landed>,
    slots: Slots,
    backoff: Backoff,
    buckets: Buckets,
    hot_keys: HotKeys,
    locks: Locks,
    lock_nodes: Option<LockNodes>,
    suggestions: Suggestions,
    fleet: Option<Fleet>,
    upstream: Upstream,
    max_body: usize,
}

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
            Kind::Bypass(route) => later(self.bypass(route.clone(), head, body, peer.clone(), Reason::Request)),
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
    pub fn new(config: &Config) -> Result<Proxy, String> {
        let store = Arc::new(Store::new(config.cache.memory, config.cache.max_body));
        let (routes, slots) = (Routes::new(config, &Default::default()), Slots::new(config.upstream.max_fills));
        routes.configured.iter().for_each(|route| slots.enrol(&route.lanes));
        let redis = config.redis.as_ref().map(Redis::new).transpose()?;
        let lock_nodes = redis.as_ref().zip(config.redis.as_ref()).map(|(redis, it)| LockNodes::new(redis, it));
        Ok(Proxy {
            routes: ArcSwap::from_pointee(routes),
            swapping: Default::default(),
            writes: Default::default(),
            compressor: Compressor::start(store.clone()).map_err(|error| format!("cannot start a thread: {error}"))?,
            store,
            hints: Hints::default(),
            tags: TagTable::new(config.cache.tracked_tags),
            flights: Flights::default(),
            slots,
            backoff: Backoff::default(),
            buckets: Buckets::new(redis.clone()),
            hot_keys: HotKeys::default(),
            locks: Locks::default(),
            lock_nodes: lock_nodes.transpose()?,
            suggestions: Suggestions::new(&config.cache),
            fleet: redis.as_ref().zip(config.redis.as_ref()).map(|(redis, settings)| Fleet::new(redis, settings)),
            upstream: Upstream::new(&config.upstream)?,
            max_body: config.cache.max_body,
        })
    }

    fn read(&'static self, route: &Arc<Route>, head: Parts, body: Bytes, peer: &Peer, now: Moment) -> Reply<Answer> {
        match &self.fleet {
            Some(fleet) if !fleet.log.is_current(now) => {
                later(self.read_once_synced(fleet, (route.clone(), head, body), peer.clone(), now))
            }
            _ => self.read_synced(route, head, body, peer, now),
        }
    }

    /// A hit is answered right here, with no task and no await.
    fn read_synced(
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
            Found::Fresh(entry) | Found::Stale(entry) if self.is_due(&entry, route, &head, &body, now) => {
                let read = begin(head, body);
                tokio::spawn(read.clone().refresh(entry.clone()));
                Reply::Now(read.serve(&entry, Outcome::hit(&entry, now)))
            }
            Found::Fresh(entry) | Found::Stale(entry) => {
                let selection = Selection::new(&entry, &head, &self.compressor);
                // The request's header table is done with, and saves the response an allocation.
                let response = selection.response(Fields::Spare(head.headers), now);
                Reply::Now(Answer::new(response, Outcome::hit(&entry, now)))
            }
            Found::Miss(miss) => match route.screen(&head) {
                Ok(suspect) => later(begin(head, body).answer_miss(miss, suspect)),
                Err(refusal) => Reply::Now(Answer::own(*refusal)),
            },
        }
    }

    /// QUERY and POST on a route that lists them. The body is part of the key.
    async fn read_with_body(&'static self, route: Arc<Route>, head: Parts, body: Body, peer: Peer) -> Answer {
        match self.gather_upload(body).await {
            Ok(Body::Whole(body)) => self.read(&route, head, body, &peer, Moment::now()).response().await,
            Ok(body) => self.bypass(route, head, body, peer, Reason::TooLarge).await,
            Err(problem) => Answer::own(problem.response()),
        }
    }

    /// A client's body, which comes back whole unless it is too large or has trailers.
    async fn gather_upload(&self, body: Body) -> Result<Body, Problem> {
        let mut gatherer = Gatherer::new(body);
        gatherer.gather(self.max_body).await.map_err(|error| Failure::from_upload_error(&error).problem())?;
        Ok(gatherer.into_body(0))
    }

    /// Once this returns, no later read gets what the record names.
    async fn publish(&self, record: Record) {
        if !record.tags.is_empty() || !record.created.is_empty() {
            self.apply(&record);
            // It comes back through the log and is applied once more, which gives it its place among the fleet's.
            if let Some(fleet) = &self.fleet {
                fleet.log.publish(record).await;
            }
        }
    }

    fn apply(&self, record: &Record) -> Position {
        // The gate first: a read that finds the null gone must not find the id absent.
        if !record.created.is_empty() {
            let _steady = self.swapping.read();
            self.routes.load().teach_gates(&record.created);
        }
        self.tags.append(record, Moment::now())
    }

    pub fn gates(&self) -> Vec<Arc<Gate>> {
        self.routes.load().gated().iter().map(|gated| gated.gate.clone()).collect()
    }
}

fn later(answer: impl Future<Output = Answer> + Send + 'static) -> Reply<Answer> {
    Reply::Later(Box::pin(answer))
}

/// Makes a client's head into the one that the upstream gets.
fn send_on(head: &mut Parts, peer: &Peer) {
    restore_etags(&mut head.headers);
    write::lock::remove_token(&mut head.headers);
    upstream::prepare(head, peer.address.as_ref());
}
