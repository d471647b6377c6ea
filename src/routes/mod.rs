//! Which route or write rule a request belongs to.

pub mod graphql;
pub mod matching;
pub mod overrides;
pub mod request;
pub mod tree;
