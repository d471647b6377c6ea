//! What keeps a route from caching, and how to change that. The log tells each once; `/stats` has them all.

use std::hash::BuildHasher as _;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, header};
use parking_lot::Mutex;

use crate::cache::credentials::KeyField;
use crate::cache::header_kinds::{HeaderKind, header_kind, is_negotiating};
use crate::cache::key::KeyRules;
use crate::cache::outcome::Reason;
use crate::cache::personal::token_header;
use crate::config;
use crate::patterns::template::Template;

/// How many misses a header must have caused, by itself, before it is named.
const MISSES_TO_BLAME: u32 = 8;
const SAMPLED_TARGETS: usize = 256;
const MAX_SUSPECTS: usize = 64;
const FOUND_NOTHING: &str =
    "a template found nothing, so the write invalidated broadly; check it against the request and response";

pub struct Advice {
    route: &'static str,
    is_configured: bool,
    is_shared: bool,
    has_stored: AtomicBool,
    /// One bit for each `Reason`.
    reasons_told: AtomicU32,
    splits: Mutex<Splits>,
    templates_told: Mutex<HashSet<(String, String)>>,
    caller_told: AtomicBool,
    /// The first response header that was taken for a token.
    token: OnceLock<HeaderName>,
    /// The `Host` that clients were first seen to send, for explaining a bare path.
    pub host: OnceLock<HeaderValue>,
}

#[derive(Default)]
struct Splits {
    /// By a hash of the target: that hash, and the names and values of its last miss, hashed too.
    last_miss: HashMap<usize, (u64, Vec<(u64, u64)>)>,
    blame: HashMap<String, u32>,
}

impl Advice {
    pub fn new(route: &'static str, is_configured: bool, is_shared: bool) -> Advice {
        Advice {
            route,
            is_configured,
            is_shared,
            has_stored: AtomicBool::new(false),
            reasons_told: AtomicU32::new(0),
            splits: Mutex::default(),
            templates_told: Mutex::default(),
            caller_told: AtomicBool::new(false),
            token: OnceLock::new(),
            host: OnceLock::new(),
        }
    }

    pub fn not_stored(&self, request: &Parts, reason: Reason) {
        self.saw(request);
        let bit = 1 << reason as u32;
        if self.has_stored.load(Ordering::Relaxed) || self.reasons_told.load(Ordering::Relaxed) & bit != 0 {
            return;
        }
        let Some(fix) = self.fix(reason) else { return };
        if self.reasons_told.fetch_or(bit, Ordering::Relaxed) & bit != 0 {
            return;
        }
        if self.is_configured {
            tracing::warn!(route = self.route, reason = reason.name(), "this route has stored nothing: {fix}");
        } else {
            tracing::info!(reason = reason.name(), "nothing has been stored yet: {fix}");
        }
    }

    pub fn saw_token(&self, response: &HeaderMap) {
        if self.token.get().is_none()
            && let Some(name) = token_header(response)
            && self.token.set(name.clone()).is_ok()
        {
            tracing::info!(route = self.route, header = name.as_str(), "a response that carries a token is not stored");
        }
    }

    pub fn stored(&self, request: &Parts) {
        self.saw(request);
        if !self.has_stored.load(Ordering::Relaxed) {
            self.has_stored.store(true, Ordering::Relaxed);
        }
    }

    /// The setting that would get such a response stored on this route.
    pub fn fix(&self, reason: Reason) -> Option<String> {
        let fix = reason.fix()?;
        Some(match self.token.get() {
            Some(name) if reason == Reason::Token => format!("{name}: {fix}"),
            _ if !self.is_configured && reason != Reason::NoLifetime => format!("with --ttl or a route: {fix}"),
            _ => fix.to_owned(),
        })
    }

    /// Blames the fields in which two misses for one target differ, unless they came from different callers.
    pub fn look_for_needless_misses(&self, key_rules: &KeyRules, request: &Parts) {
        let Some(mut splits) = self.splits.try_lock() else { return };
        let hasher = FixedState::default();
        let fields = key_rules.fields(&request.headers);
        let hashed = |field: &KeyField| (hasher.hash_one((field.header, field.part)), hasher.hash_one(field.value));
        let target = hasher.hash_one((request.uri.path(), request.uri.query()));
        let miss = (target, fields.iter().map(hashed).collect());
        let last = splits.last_miss.insert(target as usize % SAMPLED_TARGETS, miss);
        let Some((_, last)) = last.filter(|(last_target, _)| *last_target == target) else { return };
        let (same, changed): (Vec<&KeyField>, Vec<&KeyField>) =
            fields.iter().partition(|field| last.contains(&hashed(field)));
        let same_caller =
            same.iter().any(|field| field.credential) && !changed.iter().any(|f| f.header == header::AUTHORIZATION);
        if changed.iter().any(|field| field.credential) && !same_caller {
            return;
        }
        for field in changed.iter().filter(|field| may_be_needless(field.header)) {
            splits.blame(self.route, field);
        }
    }

    pub fn found_nothing(&self, rule: &config::Write, template: &Template) {
        let (write, template) = (rule.path.as_str(), template.as_str());
        if self.templates_told.lock().insert((write.to_owned(), template.to_owned())) {
            tracing::warn!(write, template, "{FOUND_NOTHING}");
        }
    }

    /// Forgets the templates that a reload has corrected or removed.
    pub fn keep_templates_of(&self, rules: &[config::Write]) {
        self.templates_told.lock().retain(|(write, told)| {
            let rules = rules.iter().filter(|rule| rule.path.as_str() == write);
            rules.flat_map(config::Write::templates).any(|template| template.as_str() == told)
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
        let refusals = self.refusals().filter_map(|reason| Some((reason.name(), self.fix(reason)?)));
        notes.extend(refusals.map(|(name, fix)| format!("nothing has been stored ({name}): {fix}")));
        let splitters = self.splitting_headers().into_iter();
        notes.extend(splitters.map(|name| format!("{name} keeps changing and causes misses: {}", unsplit(&name))));
        let templates = self.templates_told.lock();
        notes.extend(templates.iter().map(|(write, template)| format!("{template} of {write}: {FOUND_NOTHING}")));
        notes
    }

    /// Why the route has stored nothing, if that is so.
    pub fn refusals(&self) -> impl Iterator<Item = Reason> {
        let told = if self.has_stored.load(Ordering::Relaxed) { 0 } else { self.reasons_told.load(Ordering::Relaxed) };
        Reason::ALL.into_iter().filter(move |reason| told & 1 << *reason as u32 != 0)
    }

    fn splitting_headers(&self) -> Vec<String> {
        let splits = self.splits.lock();
        splits.blame.iter().filter(|(_, misses)| **misses >= MISSES_TO_BLAME).map(|(name, _)| name.clone()).collect()
    }

    fn saw(&self, request: &Parts) {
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

fn unsplit(header: &str) -> &'static str {
    match header {
        "cookie" => "name the cookies that identify a caller in cache.session_cookies",
        _ => "if the answer does not depend on it, add it to the route's ignore_headers",
    }
}

impl Splits {
    fn blame(&mut self, route: &str, field: &KeyField) {
        let name = field.header.as_str();
        if self.blame.len() >= MAX_SUSPECTS && !self.blame.contains_key(name) {
            return;
        }
        let misses = self.blame.entry(name.to_owned()).or_default();
        *misses = misses.saturating_add(1);
        if *misses == MISSES_TO_BLAME {
            let fix = unsplit(name);
            tracing::warn!(route, header = name, "a header keeps changing and causes misses: {fix}");
        }
    }
}
