//! The cache in memory: keys, entries, the storing rules, tags and single-flight.

pub mod compression;
pub mod conditional;
pub mod content;
pub mod credentials;
pub mod directives;
pub mod entry;
pub mod flights;
pub mod header_kinds;
pub mod hints;
pub mod hot_keys;
pub mod key;
pub mod lookup;
pub mod memory_cache;
pub mod new_entry;
pub mod omissions;
pub mod outcome;
pub mod personal;
pub mod record;
pub mod refreshes;
pub mod request;
pub mod respond;
pub mod store;
pub mod storing;
pub mod tag;
pub mod tag_table;
pub mod tagging;
