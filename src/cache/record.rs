//! One record of the invalidation log.

use std::time::Duration;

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
}

impl Record {
    pub fn everything() -> Record {
        Record { tags: vec![Tag::ALL], ..Record::default() }
    }
}

/// A new row that a gate has to know of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Created {
    /// The path pattern of the gate's route.
    pub gate: String,
    /// A hash of the row's id, since the id may be a credential. `None` if the id is unknown.
    pub id_hash: Option<u64>,
}

impl Created {
    /// In place of an id's hash: a row whose id could not be seen may yet be made.
    pub const DEFERRED: u64 = 0;

    /// A seal is not a row. It says that the record's writer had the gate, or the write rules, with this digest. It is
    /// marked by an empty pattern, which no route has.
    pub fn seal(digest: u64) -> Created {
        Created { gate: String::new(), id_hash: Some(digest) }
    }

    /// The seal of a record that comes from the database, to which no instance's write rules could add anything.
    pub fn seal_of_database() -> Created {
        Created::seal(0)
    }

    pub fn is_seal(&self) -> bool {
        self.gate.is_empty()
    }
}
