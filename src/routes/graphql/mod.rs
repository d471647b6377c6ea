//! GraphQL over HTTP: a request is a read only if its selected operation provably is a query.
//!
//! Wherever servers could read a request in two ways, it is a write. That costs hits, while a mutation that was taken
//! for a query would be lost. docs/graphql.md gives the rules.

mod arguments;
mod cause;
mod documents;
mod envelope;
mod implied;
mod operation;
mod request;
pub mod response;
#[cfg(test)]
mod tests;

pub use self::cause::WriteCause;
pub use self::envelope::other_parameters;
pub use self::implied::is_graphql;
pub use self::operation::{FieldScope, Listing, Operation};
pub use self::request::{FieldUse, GraphqlEndpoint, GraphqlRequest, GraphqlVerdict, MAX_REQUEST_LENGTH};
