//! The rules that turn a stream's events, and differences in the catalogue, into changes. No I/O happens here.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;

use super::catalogue::{Catalogue, Column, ColumnType, Table, TableName};
use super::changes::{Changes, TableChanges};
use super::depends::Index;
use super::driver::{Cell, Relation, RowChange};
use super::interests::{GateFeed, Interests};
use super::tags;
use crate::cache::tag::Tag;
use crate::config::table_names::Ignored;

pub struct Translator {
    index: Arc<Index>,
    interests: Arc<Interests>,
    ignore: Vec<Ignored>,
    plans: HashMap<TableName, Plan>,
}

/// What to do with the rows of one relation.
struct Plan {
    relation: Arc<Relation>,
    /// The table itself, and each table that it is a partition of.
    targets: Vec<Target>,
    /// The tables that a delete here changes unseen.
    deletes_reach: Vec<TableName>,
    /// The same for a change to a column.
    updates_reach: Vec<(usize, Vec<TableName>)>,
}

struct Target {
    name: Arc<TableName>,
    is_ignored: bool,
    /// The columns whose change is a change.
    significant: Vec<usize>,
    /// The columns whose values become tags, each with its own tag.
    compared: Vec<(usize, Tag)>,
    /// The tags of the other columns that an entry could depend on.
    other_columns: Vec<Tag>,
    insert_or_delete: Tag,
    /// The tag for an update of each column, with the column's place, unless the stream lacks it.
    updates: Vec<(Option<usize>, Tag)>,
    /// Each with its column, unless the stream lacks that.
    gates: Vec<(Option<usize>, Arc<GateFeed>)>,
}

impl Translator {
    pub fn new(index: Arc<Index>, interests: Arc<Interests>, ignore: &[Ignored]) -> Translator {
        Translator { index, interests, ignore: ignore.to_vec(), plans: HashMap::default() }
    }

    pub fn is_for(&self, index: &Arc<Index>, interests: &Arc<Interests>) -> bool {
        Arc::ptr_eq(&self.index, index) && Arc::ptr_eq(&self.interests, interests)
    }

    /// False for a table that is newer than the catalogue, and has not been met yet.
    pub fn knows(&self, name: &TableName) -> bool {
        self.plans.contains_key(name) || self.catalogue().table(name).is_some()
    }

    pub fn rows(&mut self, relation: &Arc<Relation>, rows: &[RowChange], changes: &mut Changes) {
        if self.plans.get(&relation.table).is_none_or(|plan| plan.relation != *relation) {
            self.plans.insert(relation.table.clone(), self.plan(relation));
        }
        let plan = &self.plans[&relation.table];
        // It was dropped or renamed since, so nothing says which tables it was part of.
        if plan.targets.is_empty() {
            return self.everything(changes);
        }
        for target in &plan.targets {
            target.apply(rows, changes);
        }
        if rows.iter().any(|row| row.after.is_none()) {
            plan.deletes_reach.iter().for_each(|child| self.all_rows(child, changes));
        }
        for (column, children) in &plan.updates_reach {
            if rows.iter().any(|row| row.before.is_some() && row.after.is_some() && may_differ(row, *column)) {
                children.iter().for_each(|child| self.any_rows(child, changes));
            }
        }
    }

    /// Any row of a table may have changed.
    pub fn table(&self, name: &TableName, changes: &mut Changes) {
        let Some(table) = self.catalogue().table(name) else { return self.everything(changes) };
        for name in lineage(table) {
            self.any_rows(name, changes);
        }
        for child in self.reach(table.cascades.iter().map(|cascade| &cascade.child)) {
            self.any_rows(&child, changes);
        }
    }

    pub fn everything(&self, changes: &mut Changes) {
        self.interests.everything(changes);
    }

    /// What DDL has done since the `old` catalogue was read.
    pub fn difference(&self, old: &Catalogue, changes: &mut Changes) {
        let (old, new) = (followed(old), followed(self.catalogue()));
        // A `*` may now stand for one more table.
        if new.keys().any(|name| !old.contains_key(name)) {
            changes.everything();
        }
        for (name, table) in old.iter().chain(&new) {
            if old.get(name) != new.get(name) {
                lineage(table).for_each(|name| self.any_rows(name, changes));
            }
        }
    }

    /// Rows may have changed or gone.
    fn all_rows(&self, name: &TableName, changes: &mut Changes) {
        if !self.is_ignored(name) {
            changes.table(&Arc::new(name.clone())).all_rows();
        }
    }

    /// There may be new ids too.
    fn any_rows(&self, name: &TableName, changes: &mut Changes) {
        self.all_rows(name, changes);
        self.interests.gates_of(name).for_each(|gate| changes.gate(&gate.route).distrust());
    }

    fn is_ignored(&self, name: &TableName) -> bool {
        let parents = self.catalogue().table(name).into_iter().flat_map(|table| &table.parents);
        std::iter::once(name).chain(parents).any(|name| {
            let mut tables = self.ignore.iter().filter_map(|ignored| ignored.table.as_ref());
            tables.any(|pattern| pattern.matches(&name.schema, &name.name))
        })
    }

    fn plan(&self, relation: &Arc<Relation>) -> Plan {
        let mut plan = Plan {
            relation: relation.clone(),
            targets: Vec::new(),
            deletes_reach: Vec::new(),
            updates_reach: Vec::new(),
        };
        let Some(table) = self.catalogue().table(&relation.table) else { return plan };
        plan.targets = lineage(table).map(|name| self.target(name, table, relation)).collect();
        let on_delete = table.cascades.iter().filter(|cascade| cascade.on_delete);
        plan.deletes_reach = self.reach(on_delete.map(|cascade| &cascade.child));
        for cascade in &table.cascades {
            for column in cascade.on_update_of.iter().filter_map(|column| position(relation, column)) {
                plan.updates_reach.push((column, self.reach([&cascade.child].into_iter())));
            }
        }
        plan
    }

    fn target(&self, name: &TableName, table: &Table, relation: &Relation) -> Target {
        let is_significant = |index: &usize| {
            let mut ignored = self.ignore.iter().filter_map(|ignored| ignored.column.as_ref());
            let column = &relation.columns[*index];
            !ignored.any(|ignored| lineage(table).any(|name| ignored.matches(&name.schema, &name.name, column)))
        };
        let (mut compared, mut other_columns) = (Vec::new(), Vec::new());
        for column in table.columns.iter().filter(|column| column.kind != ColumnType::Other) {
            let tag = tags::column(name, &column.name);
            match position(relation, &column.name) {
                Some(index) if self.interests.picks_rows_by(name, &column.name) => compared.push((index, tag)),
                _ => other_columns.push(tag),
            }
        }
        let gates = self.interests.gates_of(name).map(|gate| (position(relation, &gate.source.column), gate.clone()));
        let update = |column: &Column| (position(relation, &column.name), tags::update(name, &column.name));
        Target {
            name: Arc::new(name.clone()),
            is_ignored: self.is_ignored(name) || self.is_ignored(&table.name),
            significant: (0..relation.columns.len()).filter(is_significant).collect(),
            compared,
            other_columns,
            insert_or_delete: tags::insert_or_delete(name),
            updates: table.columns.iter().map(update).collect(),
            gates: gates.collect(),
        }
    }

    /// These tables, and all that cascade from them.
    fn reach<'a>(&self, children: impl Iterator<Item = &'a TableName>) -> Vec<TableName> {
        let (mut reached, mut pending) = (Vec::new(), children.cloned().collect::<Vec<_>>());
        while let Some(name) = pending.pop() {
            if !reached.contains(&name) {
                let cascades = self.catalogue().table(&name).into_iter().flat_map(|table| &table.cascades);
                pending.extend(cascades.map(|cascade| cascade.child.clone()));
                reached.push(name);
            }
        }
        reached
    }

    fn catalogue(&self) -> &Catalogue {
        &self.index.catalogue
    }
}

impl Target {
    fn apply(&self, rows: &[RowChange], changes: &mut Changes) {
        // Even for an ignored table: a gate that missed an id would invent a 404.
        for (column, gate) in &self.gates {
            rows.iter().for_each(|row| teach(gate, row, *column, changes));
        }
        if self.is_ignored {
            return;
        }
        let changed: Vec<&RowChange> = rows.iter().filter(|row| self.is_changed_by(row)).collect();
        if changed.is_empty() {
            return;
        }
        let table = changes.table(&self.name);
        if table.has_all_rows() {
            return;
        }
        self.other_columns.iter().for_each(|tag| table.add(*tag));
        if changed.iter().any(|row| row.before.is_none() || row.after.is_none()) {
            table.add(self.insert_or_delete);
        } else {
            for &(index, update) in &self.updates {
                if index.is_none_or(|index| changed.iter().any(|row| may_differ(row, index))) {
                    table.add(update);
                }
            }
        }
        for row in changed {
            self.add_row_tags(row, table);
        }
    }

    fn add_row_tags(&self, row: &RowChange, table: &mut TableChanges) {
        for &(index, column) in &self.compared {
            let after = row.after.iter().filter(|_| may_differ(row, index));
            for cells in row.before.iter().chain(after) {
                match cells.get(index) {
                    Some(Cell::Null) => {}
                    Some(Cell::Value(value)) => table.add(tags::row(column, &String::from_utf8_lossy(value))),
                    _ => table.add(column),
                }
            }
        }
    }

    fn is_changed_by(&self, row: &RowChange) -> bool {
        row.before.is_none() || row.after.is_none() || self.significant.iter().any(|index| may_differ(row, *index))
    }
}

fn teach(gate: &GateFeed, row: &RowChange, column: Option<usize>, changes: &mut Changes) {
    let Some(after) = &row.after else { return };
    if column.is_some_and(|index| !may_differ(row, index)) {
        return;
    }
    match column.and_then(|index| after.get(index)) {
        Some(Cell::Null) => {}
        Some(Cell::Value(value)) => {
            let ids = changes.gate(&gate.route);
            if !ids.is_incomplete() {
                (gate.id_hashes)(&id_text(value)).into_iter().for_each(|id_hash| ids.add(id_hash));
            }
        }
        _ => changes.gate(&gate.route).distrust(),
    }
}

/// A `CHAR` column pads its values with spaces, which a URL does not.
pub fn id_text(value: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(value.trim_ascii_end())
}

/// False only if the column is known to be the same before and after.
fn may_differ(row: &RowChange, index: usize) -> bool {
    let (Some(before), Some(after)) = (&row.before, &row.after) else { return true };
    match (before.get(index), after.get(index)) {
        (_, Some(Cell::Unchanged)) => false,
        (Some(before @ (Cell::Null | Cell::Value(_))), Some(after)) => before != after,
        _ => true,
    }
}

fn position(relation: &Relation, column: &str) -> Option<usize> {
    let exact = relation.columns.iter().position(|name| name == column);
    exact.or_else(|| relation.columns.iter().position(|name| name.eq_ignore_ascii_case(column)))
}

fn lineage(table: &Table) -> impl Iterator<Item = &TableName> {
    std::iter::once(&table.name).chain(&table.parents)
}

fn followed(catalogue: &Catalogue) -> HashMap<&TableName, &Table> {
    catalogue.tables.iter().filter(|table| table.not_followed.is_none()).map(|table| (&table.name, table)).collect()
}
