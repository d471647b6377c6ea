//! Follows a database's log of changes, and turns each change into tags. docs/database.md has the rules.
//!
//! A `driver` yields events, the `reader` has them `translate`d and appends them to the invalidation log, and `depends`
//! gives entries the matching `tags`. A write's response waits at the `barrier`. In a fleet, the `relay` picks one reader.

mod activity;
mod barrier;
pub mod catalogue;
mod changes;
mod check;
mod depends;
pub mod driver;
mod follow;
mod interests;
mod lag;
pub mod mysql;
mod part;
mod postgres;
mod queries;
mod reader;
mod recorder;
mod relay;
pub(crate) mod state;
mod tables;
mod tags;
#[cfg(test)]
mod tests;
mod translate;

pub use self::catalogue::ColumnType;
pub use self::depends::Dependencies;
pub use self::driver::{Finding, LogPosition, Severity};
pub use self::follow::{follow, resign};
pub use self::interests::{Dependent, GateFeed, Interests};
pub use self::part::{Database, StreamHealth, check_connection};
