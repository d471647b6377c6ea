//! What a write invalidates. docs/writes.md gives the rules.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use smallvec::{SmallVec, smallvec};

use super::reach::{Beneath, WriteOutcome, WriteTarget, looks_like_id, may_end_in_slug};
use crate::admission::rate_limit::RateLimit;
use crate::cache::record::Record;
use crate::cache::tag::{PathNode, Tag, steps};
use crate::cache::tagging::{CACHE_GROUP_INVALIDATION, any_value_of, groups, invalidated_by, node_at};
use crate::config::{self, DEFAULT_SETTLE, Origin};
use crate::gate::creates::{Creation, Declared};
use crate::gate::gated_route::{gates_with_id_in, ids_in, may_hold_ids};
use crate::json::{Document, JsonRule, Step, Wanted};
use crate::message::body::Body;
use crate::message::fields::members;
use crate::message::method::is_safe;
use crate::message::target::resolve;
use crate::patterns::fold::{fold_path, without_action, without_extension};
use crate::patterns::path::{Parameters, Pattern, Segment};
use crate::patterns::template::{Scope, Template};
use crate::proxy::routes::{GraphqlWrite, RequestKind, Routes};
use crate::routes::overrides;

const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
/// An app that has not answered may still commit.
const UNKNOWN_SETTLE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct WriteEffects {
    routes: Arc<Routes>,
    /// The method as sent, then each that the write asks to be taken for. The rules of all of them apply.
    methods: SmallVec<[RuledMethod; 1]>,
    uri: Uri,
    headers: HeaderMap,
    folded: Vec<String>,
    pub request: Option<Document>,
    pub graphql: Option<GraphqlWrite>,
}

#[derive(Clone)]
struct RuledMethod {
    method: Method,
    rule: Option<Arc<config::WriteSettings>>,
}

/// What the rules' templates and the gates find in a write and its response.
pub struct Findings {
    pub is_rejected: bool,
    /// For each of the write's methods.
    of_rules: SmallVec<[RuleFindings; 1]>,
    ids: Vec<String>,
    /// The gates for which the response gives the id of the row that was written.
    stated_for: Vec<String>,
}

#[derive(Default)]
struct RuleFindings {
    /// For each of `invalidates`; `None` where it found nothing.
    invalidates: Vec<Option<Vec<Tag>>>,
    creates: Option<Vec<String>>,
}

impl WriteEffects {
    /// `rule` is that of the method as sent.
    pub fn new(routes: Arc<Routes>, rule: Option<Arc<config::WriteSettings>>, head: &Parts) -> WriteEffects {
        let methods = smallvec![RuledMethod { method: head.method.clone(), rule }];
        let (uri, headers, folded) = (head.uri.clone(), head.headers.clone(), fold_path(head.uri.path()));
        let graphql = head.extensions.get().cloned();
        let mut effects = WriteEffects { routes, methods, uri, headers, folded, request: None, graphql };
        for method in overrides::in_head(head) {
            effects.add_method(method);
        }
        effects
    }

    /// The upstream may take the write for this method too.
    pub fn add_method(&mut self, method: Method) {
        // No rule tells the other unsafe methods apart.
        let method =
            if is_safe(&method) || self.routes.write_methods.contains(&method) { method } else { Method::PATCH };
        if self.methods.iter().any(|known| known.method == method) {
            return;
        }
        let rule = self.routes.write_rule(self.uri.path(), &method).cloned();
        if rule.is_some() || !is_safe(&method) {
            self.methods.push(RuledMethod { method, rule });
        }
    }

    /// The methods that would bring another rule to bear.
    pub fn methods_with_other_rules(&self) -> Vec<Method> {
        let is_other = |rule| !self.rules().any(|own| Arc::ptr_eq(own, rule));
        let has_other_rule = |method: &&Method| self.routes.write_rule(self.uri.path(), method).is_some_and(is_other);
        self.routes.write_methods.iter().filter(has_other_rule).cloned().collect()
    }

    /// The same write under the routes now in force, if a reload has replaced its own.
    pub fn after_reload(&self, routes: Arc<Routes>) -> Option<WriteEffects> {
        if Arc::ptr_eq(&routes, &self.routes) {
            return None;
        }
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.method, head.uri, head.headers) =
            (self.methods[0].method.clone(), self.uri.clone(), self.headers.clone());
        let rule = match routes.classify(&head, &Body::empty()) {
            RequestKind::Write(rule) => rule.cloned(),
            RequestKind::Graphql(found) => found.write_rule,
            _ => return None,
        };
        let mut again = WriteEffects { graphql: self.graphql.clone(), ..WriteEffects::new(routes, rule, &head) };
        for known in &self.methods[1..] {
            again.add_method(known.method.clone());
        }
        // Only what the earlier rule wanted has been kept of the request, and a part could pass for all.
        let request = self.request.clone().filter(|_| again.wanted_of_request() == self.wanted_of_request());
        Some(WriteEffects { request, ..again })
    }

    /// `None`: the write was refused, and invalidates nothing.
    pub fn outcome(&self, status: StatusCode) -> Option<WriteOutcome> {
        // A GraphQL write is judged by its body before it gets here, and this one ran in spite of its status.
        if self.graphql.is_some() && status.is_client_error() {
            return Some(WriteOutcome::Done { is_created: false });
        }
        WriteOutcome::of(status)
    }

    /// Each comes once, though it may be the rule of several methods.
    pub fn rules(&self) -> impl Iterator<Item = &Arc<config::WriteSettings>> {
        let rules = || self.methods.iter().filter_map(|known| known.rule.as_ref());
        let is_first = move |index, rule| !rules().take(index).any(|earlier| Arc::ptr_eq(earlier, rule));
        rules().enumerate().filter(move |&(index, rule)| is_first(index, rule)).map(|(_, rule)| rule)
    }

    fn templates(&self) -> impl Iterator<Item = &Template> {
        self.rules().flat_map(|rule| rule.templates())
    }

    /// The templates of its locks and its limits.
    fn guards(&self) -> impl Iterator<Item = &Template> {
        self.rules().flat_map(|rule| rule.lock.iter().chain(rule.limit.iter().flat_map(|limit| &limit.key)))
    }

    pub fn is_locked(&self) -> bool {
        self.rules().any(|rule| !rule.lock.is_empty())
    }

    pub fn reads_request(&self) -> bool {
        self.templates().chain(self.guards()).any(Template::reads_request)
    }

    /// Whether it cannot be sent with its body unread.
    pub fn is_guarded_by_request(&self) -> bool {
        self.guards().any(Template::reads_request)
    }

    pub fn is_locked_by_request(&self) -> bool {
        self.rules().flat_map(|rule| &rule.lock).any(Template::reads_request)
    }

    pub fn wanted_of_request(&self) -> Wanted {
        self.templates().chain(self.guards()).flat_map(Template::wanted_of_request).collect()
    }

    pub fn wanted_of_response(&self) -> Wanted {
        let rejects = self.rules().flat_map(|rule| &rule.rejected_when).map(JsonRule::wanted);
        // Gates look for ids in the rows at the root and in `data`.
        let rows = || vec![vec![Step::Each; 2], vec![Step::Member("data".to_owned()), Step::Each, Step::Each]];
        let is_gated = self.routes.gated.iter().any(|gated| gated.covers(self.uri.path()));
        let ids = is_gated.then(|| Wanted::along(rows()));
        self.templates().flat_map(Template::wanted_of_response).chain(rejects).chain(&ids).collect()
    }

    pub fn reads_response(&self, response: &HeaderMap) -> bool {
        self.templates().any(Template::reads_response)
            || self.rules().any(|rule| rule.rejected_when.is_some())
            || may_hold_ids(&self.routes.gated, &self.methods[0].method, self.uri.path(), response)
    }

    /// The limit of a route that lists POST as a read, for a POST that names another method. The app may ignore that.
    pub fn limit_as_a_read(&self) -> Option<RateLimit<'_>> {
        if self.methods.len() == 1 || self.graphql.is_some() {
            return None;
        }
        self.routes.read_route(self.uri.path(), &Method::POST)?.rule.limit()
    }

    pub fn findings(&self, response: Option<&Document>) -> Findings {
        let rules = || self.methods.iter().map(|known| known.rule.as_deref());
        let rejects = |rule: Option<&config::WriteSettings>| {
            let rejected_when = rule.and_then(|rule| rule.rejected_when.as_ref());
            rejected_when.zip(response).is_some_and(|(condition, body)| condition.matches(body))
        };
        Findings {
            is_rejected: rules().all(rejects),
            of_rules: rules().map(|rule| rule.map(|rule| self.expand(rule, response)).unwrap_or_default()).collect(),
            ids: response.map(|body| ids_in(body, &self.routes.gated, self.uri.path())).unwrap_or_default(),
            stated_for: response.map(|body| gates_with_id_in(body, &self.routes.gated)).unwrap_or_default(),
        }
    }

    fn expand(&self, rule: &config::WriteSettings, response: Option<&Document>) -> RuleFindings {
        let parameters = self.parameters(&rule.path);
        let scope = Scope::new(&parameters, self.uri.query(), &self.headers);
        let scope = Scope { request: self.request.as_ref(), response, ..scope };
        let targets = |template: &Template| template.expand_targets(&scope).ok().filter(|values| !values.is_empty());
        RuleFindings {
            invalidates: rule.invalidates.iter().map(|template| invalidated_by(template, &scope)).collect(),
            creates: rule.creates.as_ref().and_then(targets),
        }
    }

    /// The values that the upstream may take the rule's parameters for. One that could be any id has none.
    fn parameters(&self, path: &Pattern) -> Parameters {
        let mut parameters = path.capture_for_tags(self.uri.path());
        if self.unknown_id().is_some() {
            parameters.retain(|(name, _)| self.has_known_value(path, name));
        }
        // `7:cancel` is an action on row 7.
        let row = |(name, value): &(String, String)| Some((name.clone(), value.rsplit_once(':')?.0.to_owned()));
        let rows: Parameters = parameters.iter().filter_map(row).collect();
        parameters.extend(rows);
        parameters
    }

    fn has_known_value(&self, path: &Pattern, name: &str) -> bool {
        let is_named = |segment: &Segment| matches!(segment, Segment::Parameter(own) if own == name);
        path.segments().iter().position(is_named) != self.unknown_id()
    }

    /// Where the path has a typed id in a form that could stand for any row, such as `+7`.
    fn unknown_id(&self) -> Option<usize> {
        let route = &self.routes.route_of_get(self.uri.path()).rules.path;
        let patterns = self.rules().map(|rule| &rule.path).chain([route]);
        patterns.filter_map(|pattern| pattern.first_unknown_id(&self.folded)).min()
    }

    pub fn record(&self, outcome: WriteOutcome, response: &HeaderMap, findings: Findings) -> Record {
        let settles = self.methods.iter().map(|known| known.rule.as_ref().map_or(DEFAULT_SETTLE, |rule| rule.settle));
        let settle = settles.max().unwrap_or(DEFAULT_SETTLE);
        let soft = outcome == WriteOutcome::Unknown;
        let settle = if soft { UNKNOWN_SETTLE.max(settle.saturating_mul(2)) } else { settle };
        let mut record = Record { soft, settle, ..Record::default() };
        if outcome == WriteOutcome::Conflict {
            if self.methods.iter().any(RuledMethod::has_defaults) {
                record.tags.push(PathNode::of(&self.folded).here());
                record.tags.extend(without_extension(&self.folded).map(|path| PathNode::of(&path).here()));
            }
            return record;
        }
        let locations = self.locations(response);
        record.tags.extend(groups(response, CACHE_GROUP_INVALIDATION).iter().map(|name| Tag::named(name)));
        for (known, found) in self.methods.iter().zip(&findings.of_rules) {
            if known.has_defaults() {
                self.add_defaults(&mut record.tags, &known.method, outcome, &locations);
            }
            if let Some(rule) = &known.rule {
                self.add_named(&mut record.tags, rule, outcome, found);
            }
            if outcome != (WriteOutcome::Redirected { is_repeated: true }) {
                let creation = Creation {
                    method: &known.method,
                    uri: &self.uri,
                    headers: &self.headers,
                    is_created: outcome == WriteOutcome::Done { is_created: true },
                    is_deferred: outcome == WriteOutcome::Deferred,
                    locations: &locations,
                    declared: declared(known.rule.as_deref(), found),
                    ids: &findings.ids,
                    stated_for: &findings.stated_for,
                };
                creation.add_to(&mut record, &self.routes.gated);
            }
        }
        // Credentials first: they count only together, and the log splits a long record.
        record.tags.sort_unstable_by(|a, b| b.cmp(a));
        record.tags.dedup();
        record
    }

    fn add_defaults(&self, tags: &mut Vec<Tag>, method: &Method, outcome: WriteOutcome, locations: &[String]) {
        tags.push(Tag::ANY_WRITE);
        let key_rules = &self.routes.unrouted.key_rules;
        tags.extend(key_rules.credentials.write_tags(&key_rules.fields(&self.headers)));
        // All GraphQL requests share one path, which says nothing of what a mutation changed.
        if self.graphql.is_some() {
            return;
        }
        let stem = without_extension(&self.folded);
        let acted_on = without_action(stem.as_ref().unwrap_or(&self.folded)).filter(|_| method == Method::POST);
        for path in [&self.folded].into_iter().chain(&stem).chain(&acted_on) {
            tags.extend(PathNode::lineage(path).map(PathNode::here));
            match outcome.beneath(method, self.target(path, outcome)) {
                Beneath::Everything => tags.push(PathNode::of(path).subtree()),
                Beneath::Nulls => tags.push(PathNode::of(path).nulls()),
                Beneath::Nothing => {}
            }
        }
        if let Some(index) = self.unknown_id() {
            tags.push(PathNode::of(&self.folded[..index]).subtree());
        }
        tags.extend(locations.iter().map(|location| node_at(location).here()));
    }

    /// A template that found nothing stands for everything that it could have named.
    fn add_named(
        &self,
        tags: &mut Vec<Tag>,
        rule: &config::WriteSettings,
        outcome: WriteOutcome,
        found: &RuleFindings,
    ) {
        let broad_tag = |template: &Template, beneath: fn(PathNode) -> Tag| {
            if outcome.is_success() {
                self.routes.unrouted.advice.found_nothing(rule, template);
            }
            any_value_of(template, beneath)
        };
        for (template, values) in rule.invalidates.iter().zip(&found.invalidates) {
            match values {
                Some(values) => tags.extend(values),
                None => tags.push(broad_tag(template, PathNode::subtree)),
            }
        }
        if let (Some(template), None) = (&rule.creates, &found.creates) {
            tags.push(broad_tag(template, PathNode::nulls));
        }
    }

    /// What a reading of the write's path names.
    fn target(&self, path: &[String], outcome: WriteOutcome) -> WriteTarget {
        if steps(path).next().is_none() {
            return WriteTarget::Root;
        }
        let ends_in_parameter = |path: &Pattern| matches!(path.segments().last(), Some(Segment::Parameter(_)));
        let last = &path[path.len() - 1..];
        let is_row = looks_like_id(&last[0])
            || self.rules().any(|rule| ends_in_parameter(&rule.path))
            || ends_in_parameter(&self.routes.route_of_get(self.uri.path()).rules.path)
            || (may_end_in_slug(path) && !self.is_known_collection(path, outcome));
        // The place of `/items/()` is that of `/items`.
        if is_row && steps(last).next().is_some() { WriteTarget::Row } else { WriteTarget::Other }
    }

    /// The write made a row there, or the route of the rows beneath it spells out its name.
    fn is_known_collection(&self, path: &[String], outcome: WriteOutcome) -> bool {
        if outcome == (WriteOutcome::Done { is_created: true }) {
            return true;
        }
        let route_of_rows = self.routes.route_of_get(&format!("/{}/1", path.join("/")));
        matches!(route_of_rows.rules.path.segments().get(path.len() - 1), Some(Segment::Literal(_)))
    }

    /// The same-origin targets that `Location` and `Content-Location` name.
    fn locations(&self, response: &HeaderMap) -> Vec<String> {
        let values = [header::LOCATION, header::CONTENT_LOCATION].into_iter().filter_map(|name| response.get(name));
        let own_target = |value: &HeaderValue| {
            let reference = String::from_utf8_lossy(value.as_bytes());
            let (authority, target) = resolve(self.uri.path(), &reference);
            authority.is_none_or(|authority| self.is_own_host(authority)).then_some(target)
        };
        values.filter_map(own_target).collect()
    }

    /// Ports are not compared: an app behind a sidecar often names its own.
    fn is_own_host(&self, authority: &str) -> bool {
        let host = |authority: &[u8]| Some(http::uri::Authority::try_from(authority).ok()?.host().to_ascii_lowercase());
        let upstream = match &self.routes.upstream {
            Origin::Tcp { authority, .. } => Some(authority.as_str().as_bytes()),
            Origin::Unix(_) => None,
        };
        let mut own =
            members(&self.headers, header::HOST).chain(members(&self.headers, X_FORWARDED_HOST)).chain(upstream);
        host(authority.as_bytes()).is_some_and(|named| own.any(|own| host(own).as_ref() == Some(&named)))
    }
}

impl RuledMethod {
    fn has_defaults(&self) -> bool {
        self.rule.as_ref().is_none_or(|rule| rule.defaults)
    }
}

fn declared<'a>(rule: Option<&'a config::WriteSettings>, found: &'a RuleFindings) -> Declared<'a> {
    match (rule.and_then(|rule| rule.creates.as_ref()), &found.creates) {
        (Some(_), Some(paths)) => Declared::Paths(paths),
        (Some(template), None) => Declared::Beneath(template.fixed_path()),
        (None, _) => Declared::NoRule,
    }
}
