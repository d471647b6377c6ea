//! The values that every other part speaks in. Nothing here does I/O.

pub mod body;
pub mod charge;
pub mod coding;
pub mod content;
pub mod digest;
pub mod entry;
pub mod fields;
pub mod fold;
pub mod json;
pub mod method;
pub mod outcome;
pub mod pattern;
pub mod problem;
pub mod record;
pub mod tag;
pub mod target;
pub mod template;
pub mod time;
