//! The `[database]` table.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::database_url::DatabaseUrl;
use super::defaults;
use super::syntax::*;
use super::table_names::Ignored;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [database], and `url` under it")]
#[schemars(extend("required" = []))] // A flag may give `url`.
pub struct DatabaseSettings {
    /// postgres://USER:PASSWORD@HOST/NAME, or mysql:// for MySQL and MariaDB. Required, unless --database is given.
    #[serde(with = "Text")]
    pub url: DatabaseUrl,
    /// The PostgreSQL publication to follow. Default: seawall.
    #[serde(default = "defaults::publication", with = "Word")]
    pub publication: String,
    /// Tables, and columns such as users.last_login, whose change alone is no change.
    #[serde(default, with = "List")]
    pub ignore: Vec<Ignored>,
    /// What is fetched this soon after a change lives only until then. 0s if no replica is read. Default: 1s.
    #[serde(default = "defaults::settle", with = "Period")]
    pub settle: Duration,
    /// Caps lifetimes while the stream is down or behind. Default: 10s.
    #[serde(default = "defaults::seconds::<10>", with = "Period")]
    pub outage_ttl: Duration,
}
