//! `[[warm]]` entries: fetched before seawall is ready, and kept fresh whether or not anybody asks for them.

use std::time::Duration;

use futures_util::future::join_all;
use http::request::Parts;
use http::{Request, header};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::{Proxy, Warmth};
use crate::admission::backoff::jittered;
use crate::base::time::Moment;
use crate::cache::hot_keys::Schedule;
use crate::config::Warm;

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

/// Resolves once each entry has been tried. They are then kept fresh until the result is dropped.
pub async fn start(proxy: &'static Proxy, entries: &[Warm]) -> JoinSet<()> {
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
        let (why, longest) = match self.proxy.warm(self.request.clone(), &mut self.schedule).await {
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
}

fn request(entry: &Warm) -> Parts {
    let (mut head, ()) = Request::new(()).into_parts();
    (head.uri, head.headers) = (entry.url.target.clone(), entry.headers.clone());
    head.headers.entry(header::HOST).or_insert(entry.url.host.clone());
    head
}
