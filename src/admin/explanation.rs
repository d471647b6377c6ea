//! What would become of a request, and why. Nothing is fetched, counted or touched.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, HeaderValue, header};
use serde::Serialize;

use super::graphql;
use super::obstacle::obstacle;
use super::sharing;
use super::whereabouts::{OtherVariant, Tier, in_redis, other_variant};
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::header_kinds::{HeaderKind, header_kind};
use crate::cache::key::Audience;
use crate::cache::lookup::Lookup;
use crate::cache::outcome::{Cause, Reason};
use crate::cache::tag_table::Validity;
use crate::database::Database;
use crate::gate::{Verdict, screen};
use crate::message::body::Body;
use crate::message::fields::split_pair;
use crate::message::target::without_session;
use crate::proxy::Proxy;
use crate::proxy::route::Route;
use crate::proxy::routes::RequestKind;
use crate::routes::graphql::{GraphqlRequest, GraphqlVerdict, other_parameters};
use crate::routes::request::drop_connection_options;

const WRITE: &str = "It is a write: it is forwarded, and invalidates what it may have changed.";
const HIDDEN: &str = "(hidden)";

#[derive(Default, Serialize)]
pub struct Explanation {
    /// The pattern of the route or the write rule.
    route: Option<String>,
    /// `hit`, `stale`, `miss`, `pass`, `write` or `shadow`.
    decision: &'static str,
    /// The decision, as a sentence.
    summary: String,
    /// Where the URL is cached, for this request or, with `differs`, for another.
    cached_in: Option<Tier>,
    /// The headers that keep the request from that entry.
    differs: Vec<String>,
    key: Vec<KeyPart>,
    /// The names of the headers that make no difference.
    not_in_key: Vec<String>,
    shared_by: Option<Assessment>,
    /// Its operations, and what its fields mean for it.
    graphql: Vec<String>,
    gate: Option<Assessment>,
    /// The state of its stream.
    database: Option<Assessment>,
    depends_on: Vec<String>,
    entry: Option<EntryState>,
    /// Why the answer is not stored, where that is known.
    reason: Option<&'static str>,
    fix: Option<String>,
    advice: Vec<String>,
}

#[derive(Serialize)]
struct KeyPart {
    name: String,
    value: String,
}

#[derive(Serialize)]
struct Assessment {
    verdict: &'static str,
    summary: &'static str,
}

#[derive(Serialize)]
struct EntryState {
    /// `fresh`, `stale`, `expired` or `invalidated`.
    state: &'static str,
    status: u16,
    null: bool,
    bytes: usize,
    age_seconds: u64,
    ttl_seconds: u64,
}

/// `Host` and `Accept` are part of most keys, and people leave them out. So where they are missing, the likely
/// values are tried, and the first that the cache knows of is explained.
pub async fn explain(proxy: &Proxy, mut request: Parts, body: &Bytes, own_hosts: &[HeaderValue]) -> Explanation {
    drop_connection_options(&mut request.headers);
    let routes = proxy.routes.snapshot();
    let kind = routes.classify(&request, &Body::empty());
    let route = match kind {
        RequestKind::Read(route) | RequestKind::ReadWithBody(route) => route.clone(),
        RequestKind::Graphql(found) => {
            let operations = found.route.graphql.classify(&request, body);
            if !matches!(operations.verdict, GraphqlVerdict::Read(_)) || found.bypass_cause(&operations).is_some() {
                return explain_uncached_graphql(&found.route, &operations);
            }
            request.extensions.insert(Arc::new(operations));
            found.route
        }
        RequestKind::Write(rule) => {
            let route = rule.map(|rule| rule.path.as_str().to_owned());
            return Explanation { route, decision: "write", summary: WRITE.to_owned(), ..Explanation::default() };
        }
        kind @ (RequestKind::Bypass(..) | RequestKind::Pass(_)) => {
            let reason = matches!(kind, RequestKind::Bypass(..)).then_some(Reason::Request);
            let summary = "It is always forwarded, because of its method, an upgrade, a precondition or a range of \
                    rows, or because the upstream may take its path for another one."
                .to_owned();
            return Explanation { decision: "pass", summary, reason: reason.map(Reason::name), ..Default::default() };
        }
    };
    let hosts: Vec<_> = match request.headers.get(header::HOST) {
        Some(host) => vec![host],
        None => route.advice.host.get().into_iter().chain(own_hosts).collect(),
    };
    let guesses = hosts.into_iter().flat_map(|host| [None, Some("*/*")].map(|accept| guess(&request, host, accept)));
    let guesses: Vec<Parts> = guesses.collect();
    let mut likeliest = None;
    for guess in &guesses {
        let key = sharing::key(proxy, &route, guess, body);
        let is_in_memory = proxy.cache.peek(&key, &guess.headers).is_known;
        let is_known = is_in_memory || in_redis(proxy, &route, guess, body).await.is_some();
        let likelihood = (is_known, proxy.cache.last_hint(&key).is_some());
        if likeliest.is_none_or(|(_, best)| likelihood > best) {
            likeliest = Some((guess, likelihood));
        }
    }
    explain_read(proxy, &route, likeliest.map_or(&request, |(guess, _)| guess), body).await
}

fn explain_uncached_graphql(route: &Route, request: &GraphqlRequest) -> Explanation {
    let (decision, summary) = match request.verdict {
        GraphqlVerdict::Write(_) => ("write", WRITE),
        GraphqlVerdict::PersistedQueryNotFound => ("miss", "The client is asked to send its document."),
        GraphqlVerdict::Read(_) | GraphqlVerdict::Pass => ("pass", "It is always forwarded, and invalidates nothing."),
    };
    let (route, graphql) = (Some(route.label().to_owned()), graphql::describe(request));
    Explanation { route, decision, summary: summary.to_owned(), graphql, ..Explanation::default() }
}

async fn explain_read(proxy: &Proxy, route: &Route, request: &Parts, body: &[u8]) -> Explanation {
    let (key, now) = (sharing::key(proxy, route, request, body), Moment::now());
    let lookup = proxy.cache.peek(&key, &request.headers);
    let mut held = lookup.entry.clone();
    let mut found = proxy.cache.judge(lookup, now, proxy.outage(now));
    let mut cached_in = Some(Tier::Memory).filter(|_| !matches!(found, Lookup::Miss(_)));
    if cached_in.is_none()
        && let Some(entry) = in_redis(proxy, route, request, body).await
    {
        (held, cached_in) = (Some(entry.clone()), Some(Tier::Redis));
        found = if now < entry.lifetime.fresh_until { Lookup::Fresh(entry) } else { Lookup::Stale(entry) };
    }
    // A valid entry that is not served has expired, if only by `outage_ttl`.
    let has_expired = held
        .as_ref()
        .is_some_and(|it| now >= it.lifetime.serve_stale_until || proxy.cache.validity(it) == Validity::Valid);
    let state = match found {
        Lookup::Fresh(_) => "fresh",
        Lookup::Stale(_) => "stale",
        Lookup::Miss(_) if has_expired => "expired",
        Lookup::Miss(_) => "invalidated",
    };
    let other = if held.is_none() { other_variant(proxy, route, request, body).await } else { None };
    let obstacle = cached_in.is_none().then(|| obstacle(proxy, route, request, &key, held.as_deref())).flatten();
    let (decision, summary) = match &found {
        _ if route.rules.shadow => ("shadow", "It is forwarded, because of shadow mode. Copies are never served."),
        _ if cached_in == Some(Tier::Redis) => ("hit", "It is answered from Redis. This instance's memory lacks it."),
        Lookup::Fresh(_) => ("hit", "It is answered from memory."),
        Lookup::Stale(_) => ("stale", "It is answered from memory, while a refresh runs."),
        Lookup::Miss(_) if held.is_some() && has_expired => ("miss", "Its entry has expired, and is fetched again."),
        Lookup::Miss(_) if held.is_some() => {
            ("miss", "A write, a purge or a change in the database has ended its entry.")
        }
        Lookup::Miss(miss) if miss.cause == Cause::VaryMiss => {
            ("miss", "The URL is cached, but for other credentials or other values of the headers in Vary.")
        }
        Lookup::Miss(_) if route.rules.ttl.is_none() => {
            ("miss", "Nothing is cached under this key. With no ttl, the upstream must state a lifetime.")
        }
        Lookup::Miss(_) => {
            ("miss", "Nothing is cached under this key. Requests share an entry only if all its parts match.")
        }
    };
    let summary = match (&obstacle, &other) {
        (Some(obstacle), _) if decision == "miss" => obstacle.summary.clone(),
        (_, Some(other)) if decision == "miss" => cached_for_others(other),
        _ => summary.to_owned(),
    };
    let (parts, not_in_key) = key_parts(route, request, key.audience, held.as_deref());
    let query = GraphqlRequest::of(request);
    let needs_lifetime = held.is_none() && route.rules.ttl.is_none();
    Explanation {
        route: route.is_configured.then(|| route.label().to_owned()),
        decision,
        summary,
        cached_in: cached_in.or(other.as_ref().map(|other| other.tier)).filter(|_| !route.rules.shadow),
        differs: other.map(|other| other.differs).unwrap_or_default(),
        key: parts,
        not_in_key,
        shared_by: sharing::finding(proxy, route, request, &key)
            .map(|(verdict, summary)| Assessment { verdict, summary }),
        graphql: query.map(|query| graphql::describe(query)).unwrap_or_default(),
        gate: gate_finding(route, request),
        database: proxy.database.as_ref().map(|database| stream_finding(database, now)),
        depends_on: proxy.database.as_ref().map(|_| depends_on(route, request)).unwrap_or_default(),
        entry: held.map(|entry| EntryState {
            state,
            status: entry.status.as_u16(),
            null: entry.is_null,
            bytes: entry.content.body().len(),
            age_seconds: now.since(entry.lifetime.born).as_secs(),
            ttl_seconds: entry.lifetime.fresh_until.since(now).as_secs(),
        }),
        reason: obstacle.as_ref().map(|obstacle| obstacle.reason),
        fix: match obstacle {
            Some(obstacle) => obstacle.fix,
            None => needs_lifetime.then(|| "if it states none, set ttl on a route for this path".to_owned()),
        },
        advice: route.notes(proxy.database.as_ref()),
    }
}

fn cached_for_others(other: &OtherVariant) -> String {
    let tier = if other.tier == Tier::Redis { "Redis" } else { "memory" };
    format!("The URL is cached in {tier}, but for a request that differs in {}.", other.differs.join(" and "))
}

fn guess(request: &Parts, host: &HeaderValue, accept: Option<&'static str>) -> Parts {
    let mut guess = request.clone();
    guess.headers.insert(header::HOST, host.clone());
    if let Some(accept) = accept {
        guess.headers.entry(header::ACCEPT).or_insert(HeaderValue::from_static(accept));
    }
    guess
}

/// What is in the key, and the names of the headers that are not.
fn key_parts(route: &Route, request: &Parts, audience: Audience, entry: Option<&Entry>) -> (Vec<KeyPart>, Vec<String>) {
    let part = |name: &str, value: &str| KeyPart { name: name.to_owned(), value: value.to_owned() };
    let shown = |name: &HeaderName, value: &[u8]| match route.key_rules.credentials.header_kind(name) {
        HeaderKind::Credential => HIDDEN.into(),
        _ if name == header::PROXY_AUTHORIZATION => HIDDEN.into(),
        _ => without_secrets(&String::from_utf8_lossy(value)),
    };
    let mut parts = vec![part("path", without_session(request.uri.path()))];
    let mut query = request.uri.query().map(|query| route.key_rules.omissions.kept_query(query));
    if GraphqlRequest::of(request).is_some() {
        parts.push(part("graphql", "the document's tokens, the operation's name, variables and extensions"));
        query = query.map(|query| other_parameters(&query)).filter(|others| !others.is_empty());
    }
    parts.extend(query.map(|query| part("query", &without_secrets(&query))));
    // Until an answer says that it is public, it is stored for its credentials alone.
    let by_credential = entry.map_or(route.rules.ttl.is_none() && !route.rules.shared, |it| it.selector.by_credential);
    let is_for_group = matches!(audience, Audience::Group(_));
    parts.extend(is_for_group.then(|| part("group", HIDDEN)));
    let mut fields = route.key_rules_for(audience).fields(&request.headers);
    fields.retain(|field| field.in_base || (by_credential && !is_for_group));
    for field in &fields {
        let name = format!("{} {}", field.header, String::from_utf8_lossy(field.part));
        parts.push(part(name.trim_end(), &shown(field.header, field.value)));
    }
    let is_field = |name: &HeaderName| fields.iter().any(|field| field.header == name);
    let varied = entry.map_or(&[][..], |entry| entry.selector.vary());
    for name in varied.iter().filter(|name| !is_field(name)) {
        let value = request.headers.get(name).map_or("(not sent)".into(), |value| shown(name, value.as_bytes()));
        parts.push(part(name.as_str(), &value));
    }
    let others = request.headers.keys().filter(|name| !is_field(name) && !varied.contains(name));
    (parts, others.map(HeaderName::to_string).collect())
}

/// Hides the value of each query parameter that is named as a credential would be.
fn without_secrets(query: &str) -> String {
    let hide = |pair: &str| {
        let name = split_pair(pair.as_bytes(), b'=').0.rsplit(|byte| *byte == b'?').next().unwrap_or_default();
        let is_secret = ["sig", "code", "sid", "pass"].iter().any(|short| name.eq_ignore_ascii_case(short.as_bytes()))
            || HeaderName::from_bytes(name).is_ok_and(|name| header_kind(&name) == HeaderKind::Credential);
        match pair.split_once('=') {
            Some((name, _)) if is_secret => format!("{name}={HIDDEN}"),
            _ => pair.to_owned(),
        }
    };
    query.split('&').map(hide).collect::<Vec<_>>().join("&")
}

fn stream_finding(database: &Database, now: Moment) -> Assessment {
    if database.is_up(now) {
        return Assessment { verdict: "up", summary: "Its changes are being followed." };
    }
    let summary = "Its stream is down or behind, so what depends on it is fetched again or marked stale.";
    Assessment { verdict: "down", summary }
}

fn depends_on(route: &Route, request: &Parts) -> Vec<String> {
    let dependencies = match GraphqlRequest::of(request) {
        Some(query) => graphql::dependencies(&route.rules, query),
        None => route.depends_on(request).map(<[_]>::to_vec),
    };
    match dependencies {
        None => vec!["every table".to_owned()],
        Some(dependencies) => dependencies.iter().map(ToString::to_string).collect(),
    }
}

fn gate_finding(route: &Route, request: &Parts) -> Option<Assessment> {
    let gated = route.gate.as_ref()?;
    let gate = &gated.gate;
    let (verdict, summary) = match screen::verdict(gated, request) {
        None => ("no-id", "The request names no id, so it passes."),
        Some(Verdict::Present) => ("present", "The id is known, so it passes."),
        Some(Verdict::NotLoaded) => ("not-loaded", "The gate has not loaded, so everything passes."),
        Some(Verdict::OtherShape) => {
            ("other-shape", "The value is unlike every loaded id: past the verify budget the gate answers 429.")
        }
        Some(Verdict::Ambiguous) => (
            "ambiguous",
            "The path may name a known id or an unknown one. It is checked within the budget, and else gets 429.",
        ),
        Some(Verdict::Several) => {
            ("several", "Of several ids, not all are known: past the verify budget the gate answers 429.")
        }
        Some(Verdict::Misfit) => {
            ("absent", "The id fails the pattern: past the verify budget the gate answers that it is not found.")
        }
        Some(Verdict::Suspect) if !gate.is_complete() => {
            ("absent", "The id is unknown, and the gate is not complete: past the verify budget it answers 429.")
        }
        Some(Verdict::Suspect) if gate.health().doubted => {
            ("absent", "The id is unknown, and the gate is in doubt: past the verify budget it answers 429.")
        }
        Some(Verdict::Suspect) => {
            ("absent", "The id is unknown: past the verify budget the gate answers that it is not found.")
        }
    };
    Some(Assessment { verdict, summary })
}
