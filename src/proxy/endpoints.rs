//! The endpoints that no route names, each with the route that serves it now and what its answers have shown.

use std::sync::Arc;

use super::route::Route;
use super::routes::Routes;
use crate::observe::evidence::EndpointFindings;
use crate::observe::shapes::{self, OTHER_PATHS, ShapeGroup};
use crate::observe::suggest::{self, Candidate, Suggestion, differs_mostly};

pub struct UnnamedEndpoint {
    pub shapes: ShapeGroup,
    pub route: Arc<Route>,
    pub findings: EndpointFindings,
}

/// Those that have been given a route of their own since are left out.
pub fn unnamed_endpoints(routes: &Routes) -> Vec<UnnamedEndpoint> {
    let endpoint = |shapes: ShapeGroup| {
        let route = routes.route_of_get(if shapes.pattern == OTHER_PATHS { "/{id}" } else { &shapes.pattern }).clone();
        route.counters.has_shapes.then(|| UnnamedEndpoint {
            findings: route.advice.findings_of(&shapes),
            shapes,
            route,
        })
    };
    shapes::groups().into_iter().filter_map(endpoint).collect()
}

pub fn suggestions(endpoints: &[UnnamedEndpoint]) -> Vec<Suggestion> {
    let is_open = |endpoint: &&UnnamedEndpoint| endpoint.route.rules.shadow && endpoint.route.rules.path.is_catch_all();
    let candidates: Vec<_> = endpoints.iter().filter(is_open).map(UnnamedEndpoint::as_candidate).collect();
    suggest::suggestions(&candidates)
}

impl UnnamedEndpoint {
    pub fn notes(&self) -> Vec<String> {
        if differs_mostly(&self.shapes.counts) {
            return vec!["most of its answers differ from the one before: do not cache this".to_owned()];
        }
        self.route.advice.refusal_notes(&self.shapes.pattern, &self.findings)
    }

    fn as_candidate(&self) -> Candidate<'_> {
        let ShapeGroup { pattern, counts, .. } = &self.shapes;
        Candidate { pattern, counts, findings: &self.findings, rules: &self.route.rules }
    }
}
