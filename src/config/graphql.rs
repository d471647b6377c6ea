//! The `[route.fields]` table.

use serde::Deserialize;

use super::table_names::Dependency;
use super::text;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { depends_on = [\"posts\"] }, or {} if it adds nothing")]
pub struct GraphqlField {
    #[serde(default, with = "text")]
    pub depends_on: Vec<Dependency>,
    /// A query that selects it is never shared.
    #[serde(default, with = "text")]
    pub personal: bool,
}

pub fn is_graphql_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
