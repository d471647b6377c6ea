//! Every key of the file. docs/configuration.md is the reference.

use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, HeaderName, Method, StatusCode};

use crate::model::json::{JsonPath, JsonRule};
use crate::model::pattern::Pattern;
use crate::model::template::Template;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: Address,
    pub workers: usize,
    pub upstream: Upstream,
    pub admin: Option<Admin>,
    pub cache: Cache,
    pub routes: Vec<Route>,
    pub writes: Vec<Write>,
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

#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    pub url: Origin,
    pub timeout: Duration,
    /// A PEM file whose certificates replace the system's roots.
    pub ca: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admin {
    pub listen: Address,
    pub token: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    pub memory: usize,
    pub max_body: usize,
    /// Empty: every cookie identifies a caller. A name may end in `*`.
    pub session_cookies: Vec<String>,
    pub version: String,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub path: Pattern,
    pub methods: Vec<Method>,
    pub ttl: Option<Duration>,
    pub force_ttl: bool,
    pub jitter: f64,
    /// `Duration::MAX` is "forever".
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    pub null_ttl: Option<Duration>,
    pub error_when: Option<JsonRule>,
    pub null_when: Option<JsonRule>,
    pub shared: bool,
    pub forward_credentials: bool,
    pub drop_set_cookie: bool,
    pub vary: Vec<HeaderName>,
    pub ignore_headers: Vec<HeaderName>,
    /// A name may hold `*`.
    pub ignore_query: Vec<String>,
    pub tags: Vec<Template>,
    pub gate: Option<Gate>,
}

impl Route {
    /// A route with every default.
    pub fn new(path: Pattern) -> Route {
        Route {
            path,
            methods: vec![Method::GET],
            ttl: None,
            force_ttl: false,
            jitter: 0.2,
            stale_while_revalidate: None,
            stale_if_error: None,
            null_ttl: None,
            error_when: None,
            null_when: None,
            shared: false,
            forward_credentials: false,
            drop_set_cookie: false,
            vary: Vec::new(),
            ignore_headers: Vec::new(),
            ignore_query: Vec::new(),
            tags: Vec::new(),
            gate: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Gate {
    pub source: Option<GateSource>,
    pub first_page: u64,
    pub ids: Option<JsonPath>,
    pub next: Option<JsonPath>,
    pub total: Option<JsonPath>,
    pub headers: HeaderMap,
    /// Loading fills in the default, the path's last parameter.
    pub id: Option<Template>,
    /// Anchored at both ends.
    pub pattern: Option<regex::Regex>,
    pub false_positive_rate: f64,
    pub reload: Duration,
    pub verify: Rate,
    pub reveal_existence: bool,
    pub reply: Option<Reply>,
}

/// A target may hold `{page}`, `{offset}` or `{last_id}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GateSource {
    Upstream { target: String },
    Url { origin: Origin, target: String },
    File(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub per: Duration,
}

/// A response written in the file.
#[derive(Clone, Debug)]
pub struct Reply {
    pub status: Option<StatusCode>,
    pub headers: HeaderMap,
    pub body: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub path: Pattern,
    /// Empty: every unsafe method.
    pub methods: Vec<Method>,
    pub defaults: bool,
    pub invalidates: Vec<Template>,
    pub creates: Option<Template>,
    pub rejected_when: Option<JsonRule>,
    pub settle: Duration,
}

pub const DEFAULT_SETTLE: Duration = Duration::from_secs(1);
