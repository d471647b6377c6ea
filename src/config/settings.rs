//! The top of the file, and its small tables. Editors show each key's doc comment; docs/configuration.md is the reference.

use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, HeaderName};
use schemars::JsonSchema;
use serde::Deserialize;

use super::address::{Address, Origin, PublicUrl};
use super::auth::AuthSettings;
use super::database::DatabaseSettings;
use super::redis::RedisSettings;
use super::route::{RouteSettings, WriteSettings};
use super::syntax::*;
use super::values::Secret;
use super::{defaults, machine, values};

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

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [admin], and `listen` under it")]
pub struct AdminSettings {
    /// Default: 127.0.0.1:9901.
    #[serde(default = "defaults::admin", with = "Text")]
    pub listen: Address,
    /// Sent as `Authorization: Bearer TOKEN`. Without one, purges work only on loopback.
    #[serde(default, deserialize_with = "values::token")]
    #[schemars(with = "Word")]
    pub token: Option<Secret>,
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
    /// Not in the file: whether there is a `[database]`, without which entries lack its tags.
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
