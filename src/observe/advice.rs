//! What keeps a route from caching, and how to change that. The log tells each once; `/stats` has them all.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};
use http::{HeaderName, HeaderValue, header, request, response};
use parking_lot::Mutex;

use super::counters::RouteCounters;
use super::evidence::{EndpointFindings, Evidence};
use super::history::{KeyedHeader, UnstoredAnswer, UrlHash, keyed_headers};
use super::remedy::AdvisedEndpoint;
use super::shapes::{self, OTHER_PATHS, ShapeGroup};
use super::signs::Signs;
use crate::cache::entry::Entry;
use crate::cache::header_kinds::{HeaderKind, header_kind, is_negotiating};
use crate::cache::key::KeyRules;
use crate::cache::outcome::Reason;
use crate::cache::personal::token_header;
use crate::cache::request::CacheRequest;
use crate::config;
use crate::patterns::template::Template;
use crate::routes::request::is_probe;

/// How many misses a header must have caused, by itself, before it is named.
const MISSES_TO_BLAME: u32 = 8;
const MAX_SUSPECTS: usize = 64;
/// Checks are worth a word from this many, if they also use up half of the calls that the route saves.
const MANY_CHECKS: u64 = 50;
/// So are client errors, if they are also over a quarter of the route's calls.
const MANY_CLIENT_ERRORS: u64 = 50;
const FOUND_NOTHING: &str =
    "a template found nothing, so the write invalidated broadly; check it against the request and response";

pub struct Advice {
    route: &'static str,
    /// Stands for the route's settings. What was seen under others no longer counts.
    settings: u64,
    ttl: Option<f64>,
    is_shared: bool,
    is_rehearsed: bool,
    lists_sessions: bool,
    /// It has a `shared_by`, and `[auth]` has no `depends_on`.
    checks_each_fill: bool,
    /// It caches a path with an id, and has no gate.
    could_have_gate: bool,
    witness: Witness,
    /// By header: the misses that it has caused.
    blame: Mutex<HashMap<String, u32>>,
    templates_told: Mutex<HashSet<(String, String)>>,
    caller_told: AtomicBool,
    /// The `Host` that clients were first seen to send, for explaining a bare path.
    pub host: OnceLock<HeaderValue>,
}

/// Where the evidence of a route's answers is kept.
enum Witness {
    /// The route is one endpoint.
    Route(Evidence),
    Shapes,
    /// The route is only being tried out, by shadow mode.
    Nobody,
}

impl Advice {
    pub fn new(
        counters: &RouteCounters,
        rules: &config::RouteSettings,
        key_rules: &KeyRules,
        is_configured: bool,
    ) -> Advice {
        Advice {
            route: counters.route,
            settings: key_rules.tag().0,
            ttl: rules.ttl.map(|ttl| ttl.as_secs_f64()),
            is_shared: rules.shared,
            is_rehearsed: rules.shadow && rules.path.is_catch_all(),
            lists_sessions: key_rules.credentials.lists_sessions(),
            checks_each_fill: rules.auth.as_ref().is_some_and(|auth| auth.depends_on.is_none()),
            could_have_gate: rules.gate.is_none()
                && rules.ttl.is_some_and(|ttl| !ttl.is_zero())
                && !counters.has_shapes
                && counters.route.contains('{'),
            witness: match counters.has_shapes {
                true if !is_configured && rules.ttl.is_some() => Witness::Nobody,
                true => Witness::Shapes,
                false => Witness::Route(Evidence::default()),
            },
            blame: Mutex::default(),
            templates_told: Mutex::default(),
            caller_told: AtomicBool::new(false),
            host: OnceLock::new(),
        }
    }

    /// `is_lasting` is false for what will pass by itself, such as an error.
    pub fn not_stored(&self, request: &CacheRequest, response: &response::Parts, reason: Reason, is_lasting: bool) {
        let (path, status, signs) = (request.head.uri.path(), response.status, Signs::of(response, Some(reason)));
        self.saw(&request.head);
        let answer = UnstoredAnswer { status, reason, signs };
        self.url(&request.head).remember_unstored(request.key.caller.has_credentials, answer);
        if !is_lasting || !(status.is_success() || reason == Reason::LoginRequired) {
            return;
        }
        let (evidence, shape) = match &self.witness {
            Witness::Route(evidence) => (evidence, None),
            Witness::Shapes => {
                let shape = shapes::of_answered(path, Some(status));
                (&shape.evidence, Some(shape))
            }
            Witness::Nobody => return,
        };
        evidence.saw(signs);
        if evidence.refused(self.settings, reason) {
            let pattern = shape.map_or_else(|| self.route.to_owned(), |shape| shape.pattern());
            self.tell(&pattern, reason, evidence.signs(), response);
        }
    }

    pub fn stored(&self, request: &CacheRequest) {
        self.saw(&request.head);
        self.url(&request.head).forget_unstored(request.key.caller.has_credentials);
        if let Some(evidence) = self.evidence_of(request.head.uri.path()) {
            evidence.stored();
        }
    }

    /// Notes a new entry, and blames the headers in which it differs from the URL's last one, unless the callers differ.
    pub fn look_for_needless_misses(&self, key_rules: &KeyRules, request: &request::Parts, entry: &Arc<Entry>) {
        if self.ttl.is_none() && entry.selector.vary().is_empty() {
            return;
        }
        let headers = keyed_headers(key_rules, request, entry);
        let Some(last) = self.url(request).remember_variant(entry, &headers) else { return };
        let (same, changed): (Vec<&KeyedHeader>, Vec<_>) = headers.iter().partition(|header| last.contains(header));
        let is_same_caller = same.iter().any(|header| header.is_credential)
            && !changed.iter().any(|header| header.name == header::AUTHORIZATION);
        if changed.iter().any(|header| header.is_credential) && !is_same_caller {
            return;
        }
        // Frameworks send `Vary: Cookie` for the session's sake, and a route with a `ttl` has that in its key already.
        let has_session_in_key = self.lists_sessions && self.ttl.is_some() && !self.is_shared;
        let is_asked_for =
            |name: &HeaderName| entry.selector.vary().contains(name) && !(name == header::COOKIE && has_session_in_key);
        for header in changed.iter().filter(|header| may_be_needless(&header.name) && !is_asked_for(&header.name)) {
            self.blame(header.name.as_str());
        }
    }

    pub fn url(&self, request: &request::Parts) -> UrlHash {
        UrlHash::of(self.settings, request)
    }

    /// The route's own pattern, or the path's shape if the route takes in many endpoints.
    pub fn pattern_of(&self, path: &str) -> String {
        match self.witness {
            Witness::Route(_) => self.route.to_owned(),
            _ => shapes::find(path).map_or_else(|| OTHER_PATHS.to_owned(), |shape| shape.pattern()),
        }
    }

    /// What to do about one answer, given what else its endpoint has shown.
    pub fn fix(&self, path: &str, reason: Reason, signs: Signs) -> Option<String> {
        let pattern = self.pattern_of(path);
        let others = self.evidence_of(path).filter(|_| pattern != OTHER_PATHS).map(Evidence::signs);
        self.endpoint(&pattern, signs | others.unwrap_or_default()).remedy(reason)
    }

    pub fn findings_of(&self, shapes: &ShapeGroup) -> EndpointFindings {
        EndpointFindings::of(shapes.members.iter().map(|shape| &shape.evidence), self.settings)
    }

    /// Why the answers of the route's own endpoint, or of one of its shapes, keep going unstored.
    pub fn refusal_notes(&self, pattern: &str, findings: &EndpointFindings) -> Vec<String> {
        let endpoint = self.endpoint(pattern, findings.signs);
        let note = |reason: &Reason| Some(format!("not stored ({}): {}", reason.name(), endpoint.remedy(*reason)?));
        findings.reasons.iter().filter(|_| self.may_advise_on(pattern)).filter_map(note).collect()
    }

    pub fn found_nothing(&self, rule: &config::WriteSettings, template: &Template) {
        let (write, template) = (rule.path.as_str(), template.as_str());
        if self.templates_told.lock().insert((write.to_owned(), template.to_owned())) {
            tracing::warn!(write, template, "{FOUND_NOTHING}");
        }
    }

    /// Forgets the templates that a reload has corrected or removed.
    pub fn keep_templates_of(&self, rules: &[config::WriteSettings]) {
        self.templates_told.lock().retain(|(write, told)| {
            let rules = rules.iter().filter(|rule| rule.path.as_str() == write);
            rules.flat_map(config::WriteSettings::templates).any(|template| template.as_str() == told)
        });
    }

    pub fn differed_for_another_caller(&self) {
        if !self.caller_told.load(Ordering::Relaxed) && !self.caller_told.swap(true, Ordering::Relaxed) {
            tracing::warn!(route = self.route, "{}", depends_on_caller(self.is_shared));
        }
    }

    /// All that has been told since the route last changed, and still holds.
    pub fn notes(&self) -> Vec<String> {
        let mut notes =
            Vec::from_iter(self.caller_told.load(Ordering::Relaxed).then(|| depends_on_caller(self.is_shared)));
        if let Witness::Route(evidence) = &self.witness {
            notes.extend(self.refusal_notes(self.route, &EndpointFindings::of([evidence], self.settings)));
        }
        notes.extend(self.costly_checks());
        notes.extend(self.costly_unknown_ids());
        let blame = self.blame.lock();
        let splitters = blame.iter().filter(|(_, misses)| **misses >= MISSES_TO_BLAME);
        notes.extend(
            splitters.map(|(name, _)| format!("{name} keeps changing and causes misses: {}", self.unsplit(name))),
        );
        let templates = self.templates_told.lock();
        notes.extend(templates.iter().map(|(write, template)| format!("{template} of {write}: {FOUND_NOTHING}")));
        notes
    }

    pub fn is_split_by(&self, header: &HeaderName) -> bool {
        self.blame.lock().get(header.as_str()).is_some_and(|misses| *misses >= MISSES_TO_BLAME)
    }

    fn unsplit(&self, header: &str) -> &'static str {
        match header {
            "cookie" if self.lists_sessions => {
                "if the answer depends on no cookie but those in cache.session_cookies, add \"cookie\" to the route's \
                 ignore_headers"
            }
            "cookie" => "name the cookies that identify a caller in cache.session_cookies",
            _ => "if the answer does not depend on it, add it to the route's ignore_headers",
        }
    }

    fn costly_checks(&self) -> Option<String> {
        if !self.checks_each_fill {
            return None;
        }
        let counts = RouteCounters::of(self.route).sum();
        let (checks, saved) = (counts.checks.iter().sum::<u64>(), counts.saved());
        (checks >= MANY_CHECKS && checks * 2 > saved).then(|| {
            format!(
                "{checks} checks of callers went to the upstream, for {saved} calls saved; follow the database, list \
                 every table that decides a login or its group in auth.depends_on, and then raise auth.ttl"
            )
        })
    }

    fn costly_unknown_ids(&self) -> Option<String> {
        if !self.could_have_gate {
            return None;
        }
        let by_code = RouteCounters::of(self.route).sum().upstream_calls;
        let ([.., client_errors, _], calls) = (by_code, by_code.iter().sum::<u64>());
        (client_errors >= MANY_CLIENT_ERRORS && client_errors * 4 > calls).then(|| {
            format!(
                "{client_errors} of {calls} upstream calls got a 4xx; if they are for ids that do not exist, and anyone \
                 may learn which do, add a [route.gate] whose reply is the app's own 404: see docs/gate.md"
            )
        })
    }

    fn evidence_of(&self, path: &str) -> Option<&Evidence> {
        match &self.witness {
            Witness::Route(evidence) => Some(evidence),
            Witness::Shapes => shapes::find(path).map(|shape| &shape.evidence),
            Witness::Nobody => None,
        }
    }

    fn endpoint<'a>(&self, pattern: &'a str, signs: Signs) -> AdvisedEndpoint<'a> {
        let has_own_route = matches!(self.witness, Witness::Route(_));
        AdvisedEndpoint { pattern, has_own_route, is_rehearsed: self.is_rehearsed, ttl: self.ttl, signs }
    }

    /// Health checks are uncached on purpose, and the paths that have no shape have nothing in common.
    fn may_advise_on(&self, pattern: &str) -> bool {
        matches!(self.witness, Witness::Route(_)) || !(pattern == OTHER_PATHS || is_probe(pattern))
    }

    #[cold]
    fn tell(&self, path: &str, reason: Reason, signs: Signs, response: &response::Parts) {
        let Some(remedy) = self.endpoint(path, signs).remedy(reason).filter(|_| self.may_advise_on(path)) else {
            return;
        };
        let header = token_header(&response.headers).filter(|_| reason == Reason::Token).map(HeaderName::as_str);
        let (route, reason) = (self.route, reason.name());
        if matches!(self.witness, Witness::Route(_)) {
            tracing::warn!(route, reason, header, "answers are not stored: {remedy}");
        } else {
            tracing::info!(route, path, reason, header, "answers are not stored: {remedy}");
        }
    }

    fn blame(&self, name: &str) {
        let Some(mut blame) = self.blame.try_lock() else { return };
        if blame.len() >= MAX_SUSPECTS && !blame.contains_key(name) {
            return;
        }
        let misses = blame.entry(name.to_owned()).or_default();
        *misses = misses.saturating_add(1);
        if *misses == MISSES_TO_BLAME {
            let fix = self.unsplit(name);
            tracing::warn!(route = self.route, header = name, "a header keeps changing and causes misses: {fix}");
        }
    }

    fn saw(&self, request: &request::Parts) {
        // Copied, so as not to pin the connection's buffer.
        let host = || HeaderValue::from_bytes(request.headers.get(header::HOST)?.as_bytes()).ok();
        if let Some(host) = self.host.get().is_none().then(host).flatten() {
            _ = self.host.set(host);
        }
    }
}

fn depends_on_caller(is_shared: bool) -> String {
    let fix = match is_shared {
        true => "remove shared = true",
        false => "add the header that tells callers apart to the route's vary",
    };
    format!("one caller's copy differed from another caller's real answer; unless the data changed in between, {fix}")
}

fn may_be_needless(name: &HeaderName) -> bool {
    matches!(header_kind(name), HeaderKind::Other | HeaderKind::Credential) && !is_negotiating(name)
}
