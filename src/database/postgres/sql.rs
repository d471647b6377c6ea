//! Names as SQL must spell them.

pub use postgres_protocol::escape::escape_identifier as identifier;

use crate::database::catalogue::TableName;

pub fn qualified(table: &TableName) -> String {
    format!("{}.{}", identifier(&table.schema), identifier(&table.name))
}
