//! A column in the database as a source.

use std::time::Duration;

use tokio::time::timeout;

use super::loaded_ids::LoadedIds;
use crate::config::table_names::ColumnName;
use crate::database::{ColumnType, Database};
use crate::gate::id::Shape;

/// Blocks the thread, since it hashes each id as it arrives.
pub fn read(
    database: &Database,
    column: &ColumnName,
    mut loaded_ids: LoadedIds,
    limit: Duration,
) -> Result<LoadedIds, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let mut refusal = None;
    let scan = database.scan(column, |id| {
        if let Err(cause) = loaded_ids.add(id) {
            refusal = Some(cause);
        }
    });
    let scanned = runtime.map_err(|error| error.to_string())?.block_on(async { timeout(limit, scan).await });
    let kind = scanned.map_err(|_| "it took too long")?.map_err(|error| error.to_string())?;
    loaded_ids.allow_none(match kind {
        ColumnType::Integer => Shape::Number,
        ColumnType::Uuid => Shape::Uuid,
        ColumnType::Text | ColumnType::Other => Shape::Text,
    });
    refusal.map_or(Ok(loaded_ids), Err)
}
