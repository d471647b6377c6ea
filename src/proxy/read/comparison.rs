//! Compares two answers, and finds out whether a write explains their difference.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, header};

use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::tag_table::Validity;
use crate::message::coding::{Unreadable, decode_alike, is_encoded};
use crate::proxy::parts::Proxy;
use crate::upstream::inspect::PARSERS;

/// How long a difference waits for the writes that are under way here, one of which may explain it.
const WRITES_WAIT: Duration = Duration::from_secs(2);
/// The same for a write through another instance, of which nothing is known until it is answered.
const FLEET_WAIT: Duration = Duration::from_millis(200);

/// An answer proves nothing if a write has overtaken it, may have gone unheard, or may not have reached its replica.
pub fn is_evidence(proxy: &Proxy, entry: &Entry) -> bool {
    proxy.cache.validity(entry) == Validity::Valid
        && !entry.lifetime.unsettled
        && !proxy.outage(Moment::now()).affects(entry)
}

/// The app commits before seawall hears of it, so this waits. False if the database's stream has not caught up.
pub async fn has_heard_of_all_writes(proxy: &Proxy) -> bool {
    _ = tokio::time::timeout(WRITES_WAIT, proxy.writes.finished()).await;
    if proxy.fleet.is_some() {
        tokio::time::sleep(FLEET_WAIT).await;
    }
    if let Some(database) = &proxy.database
        && database.barrier().await.is_some()
    {
        return false;
    }
    proxy.catch_up().await;
    true
}

/// Whatever their codings. `None` if there is no room to decode them.
pub async fn is_same_content(copy: &Entry, headers: &HeaderMap, body: Bytes) -> Option<bool> {
    let held = copy.content.body();
    if held == body || (!is_encoded(headers) && copy.content.header(&header::CONTENT_ENCODING).is_none()) {
        return Some(held == body);
    }
    let (held_headers, headers) = (copy.content.headers().collect(), headers.clone());
    let turn = PARSERS.acquire().await;
    let compare = move || {
        let _turn = turn;
        decode_alike((&held_headers, &held), (&headers, &body))
    };
    match tokio::task::spawn_blocking(compare).await.ok()? {
        Err(Unreadable::NoRoom(_)) => None,
        compared => Some(compared == Ok(true)),
    }
}
