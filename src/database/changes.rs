//! What some transactions changed, as tags and new ids, in bounded memory.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::catalogue::TableName;
use super::tags;
use crate::cache::record::{Created, NewId, Record};
use crate::cache::tag::Tag;

/// Past this many tags, all of a table's rows count as changed. Past this many new ids, its gate is in doubt.
pub const CAP: usize = 10_000;

#[derive(Default)]
pub struct Changes {
    is_everything: bool,
    tables: HashMap<Arc<TableName>, TableChanges>,
    /// By the path pattern of the gate's route.
    gates: HashMap<Arc<str>, NewIds>,
}

#[derive(Default)]
pub struct TableChanges {
    has_all_rows: bool,
    tags: HashSet<Tag>,
}

#[derive(Default)]
pub struct NewIds {
    /// There may be others.
    is_incomplete: bool,
    id_hashes: Vec<u64>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        !self.is_everything && self.tables.is_empty() && self.gates.is_empty()
    }

    pub fn everything(&mut self) {
        self.is_everything = true;
    }

    /// Notes that something in the table changed.
    pub fn table(&mut self, name: &Arc<TableName>) -> &mut TableChanges {
        self.tables.entry(name.clone()).or_default()
    }

    pub fn gate(&mut self, route: &Arc<str>) -> &mut NewIds {
        self.gates.entry(route.clone()).or_default()
    }

    pub fn tables(&self) -> impl Iterator<Item = &Arc<TableName>> {
        self.tables.keys()
    }

    pub fn merge(&mut self, other: Changes) {
        self.is_everything |= other.is_everything;
        for (name, changes) in other.tables {
            let table = self.table(&name);
            if changes.has_all_rows {
                table.all_rows();
            }
            changes.tags.into_iter().for_each(|tag| table.add(tag));
        }
        for (route, ids) in other.gates {
            let gate = self.gate(&route);
            if ids.is_incomplete {
                gate.distrust();
            }
            ids.id_hashes.into_iter().for_each(|id_hash| gate.add(id_hash));
        }
    }

    /// A gate keeps an id until a load lists it, so it has to be told only once.
    pub fn forget_ids(&mut self) {
        self.gates.retain(|_, ids| ids.is_incomplete);
    }

    pub fn record(&self, settle: Duration) -> Record {
        let mut record = Record { settle, ..Record::default() };
        if self.is_everything {
            record.tags = vec![Tag::ANY_CHANGE, Tag::DATABASE];
        } else if !self.tables.is_empty() {
            record.tags.push(Tag::ANY_CHANGE);
            for (name, changes) in &self.tables {
                record.tags.push(tags::table(name));
                record.tags.extend(changes.has_all_rows.then(|| tags::all_rows(name)));
                record.tags.extend(&changes.tags);
            }
        }
        for (route, ids) in &self.gates {
            let created = |id| Created { gate: route.to_string(), id };
            if ids.is_incomplete {
                record.created.push(created(NewId::Unknown));
            }
            record.created.extend(ids.id_hashes.iter().map(|id_hash| created(NewId::Hash(*id_hash))));
        }
        record
    }
}

impl TableChanges {
    pub fn has_all_rows(&self) -> bool {
        self.has_all_rows
    }

    pub fn all_rows(&mut self) {
        *self = TableChanges { has_all_rows: true, tags: HashSet::default() };
    }

    pub fn add(&mut self, tag: Tag) {
        if !self.has_all_rows && self.tags.insert(tag) && self.tags.len() > CAP {
            self.all_rows();
        }
    }
}

impl NewIds {
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    pub fn distrust(&mut self) {
        *self = NewIds { is_incomplete: true, id_hashes: Vec::new() };
    }

    pub fn add(&mut self, id_hash: u64) {
        if self.id_hashes.len() >= CAP {
            self.distrust();
        } else if !self.is_incomplete {
            self.id_hashes.push(id_hash);
        }
    }
}
