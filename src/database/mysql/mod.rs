//! MySQL and MariaDB, followed through the binlog as a replica follows it.

mod binlog;
mod catalogue;
mod check;
mod connect;
mod rows;
mod session;

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use self::session::MysqlSession;
use super::catalogue::TableName;
use super::driver::{ChangeStream, Driver, Error, LogPosition, QuerySession, Severity};
use crate::config::database_url::DatabaseUrl;

pub struct Mysql(Arc<DriverState>);

/// What a driver's stream and its sessions both use.
struct DriverState {
    url: DatabaseUrl,
    progress: Mutex<BinlogProgress>,
    /// Tables in other databases whose changes cascade into this one, as of the last catalogue.
    outside_parents: Mutex<HashSet<TableName>>,
}

/// How far the stream has read.
#[derive(Default)]
struct BinlogProgress {
    /// How many transactions this stream and earlier ones have begun to read. It numbers them for `QuerySession::visible`.
    transactions: u64,
    /// The default while there is no stream.
    position: LogPosition,
    /// A session found that the binlog ends before `position`. After `RESET MASTER`, the server goes on sending
    /// heartbeats from the deleted file, so the stream cannot tell by itself.
    binlog_was_reset: bool,
}

impl BinlogProgress {
    fn count_transaction(&mut self) -> u64 {
        self.transactions += 1;
        self.transactions
    }
}

impl Mysql {
    pub fn new(url: DatabaseUrl) -> Mysql {
        Mysql(Arc::new(DriverState { url, progress: Mutex::default(), outside_parents: Mutex::default() }))
    }
}

#[async_trait]
impl Driver for Mysql {
    async fn session(&self) -> Result<Box<dyn QuerySession>, Error> {
        Ok(Box::new(MysqlSession::open(self.0.clone()).await?))
    }

    async fn stream(&self) -> Result<Box<dyn ChangeStream>, Error> {
        let mut session = MysqlSession::open(self.0.clone()).await?;
        let findings = check::server(&mut session.connection).await?;
        if let Some(finding) = findings.into_iter().find(|finding| finding.severity == Severity::Error) {
            return Err(finding.into());
        }
        Ok(Box::new(session.into_binlog().await?))
    }
}
