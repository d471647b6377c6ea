//! Fetches that no client waits for: stale entries, hot keys near their expiry, and `[[warm]]` entries.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;

use super::Read;
use super::fill::{Fill, Landed};
use crate::admission::permit::url_hash;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::flights::Role;
use crate::cache::hot_keys::Schedule;
use crate::cache::lookup::Found;
use crate::cache::refreshes::TimelyRefresh;
use crate::fleet::shared_cache::Consulted;
use crate::message::body::{Body, Gatherer};
use crate::message::fields::CACHE_STATUS;
use crate::proxy::Proxy;
use crate::proxy::routes::{Kind, Route};
use crate::server::Peer;
use crate::upstream::STALL_LIMIT;

/// Marks a request as seawall's own.
#[derive(Clone)]
pub struct Warming;

pub enum Warmth {
    /// It should be refreshed at this moment.
    Stored(Moment),
    /// The status and `Cache-Status` of an answer that left no entry.
    Cold(StatusCode, String),
    /// A write rule lists GET, the route is in shadow mode, or a header keeps the request from the cache.
    NoRead,
}

impl Proxy {
    /// Counts a hit, and says whether it is to start a refresh.
    #[inline]
    pub(crate) fn is_due(&self, entry: &Entry, route: &Route, head: &Parts, body: &[u8], now: Moment) -> bool {
        let wanted = self.hot_keys.hit(entry, head.uri.path(), now) || now >= entry.life.fresh_until;
        wanted && self.may_refresh(entry, route, url_hash(route, &head.uri, body), now)
    }

    fn may_refresh(&self, entry: &Entry, route: &Route, url: u64, now: Moment) -> bool {
        !self.flights.is_flying(entry.key) && route.breaker.would_admit(url, now) && self.backoff.claim(entry.key, now)
    }

    /// Fetches or refreshes the answer to a request, if it is missing or due.
    pub async fn warm(&'static self, mut head: Parts, schedule: &mut Schedule) -> Warmth {
        head.extensions.insert(Warming);
        let routes = self.routes.load_full();
        let Kind::Read(route) = routes.classify(&head, &Body::empty()) else { return Warmth::NoRead };
        if route.rules.shadow {
            return Warmth::NoRead;
        }
        let (key, now, peer) = (route.keying.key(&head, &[]), Moment::now(), Peer::default());
        let mut cold = Warmth::Stored(now);
        match self.look_up(&key, &head.headers, now) {
            Found::Fresh(entry) | Found::Stale(entry) => {
                if schedule.begins(&entry.life, now)
                    && self.may_refresh(&entry, route, url_hash(route, &head.uri, &[]), now)
                {
                    Read::new(self, route.clone(), head.clone(), Bytes::new(), &peer, key, now).refresh(entry).await;
                }
            }
            Found::Miss(_) => {
                let answer = self.read(route, head.clone(), Bytes::new(), &peer, now).response().await;
                let (answer, body) = answer.into_response().into_parts();
                // A slow body is stored only if somebody reads it.
                let mut body = Gatherer::new(body);
                _ = tokio::time::timeout(STALL_LIMIT, body.gather(self.max_body)).await;
                let said = answer.headers.get_all(CACHE_STATUS).iter().next_back().and_then(|said| said.to_str().ok());
                cold = Warmth::Cold(answer.status, said.unwrap_or_default().to_owned());
            }
        }
        match self.look_up(&key, &head.headers, Moment::now()) {
            Found::Fresh(entry) | Found::Stale(entry) => Warmth::Stored(schedule.time(&entry.life, Moment::now())),
            Found::Miss(_) => cold,
        }
    }
}

impl Read {
    pub fn begin_refresh(self: &Arc<Self>, due: Arc<Entry>) {
        tokio::spawn(self.clone().refresh(due));
    }

    /// The refresh counts as begun from this call, not from its first poll.
    fn refresh(self: Arc<Self>, due: Arc<Entry>) -> impl Future<Output = ()> {
        let is_timely = self.arrived < due.life.serve_until && self.may_outlast_its_lifetime(&due);
        let timely = is_timely.then(|| self.proxy.timely_refreshes.begin(due.key)).flatten();
        async move {
            if !self.may_be_signed_as_sent() {
                self.fetch_again(&due, timely).await;
            }
            self.proxy.backoff.unclaim(due.key, self.arrived);
        }
    }

    /// A stated window is all that an entry gets, and without a `ttl` only the upstream can allow any. What may not
    /// cover for an error, such as one caller's own entry, may not cover for a slow refresh either.
    fn may_outlast_its_lifetime(&self, entry: &Entry) -> bool {
        let (rules, life) = (&self.route.rules, &entry.life);
        let has_default_window = rules.ttl.is_some() && rules.stale_while_revalidate.is_none();
        has_default_window && !entry.null && !life.unsettled && life.cover_until > life.serve_until
    }

    /// It gets its slot before it begins a flight, so that no client ever waits behind the queue of refreshes.
    async fn fetch_again(self: &Arc<Self>, due: &Arc<Entry>, timely: Option<TimelyRefresh>) {
        let proxy = self.proxy;
        let Some(slot) = proxy.slots.take(&self.route.lanes.refreshes).await else { return };
        let Role::Lead(permit) = proxy.flights.join(due.key, proxy.tags.position(), |_| false) else { return };
        match self.look_again() {
            Found::Fresh(entry) | Found::Stale(entry) if Arc::ptr_eq(&entry, due) => {
                match self.consult(due.key, Some(due), None).await {
                    Consulted::Entry(entry, _) => permit.land(Landed::Entry(entry)),
                    Consulted::Fetch(lease) => {
                        Fill { lease, timely, ..Fill::refresh(self.clone(), entry, permit, slot) }.run().await;
                    }
                }
            }
            _ => permit.land(Landed::Again),
        }
    }
}
