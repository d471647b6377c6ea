//! HTTP messages: bodies, fields, content codings, CORS and problem documents.

pub mod body;
pub mod coding;
pub mod cors;
pub mod fields;
pub mod method;
pub mod problem;
pub mod target;
