//! What a write invalidates. docs/writes.md gives the rules.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};

use crate::cache::record::Record;
use crate::cache::tag::{Place, Tag};
use crate::cache::tagging::{self as tags, CACHE_GROUP_INVALIDATION, place_of};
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
use crate::proxy::routes::{Kind, Routes};
use crate::routes::request::overriding_method;

const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
/// An app that has not answered may still commit.
const UNKNOWN_SETTLE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Done {
        created: bool,
    },
    Redirected {
        repeated: bool,
    },
    /// It was refused, because its client knew an old version. That may be the cached one.
    Conflict,
    Unknown,
}

impl Ending {
    /// `None`: the write was refused.
    pub fn of(status: StatusCode) -> Option<Ending> {
        match status.as_u16() {
            // RFC 9110 15.4.4: a 303 points to the result of what was done.
            100..=299 | 303 => Some(Ending::Done { created: status == StatusCode::CREATED }),
            code @ 300..=399 => Some(Ending::Redirected { repeated: code >= 307 }),
            409 | 412 => Some(Ending::Conflict),
            400..=499 => None,
            _ => Some(Ending::Unknown),
        }
    }
}

pub struct Write {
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
    pub rejected: bool,
    /// For each of `invalidates`; `None` where it found nothing.
    invalidates: Vec<Option<Vec<Tag>>>,
    creates: Option<Vec<String>>,
    ids: Vec<String>,
}

impl Write {
    pub fn new(routes: Arc<Routes>, rule: Option<Arc<config::Write>>, head: &Parts) -> Write {
        let method = overriding_method(head).unwrap_or_else(|| head.method.clone());
        let folded = fold_path(head.uri.path());
        let (sent_as, uri, headers) = (head.method.clone(), head.uri.clone(), head.headers.clone());
        Write { routes, rule, method, sent_as, uri, headers, folded, request: None }
    }

    /// The same write under the routes now in force, if a reload has replaced its own.
    pub fn after_reload(&self, routes: Arc<Routes>) -> Option<Write> {
        if Arc::ptr_eq(&routes, &self.routes) {
            return None;
        }
        let (mut head, ()) = http::Request::new(()).into_parts();
        (head.method, head.uri, head.headers) = (self.sent_as.clone(), self.uri.clone(), self.headers.clone());
        let Kind::Write(rule) = routes.classify(&head, &Body::empty()) else { return None };
        let again = Write::new(routes.clone(), rule.cloned(), &head);
        // Only what the earlier rule wanted has been kept of the request, and a part could pass for all.
        let request = self.request.clone().filter(|_| again.wanted_of_request() == self.wanted_of_request());
        Some(Write { request, ..again })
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
        let is_gated = self.routes.gated().iter().any(|gated| gated.covers(self.uri.path()));
        let ids = is_gated.then(|| Wanted::along(rows()));
        self.templates().flat_map(Template::wanted_of_response).chain(rejects).chain(&ids).collect()
    }

    pub fn reads_response(&self, response: &HeaderMap) -> bool {
        self.templates().any(Template::reads_response)
            || self.rule.as_ref().is_some_and(|rule| rule.rejected_when.is_some())
            || may_hold_ids(self.routes.gated(), self.uri.path(), response)
    }

    pub fn findings(&self, response: Option<&Document>) -> Findings {
        let rule = self.rule.as_deref();
        let parameters = rule.map(|rule| self.parameters(&rule.path)).unwrap_or_default();
        let scope = Scope::new(&parameters, self.uri.query(), &self.headers);
        let scope = Scope { request: self.request.as_ref(), response, ..scope };
        let expand = |template: &Template| template.expand_targets(&scope).ok().filter(|values| !values.is_empty());
        let rejects = rule.and_then(|rule| rule.rejected_when.as_ref());
        Findings {
            rejected: rejects.zip(response).is_some_and(|(rule, body)| rule.matches(body)),
            invalidates: rule
                .iter()
                .flat_map(|rule| &rule.invalidates)
                .map(|template| named_by(template, &scope))
                .collect(),
            creates: rule.and_then(|rule| expand(rule.creates.as_ref()?)),
            ids: response.map(|body| ids_in(body, self.routes.gated(), self.uri.path())).unwrap_or_default(),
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

    pub fn record(&self, ending: Ending, response: &HeaderMap, findings: Findings) -> Record {
        let settle = self.rule.as_ref().map_or(DEFAULT_SETTLE, |rule| rule.settle);
        let soft = ending == Ending::Unknown;
        let settle = if soft { UNKNOWN_SETTLE.max(settle.saturating_mul(2)) } else { settle };
        let mut record = Record { soft, settle, ..Record::default() };
        let has_defaults = self.rule.as_ref().is_none_or(|rule| rule.defaults);
        if ending == Ending::Conflict {
            record.tags.extend(has_defaults.then(|| Place::of(&self.folded).here()));
            return record;
        }
        let locations = self.locations(response);
        if has_defaults {
            self.add_defaults(&mut record.tags, ending, &locations);
        }
        record.tags.extend(tags::groups(response, CACHE_GROUP_INVALIDATION).iter().map(|name| Tag::named(name)));
        let templates = self.rule.iter().flat_map(|rule| &rule.invalidates);
        for (template, values) in templates.zip(&findings.invalidates) {
            match values {
                Some(values) => record.tags.extend(values),
                None => record.tags.push(self.broad_tag(template, ending, Place::subtree)),
            }
        }
        if ending != (Ending::Redirected { repeated: true }) {
            self.add_created(&mut record, ending, &locations, &findings);
        }
        // Credentials first: they count only together, and the log splits a long record.
        record.tags.sort_unstable_by(|a, b| b.cmp(a));
        record.tags.dedup();
        record
    }

    fn add_defaults(&self, tags: &mut Vec<Tag>, ending: Ending, locations: &[String]) {
        tags.extend(Place::lineage(&self.folded).map(Place::here));
        let place = Place::of(&self.folded);
        let is_post = self.method == Method::POST;
        match ending {
            _ if self.is_to_a_row() => tags.push(place.subtree()),
            Ending::Done { .. } if !is_post => tags.push(place.subtree()),
            Ending::Done { .. } | Ending::Unknown if is_post => tags.push(place.nulls()),
            _ => {}
        }
        if let Some(index) = self.unknown_id() {
            tags.push(Place::of(&self.folded[..index]).subtree());
        }
        tags.extend(locations.iter().map(|location| place_of(location).here()));
        let keying = &self.routes.unrouted.keying;
        tags.extend(keying.credentials.write_tags(&keying.fields(&self.headers)));
    }

    fn add_created(&self, record: &mut Record, ending: Ending, locations: &[String], findings: &Findings) {
        let declared = match (self.rule.as_ref().and_then(|rule| rule.creates.as_ref()), &findings.creates) {
            (Some(_), Some(paths)) => Declared::Paths(paths),
            (Some(template), None) => {
                record.tags.push(self.broad_tag(template, ending, Place::nulls));
                Declared::Beneath(fixed_part(template))
            }
            (None, _) => Declared::NoRule,
        };
        let creation = Creation {
            method: &self.method,
            uri: &self.uri,
            headers: &self.headers,
            is_created: ending == Ending::Done { created: true },
            locations,
            declared,
            ids: &findings.ids,
        };
        creation.add_to(record, self.routes.gated());
    }

    /// `POST /shops/7` changes what is beneath it, unlike `POST /shops`.
    fn is_to_a_row(&self) -> bool {
        let looks_like_id = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_digit())
                || (name.len() >= 16 && name.contains(|c: char| c.is_ascii_digit()))
                || name.ends_with(')')
        };
        let ends_in_parameter = |path: &Pattern| matches!(path.segments().last(), Some(Segment::Parameter(_)));
        self.folded.last().is_some_and(|name| looks_like_id(name))
            || self.rule.as_ref().is_some_and(|rule| ends_in_parameter(&rule.path))
            || ends_in_parameter(&self.routes.route_of_get(self.uri.path()).rules.path)
    }

    /// What covers everything that a template could have named.
    fn broad_tag(&self, template: &Template, ending: Ending, beneath: fn(Place) -> Tag) -> Tag {
        if let (Some(rule), Ending::Done { .. }) = (&self.rule, ending) {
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

/// Covers everything that a rule's templates can name, in any write.
pub fn all_named_by(rule: &config::Write) -> impl Iterator<Item = Tag> {
    let changed = rule.invalidates.iter().map(|template| any_value_of(template, Place::subtree));
    changed.chain(rule.creates.iter().map(|template| any_value_of(template, Place::nulls)))
}

fn any_value_of(template: &Template, beneath: fn(Place) -> Tag) -> Tag {
    match template.prefix() {
        // What a bare placeholder finds may be any path.
        "" => Tag::ALL,
        path if path.starts_with('/') => beneath(place_of(fixed_part(template))),
        tag => tags::beginning_with(tag),
    }
}

/// What one of `invalidates` names: prefixes, paths or tags. What `{request:$.name}` finds may be either of the last two.
fn named_by(template: &Template, scope: &Scope) -> Option<Vec<Tag>> {
    let mut tags = Vec::new();
    for target in template.expand_targets(scope).ok()? {
        match target.strip_suffix("/*").filter(|_| template.as_str().ends_with("/*")) {
            Some(prefix) => tags.push(place_of(prefix).subtree()),
            None if target.starts_with('/') => tags.push(place_of(&target).here()),
            None => {}
        }
    }
    if !template.prefix().starts_with('/') {
        tags.extend(template.expand_tags(scope).ok()?.iter().map(|name| Tag::named(name)));
    }
    (!tags.is_empty()).then_some(tags)
}

/// The whole segments before a path template's first placeholder.
fn fixed_part(template: &Template) -> &str {
    let prefix = template.prefix();
    prefix.split_once('?').or_else(|| prefix.rsplit_once('/')).map_or("", |(fixed, _)| fixed)
}
