//! The `[database]` table.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::database_url::DatabaseUrl;
use super::syntax::*;
use super::table_names::{Dependency, Ignored};
use super::text::FromText;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [database], and `url` under it")]
#[schemars(extend("required" = []))] // A flag may give `url`.
pub struct DatabaseSettings {
    /// postgres://USER:PASSWORD@HOST/NAME, or mysql:// for MySQL and MariaDB. Required, unless --database is given.
    #[serde(with = "Text")]
    pub url: DatabaseUrl,
    /// The PostgreSQL publication to follow. Default: seawall.
    #[serde(default = "publication", with = "Word")]
    pub publication: String,
    /// Tables, and columns such as users.last_login, whose change alone is no change.
    #[serde(default, with = "List")]
    pub ignore: Vec<Ignored>,
    /// What is fetched this soon after a change lives only until then. 0s if no replica is read. Default: 1s.
    #[serde(default = "settle", with = "Period")]
    pub settle: Duration,
    /// Caps lifetimes while the stream is down or behind. Default: 10s.
    #[serde(default = "outage_ttl", with = "Period")]
    pub outage_ttl: Duration,
}

fn publication() -> String {
    "seawall".to_owned()
}

fn settle() -> Duration {
    Duration::from_secs(1)
}

fn outage_ttl() -> Duration {
    Duration::from_secs(10)
}

impl FromText for DatabaseUrl {
    const EXPECTED: &str = "a URL such as \"postgres://user:password@host/database\" or \"mysql://…\"";

    fn from_text(text: &str) -> Result<DatabaseUrl, String> {
        text.parse()
    }
}

impl FromText for Ignored {
    const EXPECTED: &str = "a table or a column, such as \"sessions\" or \"users.last_login\"";

    fn from_text(text: &str) -> Result<Ignored, String> {
        text.trim().parse()
    }
}

impl FromText for Dependency {
    const EXPECTED: &str = "a table or some of its rows, such as \"categories\" or \"shops.id = {id}\"";

    fn from_text(text: &str) -> Result<Dependency, String> {
        text.trim().parse()
    }
}
