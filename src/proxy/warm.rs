//! `[[warm]]` entries: fetched before seawall is ready, and kept fresh whether or not anybody asks for them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::request::Parts;
use http::{Request, StatusCode, header};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::parts::Proxy;
use super::read::refresh;
use super::read::request::{Read, Warming};
use super::route::Route;
use super::routes::RequestKind;
use super::sharing::keys;
use crate::base::time::{Moment, jittered};
use crate::cache::hot_keys::Schedule;
use crate::cache::lookup::Lookup;
use crate::cache::request::CacheRequest;
use crate::config::WarmSettings;
use crate::message::body::{Body, BodyCollector};
use crate::message::fields::CACHE_STATUS;
use crate::routes::graphql::GraphqlVerdict;
use crate::server::Peer;
use crate::upstream::STALL_LIMIT;

/// How soon an entry that a write or a purge has ended is fetched again.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST_AFTER_ERRORS: Duration = Duration::from_secs(4);
const REST_WHEN_UNSTORABLE: Duration = Duration::from_secs(30);

static TURNS: Semaphore = Semaphore::const_new(16);

struct Keeper {
    proxy: &'static Proxy,
    request: Parts,
    schedule: Schedule,
    failures: u32,
}

enum Warmth {
    /// It should be refreshed at this moment.
    Stored(Moment),
    /// The status and `Cache-Status` of an answer that left no entry.
    Cold(StatusCode, String),
    /// A write rule lists GET, the route is in shadow mode, or a header keeps the request from the cache.
    NoRead,
}

/// Resolves once each entry has been tried. They are then kept fresh until the result is dropped.
pub async fn start(proxy: &'static Proxy, entries: &[WarmSettings]) -> JoinSet<()> {
    let first_try = async |entry| {
        let mut keeper = Keeper { proxy, request: request(entry), schedule: Schedule::default(), failures: 0 };
        (keeper.tend().await, keeper)
    };
    join_all(entries.iter().map(first_try)).await.into_iter().map(|(rest, keeper)| keeper.run(rest)).collect()
}

impl Keeper {
    async fn run(mut self, mut rest: Duration) {
        loop {
            tokio::time::sleep(rest).await;
            rest = self.tend().await;
        }
    }

    /// Returns the time until the next look.
    async fn tend(&mut self) -> Duration {
        let _turn = TURNS.acquire().await;
        let (why, longest) = match self.warm().await {
            Warmth::Stored(due) => {
                self.failures = 0;
                return due.since(Moment::now()).clamp(SHORTEST_REST, CHECK_INTERVAL);
            }
            Warmth::Cold(status, said) if status.is_server_error() => {
                (format!("{status} {said}"), LONGEST_REST_AFTER_ERRORS)
            }
            Warmth::Cold(status, said) => (format!("{status} {said}"), REST_WHEN_UNSTORABLE),
            Warmth::NoRead => ("this request is never answered from the cache".to_owned(), REST_WHEN_UNSTORABLE),
        };
        if self.failures == 0 {
            tracing::warn!(path = self.request.uri.path(), why, "a warm entry was not stored");
        }
        let rest = longest.min(CHECK_INTERVAL * (1 << self.failures.min(8)));
        self.failures = self.failures.saturating_add(1);
        jittered(rest)
    }

    /// Fetches the entry if it is missing, and refreshes it if it is due.
    async fn warm(&mut self) -> Warmth {
        let (proxy, head) = (self.proxy, &mut self.request.clone());
        let Some(route) = &route_of_read(proxy, head).filter(|route| !route.rules.shadow) else {
            return Warmth::NoRead;
        };
        let peer = Peer::default();
        let (key, now) = (keys::checked(proxy, route, head, &[], &peer).await, Moment::now());
        let mut cold = Warmth::Stored(now);
        match proxy.look_up(&key, &head.headers, now) {
            Lookup::Fresh(entry) | Lookup::Stale(entry) => {
                let url = route.url_hash(&head.uri, &[]);
                if self.schedule.begins(&entry.lifetime, now) && refresh::claim(proxy, route, &entry, url, now) {
                    let request = CacheRequest::new(head.clone(), Bytes::new(), key, now, proxy.cache.position());
                    refresh::run(proxy, Read::new(route, request, &peer), entry).await;
                }
            }
            Lookup::Miss(_) => {
                let answer = proxy.read(route, head.clone(), Bytes::new(), &peer, now).response().await;
                let (answer, body) = answer.into_response().into_parts();
                // A slow body is stored only if somebody reads it.
                _ = tokio::time::timeout(STALL_LIMIT, BodyCollector::new(body).gather(proxy.cache.max_body())).await;
                let said = answer.headers.get_all(CACHE_STATUS).iter().next_back().and_then(|said| said.to_str().ok());
                cold = Warmth::Cold(answer.status, said.unwrap_or_default().to_owned());
            }
        }
        let now = Moment::now();
        match proxy.look_up(&key, &head.headers, now) {
            Lookup::Fresh(entry) | Lookup::Stale(entry) => Warmth::Stored(self.schedule.time(&entry.lifetime, now)),
            Lookup::Miss(_) => cold,
        }
    }
}

/// `None` if the cache would not answer the request.
fn route_of_read(proxy: &Proxy, head: &mut Parts) -> Option<Arc<Route>> {
    match proxy.routes.load().classify(head, &Body::empty()) {
        RequestKind::Read(route) => Some(route.clone()),
        RequestKind::Graphql(found) => {
            let query = found.route.graphql.classify(head, &Bytes::new());
            let is_read = matches!(query.verdict, GraphqlVerdict::Read(_)) && found.bypass_cause(&query).is_none();
            head.extensions.insert(Arc::new(query));
            is_read.then_some(found.route)
        }
        _ => None,
    }
}

fn request(entry: &WarmSettings) -> Parts {
    let (mut head, ()) = Request::new(()).into_parts();
    (head.uri, head.headers) = (entry.url.target.clone(), entry.headers.clone());
    head.headers.entry(header::HOST).or_insert(entry.url.host.clone());
    head.extensions.insert(Warming);
    head
}
