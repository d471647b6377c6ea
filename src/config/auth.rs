//! The `[auth]` table.

use std::time::Duration;

use http::uri::PathAndQuery;
use serde::Deserialize;

use super::table_names::Dependency;
use super::text::{self, FromText};
use crate::patterns::template::Template;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [auth], and `check` under it")]
pub struct AuthSettings {
    #[serde(with = "text")]
    pub check: PathAndQuery,
    /// Makes the check a POST of this JSON.
    #[serde(default, with = "text")]
    pub body: Option<String>,
    #[serde(default = "ttl", with = "text")]
    pub ttl: Duration,
    /// `None`: every table that is followed.
    #[serde(default, with = "text")]
    pub depends_on: Option<Vec<Dependency>>,
    /// No key: each distinct `shared_by` of the routes. One check finds a caller's group under all of them.
    #[serde(skip)]
    pub groupings: Vec<Vec<Template>>,
}

fn ttl() -> Duration {
    Duration::from_secs(10)
}

impl FromText for PathAndQuery {
    const EXPECTED: &str = "a path on the upstream, such as \"/api/me\"";

    fn from_text(text: &str) -> Result<PathAndQuery, String> {
        let target = Some(text.trim()).filter(|target| target.starts_with('/'));
        target.and_then(|target| target.parse().ok()).ok_or_else(|| format!("this must be {}", Self::EXPECTED))
    }
}
