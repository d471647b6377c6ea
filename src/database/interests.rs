//! What the routes want of the database. A reload replaces it.

use std::sync::Arc;

use super::catalogue::TableName;
use super::changes::Changes;
use crate::config::dependency::Dependency;
use crate::config::table_names::ColumnName;

#[derive(Default)]
pub struct Interests {
    pub dependents: Vec<Dependent>,
    pub gates: Vec<Arc<GateFeed>>,
}

/// A route, or anything else that has a `depends_on`.
pub struct Dependent {
    /// What messages call it.
    pub name: String,
    /// `None` stands for every table.
    pub depends_on: Option<Vec<Dependency>>,
}

/// A gate with a `table:` source.
pub struct GateFeed {
    /// The path pattern of its route.
    pub route: Arc<str>,
    pub source: ColumnName,
    /// Differs between two gates whose `id_hashes` differ.
    pub pattern: String,
    /// What the gate has to be told of an id.
    pub id_hashes: Box<PrintsOfId>,
}

type PrintsOfId = dyn Fn(&str) -> Vec<u64> + Send + Sync;

impl Interests {
    pub fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        self.dependents.iter().flat_map(|dependent| dependent.depends_on.iter().flatten())
    }

    /// The dependencies that need a column's old values: to pick rows, or to see whether it changed.
    pub fn naming(&self, table: &TableName, column: &str) -> impl Iterator<Item = &Dependency> {
        self.dependencies().filter(move |dependency| {
            dependency.table.matches(&table.schema, &table.name)
                && dependency.columns().iter().any(|name| name.eq_ignore_ascii_case(column))
        })
    }

    pub fn picks_rows_by(&self, table: &TableName, column: &str) -> bool {
        self.naming(table, column).any(|dependency| dependency.template().is_some())
    }

    pub fn gates_of(&self, table: &TableName) -> impl Iterator<Item = &Arc<GateFeed>> {
        self.gates.iter().filter(|gate| gate.source.table.matches(&table.schema, &table.name))
    }

    /// Equal for two instances if the same stream can keep the gates of both.
    pub fn gate_settings(&self) -> Vec<String> {
        let describe = |gate: &Arc<GateFeed>| format!("{} {} {}", gate.route, gate.source, gate.pattern);
        let mut settings: Vec<String> = self.gates.iter().map(describe).collect();
        settings.sort();
        settings
    }

    pub fn everything(&self, changes: &mut Changes) {
        changes.everything();
        self.gates.iter().for_each(|gate| changes.gate(&gate.route).distrust());
    }
}
