//! One record of the invalidation log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::tag::Tag;

/// How many records this process had applied at some instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub tags: Vec<Tag>,
    /// After a soft record, entries can still answer in place of errors.
    pub soft: bool,
    /// A fetch that begins within this time after the record may read a lagging replica.
    pub settle: Duration,
    pub created: Vec<Created>,
    /// Digests of its writer's gates and write rules, by which another instance sees whether the writer had its own.
    pub seals: Vec<u64>,
    pub is_from_database: bool,
}

impl Record {
    pub fn everything() -> Record {
        Record { tags: vec![Tag::ALL], ..Record::default() }
    }
}

/// A new row that a gate has to know of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Created {
    /// The path pattern of the gate's route.
    pub gate: String,
    pub id: NewId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NewId {
    /// Only its hash, since an id may be a credential.
    Hash(u64),
    Unknown,
    /// It is unknown, and the row may be made only later.
    Deferred,
}
