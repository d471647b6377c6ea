//! The `[route.fields]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::syntax::*;
use super::table_names::Dependency;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { depends_on = [\"posts\"] }, or {} if it adds nothing")]
pub struct GraphqlField {
    /// Tables, or rows such as `posts.id = {arg:id}`, whose change ends a query with this field. Default: none.
    #[serde(default, with = "List")]
    pub depends_on: Vec<Dependency>,
    /// A query with this field is never shared.
    #[serde(default, with = "Flag")]
    pub personal: bool,
}

pub fn is_graphql_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
