//! Turns what shadow mode has seen of each shape of path into a `[[route]]`.

use std::cmp::Reverse;
use std::fmt::Write as _;

use serde::Serialize;

use super::counters::{Counts, hit_ratio};
use super::evidence::EndpointFindings;
use super::remedy::ttl_setting;
use super::shapes::names_an_endpoint;
use super::signs::{Signs, is_login_path};
use crate::config;
use crate::patterns::path::Pattern;

const MIN_REQUESTS: u64 = 3;
/// How often two logged-in callers must have got the same answer before `shared_by` is worth a try.
const MIN_ALIKE: u32 = 3;
const LISTED: usize = 50;

/// A shape of path that a catch-all serves, or no route.
pub struct Candidate<'a> {
    pub pattern: &'a str,
    pub counts: &'a Counts<u64>,
    pub findings: &'a EndpointFindings,
    /// Those of the route that serves it now.
    pub rules: &'a config::RouteSettings,
}

#[derive(Serialize)]
pub struct Suggestion {
    pub path: String,
    pub requests: u64,
    pub hit_ratio: f64,
    pub toml: String,
    #[serde(skip)]
    pub kind: SuggestionKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SuggestionKind {
    NeverCached,
    PerCaller,
    /// Logged-in callers often got the same answer.
    WorthSharing,
}

/// The routes that would save the most calls, and then those that keep them away from what must not be cached.
pub fn suggestions(candidates: &[Candidate]) -> Vec<Suggestion> {
    let candidates = candidates.iter().filter(|candidate| names_an_endpoint(candidate.pattern));
    let mut routes: Vec<Suggestion> = candidates.clone().filter_map(Candidate::route).collect();
    routes.sort_by_key(|route| Reverse(((route.hit_ratio * route.requests as f64).round() as u64, route.requests)));
    routes.truncate(LISTED);

    let patterns: Vec<Pattern> = routes.iter().filter_map(|route| route.path.parse().ok()).collect();
    let would_be_cached = |candidate: &&Candidate| {
        let is_covered = |own: Pattern| patterns.iter().any(|pattern| pattern.overlaps(&own));
        candidate.rules.ttl.is_some() || candidate.pattern.parse().is_ok_and(is_covered)
    };
    routes.extend(candidates.filter(would_be_cached).filter_map(Candidate::exception).take(LISTED));
    routes
}

/// Whether nine in ten of the compared copies differed. Fewer may be no more than changes that seawall was not told of.
pub fn differs_mostly(counts: &Counts<u64>) -> bool {
    let differed: u64 = counts.differed.iter().sum();
    differed >= 2 && differed * 10 >= counts.compared.iter().sum::<u64>() * 9
}

impl Candidate<'_> {
    fn route(&self) -> Option<Suggestion> {
        if self.pattern.to_ascii_lowercase().ends_with("/graphql") { self.graphql_route() } else { self.plain_route() }
    }

    /// Without a route its queries are taken for writes, so there is nothing to predict from.
    fn graphql_route(&self) -> Option<Suggestion> {
        let (path, requests) = (self.pattern, self.counts.total());
        let ttl = ttl_setting(self.rules.ttl.map(|it| it.as_secs_f64()));
        let toml = format!(
            "# {requests} requests. Run this route with shadow = true for a prediction.\n\
             [[route]]\npath = \"{path}\"\ngraphql = true\n{ttl}\n"
        );
        let kind = SuggestionKind::PerCaller;
        (requests >= MIN_REQUESTS).then(|| Suggestion { path: path.to_owned(), requests, hit_ratio: 0.0, toml, kind })
    }

    fn plain_route(&self) -> Option<Suggestion> {
        let (signs, hit_ratio) = (self.findings.signs, hit_ratio(&self.counts.shadow)?);
        let requests: u64 = self.counts.shadow.iter().sum();
        if requests < MIN_REQUESTS || !signs.has(Signs::TRIED) || self.why_to_leave().is_some() {
            return None;
        }
        let [compared, differed] = [self.counts.compared, self.counts.differed].map(|it| it.iter().sum::<u64>());
        // The upstream is overridden only where its answers were seen to stand.
        let may_override = !signs.is_delicate() && compared > 0 && differed == 0;
        if signs.needs_override() && !signs.is_delicate() && !may_override {
            return None;
        }
        let (path, percent) = (self.pattern, (hit_ratio * 100.0).floor());
        let mut toml = format!("# {percent}% of {requests} requests would be hits; ");
        _ = writeln!(toml, "{differed} of {compared} copies differed from the real answer.");
        _ = writeln!(toml, "[[route]]\npath = \"{path}\"\n{}", ttl_setting(self.rules.ttl.map(|it| it.as_secs_f64())));
        if differed > 0 {
            toml.push_str("shadow = true  # not cached yet, since it would have given wrong answers\n");
        }
        if self.rules.force_ttl || (may_override && signs.has(Signs::FORBIDS)) {
            toml.push_str("force_ttl = true  # overrides the upstream's Cache-Control\n");
        }
        if self.rules.drop_set_cookie || (may_override && signs.has(Signs::COOKIE)) {
            toml.push_str("drop_set_cookie = true  # a hit sets no cookie\n");
        }
        let (alike, pairs) = (self.findings.alike, self.findings.alike.saturating_add(self.findings.unlike));
        let mut kind = SuggestionKind::PerCaller;
        if alike >= MIN_ALIKE && alike >= pairs / 4 {
            kind = SuggestionKind::WorthSharing;
            _ = writeln!(toml, "# {alike} of {pairs} pairs of logged-in callers got the same answer.");
            toml.push_str("# The pairs are of any two roles, so a low share is no reason against sharing.\n");
            toml.push_str("# With [auth], and if the role alone decides what a caller gets:\n");
            toml.push_str("#shared_by = \"{auth:$.role}\"\n");
        }
        Some(Suggestion { path: path.to_owned(), requests, hit_ratio, toml, kind })
    }

    fn exception(&self) -> Option<Suggestion> {
        let (path, why) = (self.pattern, self.why_to_leave()?);
        let toml = format!("# Never cached: {why}.\n[[route]]\npath = \"{path}\"\nttl = \"0s\"\n");
        let kind = SuggestionKind::NeverCached;
        Some(Suggestion { path: path.to_owned(), requests: self.counts.total(), hit_ratio: 0.0, toml, kind })
    }

    fn why_to_leave(&self) -> Option<&'static str> {
        let signs = self.findings.signs;
        if signs.is_only_forms() || (signs.has(Signs::CSRF) && self.rules.force_ttl) {
            Some("it hands out a CSRF token")
        } else if is_login_path(self.pattern) {
            Some("it looks like part of a login")
        } else if signs.has(Signs::SESSION) && !signs.has(Signs::TRIED) {
            Some("it begins a session")
        } else if differs_mostly(self.counts) {
            Some("most of its answers differed from the one before")
        } else {
            None
        }
    }
}
