//! Compares what one caller fetched for itself with what another in its group would have given it.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header};

use super::confirm::{caller_of, login_in};
use super::keys;
use super::logins::{self, CheckedCaller};
use crate::auth::claim::OpenDoubt;
use crate::auth::sample;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::key::{Audience, RequestKey};
use crate::cache::lookup::Lookup;
use crate::proxy::parts::Proxy;
use crate::proxy::read::comparison::{has_heard_of_all_writes, is_evidence, is_same_content};
use crate::proxy::read::request::Read;
use crate::proxy::read::result::FetchResult;

/// Two answers that should have been the same.
struct Difference {
    /// Completes "two callers in one group got different".
    part: &'static str,
    entries: Vec<Arc<Entry>>,
}

/// For the result of a fetch by a caller who is `OnTrial`. The first becomes the sample, and later ones are compared.
pub async fn weigh(proxy: &'static Proxy, read: &Arc<Read>, group: Key, result: &FetchResult) {
    let Some(caller) = caller_of(read) else { return };
    let shared_key = keys::for_audience(&read.route, Audience::Group(group), &read.request.head, &read.request.body);
    let key = sample::key(&shared_key);
    let find_sample = || match proxy.look_up(&key, caller.headers, Moment::now()) {
        Lookup::Fresh(sample) | Lookup::Stale(sample) => Some(sample),
        Lookup::Miss(_) => None,
    };
    let difference = match result {
        FetchResult::Fetched { entry, .. } if is_evidence(proxy, entry) => {
            if find_sample().is_none() {
                let Some(login) = login_in(proxy, caller, group).await else { return };
                // Many callers may have come at once, and all but the first are compared.
                if find_sample().is_none() {
                    return keep_sample(proxy, caller, &key, entry, Some(login.user()));
                }
            }
            let Some(sample) = find_sample() else { return };
            compare(proxy, caller, sample, entry).await
        }
        FetchResult::Unstorable { status, reason, .. } => {
            let contradicted = find_sample().filter(|sample| sample::is_contradicted(sample.status, *status, *reason));
            contradicted.map(|sample| Difference { part: "access", entries: vec![sample] })
        }
        _ => None,
    };
    if let Some(difference) = difference
        && let Some(doubt) = caller.claim.doubt()
    {
        tokio::spawn(investigate(proxy, read.clone(), group, difference, doubt));
    }
}

pub fn keep_sample(proxy: &Proxy, caller: CheckedCaller, key: &RequestKey, entry: &Entry, user: Option<Key>) {
    let headers: HeaderMap = entry.content.headers().collect();
    if let Some(selector) = caller.claim.check.key_rules.selector(&headers, false)
        && proxy.cache.has_room(entry.content.charged())
    {
        proxy.cache.insert(key, &sample::new(entry, key.narrow(&selector, caller.headers), selector, user));
    }
}

/// Counts a match, or returns the difference.
async fn compare(
    proxy: &'static Proxy,
    caller: CheckedCaller<'_>,
    sample: Arc<Entry>,
    fetched: &Arc<Entry>,
) -> Option<Difference> {
    let (claim, counters) = (caller.claim, caller.route.counters);
    let login = logins::remembered(proxy, claim.check.key(caller.headers).0, Moment::now())?;
    if sample::is_fetched_by(&sample, login.user()) {
        return None;
    }
    let headers: HeaderMap = fetched.content.headers().collect();
    let part = if sample.status != fetched.status {
        Some("statuses")
    } else if sample.content.header(&header::LOCATION) != fetched.content.header(&header::LOCATION) {
        Some("locations")
    } else {
        (!is_same_content(&sample, &headers, fetched.content.body()).await?).then_some("bodies")
    };
    counters.mine().trials[usize::from(part.is_some())].add(1);
    if let Some(part) = part {
        return Some(Difference { part, entries: vec![sample, fetched.clone()] });
    }
    if let Some(record) = claim.withhold(sample::differing_headers(&sample.content.headers().collect(), &headers)) {
        proxy.invalidator().publish(record).await;
    }
    if fetched.status == StatusCode::OK && !fetched.is_null {
        claim.count_match();
    }
    None
}

/// Refutes the claim, unless the caller has left the group or the data has changed between the two fetches.
async fn investigate(proxy: &'static Proxy, read: Arc<Read>, group: Key, difference: Difference, _doubt: OpenDoubt) {
    let Some(caller) = caller_of(&read) else { return };
    if logins::check(proxy, caller).await.group(caller.claim.grouping) != Some(group) {
        return;
    }
    if !has_heard_of_all_writes(proxy).await || !difference.entries.iter().all(|entry| is_evidence(proxy, entry)) {
        return;
    }
    if let Some(record) = caller.claim.refute(&format!("two callers in one group got different {}", difference.part)) {
        proxy.invalidator().publish(record).await;
    }
}
