//! What the binlog stream and the query sessions of one driver share.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::config::database_url::DatabaseUrl;
use crate::database::catalogue::TableName;
use crate::database::driver::LogPosition;

pub struct DriverState {
    pub url: DatabaseUrl,
    pub progress: Mutex<BinlogProgress>,
    /// Tables in other databases whose changes cascade into this one, as of the last catalogue.
    pub outside_parents: Mutex<HashSet<TableName>>,
}

/// How far the stream has read.
#[derive(Default)]
pub struct BinlogProgress {
    /// How many transactions this stream and earlier ones have begun to read. It numbers them for `QuerySession::visible`.
    pub transactions: u64,
    /// The default while there is no stream.
    pub position: LogPosition,
    /// A session found that the binlog ends before `position`. After `RESET MASTER`, the server goes on sending
    /// heartbeats from the deleted file, so the stream cannot tell by itself.
    pub binlog_was_reset: bool,
}

impl BinlogProgress {
    pub fn count_transaction(&mut self) -> u64 {
        self.transactions += 1;
        self.transactions
    }
}
