//! Single-flight: a miss leads the fetch for its key, or waits for the one that is under way.

use std::sync::Arc;

use super::request::Read;
use super::result::FetchResult;
use super::serve::{serve, serve_hit, serve_refused, serve_stale};
use crate::admission::refusal::Refusal;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::flights::{Flight, Joined, Leader};
use crate::cache::lookup::{Lookup, Miss};
use crate::cache::outcome::{Detail, Outcome};
use crate::cache::tag_table::Validity;
use crate::proxy::answer::Answer;
use crate::proxy::parts::Proxy;

/// One flight to learn what the answer varies by, one that a write outdates, and a last try.
const MAX_FLIGHTS_JOINED: usize = 3;

pub enum LeadOrWait {
    Lead(Leader<FetchResult>),
    Answered(Answer),
    /// No flight had anything for this request, so it fetches by itself.
    Alone,
}

/// What a waiter does once its flight has ended.
enum AfterFlight {
    Answer(Answer),
    /// It looks in the memory again, and then joins the flight for this key, if one is given.
    TryAgain(Option<Key>),
    FetchAlone,
}

/// `miss` is kept up to date with what the memory holds.
pub async fn lead_or_wait(proxy: &'static Proxy, read: &Read, miss: &mut Miss, until: Option<Moment>) -> LeadOrWait {
    let request = &read.request;
    let mut key = miss.key;
    for _ in 0..MAX_FLIGHTS_JOINED {
        let is_outdated = |began| proxy.cache.is_outdated(request, began);
        let (leader, next_key) = match proxy.flights.join(key, proxy.cache.position(), is_outdated) {
            Joined::Leader(leader) => (Some(leader), None),
            Joined::Waiter(flight) => match wait(proxy, read, miss, &flight, until).await {
                AfterFlight::Answer(answer) => return LeadOrWait::Answered(answer),
                AfterFlight::TryAgain(next_key) => (None, next_key),
                AfterFlight::FetchAlone => break,
            },
            Joined::TableFull => break,
        };
        // A new leader looks too, since another flight may have ended after its first lookup.
        let found = proxy.look_up(&request.key, &request.head.headers, Moment::now());
        if let Some(leader) = leader {
            if let Lookup::Miss(later) = &found
                && (later.key == key || !later.is_known)
            {
                *miss = later.clone();
                return LeadOrWait::Lead(leader);
            }
            // An entry or a Vary index has appeared, so this flight is given up, and its waiters look again.
            leader.finish(FetchResult::Refused(Refusal::Unwanted));
        }
        match found {
            Lookup::Fresh(entry) | Lookup::Stale(entry) => return LeadOrWait::Answered(serve_hit(proxy, read, &entry)),
            Lookup::Miss(later) => *miss = later,
        }
        key = next_key.unwrap_or(miss.key);
    }
    LeadOrWait::Alone
}

async fn wait(
    proxy: &Proxy,
    read: &Read,
    miss: &Miss,
    flight: &Flight<FetchResult>,
    until: Option<Moment>,
) -> AfterFlight {
    let result = match until {
        Some(until) => tokio::time::timeout(until.since(Moment::now()), flight.result()).await.unwrap_or(None),
        None => flight.result().await,
    };
    let Some(result) = result else { return AfterFlight::FetchAlone };
    let collapsed = Outcome::collapsed(miss.cause);
    if result.is_error()
        && let Some(copy) = miss.stale_if_error()
    {
        return AfterFlight::Answer(serve_stale(proxy, read, copy, collapsed));
    }
    match result {
        FetchResult::Fetched { entry, .. } | FetchResult::FromRedis { entry, .. } => {
            if !entry.lifetime.is_reusable() {
                return AfterFlight::FetchAlone;
            }
            if read.request.fits(entry) && !is_recent_enough(proxy, read, entry, flight) {
                return AfterFlight::TryAgain(Some(entry.key));
            }
            take(proxy, read, entry, collapsed)
        }
        FetchResult::Unstorable { error_copy: Some(error), .. } => match miss.stale_if_error() {
            Some(copy) => AfterFlight::Answer(serve_stale(proxy, read, copy, collapsed)),
            None => take(proxy, read, error, collapsed),
        },
        FetchResult::Failed { failure, credentials } if *credentials == read.request.key.credentials => {
            AfterFlight::Answer(Answer::new(proxy.forwarder.failed(read.as_client_request(), failure), collapsed))
        }
        FetchResult::Unstorable { .. } | FetchResult::Failed { .. } => AfterFlight::FetchAlone,
        FetchResult::Refused(Refusal::Busy) => AfterFlight::Answer(serve_refused(proxy, read, miss, Refusal::Busy)),
        // The other refusals depend on the caller's key, URL and stale copy, so each waiter is judged for itself.
        FetchResult::Refused(_) => AfterFlight::TryAgain(None),
    }
}

/// Takes the entry if it is this request's variant, and otherwise moves on to the flight for that variant.
fn take(proxy: &Proxy, read: &Read, entry: &Arc<Entry>, collapsed: Outcome) -> AfterFlight {
    let request = &read.request;
    if !request.fits(entry) {
        return AfterFlight::TryAgain(Some(request.key.narrow(&entry.selector, &request.head.headers)));
    }
    let outcome = if entry.is_null { collapsed.with_detail(Detail::Null) } else { collapsed };
    AfterFlight::Answer(serve(proxy, read, entry, outcome))
}

/// A result is judged by the waiter's arrival, not by the present, or constant writes would starve the waiter.
fn is_recent_enough(proxy: &Proxy, read: &Read, entry: &Entry, flight: &Flight<FetchResult>) -> bool {
    let has_seen_writes = read.request.position <= flight.position || proxy.cache.validity(entry) == Validity::Valid;
    has_seen_writes && (!entry.lifetime.unsettled || read.request.arrived < entry.lifetime.serve_stale_until)
}
