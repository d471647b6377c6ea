//! Brings the cache and Redis up to date with what a fetch got: a new entry, or the end of the old one.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http::response::Parts;

use super::body_rules;
use super::download::{CompleteResponse, Download};
use super::fill::{Fill, Purpose};
use super::result::{Committed, FetchResult};
use super::staleness::compare_with_previous;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::hints::Hint;
use crate::cache::key::Audience;
use crate::cache::new_entry::{Description, EntryMaker};
use crate::cache::outcome::Reason;
use crate::cache::storing::{is_null, is_trouble, may_share_error, whole_status};
use crate::cache::tag::Tag;
use crate::cache::tag_table::Validity;
use crate::fleet::shared_cache::Fleet;
use crate::message::body::Body;
use crate::proxy::answer::Existence;
use crate::proxy::parts::Proxy;
use crate::proxy::sharing::{confirm, trial};

/// A refresh may take longer than its result lives. The result still answers for this long, so that a hot key's next
/// refresh can begin in time.
const HANDOVER: Duration = Duration::from_millis(100);

pub async fn commit(proxy: &'static Proxy, fill: &mut Fill, download: Download) -> Committed {
    let by_status = |status| Existence::by_status(&fill.read.route.rules, status);
    let committed = match download {
        Download::Complete(response) => commit_complete(proxy, fill, response).await,
        Download::Unread { head, body, reason } => {
            note_unstorable(proxy, fill, &head, reason);
            unstorable(by_status(head.status), head, body, reason, None)
        }
        Download::Partial { head, body } => {
            let reason = note_partial(proxy, fill, &head);
            unstorable(by_status(whole_status(head.status)), head, body, reason, None)
        }
        Download::Slow { head, body } => unstorable(by_status(head.status), head, body, Reason::Slow, None),
        Download::Failed(failure) => {
            FetchResult::Failed { failure, credentials: fill.read.request.key.credentials }.into()
        }
    };
    if let Audience::OnTrial(group) = fill.read.request.key.audience {
        Box::pin(trial::weigh(proxy, &fill.read, group, &committed.result)).await;
    }
    committed
}

async fn commit_complete(proxy: &'static Proxy, fill: &mut Fill, mut response: CompleteResponse) -> Committed {
    let findings = body_rules::apply(proxy.database.as_ref(), &fill.read, &response).await;
    let status = response.head.status;
    let existence = match &findings {
        Ok(findings) => Existence::of(status, findings.is_null || is_null(status)),
        Err(_) => Existence::by_status(&fill.read.route.rules, status),
    };
    let allowed = if findings.is_ok() { confirm::may_store(proxy, &fill.read, status).await } else { Ok(()) };
    let now = Moment::now();
    let made = allowed.and(findings).and_then(|findings| make_entry(proxy, fill, &mut response, findings, now));
    let CompleteResponse { head, body, is_revalidated, .. } = response;
    let entry = match made {
        Ok(entry) => Arc::new(entry),
        Err(reason) => {
            note_unstorable(proxy, fill, &head, reason);
            // Those who wait get a server error too, or each of them would go and ask a failing upstream.
            let is_for_group = matches!(fill.read.request.key.audience, Audience::Group(_));
            let is_shared = fill.leader.is_some()
                && !is_for_group
                && may_share_error(&fill.read.route.rules, status, &head.headers);
            let error_copy = if is_shared { maker(proxy, fill).make_error(&head, &body) } else { None };
            return unstorable(existence, head, body.into(), reason, error_copy.map(Arc::new));
        }
    };
    let not_stored = store(proxy, fill, &entry, &head, now).err();
    store_in_redis(proxy, fill, &entry);
    if let Some(previous) = &fill.miss.previous {
        compare_with_previous(proxy, &fill.read, previous, &entry);
        proxy.cache.remove(previous);
    }
    let result = FetchResult::Fetched { entry, not_stored, is_revalidated };
    Committed { result, response: Response::from_parts(head, Body::empty()) }
}

fn make_entry(
    proxy: &Proxy,
    fill: &Fill,
    response: &mut CompleteResponse,
    findings: body_rules::BodyFindings,
    now: Moment,
) -> Result<Entry, Reason> {
    let head = &mut response.head;
    // A null has a lifetime of its own.
    let mut storable =
        if findings.is_null { fill.judge(head.status, &head.headers, true)? } else { response.storable? };
    if fill.timely.is_some() {
        storable.lifetime.serve_stale_until = storable.lifetime.serve_stale_until.max(now + HANDOVER);
    }
    let is_null = findings.is_null || is_null(head.status);
    let (tag_names, dependencies) = findings.tags?;
    if let Some(max_age) = dependencies.max_age {
        storable.lifetime.fresh_until = storable.lifetime.fresh_until.min(now + max_age);
        storable.lifetime.serve_stale_until = storable.lifetime.serve_stale_until.min(now + max_age);
    }
    let mut description = Description { storable, is_null, tag_names, database_tags: dependencies.tags };
    let withheld = confirm::fit_to_audience(&fill.read, fill.began, &mut description, &mut head.headers);
    let made = maker(proxy, fill).make(head, &response.body, description, now);
    head.headers.extend(withheld);
    let mut entry = made?;
    if let Some(previous) = fill.miss.previous.as_ref().filter(|_| response.is_revalidated) {
        entry.compressed = previous.compressed.clone();
    }
    Ok(entry)
}

fn maker<'a>(proxy: &'a Proxy, fill: &'a Fill) -> EntryMaker<'a> {
    let request = &fill.read.request;
    let key_rules = fill.read.route.key_rules_for(request.key.audience);
    EntryMaker { cache: &proxy.cache, key_rules, request, position: fill.position, began: fill.began }
}

fn store(proxy: &Proxy, fill: &Fill, entry: &Arc<Entry>, head: &Parts, now: Moment) -> Result<(), Reason> {
    let (route, request, validity) = (&fill.read.route, &fill.read.request, proxy.cache.validity(entry));
    if validity == Validity::Invalid {
        return Err(Reason::Invalidated);
    }
    if entry.lifetime.keep_until <= now {
        return Err(if entry.lifetime.unsettled { Reason::Invalidated } else { Reason::Expired });
    }
    if !proxy.cache.insert(&request.key, entry) {
        route.advice.not_stored(request, head, Reason::TooLarge, true);
        return Err(Reason::TooLarge);
    }
    // After a write of unknown outcome, the entry is kept only to answer in place of errors.
    if validity == Validity::Soft {
        return Err(Reason::Invalidated);
    }
    if route.rules.ttl.is_some() {
        proxy.cache.clear_hint(&request.key);
    } else {
        // Once the entry is gone, nothing else would show that this key is no long poll.
        proxy.cache.set_hint(&request.key, Hint::Storable, now);
    }
    if !entry.lifetime.is_reusable() {
        route.advice.not_stored(request, head, Reason::NoCache, true);
        return Ok(());
    }
    route.advice.stored(request);
    if fill.miss.previous.is_none() {
        route.advice.look_for_needless_misses(route.key_rules_for(request.key.audience), &request.head, entry);
    }
    Ok(())
}

/// The entry takes the place of the previous one.
fn store_in_redis(proxy: &'static Proxy, fill: &mut Fill, entry: &Arc<Entry>) {
    let Some(fleet) = fleet_of(proxy, fill) else { return };
    let request = &fill.read.request;
    if request.key.caller.has_credentials {
        let logins = fill.read.route.key_rules.credentials.logins(&request.head.headers);
        for login in logins.into_iter().filter(|login| entry.tags.contains(&Tag::of(*login))) {
            fleet.remember_login(login, entry.lifetime.keep_until);
        }
    }
    let is_shared = fleet.share(&proxy.cache, request.key.base, entry, fill.position, fill.lease.take());
    if let Some(previous) = fill.miss.previous.as_ref().filter(|previous| !is_shared || previous.key != entry.key) {
        fleet.withdraw(previous.key);
    }
}

/// A shadow route's copies stay in this process.
fn fleet_of(proxy: &'static Proxy, fill: &Fill) -> Option<&'static Fleet> {
    proxy.fleet.as_ref().filter(|_| fill.purpose != Purpose::Shadow)
}

/// An answer that is no error ends the previous entry, and tells the next requests not to wait for each other.
fn note_unstorable(proxy: &'static Proxy, fill: &Fill, head: &Parts, reason: Reason) {
    let read = &fill.read;
    if let Some(previous) = &fill.miss.previous
        && !is_trouble(head.status)
        && !matches!(reason, Reason::ErrorWhen | Reason::Unconfirmed)
    {
        proxy.cache.remove(previous);
        if let Some(fleet) = fleet_of(proxy, fill) {
            fleet.withdraw(previous.key);
        }
    }
    // An error is temporary, and requests should go on sharing one fetch. But `error_when` may be asking for a login.
    let is_lasting = match reason {
        _ if head.status.is_server_error() || is_trouble(head.status) => false,
        Reason::Disabled | Reason::NoRoom | Reason::Unconfirmed => false,
        Reason::ErrorWhen => read.loses_credentials(),
        _ => true,
    };
    if is_lasting {
        proxy.cache.set_hint(&read.request.key, Hint::Unstorable(reason), fill.began);
    }
    read.route.advice.not_stored(&read.request, head, reason, is_lasting);
}

/// A partial answer shows whether the next request should ask for the whole. Returns why it is not stored.
fn note_partial(proxy: &Proxy, fill: &Fill, head: &Parts) -> Reason {
    let (status, key, now) = (whole_status(head.status), &fill.read.request.key, Moment::now());
    if let Err(reason) = fill.judge(status, &head.headers, is_null(status)) {
        return reason;
    }
    if proxy.cache.hint(key, now).is_none() {
        proxy.cache.set_hint(key, Hint::Storable, now);
    }
    Reason::Partial
}

fn unstorable(
    existence: Existence,
    head: Parts,
    body: Body,
    reason: Reason,
    error_copy: Option<Arc<Entry>>,
) -> Committed {
    let result = FetchResult::Unstorable { status: head.status, reason, existence, error_copy };
    Committed { result, response: Response::from_parts(head, body) }
}
