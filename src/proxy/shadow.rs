//! Shadow mode: each read is forwarded as it came, and the cache only records what it would have done.
//!
//! The copies are ordinary entries, so they expire, are evicted and are invalidated as real ones would be. A key holds
//! its route's settings, `shadow` among them, so no route that serves can ever find one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header};

use super::Proxy;
use super::read::Read;
use super::read::fill::{Fetched, Fill};
use crate::base::digest::Digest;
use crate::cache::entry::Entry;
use crate::cache::header_kinds::{Role, is_negotiating, role};
use crate::cache::lookup::Found;
use crate::cache::outcome::{Cause, Class, Detail, Fate, Outcome, Reason};
use crate::cache::respond::Answer;
use crate::cache::storing::{is_null, is_trouble, whole_status};
use crate::cache::tag_table::Validity;
use crate::message::body::Body;
use crate::message::coding::{Unreadable, decode_alike, is_encoded};
use crate::message::fields::is_event_stream;
use crate::observe::counters::{Tally, hit_ratio};
use crate::upstream::Failure;
use crate::upstream::inspect::{PARSERS, gather_briefly};

/// In a copy: a digest of whoever fetched it. A copy made from an answer that lacked its body has none.
const FETCHED_BY: HeaderName = HeaderName::from_static("seawall-shadow-caller");
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

impl Read {
    pub async fn shadow(self: Arc<Self>, found: Found) -> Answer {
        let response = self.rehearse(found).await.unwrap_or_else(|failure| {
            self.route.tally.mine().shadow[Class::Uncached as usize].add(1);
            self.failed(&failure)
        });
        let detail = Some(Detail::Shadow);
        Answer::new(response, Outcome::Forwarded { cause: Cause::Bypass, status: None, fate: Fate::Passed, detail })
    }

    async fn rehearse(self: &Arc<Self>, found: Found) -> Result<Response<Body>, Failure> {
        let fill = Fill::shadow(self.clone(), &found);
        let sent = self.send(|_| {}).await?;
        let (head, mut body) = sent.into_parts();
        let status = whole_status(head.status);
        let is_partial = self.head.method == Method::HEAD || status != head.status;
        let terms = fill.judge(status, &head.headers, is_null(status));
        let is_wanted = terms.is_ok() || self.route.rules.has_json_rules() || !matches!(found, Found::Miss(_));
        if is_wanted && !is_partial && !is_event_stream(&head.headers) {
            body = gather_briefly(body, self.proxy.max_body).await?;
        }
        let whole = body.whole().filter(|bytes| !is_partial && bytes.len() <= self.proxy.max_body);

        let (mut class, copy) = match found {
            Found::Fresh(copy) => (Class::Hit, Some(copy)),
            Found::Stale(copy) => (Class::Stale, Some(copy)),
            // A fetch that was under way on arrival has ended, and this request would have waited for it.
            Found::Miss(_) => match self.look_again() {
                Found::Fresh(copy) | Found::Stale(copy) => (Class::Collapsed, Some(copy)),
                Found::Miss(_) => (Class::Miss, None),
            },
        };
        if let Some((copy, real)) = copy.zip(whole.clone()) {
            self.compare(copy, &head, real).await;
        }
        let mut refused = None;
        if matches!(class, Class::Miss | Class::Stale) {
            let mut copy = head.clone();
            copy.status = status;
            copy.headers.remove(FETCHED_BY);
            copy.headers.extend(whole.is_some().then(|| (FETCHED_BY, self.caller())));
            let fetched = match whole.or(is_partial.then(Bytes::new)) {
                Some(bytes) if !status.is_server_error() || terms.is_ok() => fill.keep(copy, bytes, terms).await,
                _ => fill.pass(copy, Body::empty(), terms.err().unwrap_or_else(|| self.why_not_whole(&body))),
            };
            refused = match fetched {
                Fetched::Entry { refused, .. } => refused,
                Fetched::Own { reason, .. } => Some(reason),
                _ => None,
            };
        }
        if let Some(reason) = refused.filter(|_| class == Class::Miss) {
            self.route.tally.mine().not_stored[reason as usize].add(1);
            class = Class::Uncached;
        }
        self.route.tally.mine().shadow[class as usize].add(1);
        // A catch-all says no more about a path than no route does.
        let lacks_route = if self.route.configured { self.route.rules.path.is_catch_all() } else { refused.is_some() };
        if lacks_route && status == StatusCode::OK {
            self.proxy.suggestions.saw(self, &head.headers, refused);
        }
        Ok(Response::from_parts(head, body))
    }

    fn why_not_whole(&self, body: &Body) -> Reason {
        let is_large = http_body::Body::size_hint(body).lower() > self.proxy.max_body as u64;
        if is_large { Reason::TooLarge } else { Reason::Slow }
    }

    /// An error says nothing about the copy, and nor does an answer that a write has overtaken.
    async fn compare(&self, copy: Arc<Entry>, real: &Parts, body: Bytes) {
        let is_error = real.status.is_server_error() || is_trouble(real.status);
        let is_fair = !is_error && self.proxy.validity(&copy) == Validity::Valid;
        let Some(fetched_by) = copy.content.header(&FETCHED_BY).filter(|_| is_fair) else { return };
        let is_another = fetched_by != self.caller().as_bytes();
        let location = real.headers.get(header::LOCATION).map(HeaderValue::as_bytes);
        let Some(has_same_content) = is_same_content(&copy, &real.headers, body).await else { return };
        let is_same =
            copy.status == real.status && copy.content.header(&header::LOCATION) == location && has_same_content;
        let counts = self.route.tally.mine();
        counts.compared[usize::from(is_another)].add(1);
        counts.differed[usize::from(is_another)].add(u64::from(!is_same));
        if is_another && !is_same {
            self.route.advice.differed_for_another_caller(&self.route);
        }
    }

    /// Every header that could name a caller, whatever the route makes of it: the route is what is on trial.
    fn caller(&self) -> HeaderValue {
        let may_name = |name: &HeaderName| {
            matches!(role(name), Role::Credential | Role::Other) && name != "referer" && !is_negotiating(name)
        };
        let mut fields: Vec<_> = self.head.headers.iter().filter(|(name, _)| may_name(name)).collect();
        fields.sort_by_key(|(name, _)| name.as_str());
        let mut digest = Digest::default();
        for (name, value) in fields {
            digest.part(name).part(value);
        }
        digest.finish().short().into()
    }
}

/// `None` if there is no room to decode them.
async fn is_same_content(copy: &Entry, headers: &HeaderMap, body: Bytes) -> Option<bool> {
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

impl Proxy {
    /// Logs the findings now and then, if there are new ones.
    pub async fn keep_reporting_shadow(&self) {
        let mut reported = 0;
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            let seen = Tally::used().iter().flat_map(|tally| tally.sum().shadow).sum();
            if std::mem::replace(&mut reported, seen) != seen {
                self.report_shadow();
            }
        }
    }

    pub fn report_shadow(&self) {
        let routes = self.routes.load();
        let mut shadowed: Vec<_> = routes.all().filter(|route| route.rules.shadow).map(|route| route.tally).collect();
        shadowed.sort_by_key(|tally| tally.route);
        shadowed.dedup_by_key(|tally| tally.route);
        for tally in shadowed {
            let counts = tally.sum();
            let Some(ratio) = hit_ratio(&counts.shadow) else { continue };
            tracing::info!(
                route = tally.route,
                requests = counts.shadow.iter().sum::<u64>(),
                hit_ratio = (ratio * 1000.0).round() / 1000.0,
                compared = counts.compared.iter().sum::<u64>(),
                differed = counts.differed.iter().sum::<u64>(),
                differed_for_another_caller = counts.differed[1],
                "shadow report"
            );
        }
        for suggestion in self.suggestions.best(&routes) {
            tracing::info!(requests = suggestion.requests, toml = suggestion.toml, "shadow suggests a route");
        }
    }
}
