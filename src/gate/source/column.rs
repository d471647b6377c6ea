//! A column in the database as a source.

use std::time::Duration;

use tokio::time::timeout;

use super::harvest::Harvest;
use crate::config::table_names::ColumnName;
use crate::database::{ColumnType, Database};
use crate::gate::id::Shape;

/// It blocks, since it hashes each id as it arrives.
pub fn read(
    database: &Database,
    column: &ColumnName,
    mut harvest: Harvest,
    limit: Duration,
) -> Result<Harvest, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let mut refusal = None;
    let scan = database.scan(column, |id| {
        if let Err(cause) = harvest.add(id) {
            refusal = Some(cause);
        }
    });
    let scanned = runtime.map_err(|error| error.to_string())?.block_on(async { timeout(limit, scan).await });
    let kind = scanned.map_err(|_| "it took too long")?.map_err(|error| error.to_string())?;
    harvest.allow_none(match kind {
        ColumnType::Integer => Shape::Number,
        ColumnType::Uuid => Shape::Uuid,
        ColumnType::Text | ColumnType::Other => Shape::Text,
    });
    refusal.map_or(Ok(harvest), Err)
}
