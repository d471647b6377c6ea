//! The `[database]` table.

use std::time::Duration;

use serde::Deserialize;

use super::database_url::DatabaseUrl;
use super::table_names::{Dependency, Ignored};
use super::text::{self, FromText};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [database], and `url` under it")]
pub struct DatabaseSettings {
    #[serde(with = "text")]
    pub url: DatabaseUrl,
    /// PostgreSQL only.
    #[serde(default = "publication", with = "text")]
    pub publication: String,
    #[serde(default, with = "text")]
    pub ignore: Vec<Ignored>,
    #[serde(default = "settle", with = "text")]
    pub settle: Duration,
    #[serde(default = "outage_ttl", with = "text")]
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
