//! Compares a new entry with the one that it replaces, to find the changes that no invalidation told of.

use std::sync::Arc;

use http::HeaderMap;

use super::comparison::{has_heard_of_all_writes, is_evidence, is_same_content};
use super::request::Read;
use crate::cache::entry::Entry;
use crate::json::{Document, Wanted, first_difference};
use crate::observe::unseen::UnseenChange;
use crate::proxy::parts::Proxy;
use crate::upstream::inspect::inspect;

/// Larger bodies are compared without being parsed.
const MAX_PARSED: usize = 256 << 10;

enum RefreshResult {
    Same,
    Different { member: Option<String> },
    Unknown,
}

pub fn compare_with_previous(proxy: &'static Proxy, read: &Arc<Read>, old: &Arc<Entry>, new: &Arc<Entry>) {
    if old.key != new.key || !old.lifetime.is_reusable() || !is_evidence(proxy, old) {
        return;
    }
    let (route, pattern) = (read.route.counters.route, read.route.advice.pattern_of(read.request.head.uri.path()));
    if old.status == new.status && old.content.body() == new.content.body() {
        return proxy.unseen.saw_same_answer(route, pattern);
    }
    let (path, old, new) = (read.request.head.uri.path().to_owned(), old.clone(), new.clone());
    tokio::spawn(async move {
        let member = match compare(&old, &new).await {
            RefreshResult::Same => return proxy.unseen.saw_same_answer(route, pattern),
            RefreshResult::Unknown => return,
            RefreshResult::Different { member } => member,
        };
        if !has_heard_of_all_writes(proxy).await || !is_evidence(proxy, &old) {
            return;
        }
        let since = old.lifetime.born;
        let tables = proxy.database.as_ref().map(|database| database.tables_changed_since(since));
        if let Some(advice) =
            proxy.unseen.saw_change(route, &pattern, UnseenChange { path: &path, member, since, tables })
        {
            tracing::warn!(route, "{advice}");
        }
    });
}

async fn compare(old: &Entry, new: &Entry) -> RefreshResult {
    if old.status != new.status {
        return RefreshResult::Different { member: None };
    }
    if let (Some(old), Some(new)) = (parse(old).await, parse(new).await) {
        return match first_difference(old.root(), new.root()) {
            Some(member) => RefreshResult::Different { member: Some(member) },
            None => RefreshResult::Same,
        };
    }
    match is_same_content(old, &new.content.headers().collect(), new.content.body()).await {
        Some(true) => RefreshResult::Same,
        Some(false) => RefreshResult::Different { member: None },
        None => RefreshResult::Unknown,
    }
}

async fn parse(entry: &Entry) -> Option<Document> {
    let (headers, body): (HeaderMap, _) = (entry.content.headers().collect(), entry.content.body());
    if body.len() > MAX_PARSED {
        return None;
    }
    inspect(&headers, &body, &Wanted::everything(), |document| document).await.ok()
}
