//! Every key of the file. docs/configuration.md is the reference.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method, StatusCode};
use serde::Deserialize;

pub use super::auth::AuthSettings;
pub use super::database::DatabaseSettings;
pub use super::graphql::GraphqlField;
pub use super::redis::{RedisSettings, RedisUrl};
use super::table_names::{ColumnName, Dependency};
use super::{machine, text, values};
use crate::json::{JsonPath, JsonRule};
use crate::patterns::path::Pattern;
use crate::patterns::template::Template;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "defaults::listen", with = "text")]
    pub listen: Address,
    #[serde(default = "machine::workers", with = "text")]
    pub workers: usize,
    /// Logs a line for each request.
    #[serde(default, with = "text")]
    pub access_log: bool,
    /// Puts every route in shadow mode, and suggests routes for the traffic that has none.
    #[serde(default, with = "text")]
    pub shadow: bool,
    pub upstream: UpstreamSettings,
    pub admin: Option<AdminSettings>,
    #[serde(default)]
    pub cache: CacheSettings,
    pub redis: Option<RedisSettings>,
    pub database: Option<DatabaseSettings>,
    pub auth: Option<AuthSettings>,
    #[serde(default, rename = "route")]
    pub routes: Vec<RouteSettings>,
    #[serde(default, rename = "write")]
    pub writes: Vec<WriteSettings>,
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

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [upstream], and `url` under it")]
pub struct UpstreamSettings {
    #[serde(with = "text")]
    pub url: Origin,
    #[serde(default = "defaults::seconds::<60>", with = "text")]
    pub timeout: Duration,
    #[serde(default = "defaults::max_fills", with = "text")]
    pub max_fills: usize,
    /// A PEM file whose certificates replace the system's roots.
    #[serde(default, with = "text")]
    pub ca: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [admin], and `listen` under it")]
pub struct AdminSettings {
    #[serde(default = "defaults::admin", with = "text")]
    pub listen: Address,
    #[serde(default, deserialize_with = "values::token")]
    pub token: Option<String>,
}

impl fmt::Debug for AdminSettings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let token = self.token.as_ref().map(|_| "hidden");
        f.debug_struct("AdminSettings").field("listen", &self.listen).field("token", &token).finish()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table: write [cache], and its keys under it")]
pub struct CacheSettings {
    #[serde(deserialize_with = "values::size")]
    pub memory: usize,
    #[serde(deserialize_with = "values::size")]
    pub max_body: usize,
    /// Empty: every cookie identifies a caller. A name may end in `*`.
    #[serde(with = "text")]
    pub session_cookies: Vec<String>,
    /// Left out of keys and fills on routes with a `ttl`. A name may hold `*`.
    #[serde(with = "text")]
    pub ignore_cookies: Vec<String>,
    /// Like `Authorization` and `Cookie`, these are left out of a shared route's fills.
    #[serde(with = "text")]
    pub credential_headers: Vec<HeaderName>,
    #[serde(with = "text")]
    pub version: String,
    /// The tags in each of the two generations that remember writes.
    #[serde(with = "text")]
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

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [[route]], and its keys under it")]
pub struct RouteSettings {
    #[serde(with = "text")]
    pub path: Pattern,
    #[serde(default = "defaults::read_methods", deserialize_with = "values::methods")]
    pub methods: Vec<Method>,
    #[serde(default, with = "text")]
    pub ttl: Option<Duration>,
    #[serde(default, with = "text")]
    pub force_ttl: bool,
    #[serde(default = "defaults::jitter", with = "text")]
    pub jitter: f64,
    /// `Duration::MAX` is "forever".
    #[serde(default, deserialize_with = "values::duration_or_forever")]
    pub stale_while_revalidate: Option<Duration>,
    #[serde(default, with = "text")]
    pub stale_if_error: Option<Duration>,
    #[serde(default, with = "text")]
    pub null_ttl: Option<Duration>,
    #[serde(default, with = "text")]
    pub error_when: Option<JsonRule>,
    #[serde(default, with = "text")]
    pub null_when: Option<JsonRule>,
    #[serde(default, with = "text")]
    pub shared: bool,
    /// Callers whose checks give the same values share entries.
    #[serde(default, deserialize_with = "text::one_or_many")]
    pub shared_by: Vec<Template>,
    /// No key: the `[auth]` table, on a route with `shared_by`.
    #[serde(skip)]
    pub auth: Option<Arc<AuthSettings>>,
    #[serde(default, with = "text")]
    pub forward_credentials: bool,
    #[serde(default, with = "text")]
    pub drop_set_cookie: bool,
    #[serde(default, with = "text")]
    pub vary: Vec<HeaderName>,
    #[serde(default, with = "text")]
    pub ignore_headers: Vec<HeaderName>,
    /// A name may hold `*`.
    #[serde(default, with = "text")]
    pub ignore_query: Vec<String>,
    #[serde(default, with = "text")]
    pub tags: Vec<Template>,
    /// `None`: every table that is followed.
    #[serde(default, with = "text")]
    pub depends_on: Option<Vec<Dependency>>,
    /// `None`: it goes by the request's path.
    #[serde(default, with = "text")]
    pub graphql: Option<bool>,
    #[serde(default)]
    pub fields: BTreeMap<String, GraphqlField>,
    /// Always forwards, and reports what caching would have done.
    #[serde(default, with = "text")]
    pub shadow: bool,
    pub fallback: Option<ReplySettings>,
    pub gate: Option<GateSettings>,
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
        RouteSettings {
            path,
            methods: defaults::read_methods(),
            ttl: None,
            force_ttl: false,
            jitter: defaults::jitter(),
            stale_while_revalidate: None,
            stale_if_error: None,
            null_ttl: None,
            error_when: None,
            null_when: None,
            shared: false,
            shared_by: Vec::new(),
            auth: None,
            forward_credentials: false,
            drop_set_cookie: false,
            vary: Vec::new(),
            ignore_headers: Vec::new(),
            ignore_query: Vec::new(),
            tags: Vec::new(),
            depends_on: None,
            graphql: None,
            fields: BTreeMap::new(),
            shadow: false,
            fallback: None,
            gate: None,
            limit: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [route.gate], and its keys under it")]
pub struct GateSettings {
    #[serde(default, with = "text")]
    pub source: Option<GateSource>,
    #[serde(default, with = "text")]
    pub first_page: u64,
    #[serde(default, with = "text")]
    pub ids: Option<JsonPath>,
    #[serde(default, with = "text")]
    pub next: Option<JsonPath>,
    #[serde(default, with = "text")]
    pub total: Option<JsonPath>,
    #[serde(default, deserialize_with = "values::secret_headers")]
    pub headers: HeaderMap,
    /// Loading fills in the default, the path's last parameter.
    #[serde(default, with = "text")]
    pub id: Option<Template>,
    /// Anchored at both ends.
    #[serde(default, with = "text")]
    pub pattern: Option<IdPattern>,
    #[serde(default = "defaults::false_positive_rate", with = "text")]
    pub false_positive_rate: f64,
    #[serde(default = "defaults::seconds::<300>", with = "text")]
    pub reload: Duration,
    #[serde(default = "defaults::verify", with = "text")]
    pub verify: Rate,
    #[serde(default, with = "text")]
    pub reveal_existence: bool,
    /// Every row is in the source, and every create passes through seawall.
    #[serde(default, with = "text")]
    pub complete: bool,
    pub reply: Option<ReplySettings>,
}

#[derive(Clone, Debug)]
pub struct IdPattern(pub regex::Regex);

impl PartialEq for IdPattern {
    fn eq(&self, other: &IdPattern) -> bool {
        self.0.as_str() == other.0.as_str()
    }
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub per: Duration,
}

/// A response written in the file.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { status = 404 }")]
pub struct ReplySettings {
    #[serde(default, with = "text")]
    pub status: Option<StatusCode>,
    #[serde(default, with = "text")]
    pub headers: HeaderMap,
    #[serde(default, deserialize_with = "values::body")]
    pub body: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [[write]], and its keys under it")]
pub struct WriteSettings {
    #[serde(with = "text")]
    pub path: Pattern,
    /// Empty: every unsafe method.
    #[serde(default, deserialize_with = "values::methods")]
    pub methods: Vec<Method>,
    #[serde(default = "defaults::yes", with = "text")]
    pub defaults: bool,
    #[serde(default, with = "text")]
    pub invalidates: Vec<Template>,
    #[serde(default, with = "text")]
    pub creates: Option<Template>,
    #[serde(default, with = "text")]
    pub rejected_when: Option<JsonRule>,
    #[serde(default = "defaults::settle", with = "text")]
    pub settle: Duration,
    #[serde(default, deserialize_with = "text::one_or_many")]
    pub lock: Vec<Template>,
    #[serde(default = "defaults::seconds::<10>", with = "text")]
    pub lock_wait: Duration,
    #[serde(default = "defaults::seconds::<10>", with = "text")]
    pub lock_hold: Duration,
    pub limit: Option<LimitSettings>,
}

impl WriteSettings {
    /// Those that say what it invalidates and creates.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.invalidates.iter().chain(&self.creates)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { rate = \"100/s\" }")]
pub struct LimitSettings {
    #[serde(with = "text")]
    pub rate: Rate,
    #[serde(default, with = "text")]
    pub key: Option<Template>,
    #[serde(default, with = "text")]
    pub fleet: bool,
}

impl LimitSettings {
    pub fn reads_request(&self) -> bool {
        self.key.as_ref().is_some_and(Template::reads_request)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [[warm]], and `url` under it")]
pub struct WarmSettings {
    #[serde(with = "text")]
    pub url: PublicUrl,
    #[serde(default, deserialize_with = "values::secret_headers")]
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
