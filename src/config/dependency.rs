//! What an entry depends on in the database: the items of `depends_on`, and the `narrow` lists that may replace them.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::syntax::*;
use super::table_names::{ColumnName, TablePattern};
use crate::patterns::template::{Source, Template};

/// An item of `depends_on`.
#[derive(Clone, Debug, PartialEq)]
pub struct Dependency {
    pub table: TablePattern,
    pub part: TablePart,
}

/// Which changes to a table count.
#[derive(Clone, Debug, PartialEq)]
pub enum TablePart {
    /// `shops`: any change.
    Whole,
    /// `shops(name, city)`: a new row, a deleted row, or a change to one of these columns in any row.
    Columns(Vec<String>),
    /// `shops.id = {id}`: a change to a row that has one of the values. If there is none, the whole table counts, unless
    /// it is written with `in`.
    Rows { column: String, values: Template, may_be_none: bool },
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `only` and `depends_on`")]
pub struct Narrowing {
    /// The query parameters, or a GraphQL field's arguments, that a request may have. `order=id` must have that value.
    #[serde(with = "List")]
    pub only: Vec<String>,
    /// What such a request depends on, in place of the wider depends_on.
    #[serde(with = "List")]
    pub depends_on: Vec<Dependency>,
}

impl Dependency {
    pub fn template(&self) -> Option<&Template> {
        match &self.part {
            TablePart::Rows { values, .. } => Some(values),
            TablePart::Whole | TablePart::Columns(_) => None,
        }
    }

    pub fn reads_response(&self) -> bool {
        self.template().is_some_and(Template::reads_response)
    }

    pub fn columns(&self) -> &[String] {
        match &self.part {
            TablePart::Whole => &[],
            TablePart::Columns(columns) => columns,
            TablePart::Rows { column, .. } => std::slice::from_ref(column),
        }
    }
}

impl Narrowing {
    /// `given` has each parameter or argument of a request, with its value if that is one text.
    pub fn applies_to(&self, given: &[(String, Option<String>)]) -> bool {
        let is_item = |item: &String, (name, value): &(String, Option<String>)| match item.split_once('=') {
            None => item == name,
            Some((fixed, to)) => fixed.trim() == name && Some(to.trim()) == value.as_deref(),
        };
        let mut fixed = self.only.iter().filter(|item| item.contains('='));
        given.iter().all(|pair| self.only.iter().any(|item| is_item(item, pair)))
            && fixed.all(|item| given.iter().any(|pair| is_item(item, pair)))
    }
}

impl FromStr for Dependency {
    type Err = String;

    fn from_str(text: &str) -> Result<Dependency, String> {
        // The operator comes before any quote or placeholder, which may hold anything.
        let head = text.split(['{', '\'']).next().unwrap_or(text).to_ascii_lowercase();
        if let Some(at) = head.find('=') {
            return rows(text, &text[..at], &text[at + "=".len()..], false);
        }
        if let Some(at) = head.find(" in ") {
            return rows(text, &text[..at], &text[at + " in ".len()..], true);
        }
        if let Some((table, list)) = text.trim_end().strip_suffix(')').and_then(|open| open.split_once('(')) {
            let columns = list.split(',').map(|name| Ok(one_column(text, &format!("{table}.{name}"))?.column));
            let columns = columns.collect::<Result<_, String>>()?;
            return Ok(Dependency { table: table.parse()?, part: TablePart::Columns(columns) });
        }
        let table = text.parse().map_err(|cause| format!("{cause}, or pick rows with `shops.id = {{id}}`"))?;
        Ok(Dependency { table, part: TablePart::Whole })
    }
}

fn rows(text: &str, column: &str, value: &str, may_be_none: bool) -> Result<Dependency, String> {
    let ColumnName { table, column } = one_column(text, column)?;
    let value = value.trim();
    let unquoted = value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    let values: Template = unquoted.unwrap_or(value).parse()?;
    // Such as `{a} AND b = 2`, which would be taken for one long value that no row has.
    if unquoted.is_none() && values.sole_source().is_none() && value.contains([' ', '=']) {
        return Err(format!("`{text}` must compare one column with one value; put text with spaces in 'quotes'"));
    }
    // A request that names no row usually gets all of them.
    if may_be_none && !matches!(values.sole_source(), Some(Source::Response(_))) {
        return Err(format!("in `{text}`, `in` takes one `{{response:…}}`; compare other values with `=`"));
    }
    Ok(Dependency { table, part: TablePart::Rows { column, values, may_be_none } })
}

fn one_column(text: &str, name: &str) -> Result<ColumnName, String> {
    let name: ColumnName = name.parse()?;
    if name.column.ends_with('*') {
        return Err(format!("`{text}` must name each column in full, like `shops.id = {{id}}` or `shops(name, city)`"));
    }
    Ok(name)
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.part {
            TablePart::Whole => self.table.fmt(f),
            TablePart::Columns(columns) => write!(f, "{}({})", self.table, columns.join(", ")),
            TablePart::Rows { column, values, may_be_none } => {
                write!(f, "{}.{column} {} {}", self.table, if *may_be_none { "in" } else { "=" }, values.as_str())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn a_condition_that_is_no_simple_comparison_is_refused() {
        for text in ["id = {id}", "shops.id =", "shops.id >= 3", "shops.id == {id}", "a.b = {x} and c = 1", "a.id {id}"]
        {
            assert!(text.parse::<Dependency>().is_err(), "{text}");
        }
        for text in ["a()", "a(b", "a(b c)", "a(*)", "a(b) = {id}", "a.b in {query:id}", "a.b in 3"] {
            assert!(text.parse::<Dependency>().is_err(), "{text}");
        }
        for text in ["s.a (b, \"C\")", "a.b IN {response:$[?@.x == 1].id}", "a.b = 'x in (y)'"] {
            assert!(text.parse::<Dependency>().is_ok(), "{text}");
        }
        for text in ["a.b={id}", "s.a.b = 'two words'", "a.b = {response:$[?@.x == 1].id}", "a.b = shop-{id}"] {
            assert!(text.parse::<Dependency>().is_ok(), "{text}");
        }
    }

    #[test]
    fn a_narrow_list_applies_only_if_nothing_else_is_given_and_each_fixed_value_is() {
        let narrowing = Narrowing { only: vec!["limit".into(), "order = -id".into()], depends_on: Vec::new() };
        let applies = |query: &str| {
            let pairs = form_urlencoded::parse(query.as_bytes()).into_owned();
            narrowing.applies_to(&Vec::from_iter(pairs.map(|(name, value)| (name, Some(value)))))
        };
        assert_eq!(["order=-id", "limit=5&order=-id"].map(applies), [true; 2]);
        assert_eq!(["", "limit=5", "order=name", "order=-id&order=name", "order=-id&q="].map(applies), [false; 5]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_text_is_a_dependency_or_is_refused_with_an_example(text in "([.*=' \"{}(),é]|id| in ){0,9}") {
            if let Err(reason) = text.parse::<Dependency>() {
                prop_assert!(reason.contains('`'));
            }
        }
    }
}
