//! Fetches that no client waits for: for stale entries, hot keys near their expiry, and `[[warm]]` entries.

use std::sync::Arc;

use http::request::Parts;

use super::commit::commit;
use super::fetch::fetch;
use super::fill::{Fill, Purpose};
use super::request::Read;
use super::result::FetchResult;
use super::serve::serve;
use crate::admission::refusal::Refusal;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::flights::Joined;
use crate::cache::lookup::{Lookup, Miss};
use crate::cache::outcome::{Cause, Detail, Outcome};
use crate::cache::refreshes::TimelyRefresh;
use crate::proxy::answer::Answer;
use crate::proxy::parts::Proxy;
use crate::proxy::route::Route;

/// True if the entry is due for a refresh, which the caller must then run.
#[inline]
pub fn count_hit_and_claim(
    proxy: &Proxy,
    route: &Route,
    entry: &Entry,
    head: &Parts,
    body: &[u8],
    now: Moment,
) -> bool {
    proxy.cache.count_hit(entry, head.uri.path(), now)
        && claim(proxy, route, entry, route.url_hash(&head.uri, body), now)
}

/// Whether a refresh may begin. If so, the caller must run it.
pub fn claim(proxy: &Proxy, route: &Route, entry: &Entry, url: u64, now: Moment) -> bool {
    !proxy.flights.is_flying(entry.key) && proxy.admission.claim_refresh(&route.load, url, entry.key, now)
}

pub fn spawn(proxy: &'static Proxy, read: &Arc<Read>, entry: &Arc<Entry>) {
    tokio::spawn(run(proxy, read.clone(), entry.clone()));
}

/// The refresh counts as begun from this call, not from the future's first poll.
pub fn run(proxy: &'static Proxy, read: Arc<Read>, entry: Arc<Entry>) -> impl Future<Output = ()> {
    let mut timely = None;
    if read.request.arrived < entry.lifetime.serve_stale_until && may_outlast_its_lifetime(&read.route, &entry) {
        timely = proxy.cache.begin_timely_refresh(entry.key);
    }
    async move {
        if !read.may_be_signed_as_sent() {
            refresh(proxy, &read, &entry, timely).await;
        }
        proxy.admission.end_refresh(entry.key, read.request.arrived);
    }
}

/// Serves another instance's entry, which may be due here too. `waited_for` is the cause of a miss that had to wait.
pub fn serve_from_redis(
    proxy: &'static Proxy,
    read: &Arc<Read>,
    entry: &Arc<Entry>,
    waited_for: Option<Cause>,
) -> Answer {
    let now = Moment::now();
    if count_hit_and_claim(proxy, &read.route, entry, &read.request.head, &read.request.body, now) {
        spawn(proxy, read, entry);
    }
    let outcome = waited_for.map_or(Outcome::hit(entry, now), Outcome::collapsed);
    serve(proxy, read, entry, outcome.with_detail(Detail::Redis))
}

/// A stated window is all that an entry gets, and without a `ttl` only the upstream can allow any. What may not answer
/// in place of an error, such as one caller's own entry, may not answer during a slow refresh either.
fn may_outlast_its_lifetime(route: &Route, entry: &Entry) -> bool {
    let has_default_window = route.rules.ttl.is_some() && route.rules.stale_while_revalidate.is_none();
    let lifetime = &entry.lifetime;
    has_default_window
        && !entry.is_null
        && !lifetime.unsettled
        && lifetime.stale_if_error_until > lifetime.serve_stale_until
}

async fn refresh(proxy: &'static Proxy, read: &Arc<Read>, entry: &Arc<Entry>, timely: Option<TimelyRefresh>) {
    // The slot comes before the flight, so that no client ever waits behind the queue of refreshes.
    let Some(slot) = proxy.admission.take_refresh_slot(&read.route.load).await else { return };
    let Joined::Leader(leader) = proxy.flights.join(entry.key, proxy.cache.position(), |_| false) else { return };
    let mut fill = Fill { timely, ..Fill::new(read, Miss::despite(entry.clone()), Purpose::Refresh, Some(leader)) };

    let found = proxy.look_up(&read.request.key, &read.request.head.headers, Moment::now());
    let is_still_due = matches!(found, Lookup::Fresh(held) | Lookup::Stale(held) if Arc::ptr_eq(&held, entry));
    let result = if !is_still_due {
        FetchResult::Refused(Refusal::Unwanted)
    } else if let Some(from_redis) = fill.get_or_lease(proxy, None).await {
        from_redis
    } else {
        match proxy.admission.acquire_for_refresh(fill.permit_request(read), slot) {
            Err(refusal) => FetchResult::Refused(refusal),
            Ok(permit) => {
                let download = fetch(proxy, &mut fill, &permit).await;
                let result = commit(proxy, &mut fill, download).await.result;
                permit.report(result.upstream_result());
                result
            }
        }
    };
    fill.finish(&result);
}
