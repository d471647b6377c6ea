//! Every key of the file. Editors show each key's doc comment, and docs/configuration.md is the reference.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method, StatusCode};
use schemars::JsonSchema;
use serde::Deserialize;

pub use super::auth::AuthSettings;
pub use super::database::DatabaseSettings;
pub use super::graphql::GraphqlField;
pub use super::redis::{RedisSettings, RedisUrl};
use super::syntax::*;
use super::table_names::{ColumnName, Dependency};
pub use super::values::{IdPattern, Rate};
use super::{machine, text, values};
use crate::json::{JsonPath, JsonRule};
use crate::patterns::path::Pattern;
use crate::patterns::template::Template;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("required" = []))] // A flag may give `upstream`.
pub struct Config {
    /// Where clients connect: IP:PORT, :PORT or unix:PATH. Default: 127.0.0.1:8080.
    #[serde(default = "defaults::listen", with = "Text")]
    pub listen: Address,
    /// Threads that serve requests. Default: the CPUs that the container may use, at most 4.
    #[serde(default = "machine::workers", with = "Count")]
    pub workers: usize,
    /// Log a line for each request.
    #[serde(default, with = "Flag")]
    pub access_log: bool,
    /// Forward everything, and report what caching would have done.
    #[serde(default, with = "Flag")]
    pub shadow: bool,
    /// The API.
    pub upstream: UpstreamSettings,
    /// The listener for health checks, metrics, purges and the dashboard. Off unless given.
    pub admin: Option<AdminSettings>,
    /// The store in memory.
    #[serde(default)]
    pub cache: CacheSettings,
    /// What a fleet shares. Off unless given.
    pub redis: Option<RedisSettings>,
    /// The database whose changes invalidate entries. Off unless given.
    pub database: Option<DatabaseSettings>,
    /// How to ask the API who is calling, for routes with shared_by.
    pub auth: Option<AuthSettings>,
    /// How to cache reads. The most specific path wins.
    #[serde(default, rename = "route")]
    pub routes: Vec<RouteSettings>,
    /// What a write invalidates, creates and locks.
    #[serde(default, rename = "write")]
    pub writes: Vec<WriteSettings>,
    /// Entries that are fetched at start and kept fresh.
    #[serde(default)]
    pub warm: Vec<WarmSettings>,
}

impl Config {
    pub fn has_fleet_limits(&self) -> bool {
        let limits = self.routes.iter().map(|route| &route.limit).chain(self.writes.iter().map(|write| &write.limit));
        limits.flatten().any(|limit| limit.fleet)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(std::net::SocketAddr),
    Unix(PathBuf),
}

/// Where requests are sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Tcp { tls: bool, authority: http::uri::Authority },
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [upstream], and `url` under it")]
#[schemars(extend("required" = []))] // A flag may give `url`.
pub struct UpstreamSettings {
    /// http://HOST:PORT, https://HOST or unix:PATH. Required, unless --upstream is given.
    #[serde(with = "Text")]
    pub url: Origin,
    /// The wait for a response's head. Default: 60s.
    #[serde(default = "defaults::seconds::<60>", with = "Period")]
    pub timeout: Duration,
    /// Cache fills in flight. The rest queue, then get a stale copy or 503. Default: 256.
    #[serde(default = "defaults::max_fills", with = "Count")]
    pub max_fills: usize,
    /// A PEM file whose certificates replace the system's roots.
    #[serde(default, with = "Text")]
    pub ca: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [admin], and `listen` under it")]
pub struct AdminSettings {
    /// Default: 127.0.0.1:9901.
    #[serde(default = "defaults::admin", with = "Text")]
    pub listen: Address,
    /// Sent as `Authorization: Bearer TOKEN`. Without one, purges work only on loopback.
    #[serde(default, deserialize_with = "values::token")]
    #[schemars(with = "Word")]
    pub token: Option<String>,
}

impl fmt::Debug for AdminSettings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let token = self.token.as_ref().map(|_| "hidden");
        f.debug_struct("AdminSettings").field("listen", &self.listen).field("token", &token).finish()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table: write [cache], and its keys under it")]
pub struct CacheSettings {
    /// Default: 128MiB, or half the container's limit if that is less.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "Size")]
    pub memory: usize,
    /// Larger responses stream through. Default: 8MiB.
    #[serde(deserialize_with = "values::size")]
    #[schemars(with = "Size")]
    pub max_body: usize,
    /// The cookies that identify a caller. A name may end in `*`. Default: every cookie.
    #[serde(with = "List")]
    pub session_cookies: Vec<String>,
    /// Cookies that routes with a ttl leave out of keys and fills. Default: well-known analytics cookies.
    #[serde(with = "List")]
    pub ignore_cookies: Vec<String>,
    /// Headers that a shared route's fills go without, as they do Authorization. Default: X-Api-Key and the like.
    #[serde(with = "List")]
    pub credential_headers: Vec<HeaderName>,
    /// Entries of one version never answer for another.
    #[serde(with = "Word")]
    pub version: String,
    /// The tags in each of the two generations that remember writes. Default: 50000.
    #[serde(with = "Count")]
    pub tracked_tags: usize,
    /// No key: whether there is a `[database]`, without which entries lack its tags.
    #[serde(skip)]
    pub follows_database: bool,
}

impl Default for CacheSettings {
    fn default() -> CacheSettings {
        CacheSettings {
            memory: machine::memory(),
            max_body: 8 << 20,
            session_cookies: Vec::new(),
            ignore_cookies: defaults::ANALYTICS_COOKIES.map(str::to_owned).into(),
            credential_headers: defaults::CREDENTIAL_HEADERS.map(HeaderName::from_static).into(),
            version: String::new(),
            tracked_tags: 50_000,
            follows_database: false,
        }
    }
}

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
    /// No key: the `[auth]` table, on a route with `shared_by`.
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
    /// It has a `ttl`, and that is not zero.
    pub fn has_lifetime(&self) -> bool {
        self.ttl.is_some_and(|ttl| !ttl.is_zero())
    }

    pub fn has_json_rules(&self) -> bool {
        self.error_when.is_some() || self.null_when.is_some()
    }

    /// Those that give an entry its tags.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let of_fields = self.fields.values().flat_map(|field| &field.depends_on);
        self.tags.iter().chain(self.depends_on.iter().flatten().chain(of_fields).filter_map(Dependency::template))
    }

    /// Its own `depends_on`, and those of its fields. `None` stands for every table.
    pub fn named_dependencies(&self) -> Option<Vec<Dependency>> {
        if self.fields.is_empty() {
            return self.depends_on.clone();
        }
        let of_fields = self.fields.values().flat_map(|field| &field.depends_on);
        Some(self.depends_on.iter().flatten().chain(of_fields).cloned().collect())
    }

    pub fn may_depend_on_database(&self) -> bool {
        self.graphql == Some(true) || self.depends_on.as_ref().is_none_or(|dependencies| !dependencies.is_empty())
    }

    /// It is GraphQL, or is so for the paths that end in `graphql`.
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
#[serde(deny_unknown_fields, expecting = "a table: write [route.gate], and its keys under it")]
pub struct GateSettings {
    /// A path on the upstream, a URL, file:PATH, redis:SET or table:TABLE.COLUMN. A path or URL may hold {page}, {offset} or {last_id}.
    #[serde(default, with = "Text")]
    pub source: Option<GateSource>,
    /// The first {page}. Default: 0.
    #[serde(default, with = "Count")]
    pub first_page: u64,
    /// A JSONPath into each page, such as `$.data[*].id`. Default: one id a line.
    #[serde(default, with = "Text")]
    pub ids: Option<JsonPath>,
    /// A JSONPath to the next page's URL. Default: the Link header.
    #[serde(default, with = "Text")]
    pub next: Option<JsonPath>,
    /// A JSONPath to the number of ids. A load that finds clearly fewer has failed.
    #[serde(default, with = "Text")]
    pub total: Option<JsonPath>,
    /// Sent to the source.
    #[serde(default, deserialize_with = "values::secret_headers")]
    #[schemars(with = "HeaderTable")]
    pub headers: HeaderMap,
    /// A template for the id that a request asks for. Default: the path's last parameter.
    #[serde(default, with = "Text")]
    pub id: Option<Template>,
    /// A regular expression for the whole id. A mismatch counts as absent, and a capture group is the id.
    #[serde(default, with = "Text")]
    pub pattern: Option<IdPattern>, // Anchored at both ends when it is read.
    /// The share of unknown ids that the filter lets through. Default: 0.001.
    #[serde(default = "defaults::false_positive_rate", with = "Share")]
    pub false_positive_rate: f64,
    /// The time between loads. Default: 5m.
    #[serde(default = "defaults::seconds::<300>", with = "Period")]
    pub reload: Duration,
    /// Absent ids that are still checked with the upstream. Default: 10/s.
    #[serde(default = "defaults::verify", with = "Frequency")]
    pub verify: Rate,
    /// Accept that anyone can learn which ids exist. A gate needs this, or `shared` on its route.
    #[serde(default, with = "Flag")]
    pub reveal_existence: bool,
    /// Every row is in the source, and every create passes through seawall. Then unknown ids get 404, not 429.
    #[serde(default, with = "Flag")]
    pub complete: bool,
    /// The gate's answer. Default: a 404.
    pub reply: Option<ReplySettings>,
}

impl GateSettings {
    /// The column, if the source is one.
    pub fn table(&self) -> Option<&ColumnName> {
        match &self.source {
            Some(GateSource::Table(column)) => Some(column),
            _ => None,
        }
    }
}

/// A target may hold `{page}`, `{offset}` or `{last_id}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GateSource {
    Upstream {
        target: String,
    },
    Url {
        origin: Origin,
        target: String,
    },
    File(PathBuf),
    /// The name of a set in Redis.
    Set(String),
    /// A column in the database.
    Table(ColumnName),
}

/// A response written in the file.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { status = 404 }")]
pub struct ReplySettings {
    /// Default: 404 for a gate, and 200 for a fallback.
    #[serde(default, with = "Count")]
    pub status: Option<StatusCode>,
    /// Added to the response.
    #[serde(default, with = "HeaderTable")]
    pub headers: HeaderMap,
    /// A string is sent as it is, and anything else as JSON.
    #[serde(default, deserialize_with = "values::body")]
    #[schemars(with = "serde_json::Value")]
    pub body: Option<String>,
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
    /// Those that say what it invalidates and creates.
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

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [[warm]], and `url` under it")]
pub struct WarmSettings {
    /// The URL as clients ask for it.
    #[serde(with = "Text")]
    pub url: PublicUrl,
    /// The other headers that those clients send.
    #[serde(default, deserialize_with = "values::secret_headers")]
    #[schemars(with = "HeaderTable")]
    pub headers: HeaderMap,
}

/// A URL as clients ask for it. Nothing connects to its host.
#[derive(Clone, Debug)]
pub struct PublicUrl {
    pub host: http::HeaderValue,
    pub target: http::Uri,
}

pub const DEFAULT_SETTLE: Duration = Duration::from_secs(1);

mod defaults {
    use super::*;

    #[rustfmt::skip]
    pub const ANALYTICS_COOKIES: [&str; 22] = [
        "_ga", "_ga_*", "_gid", "_gat", "_gat_*", "_gac_*", "_gcl_*", "__utm*", "__gads", "__gpi", "_fbp", "_fbc",
        "_hj*", "_clck", "_clsk", "_uetsid", "_uetvid", "_pk_id*", "_pk_ses*", "_ttp", "_pin_unauth", "_dd_s",
    ];
    #[rustfmt::skip]
    pub const CREDENTIAL_HEADERS: [&str; 10] = [
        "x-api-key", "api-key", "apikey", "x-auth-token", "x-access-token", "x-session-token", "private-token",
        "x-csrf-token", "x-csrftoken", "x-xsrf-token",
    ];

    pub fn listen() -> Address {
        Address::Tcp(([127, 0, 0, 1], 8080).into())
    }

    pub fn admin() -> Address {
        Address::Tcp(([127, 0, 0, 1], 9901).into())
    }

    pub fn read_methods() -> Vec<Method> {
        vec![Method::GET]
    }

    pub fn max_fills() -> usize {
        256
    }

    pub fn jitter() -> f64 {
        0.2
    }

    pub fn false_positive_rate() -> f64 {
        0.001
    }

    pub fn verify() -> Rate {
        Rate { count: 10, per: Duration::from_secs(1) }
    }

    pub fn settle() -> Duration {
        DEFAULT_SETTLE
    }

    pub fn seconds<const COUNT: u64>() -> Duration {
        Duration::from_secs(COUNT)
    }

    pub fn yes() -> bool {
        true
    }
}
