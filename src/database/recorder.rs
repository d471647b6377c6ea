//! Puts the database's changes in the invalidation log, those that only the catalogue shows included.

use super::changes::Changes;
use super::driver::Error;
use super::part::Database;
use crate::cache::record::Record;

#[derive(Clone, Copy)]
pub struct Recorder<'a> {
    pub database: &'a Database,
    /// Applies a record here at once, and queues it for the fleet.
    pub log: &'a (dyn Fn(Record) + Sync),
}

impl Recorder<'_> {
    pub fn append(self, changes: &Changes) {
        (self.log)(changes.record(self.database.settings.settle));
    }

    pub async fn refresh_catalogue(self) -> Result<(), Error> {
        let Some(old) = self.database.tables.refresh().await? else { return Ok(()) };
        self.database.warn_of_names();
        // Before the first reading, entries depend on every table, and gates have not loaded.
        if !old.catalogue.tables.is_empty() {
            let mut changes = Changes::default();
            self.database.translator().difference(&old.catalogue, &mut changes);
            if !changes.is_empty() {
                self.append(&changes);
            }
        }
        Ok(())
    }
}
