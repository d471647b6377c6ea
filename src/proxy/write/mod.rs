//! A write: the upstream commits, then the cache forgets, and only then does the client hear of it.

mod effects;
mod flow;
mod graphql;
mod reach;
