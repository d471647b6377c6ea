//! The `[route.gate]` table.

use std::time::Duration;

use http::HeaderMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::address::GateSource;
use super::reply::ReplySettings;
use super::syntax::*;
use super::table_names::ColumnName;
use super::values::{IdPattern, Rate};
use super::{defaults, values};
use crate::json::JsonPath;
use crate::patterns::template::Template;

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
    pub fn table(&self) -> Option<&ColumnName> {
        match &self.source {
            Some(GateSource::Table(column)) => Some(column),
            _ => None,
        }
    }
}
