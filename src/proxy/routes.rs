//! The routes and write rules of one configuration, and what each request is to them.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use http::Method;
use http::request::Parts;
use http_body::Body as _;

use super::reload::Previous;
use super::report::advice::Advice;
use super::write::gated::Gated;
use crate::config::{self, Config};
use crate::coordination::slots::Lanes;
use crate::gate::{Doubt, Gate};
use crate::metrics::tally::Tally;
use crate::model::body::Body;
use crate::model::fold::is_plainly_folded;
use crate::model::method::{self, is_safe};
use crate::model::record::Created;
use crate::policy::breaker::Breaker;
use crate::policy::cors::Grants;
use crate::routing::key::Keying;
use crate::routing::request::{climbs, is_probe, needs_the_upstream, overriding_method, splits};
use crate::routing::tree::{Tree, segments};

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
    reads: Tree<Arc<Route>>,
    folded_reads: Tree<Arc<Route>>,
    folded_writes: Tree<Arc<config::Write>>,
    /// The paths of shared routes that a stricter route makes an exception to.
    excepted: HashSet<String>,
    has_only_folded_paths: bool,
    /// Only then does a GET have to be folded and looked for among the writes.
    has_writing_get: bool,
    gated: Vec<Gated>,
    /// Some route has a rate limit.
    pub has_limits: bool,
    pub has_fleet_limits: bool,
    pub has_tags: bool,
    pub access_log: bool,
    pub configured: Vec<Arc<Route>>,
    pub unrouted: Arc<Route>,
    pub upstream: config::Origin,
    pub grants: Grants,
}

pub enum Kind<'a> {
    Read(&'a Arc<Route>),
    ReadWithBody(&'a Arc<Route>),
    Write(Option<&'a Arc<config::Write>>),
    /// A read that only the upstream can answer.
    Bypass(&'a Arc<Route>),
    /// Another safe method.
    Pass(&'a Arc<Route>),
}

impl Route {
    fn new(rules: config::Route, config: &Config, previous: &Previous, configured: bool) -> Arc<Route> {
        let keying = Keying::new(&rules, &config.cache).among(&rules, &config.routes);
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

impl Routes {
    pub fn new(config: &Config, previous: &Previous) -> Routes {
        let everything = "/{*path}".parse().expect("a valid pattern");
        let stand_in = config::Route { shadow: config.shadow, ..config::Route::new(everything) };
        let unrouted = Route::new(stand_in, config, previous, false);
        let mut routes = Routes {
            reads: Tree::default(),
            folded_reads: Tree::default(),
            folded_writes: Tree::default(),
            excepted: excepted(&config.routes),
            has_only_folded_paths: config.routes.iter().all(|route| route.path.is_folded()),
            has_writing_get: config.writes.iter().any(|rule| method::is_among(&rule.methods, &Method::GET)),
            gated: Vec::new(),
            has_fleet_limits: config.has_fleet_limits(),
            has_limits: config.routes.iter().any(|route| route.limit.is_some()),
            has_tags: config.routes.iter().any(|route| !route.tags.is_empty()),
            access_log: config.access_log,
            configured: Vec::new(),
            unrouted,
            upstream: config.upstream.url.clone(),
            grants: Grants::default(),
        };
        for rules in &config.routes {
            let route = Route::new(rules.clone(), config, previous, true);
            routes.gated.extend(Gated::of(&route));
            routes.folded_reads.insert(&rules.path.folded(), route.clone());
            routes.configured.push(route.clone());
            routes.reads.insert(&rules.path, route);
        }
        for rule in &config.writes {
            routes.folded_writes.insert(&rule.path.folded(), Arc::new(rule.clone()));
        }
        routes
    }

    pub fn classify(&self, request: &Parts, body: &Body) -> Kind<'_> {
        let (method, path) = (&request.method, request.uri.path());
        if matches!(*method, Method::GET | Method::HEAD) {
            if let Some(rule) = self.has_writing_get.then(|| self.write_rule(path, method)).flatten() {
                return Kind::Write(Some(rule));
            }
            let route = self.route_of_get(path);
            let is_cacheable = body.is_end_stream() && self.may_cache(route, request);
            return if is_cacheable { Kind::Read(route) } else { Kind::Bypass(route) };
        }
        let overriding = overriding_method(request);
        let rule = overriding.iter().chain([method]).find_map(|method| self.write_rule(path, method));
        match self.read_route(path, method) {
            Some(route) if overriding.is_none() && !rule.is_some_and(|rule| outranks(rule, route, method)) => {
                if self.may_cache(route, request) { Kind::ReadWithBody(route) } else { Kind::Bypass(route) }
            }
            _ if rule.is_none() && is_safe(method) => Kind::Pass(self.route_of_get(path)),
            _ => Kind::Write(rule),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.configured.iter().chain([&self.unrouted])
    }

    pub fn route_of_get(&self, path: &str) -> &Arc<Route> {
        self.read_route(path, &Method::GET).unwrap_or(&self.unrouted)
    }

    fn read_route(&self, path: &str, method: &Method) -> Option<&Arc<Route>> {
        let route = self.reads.find(segments(path), &|route| route.takes(method))?;
        let spared = route.rules.path.is_catch_all() && is_probe(path);
        (!spared && !climbs(path)).then_some(route)
    }

    fn may_cache(&self, route: &Route, request: &Parts) -> bool {
        !needs_the_upstream(&request.headers) && !self.may_be_excepted(route, request)
    }

    /// `/users/ME` is `/users/me` to some upstreams and a row of `/users/{id}` to others, so neither's rules are safe.
    fn may_be_excepted(&self, route: &Route, request: &Parts) -> bool {
        let path = request.uri.path();
        let respelled = || splits(path).filter_map(|folded| self.folded_route(&folded, &request.method));
        self.excepted.contains(route.rules.path.as_str())
            && !(self.has_only_folded_paths && is_plainly_folded(path.as_bytes()))
            && respelled().any(|other| is_exception(&other.rules, &route.rules))
    }

    /// The route of any spelling of a folded path.
    pub fn folded_route(&self, path: &[String], method: &Method) -> Option<&Arc<Route>> {
        self.folded_reads.find(path.iter().map(String::as_str), &|route| route.takes(method))
    }

    /// The route whose limit a read counts against. Another spelling of the path is no way round it.
    pub fn limiting_route(&self, request: &Parts) -> Option<&Arc<Route>> {
        let (method, path) = (&request.method, request.uri.path());
        let respelled = splits(path).filter_map(|folded| {
            let is_spared = |route: &Route| route.rules.path.is_catch_all() && is_probe(&folded.join("/"));
            self.folded_route(&folded, method).filter(|route| !is_spared(route))
        });
        let routes = self.read_route(path, method).into_iter().chain(respelled);
        routes.filter(|route| route.rules.limit.is_some()).max_by_key(|route| route.rules.path.exactness())
    }

    fn write_rule(&self, path: &str, method: &Method) -> Option<&Arc<config::Write>> {
        let applies = |rule: &Arc<config::Write>| {
            method::is_among(&rule.methods, method) || (rule.methods.is_empty() && !is_safe(method))
        };
        let find = |path: Vec<String>| self.folded_writes.find(path.iter().map(String::as_str), &applies);
        splits(path).filter_map(find).max_by_key(|rule| rule.path.exactness())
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

fn excepted(routes: &[config::Route]) -> HashSet<String> {
    let has_exception = |route: &&config::Route| {
        routes.iter().any(|other| is_exception(other, route) && other.path.overlaps(&route.path))
    };
    routes
        .iter()
        .filter(|route| route.shared)
        .filter(has_exception)
        .map(|route| route.path.as_str().to_owned())
        .collect()
}

/// Whether `narrow` is more exact than `wide`, and keeps apart callers that `wide` would give one answer.
fn is_exception(narrow: &config::Route, wide: &config::Route) -> bool {
    let is_stricter = !narrow.shared
        || narrow.ttl == Some(Duration::ZERO)
        || narrow.vary.iter().any(|name| !wide.vary.contains(name));
    wide.shared && is_stricter && narrow.path.exactness() > wide.path.exactness()
}

/// Where a write rule and a route both claim a request, it is a read only if the route is the more exact.
fn outranks(rule: &config::Write, route: &Route, method: &Method) -> bool {
    let (rule_rank, route_rank) = (rule.path.exactness(), route.rules.path.exactness());
    rule_rank > route_rank || (rule_rank == route_rank && method::is_among(&rule.methods, method))
}
