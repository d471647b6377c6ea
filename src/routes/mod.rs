//! Which route or write rule a request belongs to.

pub mod matching;
pub mod request;
pub mod tree;
