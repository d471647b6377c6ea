//! The routes and write rules of one configuration, and what each request is to them.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use http::Method;
use http::request::Parts;
use http_body::Body as _;
use parking_lot::RwLock;

use super::route::{Route, RunningRoutes};
use crate::cache::record::{Created, NewId};
use crate::config::{self, Config};
use crate::gate::DistrustReason;
use crate::gate::gated_route::GatedRoute;
use crate::message::body::Body;
use crate::message::method::{self, is_safe};
use crate::observe::remedy::PROPOSED_TTL_SECONDS;
use crate::patterns::path::Pattern;
use crate::routes::graphql::{GraphqlRequest, is_graphql};
use crate::routes::matching::{Match, Matchable, Matcher};
use crate::routes::overrides;
use crate::routes::request::needs_the_upstream;
use crate::upstream::DedicatedConnection;

/// The routes in force. A reload swaps all of them at once.
pub struct RouteTable {
    current: ArcSwap<Routes>,
    /// Keeps a gate from learning an id while a reload hands its ids on.
    swapping: RwLock<()>,
}

pub struct Routes {
    reads: Matcher<Arc<Route>>,
    writes: Matcher<Arc<config::WriteSettings>>,
    /// Only then does a GET have to be looked for among the writes.
    has_writing_get: bool,
    /// The usual methods of writes, and any other that a rule lists.
    pub write_methods: Vec<Method>,
    pub gated: Vec<GatedRoute>,
    /// Serves the requests that no route matches.
    pub unrouted: Arc<Route>,
    /// Stands for the routes that shadow mode suggests. It serves nothing.
    pub rehearsal: Arc<Route>,
    /// A digest of what the write rules invalidate. `None` if they name nothing.
    pub seal_of_writes: Option<u64>,
    pub has_fleet_limits: bool,
    pub access_log: bool,
    pub upstream: config::Origin,
}

pub enum RequestKind<'a> {
    Read(&'a Arc<Route>),
    /// A QUERY or POST that a route lists as a read. Its body is part of the key.
    ReadWithBody(&'a Arc<Route>),
    /// A read that only the upstream can answer.
    Bypass(&'a Arc<Route>, BypassCause),
    /// Another safe method.
    Pass(&'a Arc<Route>),
    Write(Option<&'a Arc<config::WriteSettings>>),
    /// Only its operation tells whether it is a read.
    Graphql(GraphqlMatch),
}

pub struct GraphqlMatch {
    pub route: Arc<Route>,
    /// The rule that applies if it is a write.
    pub write_rule: Option<Arc<config::WriteSettings>>,
    bypass_cause: Option<BypassCause>,
}

/// Among a request's extensions, it marks a write to a GraphQL endpoint.
#[derive(Clone)]
pub struct GraphqlWrite {
    pub route: Arc<Route>,
    pub request: Arc<GraphqlRequest>,
}

impl GraphqlMatch {
    fn new(
        request: &Parts,
        found: &Match<Arc<Route>>,
        write_rule: Option<&Arc<config::WriteSettings>>,
    ) -> GraphqlMatch {
        let bypass_cause = bypass_cause(request, found);
        GraphqlMatch { route: found.rule.clone(), write_rule: write_rule.cloned(), bypass_cause }
    }

    /// Why the query cannot be cached, if that is so.
    pub fn bypass_cause(&self, query: &GraphqlRequest) -> Option<BypassCause> {
        // A shared route's key holds no caller.
        if self.route.rules.shared && query.is_personal() {
            return Some(BypassCause::Unkeyable);
        }
        self.bypass_cause
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BypassCause {
    /// The answer depends on something that no key holds, such as a precondition or the connection's login.
    Unkeyable,
    /// The upstream may take the path for another one.
    Spelling,
    BodyTooLarge,
    NoRoomForBody,
}

impl RouteTable {
    pub fn new(config: &Config) -> RouteTable {
        let routes = Routes::new(config, &RunningRoutes::default());
        RouteTable { current: ArcSwap::from_pointee(routes), swapping: RwLock::default() }
    }

    /// Not to be held across an await; `snapshot` is for that.
    #[inline]
    pub fn load(&self) -> Guard<Arc<Routes>> {
        self.current.load()
    }

    pub fn snapshot(&self) -> Arc<Routes> {
        self.current.load_full()
    }

    /// Returns the old routes and the new.
    pub fn replace(&self, config: &Config) -> (Arc<Routes>, Arc<Routes>) {
        let _swapping = self.swapping.write();
        let old = self.snapshot();
        let new = Arc::new(Routes::new(config, &RunningRoutes::of(old.all())));
        self.current.store(new.clone());
        (old, new)
    }

    pub fn teach_gates(&self, created: &[Created]) {
        let _steady = self.swapping.read();
        let routes = self.load();
        for row in created {
            for gated in routes.gated.iter().filter(|gated| gated.name() == row.gate) {
                match row.id {
                    NewId::Deferred => gated.gate.distrust(DistrustReason::DeferredCreate),
                    NewId::Hash(id_hash) => gated.gate.learn(id_hash),
                    NewId::Unknown => gated.gate.distrust(DistrustReason::UnseenCreate),
                }
            }
        }
    }
}

impl Routes {
    fn new(config: &Config, running: &RunningRoutes) -> Routes {
        let everything = "/{*path}".parse().expect("a valid pattern");
        let stand_in = config::RouteSettings { shadow: config.shadow, ..config::RouteSettings::new(everything) };
        let reads: Vec<_> = config.routes.iter().map(|rules| Route::new(rules, &config.cache, true, running)).collect();
        let naming_rules = config.writes.iter().filter(|rule| rule.templates().next().is_some());
        let mut write_methods = vec![Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        for method in config.writes.iter().flat_map(|rule| &rule.methods) {
            if !write_methods.contains(method) {
                write_methods.push(method.clone());
            }
        }
        Routes {
            write_methods,
            gated: reads.iter().filter_map(|route| route.gate.clone()).collect(),
            reads: Matcher::new(reads),
            writes: Matcher::new(config.writes.iter().cloned().map(Arc::new).collect()),
            has_writing_get: config.writes.iter().any(|rule| method::is_among(&rule.methods, &Method::GET)),
            rehearsal: Route::new(&rehearsal_rules(&stand_in, config), &config.cache, false, running),
            unrouted: Route::new(&stand_in, &config.cache, false, running),
            seal_of_writes: naming_rules.map(|rule| rule.fingerprint().short()).reduce(u64::wrapping_add),
            has_fleet_limits: config.has_fleet_limits(),
            access_log: config.access_log,
            upstream: config.upstream.url.clone(),
        }
    }

    /// The one place where a request is matched. Its gate, limit, lock and tags all come from the result.
    pub fn classify(&self, request: &Parts, body: &Body) -> RequestKind<'_> {
        if matches!(request.method, Method::GET | Method::HEAD) {
            self.classify_get(request, body)
        } else {
            self.classify_other(request)
        }
    }

    fn classify_get(&self, request: &Parts, body: &Body) -> RequestKind<'_> {
        let (method, path) = (&request.method, request.uri.path());
        if self.has_writing_get
            && let Some(rule) = self.write_rule(path, method)
        {
            return RequestKind::Write(Some(rule));
        }
        let found = self.read_route(path, method).unwrap_or(Match { rule: &self.unrouted, is_certain: true });
        if found.rule.is_configured && is_graphql(&found.rule.rules, request) {
            return RequestKind::Graphql(GraphqlMatch::new(request, &found, self.write_rule(path, &Method::POST)));
        }
        if !body.is_end_stream() {
            return RequestKind::Bypass(found.rule, BypassCause::Unkeyable);
        }
        match bypass_cause(request, &found) {
            Some(cause) => RequestKind::Bypass(found.rule, cause),
            None => RequestKind::Read(found.rule),
        }
    }

    fn classify_other(&self, request: &Parts) -> RequestKind<'_> {
        let (method, path) = (&request.method, request.uri.path());
        let rule = self.write_rule(path, method);
        if let Some(found) = self.read_route(path, method).or_else(|| self.graphql_catch_all(request))
            && overrides::in_head(request).is_empty()
            && !rule.is_some_and(|rule| outranks(rule, found.rule, method))
        {
            if is_graphql(&found.rule.rules, request) {
                return RequestKind::Graphql(GraphqlMatch::new(request, &found, rule));
            }
            return match bypass_cause(request, &found) {
                Some(cause) => RequestKind::Bypass(found.rule, cause),
                None => RequestKind::ReadWithBody(found.rule),
            };
        }
        if rule.is_none() && is_safe(method) {
            RequestKind::Pass(self.route_of_get(path))
        } else {
            RequestKind::Write(rule)
        }
    }

    /// A catch-all takes a POST of GraphQL without listing the method.
    fn graphql_catch_all(&self, request: &Parts) -> Option<Match<'_, Arc<Route>>> {
        if request.method != Method::POST {
            return None;
        }
        self.read_route(request.uri.path(), &Method::GET).filter(|found| is_graphql(&found.rule.rules, request))
    }

    pub fn configured(&self) -> &[Arc<Route>] {
        self.reads.rules()
    }

    pub fn write_rules(&self) -> &[Arc<config::WriteSettings>] {
        self.writes.rules()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.configured().iter().chain([&self.unrouted])
    }

    pub fn route_of_get(&self, path: &str) -> &Arc<Route> {
        self.read_route(path, &Method::GET).map_or(&self.unrouted, |found| found.rule)
    }

    pub fn read_route(&self, path: &str, method: &Method) -> Option<Match<'_, Arc<Route>>> {
        self.reads.find(path, |route| method::is_among(&route.rules.methods, method))
    }

    pub fn write_rule(&self, path: &str, method: &Method) -> Option<&Arc<config::WriteSettings>> {
        let applies = |rule: &Arc<config::WriteSettings>| {
            method::is_among(&rule.methods, method) || (rule.methods.is_empty() && !is_safe(method))
        };
        self.writes.find(path, applies).map(|found| found.rule)
    }
}

/// It would store anything. Shadow mode gives it only the answers that a suggested route would store.
fn rehearsal_rules(stand_in: &config::RouteSettings, config: &Config) -> config::RouteSettings {
    let own_ttl = config.routes.iter().filter(|route| route.path.is_catch_all()).find_map(|route| route.ttl);
    let ttl = own_ttl.or(Some(Duration::from_secs(PROPOSED_TTL_SECONDS)));
    config::RouteSettings { ttl, force_ttl: true, drop_set_cookie: true, shadow: true, ..stand_in.clone() }
}

fn bypass_cause(request: &Parts, found: &Match<Arc<Route>>) -> Option<BypassCause> {
    // On a connection that has logged in, no header says who is calling.
    if needs_the_upstream(&request.headers) || request.extensions.get::<DedicatedConnection>().is_some() {
        return Some(BypassCause::Unkeyable);
    }
    (!found.is_certain).then_some(BypassCause::Spelling)
}

/// Where a write rule and a route both claim a request, it is a read only if the route is the more exact.
fn outranks(rule: &config::WriteSettings, route: &Route, method: &Method) -> bool {
    let (rule_rank, route_rank) = (rule.path.exactness(), route.rules.path.exactness());
    rule_rank > route_rank || (rule_rank == route_rank && method::is_among(&rule.methods, method))
}

impl Matchable for Arc<Route> {
    const SPARES_PROBES: bool = true;

    fn path(&self) -> &Pattern {
        &self.rules.path
    }

    fn has_guard(&self) -> bool {
        self.gate.is_some() || self.rules.limit.is_some()
    }
}

impl Matchable for Arc<config::WriteSettings> {
    const SPARES_PROBES: bool = false;

    fn path(&self) -> &Pattern {
        &self.path
    }

    fn has_guard(&self) -> bool {
        !self.lock.is_empty() || self.limit.is_some()
    }
}
