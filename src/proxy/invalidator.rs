//! Makes an invalidation known: to the gates, the cache and the fleet.
//!
//! A write does what its own instance's settings say, and another instance may have settings that say more. So each
//! record in the fleet's log bears a seal for each of its writer's gates, and one for its write rules.

use http::{HeaderMap, StatusCode};

use super::routes::RouteTable;
use crate::cache::memory_cache::MemoryCache;
use crate::cache::record::{Position, Record};
use crate::cache::tag::Tag;
use crate::cache::tagging::all_named_by;
use crate::database::Database;
use crate::fleet::log::Delivery;
use crate::fleet::shared_cache::Fleet;
use crate::gate::DistrustReason;

#[derive(Clone, Copy)]
pub struct Invalidator<'a> {
    pub routes: &'a RouteTable,
    pub cache: &'a MemoryCache,
    pub fleet: Option<&'a Fleet>,
    pub database: Option<&'a Database>,
}

impl Invalidator<'_> {
    /// Once this returns, no later read gets what the record names, from any instance that Redis reaches.
    /// `None` if there is no fleet, or nothing to tell it.
    pub async fn publish(self, mut record: Record) -> Option<Delivery> {
        if record.tags.is_empty() && record.created.is_empty() {
            return None;
        }
        self.apply(&record);
        // The record comes back through the log and is applied once more, which gives it its place among the fleet's.
        let fleet = self.fleet?;
        self.seal(&mut record);
        Some(fleet.log().publish(record).await)
    }

    /// As `publish`, and for all that the write changed in the database too.
    pub async fn publish_write(self, mut record: Record) {
        if let Some(database) = self.database
            && let Some(everything) = Box::pin(database.barrier()).await
        {
            // A write of unknown outcome leaves the copies that answer in place of errors.
            self.append_change(Record { soft: record.soft, ..everything });
        }
        // Other instances may have other rules or gates, and the wait for this record covers the database's before it.
        // So there must be one, if only one that names no entry.
        if record.tags.is_empty() {
            record.tags.push(Tag::named(""));
        }
        self.publish(record).await;
    }

    /// For a record from the database. It does not wait for the fleet.
    pub fn append_change(self, mut record: Record) {
        self.apply(&record);
        if let Some(fleet) = self.fleet {
            record.is_from_database = true;
            fleet.log().queue(record);
        }
    }

    /// Applies a record from the fleet's log, with all that this instance's settings could have added to it.
    pub fn apply_from_log(self, record: &Record) -> Position {
        // A gap in the log has put the gates in doubt already, and write rules add nothing to a database's change.
        if *record == Record::everything() || record.is_from_database {
            return self.apply(record);
        }
        let routes = self.routes.load();
        let lacks = |seal| !record.seals.contains(&seal);
        for gated in routes.gated.iter().filter(|gated| lacks(gated.seal) && !gated.gate.follows_table()) {
            gated.gate.distrust(DistrustReason::WriterLacksGate);
        }
        if !routes.seal_of_writes.is_some_and(lacks) {
            return self.apply(record);
        }
        let mut widened = record.clone();
        widened.tags.extend(routes.write_rules().iter().flat_map(|rule| all_named_by(rule)));
        self.apply(&widened)
    }

    /// A 401 shows that a login has ended, and with it goes what is stored for that caller.
    pub async fn note_status(self, request: &HeaderMap, status: StatusCode) {
        if status == StatusCode::UNAUTHORIZED {
            Box::pin(self.end_login(request)).await;
        }
    }

    async fn end_login(self, request: &HeaderMap) {
        let routes = self.routes.snapshot();
        for login in routes.unrouted.key_rules.credentials.logins(request) {
            let record = Record { tags: vec![Tag::of(login)], ..Record::default() };
            self.apply(&record);
            // Only a login with entries is worth a record, so a flood of 401s costs the log nothing.
            if let Some(fleet) = self.fleet
                && fleet.forget_login(login).await
            {
                self.publish(record).await;
            }
        }
    }

    fn apply(self, record: &Record) -> Position {
        // The gates first: a read that finds the null gone must not find the id absent.
        if !record.created.is_empty() {
            self.routes.teach_gates(&record.created);
        }
        self.cache.invalidate(record)
    }

    fn seal(self, record: &mut Record) {
        let routes = self.routes.load();
        record.seals = routes.gated.iter().map(|gated| gated.seal).chain(routes.seal_of_writes).collect();
    }
}
