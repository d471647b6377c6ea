//! MySQL and MariaDB, followed through the binlog as a replica follows it.

mod binlog;
mod catalogue;
mod check;
mod connect;
mod rows;
mod session;
mod state;

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use self::session::MysqlSession;
use self::state::DriverState;
use super::driver::{ChangeStream, Driver, Error, QuerySession, Severity};
use crate::config::database_url::DatabaseUrl;

pub struct Mysql(Arc<DriverState>);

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
