//! A route at run time: its settings, and the state that each part keeps for it.

use std::collections::HashMap;
use std::hash::BuildHasher as _;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{Method, Response, Uri};

use crate::admission::permit::RouteLoad;
use crate::admission::rate_limit::RateLimit;
use crate::auth::claim::{Claim, ClaimState};
use crate::cache::key::{Audience, KeyRules};
use crate::config;
use crate::config::dependency::Dependency;
use crate::database::Database;
use crate::gate::Gate;
use crate::gate::gated_route::GatedRoute;
use crate::gate::screen::{Suspect, screen};
use crate::message::body::Body;
use crate::observe::advice::Advice;
use crate::observe::counters::{NO_ROUTE, RouteCounters};
use crate::observe::graphql::GraphqlAdvice;
use crate::routes::graphql::GraphqlEndpoint;

pub struct Route {
    pub rules: config::RouteSettings,
    pub key_rules: KeyRules,
    /// Its `shared_by`.
    pub claim: Option<Arc<Claim>>,
    pub gate: Option<GatedRoute>,
    pub load: RouteLoad,
    pub counters: &'static RouteCounters,
    pub advice: Advice,
    pub graphql: GraphqlEndpoint,
    pub graphql_advice: GraphqlAdvice,
    /// False for the stand-in that serves requests without a route.
    pub is_configured: bool,
}

/// The routes that a reload replaces, by path. At the start there are none.
#[derive(Default)]
pub struct RunningRoutes<'a>(HashMap<&'a str, Vec<&'a Arc<Route>>>);

impl Route {
    /// Keeps all that it can of the running routes.
    pub fn new(
        rules: &config::RouteSettings,
        cache: &config::CacheSettings,
        is_configured: bool,
        running: &RunningRoutes,
    ) -> Arc<Route> {
        let key_rules = KeyRules::new(rules, cache);
        let is_unchanged = |old: &&Arc<Route>| {
            old.rules == *rules && old.key_rules.tag() == key_rules.tag() && old.is_configured == is_configured
        };
        // A reload gives a refuted `shared_by` another try.
        let is_refuted = |old: &Route| old.claim.as_ref().is_some_and(|claim| claim.state() == ClaimState::Refuted);
        if let Some(unchanged) = running.at(rules).find(is_unchanged).filter(|old| !is_refuted(old)) {
            return unchanged.clone();
        }
        let counters = RouteCounters::of(if is_configured { rules.path.as_str() } else { NO_ROUTE });
        Arc::new(Route {
            rules: rules.clone(),
            advice: Advice::new(counters, rules, &key_rules, is_configured),
            key_rules,
            claim: Claim::new(rules, cache, counters.route),
            gate: running.gate_for(rules).and_then(|gate| GatedRoute::new(rules, gate)),
            load: RouteLoad::new(counters.route, is_configured),
            counters,
            graphql: GraphqlEndpoint::of(rules),
            graphql_advice: GraphqlAdvice::new(counters.route),
            is_configured,
        })
    }

    pub fn label(&self) -> &'static str {
        self.counters.route
    }

    #[inline]
    pub fn key_rules_for(&self, audience: Audience) -> &KeyRules {
        match (&self.claim, audience) {
            (Some(claim), Audience::Group(_)) => &claim.check.key_rules,
            _ => &self.key_rules,
        }
    }

    /// What a request's entry depends on in the database. `None` stands for every table.
    pub fn depends_on(&self, request: &Parts) -> Option<&[Dependency]> {
        let query = request.uri.query().unwrap_or_default();
        // A body may hold parameters too, and some servers split a query at `;`.
        if self.rules.narrow.is_empty() || !matches!(request.method, Method::GET | Method::HEAD) || query.contains(';')
        {
            return self.rules.depends_on.as_deref();
        }
        let query = self.key_rules.omissions.kept_query(query);
        let pairs = form_urlencoded::parse(query.as_bytes()).into_owned();
        let given: Vec<_> = pairs.map(|(name, value)| (name, Some(value))).collect();
        match self.rules.narrow.iter().find(|narrowing| narrowing.applies_to(&given)) {
            Some(narrowing) => Some(&narrowing.depends_on),
            None => self.rules.depends_on.as_deref(),
        }
    }

    /// What the gate, if there is one, makes of a request. An error is the gate's own reply.
    pub fn screen(&self, request: &Parts) -> Result<Option<Box<Suspect>>, Box<Response<Body>>> {
        self.gate.as_ref().map_or(Ok(None), |gated| screen(gated, request))
    }

    /// All the advice that holds for it now.
    pub fn notes(&self, database: Option<&Database>) -> Vec<String> {
        let mut notes = self.advice.notes();
        notes.extend(self.graphql_advice.notes());
        notes.extend(self.claim.as_ref().and_then(|claim| claim.advice()));
        if let Some(database) = database.filter(|_| self.is_configured && self.rules.ttl != Some(Duration::ZERO)) {
            notes.extend(database.advice("this route", self.rules.named_dependencies().as_deref()));
        }
        notes
    }

    pub fn limit(&self) -> Option<RateLimit<'_>> {
        let config::RouteSettings { limit, path, methods, .. } = &self.rules;
        Some(RateLimit { settings: limit.as_ref()?, path, methods })
    }

    /// What the breaker tells requests apart by: the same for every caller.
    pub fn url_hash(&self, uri: &Uri, body: &[u8]) -> u64 {
        let hash = |query: &str| foldhash::quality::FixedState::default().hash_one((uri.path(), query, body));
        match uri.query() {
            Some(query) if !self.rules.ignore_query.is_empty() => hash(&self.key_rules.omissions.kept_query(query)),
            query => hash(query.unwrap_or_default()),
        }
    }
}

impl<'a> RunningRoutes<'a> {
    pub fn of(routes: impl Iterator<Item = &'a Arc<Route>>) -> RunningRoutes<'a> {
        let mut running = RunningRoutes::default();
        for route in routes {
            running.0.entry(route.rules.path.as_str()).or_default().push(route);
        }
        running
    }

    fn at(&self, rules: &config::RouteSettings) -> impl Iterator<Item = &'a Arc<Route>> {
        self.0.get(rules.path.as_str()).into_iter().flatten().copied()
    }

    /// The running gate if its settings are the same. A new gate takes over the ids that the old ones have learned.
    fn gate_for(&self, rules: &config::RouteSettings) -> Option<Arc<Gate>> {
        let has_same_gate = |old: &&Arc<Route>| {
            let old = &old.rules;
            old.gate == rules.gate && old.error_when == rules.error_when && old.methods == rules.methods
        };
        if let Some(old) = self.at(rules).find(has_same_gate) {
            return old.gate.as_ref().map(|gated| gated.gate.clone());
        }
        let gate = Gate::new(rules)?;
        for old in self.0.values().flatten().filter(|old| old.rules.path.overlaps(&rules.path)) {
            if let Some(gated) = &old.gate {
                gate.inherit(&gated.gate);
            }
        }
        Some(gate)
    }
}
