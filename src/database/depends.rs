//! From `depends_on` to an entry's tags.

use std::time::Duration;

use foldhash::HashMap;

use super::catalogue::{Catalogue, Column, Table};
use super::tags;
use crate::cache::tag::Tag;
use crate::config::dependency::{Dependency, TablePart};
use crate::config::table_names::TablePattern;
use crate::patterns::template::{Scope, Source};

/// With more values than this, an entry depends on the whole table.
const MAX_ROWS: usize = 1000;

/// What an entry depends on.
#[derive(Debug, Default)]
pub struct Dependencies {
    pub tags: Vec<Tag>,
    /// It names a table whose changes may not be in the stream, so it must live no longer than this.
    pub max_age: Option<Duration>,
}

/// A catalogue in which a fill finds its tables without reading all of them.
#[derive(Debug, Default)]
pub struct Index {
    pub catalogue: Catalogue,
    by_name: HashMap<String, Vec<usize>>,
}

impl Index {
    pub fn new(catalogue: Catalogue) -> Index {
        let mut by_name = HashMap::<String, Vec<usize>>::default();
        for (index, table) in catalogue.tables.iter().enumerate() {
            by_name.entry(table.name.name.to_ascii_lowercase()).or_default().push(index);
        }
        Index { catalogue, by_name }
    }

    /// A `*` stands only for tables that are followed.
    pub fn find(&self, pattern: &TablePattern) -> Vec<&Table> {
        let tables = &self.catalogue.tables;
        let matches = |table: &&Table| pattern.matches(&table.name.schema, &table.name.name);
        if pattern.is_wildcard() {
            return tables.iter().filter(|table| table.not_followed.is_none()).filter(matches).collect();
        }
        let named = self.by_name.get(&pattern.name().to_ascii_lowercase());
        named.into_iter().flatten().map(|index| &tables[*index]).filter(matches).collect()
    }

    /// `None` stands for every table. Whatever cannot be resolved depends on more, never on less.
    pub fn dependencies(&self, depends_on: Option<&[Dependency]>, scope: &Scope, outage_ttl: Duration) -> Dependencies {
        let Some(depends_on) = depends_on else {
            return Dependencies { tags: vec![Tag::ANY_CHANGE], max_age: None };
        };
        let mut found = Dependencies::default();
        for dependency in depends_on {
            let tables = self.find(&dependency.table);
            let has_unfollowed = tables.iter().any(|table| table.not_followed.is_some());
            if tables.is_empty() || has_unfollowed {
                found.tags.push(Tag::ANY_CHANGE);
            }
            if has_unfollowed {
                found.max_age = Some(outage_ttl);
            }
            for table in tables {
                found.tags.push(Tag::DATABASE);
                match part_tags(table, &dependency.part, scope) {
                    Some(tags) => found.tags.extend(tags),
                    None => found.tags.push(tags::table(&table.name)),
                }
            }
        }
        found.tags.sort_unstable();
        found.tags.dedup();
        found
    }
}

pub fn find_column<'a>(table: &'a Table, name: &str) -> Option<&'a Column> {
    let exact = table.columns.iter().find(|column| column.name == name);
    exact.or_else(|| table.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name)))
}

/// `None` if the whole table counts, which it also does if its part cannot be told.
fn part_tags(table: &Table, part: &TablePart, scope: &Scope) -> Option<Vec<Tag>> {
    let mut found = vec![tags::all_rows(&table.name)];
    match part {
        TablePart::Whole => return None,
        TablePart::Columns(columns) => {
            found.push(tags::insert_or_delete(&table.name));
            for name in columns {
                found.push(tags::update(&table.name, &find_column(table, name)?.name));
            }
        }
        TablePart::Rows { column, values, may_be_none } => {
            let column = find_column(table, column)?;
            let values = match values.sole_source() {
                // A response that could not be read may show any row. In one that was, empty text is a value too.
                Some(Source::Response(path)) => path.texts(scope.response?),
                _ => values.expand(scope).ok()?,
            };
            if values.is_empty() {
                return may_be_none.then(Vec::new);
            }
            if values.len() > MAX_ROWS || !values.iter().all(|value| tags::fits(column.kind, value)) {
                return None;
            }
            let column = tags::column(&table.name, &column.name);
            found.push(column);
            found.extend(values.iter().map(|value| tags::row(column, value)));
        }
    }
    Some(found)
}
