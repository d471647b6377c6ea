//! The `[[route]]` and `[[write]]` tables.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, Method};
use schemars::JsonSchema;
use serde::Deserialize;

use super::auth::AuthSettings;
use super::dependency::{Dependency, Narrowing};
use super::gate::GateSettings;
use super::reply::ReplySettings;
use super::syntax::*;
use super::values::Rate;
use super::{defaults, text, values};
use crate::json::JsonRule;
use crate::patterns::path::Pattern;
use crate::patterns::template::Template;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [[route]], and its keys under it")]
pub struct RouteSettings {
    /// Such as /shops/{id}. {name} is one segment, {name:int} and {name:uuid} are typed, and {*name} is the remainder.
    #[serde(with = "Text")]
    pub path: Pattern,
    /// Default: GET. QUERY and POST here are reads, keyed by their body.
    #[serde(default = "defaults::read_methods", deserialize_with = "values::methods")]
    #[schemars(with = "Methods")]
    pub methods: Vec<Method>,
    /// The lifetime of a response that states none. 0s never caches.
    #[serde(default, with = "Period")]
    pub ttl: Option<Duration>,
    /// The route's lifetimes beat all that the upstream says, no-cache and no-store too.
    #[serde(default, with = "Flag")]
    pub force_ttl: bool,
    /// Each lifetime is cut by a random share up to this. Default: 0.2.
    #[serde(default = "defaults::jitter", with = "Share")]
    pub jitter: f64,
    /// How long the old copy answers while it is refreshed. It adds to ttl. Default: none.
    #[serde(default, deserialize_with = "values::duration_or_forever")]
    #[schemars(with = "Window")]
    pub stale_while_revalidate: Option<Duration>, // `Duration::MAX` stands for "forever".
    /// How long the old copy covers for a failing upstream. Default: 5m.
    #[serde(default, with = "Period")]
    pub stale_if_error: Option<Duration>,
    /// The lifetime of a 404, a 410 or a match of null_when. Default: ttl, at most 30s.
    #[serde(default, with = "Period")]
    pub null_ttl: Option<Duration>,
    /// A filter for errors inside a 200, such as `@.code != 200`. They are never stored.
    #[serde(default, with = "Text")]
    pub error_when: Option<JsonRule>,
    /// A filter for "not found" inside a 200, such as `@.data == null`.
    #[serde(default, with = "Text")]
    pub null_when: Option<JsonRule>,
    /// Every caller gets the same answer, fetched without credentials.
    #[serde(default, with = "Flag")]
    pub shared: bool,
    /// Callers share entries if the check in [auth] gives them the same values, such as {auth:$.role}.
    #[serde(default, deserialize_with = "text::one_or_many")]
    #[schemars(with = "TextOrList")]
    pub shared_by: Vec<Template>,
    /// Not in the file: the `[auth]` table, on a route with `shared_by`.
    #[serde(skip)]
    pub auth: Option<Arc<AuthSettings>>,
    /// Send the caller's credentials with a shared fetch.
    #[serde(default, with = "Flag")]
    pub forward_credentials: bool,
    /// Store the response without Set-Cookie and headers that carry a token.
    #[serde(default, with = "Flag")]
    pub drop_set_cookie: bool,
    /// Request headers to add to the key.
    #[serde(default, with = "List")]
    pub vary: Vec<HeaderName>,
    /// Request headers to leave out of the key, even if Vary names them.
    #[serde(default, with = "List")]
    pub ignore_headers: Vec<HeaderName>,
    /// Query parameters to leave out of the key and the fill, such as utm_*.
    #[serde(default, with = "List")]
    pub ignore_query: Vec<String>,
    /// Names that a write or a purge can invalidate, such as shop:{id}.
    #[serde(default, with = "List")]
    pub tags: Vec<Template>,
    /// Tables, or rows such as `shops.id = {id}`, whose change ends an entry. Default: every table.
    #[serde(default, with = "List")]
    pub depends_on: Option<Vec<Dependency>>,
    /// Shorter lists, for requests with certain query parameters. The first that applies replaces depends_on.
    #[serde(default)]
    pub narrow: Vec<Narrowing>,
    /// Queries are reads, and all else is a write. Default: for a path that ends in graphql, under a catch-all or a route that lists POST.
    #[serde(default, with = "Flag")]
    pub graphql: Option<bool>,
    /// GraphQL fields, by name. A query whose root and object fields are all here depends only on what they name.
    #[serde(default)]
    pub fields: BTreeMap<String, GraphqlField>,
    /// Always forward, and report what caching would have done.
    #[serde(default, with = "Flag")]
    pub shadow: bool,
    /// The answer in place of seawall's own 503 when there is no stale copy.
    pub fallback: Option<ReplySettings>,
    /// Answers floods of ids that do not exist.
    pub gate: Option<GateSettings>,
    /// A rate limit on what reaches the upstream.
    pub limit: Option<LimitSettings>,
}

impl RouteSettings {
    pub fn has_lifetime(&self) -> bool {
        self.ttl.is_some_and(|ttl| !ttl.is_zero())
    }

    pub fn has_json_rules(&self) -> bool {
        self.error_when.is_some() || self.null_when.is_some()
    }

    /// The templates that give an entry its tags.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.tags.iter().chain(self.dependencies().filter_map(Dependency::template))
    }

    fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        let narrow = self.narrow.iter().flat_map(|narrowing| &narrowing.depends_on);
        let of_fields = self.fields.values().flat_map(GraphqlField::dependencies);
        self.depends_on.iter().flatten().chain(narrow).chain(of_fields)
    }

    pub fn do_fields_read_response(&self) -> bool {
        self.fields.values().flat_map(GraphqlField::dependencies).any(Dependency::reads_response)
    }

    /// All that it and its fields name. `None` stands for every table.
    pub fn named_dependencies(&self) -> Option<Vec<Dependency>> {
        if self.depends_on.is_none() && self.fields.is_empty() {
            return None;
        }
        Some(self.dependencies().cloned().collect())
    }

    pub fn may_depend_on_database(&self) -> bool {
        self.graphql == Some(true) || self.depends_on.as_ref().is_none_or(|dependencies| !dependencies.is_empty())
    }

    /// True for a GraphQL route, and for one that is GraphQL only for the paths that end in `graphql`.
    pub fn may_be_graphql(&self) -> bool {
        self.graphql.unwrap_or_else(|| self.path.is_catch_all() || self.methods.contains(&Method::POST))
    }

    /// A route with every default.
    pub fn new(path: Pattern) -> RouteSettings {
        let defaults = toml::from_str("path = '/'").expect("a route needs only its path");
        RouteSettings { path, ..defaults }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { depends_on = [\"posts\"] }, or {} if it adds nothing")]
pub struct GraphqlField {
    /// Tables, or rows such as `posts.id = {arg:id}`, whose change ends a query with this field. Default: none.
    #[serde(default, with = "List")]
    pub depends_on: Vec<Dependency>,
    /// Shorter lists, for uses of the field with certain arguments. The first that applies replaces depends_on.
    #[serde(default)]
    pub narrow: Vec<Narrowing>,
    /// A query with this field is never shared.
    #[serde(default, with = "Flag")]
    pub personal: bool,
}

impl GraphqlField {
    fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        self.depends_on.iter().chain(self.narrow.iter().flat_map(|narrowing| &narrowing.depends_on))
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [[write]], and its keys under it")]
pub struct WriteSettings {
    /// Such as /shops/{id}.
    #[serde(with = "Text")]
    pub path: Pattern,
    /// Default: every unsafe method. GET may be listed.
    #[serde(default, deserialize_with = "values::methods")]
    #[schemars(with = "Methods")]
    pub methods: Vec<Method>,
    /// If false, only what this rule names is invalidated. Default: true.
    #[serde(default = "defaults::yes", with = "Flag")]
    pub defaults: bool,
    /// Templates for tags, paths and prefixes, such as shop:{id} or /search/*.
    #[serde(default, with = "List")]
    pub invalidates: Vec<Template>,
    /// A template for the new row's path, such as /shops/{response:$.id}.
    #[serde(default, with = "Text")]
    pub creates: Option<Template>,
    /// A filter for refusals inside a 2xx, which invalidate nothing.
    #[serde(default, with = "Text")]
    pub rejected_when: Option<JsonRule>,
    /// What is fetched this soon after the write lives only until then. Default: 1s.
    #[serde(default = "defaults::settle", with = "Period")]
    pub settle: Duration,
    /// A template, or a list of them. Writes with the same lock run one at a time.
    #[serde(default, deserialize_with = "text::one_or_many")]
    #[schemars(with = "TextOrList")]
    pub lock: Vec<Template>,
    /// The wait for a lock, which ends in 503. Default: 10s.
    #[serde(default = "defaults::seconds::<10>", with = "Period")]
    pub lock_wait: Duration,
    /// How long a lock is kept after a timeout or a lost connection. Default: 10s.
    #[serde(default = "defaults::seconds::<10>", with = "Period")]
    pub lock_hold: Duration,
    /// A rate limit on these writes.
    pub limit: Option<LimitSettings>,
}

impl WriteSettings {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.invalidates.iter().chain(&self.creates)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { rate = \"100/s\" }")]
pub struct LimitSettings {
    /// Requests past it get 429.
    #[serde(with = "Frequency")]
    pub rate: Rate,
    /// A template, such as {header:x-api-key}. Each value has a bucket. Default: one bucket.
    #[serde(default, with = "Text")]
    pub key: Option<Template>,
    /// One budget for all instances. Needs [redis].
    #[serde(default, with = "Flag")]
    pub fleet: bool,
}

impl LimitSettings {
    pub fn reads_request(&self) -> bool {
        self.key.as_ref().is_some_and(Template::reads_request)
    }
}
