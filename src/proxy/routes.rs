//! The routes and write rules of one configuration, and what each request is to them.

use std::sync::Arc;

use http::Method;
use http::request::Parts;
use http_body::Body as _;

use super::reload::Previous;
use crate::admission::breaker::Breaker;
use crate::admission::slots::Lanes;
use crate::base::digest::Key;
use crate::cache::key::Keying;
use crate::cache::record::Created;
use crate::config::{self, Config};
use crate::gate::gated_route::Gated;
use crate::gate::{Doubt, Gate};
use crate::message::body::Body;
use crate::message::cors::Grants;
use crate::message::method::{self, is_safe};
use crate::observe::advice::Advice;
use crate::observe::counters::Tally;
use crate::patterns::path::Pattern;
use crate::routes::matching::{Match, Matcher, Rule};
use crate::routes::request::{needs_the_upstream, overriding_method};
use crate::upstream::DedicatedConnection;

pub struct Route {
    pub rules: config::Route,
    pub keying: Keying,
    pub gate: Option<Arc<Gate>>,
    pub advice: Advice,
    pub tally: &'static Tally,
    pub lanes: Lanes,
    pub breaker: Breaker,
    /// False for the stand-in that serves requests without a route.
    pub configured: bool,
}

pub struct Routes {
    reads: Matcher<Arc<Route>>,
    writes: Matcher<Arc<config::Write>>,
    /// Only then does a GET have to be looked for among the writes.
    has_writing_get: bool,
    gated: Vec<Gated>,
    /// A digest of what the write rules invalidate. `None` if they name nothing.
    pub seal_of_writes: Option<u64>,
    pub has_fleet_limits: bool,
    pub access_log: bool,
    pub unrouted: Arc<Route>,
    pub upstream: config::Origin,
    pub grants: Grants,
}

pub enum Kind<'a> {
    Read(&'a Arc<Route>),
    ReadWithBody(&'a Arc<Route>),
    Write(Option<&'a Arc<config::Write>>),
    Bypass(Uncached<'a>),
    /// Another safe method.
    Pass(&'a Arc<Route>),
}

/// A read that only the upstream can answer.
pub struct Uncached<'a> {
    pub route: &'a Arc<Route>,
    /// It would be a fill but for the spelling of its path, so the cap on fills applies.
    pub is_respelled: bool,
}

impl Route {
    fn new(rules: config::Route, config: &Config, previous: &Previous, configured: bool) -> Arc<Route> {
        let keying = Keying::new(&rules, &config.cache);
        if let Some(unchanged) = previous.route(&rules, &keying, configured) {
            return unchanged;
        }
        Arc::new(Route {
            keying,
            gate: previous.gate(&rules),
            advice: Advice::default(),
            tally: Tally::of(if configured { rules.path.as_str() } else { "(no route)" }),
            lanes: Lanes::default(),
            breaker: Breaker::default(),
            rules,
            configured,
        })
    }

    pub fn label(&self) -> &'static str {
        self.tally.route
    }

    fn takes(&self, method: &Method) -> bool {
        method::is_among(&self.rules.methods, method)
    }
}

impl Rule for Arc<Route> {
    fn path(&self) -> &Pattern {
        &self.rules.path
    }

    fn has_guard(&self) -> bool {
        self.gate.is_some() || self.rules.limit.is_some()
    }

    fn spares_probes(&self) -> bool {
        true
    }
}

impl Rule for Arc<config::Write> {
    fn path(&self) -> &Pattern {
        &self.path
    }

    fn has_guard(&self) -> bool {
        !self.lock.is_empty() || self.limit.is_some()
    }

    fn spares_probes(&self) -> bool {
        false
    }
}

impl Routes {
    pub fn new(config: &Config, previous: &Previous) -> Routes {
        let everything = "/{*path}".parse().expect("a valid pattern");
        let stand_in = config::Route { shadow: config.shadow, ..config::Route::new(everything) };
        let reads: Vec<_> =
            config.routes.iter().map(|rules| Route::new(rules.clone(), config, previous, true)).collect();
        Routes {
            gated: reads.iter().filter_map(|route| Gated::of(route)).collect(),
            reads: Matcher::new(reads),
            writes: Matcher::new(config.writes.iter().cloned().map(Arc::new).collect()),
            has_writing_get: config.writes.iter().any(|rule| method::is_among(&rule.methods, &Method::GET)),
            seal_of_writes: seal_of(&config.writes),
            has_fleet_limits: config.has_fleet_limits(),
            access_log: config.access_log,
            unrouted: Route::new(stand_in, config, previous, false),
            upstream: config.upstream.url.clone(),
            grants: Grants::default(),
        }
    }

    /// The one place where a request is matched. Its gate, limit, lock and tags all come from the result.
    pub fn classify(&self, request: &Parts, body: &Body) -> Kind<'_> {
        let (method, path) = (&request.method, request.uri.path());
        if matches!(*method, Method::GET | Method::HEAD) {
            if let Some(rule) = self.has_writing_get.then(|| self.write_rule(path, method)).flatten() {
                return Kind::Write(Some(rule));
            }
            let found = self.read_route(path, method).unwrap_or(Match { rule: &self.unrouted, is_certain: true });
            return if body.is_end_stream() {
                kind_of_read(found, request, Kind::Read)
            } else {
                Kind::Bypass(Uncached { route: found.rule, is_respelled: false })
            };
        }
        let overriding = overriding_method(request);
        let rule = overriding.iter().chain([method]).find_map(|method| self.write_rule(path, method));
        match self.read_route(path, method) {
            Some(found) if overriding.is_none() && !rule.is_some_and(|rule| outranks(rule, found.rule, method)) => {
                kind_of_read(found, request, Kind::ReadWithBody)
            }
            _ if rule.is_none() && is_safe(method) => Kind::Pass(self.route_of_get(path)),
            _ => Kind::Write(rule),
        }
    }

    pub fn configured(&self) -> &[Arc<Route>] {
        self.reads.rules()
    }

    pub fn write_rules(&self) -> &[Arc<config::Write>] {
        self.writes.rules()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.configured().iter().chain([&self.unrouted])
    }

    pub fn route_of_get(&self, path: &str) -> &Arc<Route> {
        self.read_route(path, &Method::GET).map_or(&self.unrouted, |found| found.rule)
    }

    fn read_route(&self, path: &str, method: &Method) -> Option<Match<'_, Arc<Route>>> {
        self.reads.find(path, |route| route.takes(method))
    }

    fn write_rule(&self, path: &str, method: &Method) -> Option<&Arc<config::Write>> {
        let applies = |rule: &Arc<config::Write>| {
            method::is_among(&rule.methods, method) || (rule.methods.is_empty() && !is_safe(method))
        };
        self.writes.find(path, applies).map(|found| found.rule)
    }

    pub fn gated(&self) -> &[Gated] {
        &self.gated
    }

    pub fn teach_gates(&self, created: &[Created]) {
        for row in created {
            for gated in self.gated.iter().filter(|gated| gated.name() == row.gate) {
                match row.print {
                    Some(print) => gated.gate.learn(print),
                    None => gated.gate.doubt(Doubt::UnseenCreate),
                }
            }
        }
    }
}

/// A digest of what a rule invalidates, and of when it does.
pub fn fingerprint_of(rule: &config::Write) -> Key {
    Key::of(format!("{:?}", (&rule.path, &rule.methods, &rule.invalidates, &rule.creates, &rule.rejected_when)))
}

fn seal_of(rules: &[config::Write]) -> Option<u64> {
    let naming = rules.iter().filter(|rule| rule.templates().next().is_some());
    naming.map(|rule| fingerprint_of(rule).short()).reduce(u64::wrapping_add)
}

fn kind_of_read<'a>(found: Match<'a, Arc<Route>>, request: &Parts, cached: fn(&'a Arc<Route>) -> Kind<'a>) -> Kind<'a> {
    // On a connection that has logged in, no header says who is calling.
    if needs_the_upstream(&request.headers) || request.extensions.get::<DedicatedConnection>().is_some() {
        Kind::Bypass(Uncached { route: found.rule, is_respelled: false })
    } else if found.is_certain {
        cached(found.rule)
    } else {
        Kind::Bypass(Uncached { route: found.rule, is_respelled: true })
    }
}

/// Where a write rule and a route both claim a request, it is a read only if the route is the more exact.
fn outranks(rule: &config::Write, route: &Route, method: &Method) -> bool {
    let (rule_rank, route_rank) = (rule.path.exactness(), route.rules.path.exactness());
    rule_rank > route_rank || (rule_rank == route_rank && method::is_among(&rule.methods, method))
}
