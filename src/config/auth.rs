//! The `[auth]` table.

use std::time::Duration;

use http::uri::PathAndQuery;
use schemars::JsonSchema;
use serde::Deserialize;

use super::defaults;
use super::dependency::Dependency;
use super::syntax::*;
use super::text::FromText;
use crate::patterns::template::Template;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [auth], and `check` under it")]
pub struct AuthSettings {
    /// The API's own "who am I", such as /api/me. It is asked with the caller's credentials.
    #[serde(with = "Text")]
    pub check: PathAndQuery,
    /// Makes the check a POST of this JSON.
    #[serde(default, with = "Text")]
    pub body: Option<String>,
    /// How long its answer stands, and so how long a revoked login lasts. Default: 10s.
    #[serde(default = "defaults::seconds::<10>", with = "Period")]
    pub ttl: Duration,
    /// Tables, or rows such as `users.id = {response:$.id}`, whose change ends it sooner. Default: every table.
    #[serde(default, with = "List")]
    pub depends_on: Option<Vec<Dependency>>,
    /// Not in the file: each distinct `shared_by` of the routes. One check finds a caller's group under all of them.
    #[serde(skip)]
    pub groupings: Vec<Vec<Template>>,
}

impl FromText for PathAndQuery {
    const EXPECTED: &str = "a path on the upstream, such as \"/api/me\"";

    fn from_text(text: &str) -> Result<PathAndQuery, String> {
        let target = Some(text.trim()).filter(|target| target.starts_with('/'));
        target.and_then(|target| target.parse().ok()).ok_or_else(|| format!("this must be {}", Self::EXPECTED))
    }
}
