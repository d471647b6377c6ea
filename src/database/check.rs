//! Compares what a config names with what the database has.

use super::catalogue::{ColumnType, Table, TableName};
use super::depends::{Index, find_column};
use super::driver::{Finding, WantedTable};
use super::interests::Interests;
use crate::config::dependency::Dependency;
use crate::config::table_names::{ColumnName, Ignored, TablePattern};

/// The tables and columns that are named and cannot be followed.
pub fn names(index: &Index, interests: &Interests, ignore: &[Ignored]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for dependent in &interests.dependents {
        for dependency in dependent.depends_on.iter().flatten() {
            for finding in about_dependency(index, dependency, ignore) {
                let problem = format!("{} depends on `{dependency}`, but {}", dependent.name, finding.problem);
                findings.push(Finding { problem, ..finding });
            }
        }
    }
    for gate in &interests.gates {
        if let Err(cause) = gate_column(index, &gate.source) {
            findings.push(Finding::error(format!("the gate of {} cannot load: {cause}", gate.route), ""));
        }
    }
    for ignored in ignore {
        let is_table = ignored.table.as_ref().is_some_and(|pattern| !index.find(pattern).is_empty());
        if !is_table && ignored_columns(index, ignored).is_empty() {
            findings.push(Finding::advice(format!("`ignore` lists `{ignored}`, which is no table or column"), ""));
        }
    }
    findings
}

fn about_dependency(index: &Index, dependency: &Dependency, ignore: &[Ignored]) -> Vec<Finding> {
    let tables = index.find(&dependency.table);
    if tables.is_empty() {
        return vec![Finding::error(no_such_table(index, &dependency.table), "")];
    }
    let mut findings = Vec::new();
    for table in tables {
        let name = &table.name;
        if let Some(why) = &table.not_followed {
            findings.push(Finding::error(format!("{name} is not followed: {why}"), ""));
        }
        let mut ignored = ignore.iter().filter_map(|ignored| ignored.table.as_ref());
        if !dependency.table.is_wildcard() && ignored.any(|pattern| pattern.matches(&name.schema, &name.name)) {
            findings.push(Finding::error(format!("`ignore` lists {name}, so its changes show only at `ttl`"), ""));
        }
        let picks_rows = dependency.template().is_some();
        for column in dependency.columns() {
            match find_column(table, column) {
                None => findings.push(Finding::error(no_such_column(table, column), "")),
                Some(found) if picks_rows && found.kind == ColumnType::Other => findings.push(Finding::advice(
                    format!("only a stored integer, UUID or text can pick rows, so any change to {name} counts"),
                    "",
                )),
                Some(_) => {}
            }
        }
    }
    findings
}

/// The one column that a gate's source names, as the database spells it.
pub fn gate_column(index: &Index, source: &ColumnName) -> Result<(TableName, String, ColumnType), String> {
    let table = match index.find(&source.table)[..] {
        [] => return Err(no_such_table(index, &source.table)),
        [table] => table,
        [a, b, ..] => return Err(format!("`{}` could be {} or {}; add its schema", source.table, a.name, b.name)),
    };
    if let Some(why) = &table.not_followed {
        return Err(format!("{} is not followed: {why}", table.name));
    }
    let column = find_column(table, &source.column).ok_or_else(|| no_such_column(table, &source.column))?;
    if column.kind == ColumnType::Other {
        return Err(format!("{source} is not a stored integer, UUID or text"));
    }
    Ok((table.name.clone(), column.name.clone(), column.kind))
}

/// What the driver has to check for each table.
pub fn wanted(index: &Index, interests: &Interests, ignore: &[Ignored]) -> Vec<WantedTable> {
    // To see that only an ignored column changed takes the old values too.
    let ignored: Vec<_> = ignore.iter().flat_map(|ignored| ignored_columns(index, ignored)).collect();
    let gated: Vec<_> = interests.gates.iter().flat_map(|gate| gate_column(index, &gate.source)).collect();
    let mut wanted = Vec::new();
    for Table { name, columns, .. } in &index.catalogue.tables {
        let is_compared =
            |column: &&str| interests.naming(name, column).next().is_some() || ignored.contains(&(name, column));
        let columns = columns.iter().map(|column| column.name.as_str());
        let compared: Vec<String> = columns.filter(is_compared).map(str::to_owned).collect();
        let scanned: Vec<String> = gated.iter().filter(|gate| gate.0 == *name).map(|gate| gate.1.clone()).collect();
        let is_named = interests.dependencies().any(|dependency| dependency.table.matches(&name.schema, &name.name));
        if is_named || !compared.is_empty() || !scanned.is_empty() {
            wanted.push(WantedTable { table: name.clone(), compared, scanned });
        }
    }
    wanted
}

fn ignored_columns<'a>(index: &'a Index, ignored: &Ignored) -> Vec<(&'a TableName, &'a str)> {
    let Some(pattern) = &ignored.column else { return Vec::new() };
    let mut found = Vec::new();
    for Table { name, columns, .. } in index.find(&pattern.table) {
        let matching = columns.iter().filter(|column| pattern.matches(&name.schema, &name.name, &column.name));
        found.extend(matching.map(|column| (name, column.name.as_str())));
    }
    found
}

fn no_such_table(index: &Index, pattern: &TablePattern) -> String {
    let names = index.catalogue.tables.iter().map(|table| table.name.name.as_str());
    format!("the database has no table `{pattern}`{}", suggestion(pattern.name(), names))
}

fn no_such_column(table: &Table, column: &str) -> String {
    let names = table.columns.iter().map(|column| column.name.as_str());
    format!("{} has no column `{column}`{}", table.name, suggestion(column, names))
}

fn suggestion<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> String {
    let nearest = names.map(|name| (strsim::damerau_levenshtein(wrong, name), name)).min();
    match nearest {
        Some((1..=2, name)) => format!(" (did you mean `{name}`?)"),
        _ => String::new(),
    }
}
