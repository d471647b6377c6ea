//! The configuration's small languages: path patterns, templates and wildcards, and how their values are folded.

pub mod fold;
pub mod path;
pub mod template;
pub mod wildcard;
