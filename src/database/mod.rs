//! Follows a database's log of changes, and turns each change into tags.

pub mod catalogue;
pub mod driver;
pub mod url;
