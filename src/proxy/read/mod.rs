//! A read that the memory could not answer at once. `miss` tells the story.

mod body_rules;
pub mod commit;
pub mod comparison;
pub mod download;
pub mod fetch;
pub mod fill;
mod graphql;
mod miss;
mod plan;
pub mod prefetch;
pub mod refresh;
pub mod request;
pub mod result;
pub mod serve;
mod slow_body;
mod staleness;
pub mod verify;
mod wait;
