//! What a write invalidates. docs/writes.md gives the rules.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header};

use super::reach::{Beneath, WriteOutcome, looks_like_id};
use crate::cache::record::Record;
use crate::cache::tag::{PathNode, Tag};
use crate::cache::tagging::{CACHE_GROUP_INVALIDATION, any_value_of, groups, invalidated_by, node_at};
use crate::config::{self, DEFAULT_SETTLE, Origin};
use crate::gate::creates::{Creation, Declared};
use crate::gate::gated_route::{ids_in, may_hold_ids};
use crate::json::{Document, JsonRule, Step, Wanted};
use crate::message::body::Body;
use crate::message::fields::members;
use crate::message::target::resolve;
use crate::patterns::fold::fold_path;
use crate::patterns::path::{Parameters, Pattern, Segment};
use crate::patterns::template::{Scope, Template};
use crate::proxy::routes::{RequestKind, Routes};
use crate::routes::request::overriding_method;

const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
/// An app that has not answered may still commit.
const UNKNOWN_SETTLE: Duration = Duration::from_secs(10);

pub struct WriteEffects {
    routes: Arc<Routes>,
    rule: Option<Arc<config::Write>>,
    /// The method that the upstream takes it for.
    method: Method,
    sent_as: Method,
    uri: Uri,
    headers: HeaderMap,
    folded: Vec<String>,
    pub request: Option<Document>,
}

/// What the rule's templates and the gates find in a write and its response.
pub struct Findings {
    pub is_rejected: bool,
    /// For each of `invalidates`; `None` where it found nothing.
    invalidates: Vec<Option<Vec<Tag>>>,
    creates: Option<Vec<String>>,
    ids: Vec<String>,
}

impl WriteEffects {
    pub fn new(routes: Arc<Routes>, rule: Option<Arc<config::Write>>, head: &Parts) -> WriteEffects {
        let method = overriding_method(head).unwrap_or_else(|| head.method.clone());
        let folded = fold_path(head.uri.path());
        let (sent_as, uri, headers) = (head.method.clone(), head.uri.clone(), head.headers.clone());
        WriteEffects { routes, rule, method, sent_as, uri, headers, folded, request: None }
    }

    /// The same write under the routes now in force, if a reload has replaced its own.
    pub fn after_reload(&self, routes: Arc<Routes>) -> Option<WriteEffects> {
        if Arc::ptr_eq(&routes, &self.routes) {
            return None;
        }
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.method, head.uri, head.headers) = (self.sent_as.clone(), self.uri.clone(), self.headers.clone());
        let RequestKind::Write(rule) = routes.classify(&head, &Body::empty()) else { return None };
        let again = WriteEffects::new(routes.clone(), rule.cloned(), &head);
        // Only what the earlier rule wanted has been kept of the request, and a part could pass for all.
        let request = self.request.clone().filter(|_| again.wanted_of_request() == self.wanted_of_request());
        Some(WriteEffects { request, ..again })
    }

    pub fn rule(&self) -> Option<&Arc<config::Write>> {
        self.rule.as_ref()
    }

    fn templates(&self) -> impl Iterator<Item = &Template> {
        self.rule.iter().flat_map(|rule| rule.templates())
    }

    /// The templates of its lock and its limit.
    fn guards(&self) -> impl Iterator<Item = &Template> {
        self.rule.iter().flat_map(|rule| rule.lock.iter().chain(rule.limit.iter().flat_map(|limit| &limit.key)))
    }

    pub fn reads_request(&self) -> bool {
        self.templates().chain(self.guards()).any(Template::reads_request)
    }

    /// Whether it cannot be sent with its body unread.
    pub fn is_guarded_by_request(&self) -> bool {
        self.guards().any(Template::reads_request)
    }

    pub fn is_locked_by_request(&self) -> bool {
        self.rule.iter().flat_map(|rule| &rule.lock).any(Template::reads_request)
    }

    pub fn wanted_of_request(&self) -> Wanted {
        self.templates().chain(self.guards()).flat_map(Template::wanted_of_request).collect()
    }

    pub fn wanted_of_response(&self) -> Wanted {
        let rejects = self.rule.iter().flat_map(|rule| &rule.rejected_when).map(JsonRule::wanted);
        // Gates look for ids in the rows at the root and in `data`.
        let rows = || vec![vec![Step::Each; 2], vec![Step::Member("data".to_owned()), Step::Each, Step::Each]];
        let is_gated = self.routes.gated.iter().any(|gated| gated.covers(self.uri.path()));
        let ids = is_gated.then(|| Wanted::along(rows()));
        self.templates().flat_map(Template::wanted_of_response).chain(rejects).chain(&ids).collect()
    }

    pub fn reads_response(&self, response: &HeaderMap) -> bool {
        self.templates().any(Template::reads_response)
            || self.rule.as_ref().is_some_and(|rule| rule.rejected_when.is_some())
            || may_hold_ids(&self.routes.gated, self.uri.path(), response)
    }

    pub fn findings(&self, response: Option<&Document>) -> Findings {
        let rule = self.rule.as_deref();
        let parameters = rule.map(|rule| self.parameters(&rule.path)).unwrap_or_default();
        let scope = Scope::new(&parameters, self.uri.query(), &self.headers);
        let scope = Scope { request: self.request.as_ref(), response, ..scope };
        let expand = |template: &Template| template.expand_targets(&scope).ok().filter(|values| !values.is_empty());
        let rejects = rule.and_then(|rule| rule.rejected_when.as_ref());
        Findings {
            is_rejected: rejects.zip(response).is_some_and(|(rule, body)| rule.matches(body)),
            invalidates: rule
                .iter()
                .flat_map(|rule| &rule.invalidates)
                .map(|template| invalidated_by(template, &scope))
                .collect(),
            creates: rule.and_then(|rule| expand(rule.creates.as_ref()?)),
            ids: response.map(|body| ids_in(body, &self.routes.gated, self.uri.path())).unwrap_or_default(),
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
        let patterns = self.rule.iter().map(|rule| &rule.path).chain([route]);
        patterns.filter_map(|pattern| pattern.first_unknown_id(&self.folded)).min()
    }

    pub fn record(&self, outcome: WriteOutcome, response: &HeaderMap, findings: Findings) -> Record {
        let settle = self.rule.as_ref().map_or(DEFAULT_SETTLE, |rule| rule.settle);
        let soft = outcome == WriteOutcome::Unknown;
        let settle = if soft { UNKNOWN_SETTLE.max(settle.saturating_mul(2)) } else { settle };
        let mut record = Record { soft, settle, ..Record::default() };
        let has_defaults = self.rule.as_ref().is_none_or(|rule| rule.defaults);
        if outcome == WriteOutcome::Conflict {
            record.tags.extend(has_defaults.then(|| PathNode::of(&self.folded).here()));
            return record;
        }
        let locations = self.locations(response);
        if has_defaults {
            self.add_defaults(&mut record.tags, outcome, &locations);
        }
        record.tags.extend(groups(response, CACHE_GROUP_INVALIDATION).iter().map(|name| Tag::named(name)));
        let templates = self.rule.iter().flat_map(|rule| &rule.invalidates);
        for (template, values) in templates.zip(&findings.invalidates) {
            match values {
                Some(values) => record.tags.extend(values),
                None => record.tags.push(self.broad_tag(template, outcome, PathNode::subtree)),
            }
        }
        if outcome != (WriteOutcome::Redirected { is_repeated: true }) {
            self.add_created(&mut record, outcome, &locations, &findings);
        }
        // Credentials first: they count only together, and the log splits a long record.
        record.tags.sort_unstable_by(|a, b| b.cmp(a));
        record.tags.dedup();
        record
    }

    fn add_defaults(&self, tags: &mut Vec<Tag>, outcome: WriteOutcome, locations: &[String]) {
        tags.extend(PathNode::lineage(&self.folded).map(PathNode::here));
        let node = PathNode::of(&self.folded);
        match outcome.beneath(&self.method, self.is_to_a_row()) {
            Beneath::Everything => tags.push(node.subtree()),
            Beneath::Nulls => tags.push(node.nulls()),
            Beneath::Nothing => {}
        }
        if let Some(index) = self.unknown_id() {
            tags.push(PathNode::of(&self.folded[..index]).subtree());
        }
        tags.extend(locations.iter().map(|location| node_at(location).here()));
        let key_rules = &self.routes.unrouted.key_rules;
        tags.extend(key_rules.credentials.write_tags(&key_rules.fields(&self.headers)));
    }

    fn add_created(&self, record: &mut Record, outcome: WriteOutcome, locations: &[String], findings: &Findings) {
        let declared = match (self.rule.as_ref().and_then(|rule| rule.creates.as_ref()), &findings.creates) {
            (Some(_), Some(paths)) => Declared::Paths(paths),
            (Some(template), None) => {
                record.tags.push(self.broad_tag(template, outcome, PathNode::nulls));
                Declared::Beneath(template.fixed_path())
            }
            (None, _) => Declared::NoRule,
        };
        let creation = Creation {
            method: &self.method,
            uri: &self.uri,
            headers: &self.headers,
            is_created: outcome == WriteOutcome::Done { is_created: true },
            locations,
            declared,
            ids: &findings.ids,
        };
        creation.add_to(record, &self.routes.gated);
    }

    fn is_to_a_row(&self) -> bool {
        let ends_in_parameter = |path: &Pattern| matches!(path.segments().last(), Some(Segment::Parameter(_)));
        self.folded.last().is_some_and(|name| looks_like_id(name))
            || self.rule.as_ref().is_some_and(|rule| ends_in_parameter(&rule.path))
            || ends_in_parameter(&self.routes.route_of_get(self.uri.path()).rules.path)
    }

    /// What covers everything that a template could have named.
    fn broad_tag(&self, template: &Template, outcome: WriteOutcome, beneath: fn(PathNode) -> Tag) -> Tag {
        if let (Some(rule), WriteOutcome::Done { .. }) = (&self.rule, outcome) {
            self.routes.unrouted.advice.found_nothing(rule, template);
        }
        any_value_of(template, beneath)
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
