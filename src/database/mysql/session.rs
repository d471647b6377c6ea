//! Queries: where the binlog ends, which commits are visible, and a column's values.

use std::sync::Arc;

use async_trait::async_trait;
use mysql_async::Value;
use mysql_async::prelude::Queryable;

use super::binlog::{Binlog, file_number, was_reset};
use super::connect::{MysqlConnection, quote};
use super::state::DriverState;
use super::{catalogue, check};
use crate::database::catalogue::{Catalogue, TableName};
use crate::database::driver::{Commit, EachValue, Error, Finding, LogPosition, QuerySession, WantedTable};

/// A MySQL transaction owns a GTID, or counts as anonymous, from when it is logged until it is visible.
/// `gtid_owned` has a `#` for each.
const COMMITS_UNDER_WAY: &str = "SELECT variable_value, @@GLOBAL.gtid_owned, @@GLOBAL.binlog_order_commits \
     FROM performance_schema.global_status WHERE variable_name = 'Ongoing_anonymous_transaction_count'";

pub struct MysqlSession {
    pub connection: MysqlConnection,
    shared: Arc<DriverState>,
}

impl MysqlSession {
    pub async fn open(shared: Arc<DriverState>) -> Result<MysqlSession, Error> {
        Ok(MysqlSession { connection: MysqlConnection::open(&shared.url).await?, shared })
    }

    pub async fn into_binlog(mut self) -> Result<Binlog, Error> {
        let (file, position) = self.end_of_binlog().await?;
        // It stands for every commit before the stream.
        let transaction = self.shared.progress.lock().count_transaction();
        let last_commit = Commit { position, transaction, time: 0 };
        let is_visible = self.visible(&[last_commit]).await? == [true];
        let mut binlog = Binlog::open(self.connection, self.shared, &file, last_commit).await?;
        if !is_visible {
            // Waiting here for a moment with no commit under way could take for ever.
            binlog.report_everything();
        }
        Ok(binlog)
    }

    async fn end_of_binlog(&mut self) -> Result<(String, LogPosition), Error> {
        let [file, offset, ..] = self.connection.binlog_status().await?.ok_or_else(check::binlog_is_off)?;
        let position = parse_position(&file, &offset)?;
        Ok((file, position))
    }

    /// MariaDB says where in the binlog a snapshot taken now would stand.
    async fn visible_on_mariadb(&mut self, commits: &[Commit]) -> Result<Vec<bool>, Error> {
        let status = self.connection.query("SHOW STATUS LIKE 'Binlog_snapshot_%'").await?;
        let [[_, file], [_, offset]] = status.as_slice() else { return Err(cannot_tell()) };
        let snapshot = parse_position(file, offset)?;
        Ok(commits.iter().map(|commit| commit.position <= snapshot).collect())
    }

    /// MySQL says how many transactions are logged and not yet visible. They become visible in the binlog's order, so
    /// if there are three, all but the last three that the stream has read are visible.
    async fn visible_on_mysql(&mut self, commits: &[Commit]) -> Result<Vec<bool>, Error> {
        let read_so_far = self.shared.progress.lock().transactions;
        let [anonymous, owned, in_order] =
            self.connection.query(COMMITS_UNDER_WAY).await?.pop().ok_or_else(cannot_tell)?;
        let under_way = anonymous.parse::<u64>().map_err(|_| cannot_tell())? + owned.matches('#').count() as u64;
        let is_visible = |commit: &Commit| {
            under_way == 0 || (in_order == "1" && commit.transaction.saturating_add(under_way) <= read_so_far)
        };
        Ok(commits.iter().map(is_visible).collect())
    }
}

#[async_trait]
impl QuerySession for MysqlSession {
    async fn catalogue(&mut self) -> Result<Catalogue, Error> {
        // This is the only call that is made while nobody writes through seawall, so it looks for a reset too.
        if self.shared.progress.lock().position != LogPosition::default() {
            self.position().await?;
        }
        let catalogue = catalogue::read(&mut self.connection).await?;
        let names = catalogue.tables.iter().map(|table| &table.name);
        *self.shared.outside_parents.lock() =
            names.filter(|name| name.schema != self.connection.database).cloned().collect();
        Ok(catalogue)
    }

    async fn position(&mut self) -> Result<LogPosition, Error> {
        let streamed = self.shared.progress.lock().position;
        let (_, end) = self.end_of_binlog().await?;
        if end < streamed {
            self.shared.progress.lock().binlog_was_reset = true;
            return Err(was_reset());
        }
        Ok(end)
    }

    async fn visible(&mut self, commits: &[Commit]) -> Result<Vec<bool>, Error> {
        if self.connection.is_mariadb {
            self.visible_on_mariadb(commits).await
        } else {
            self.visible_on_mysql(commits).await
        }
    }

    async fn scan(&mut self, table: &TableName, column: &str, each: &mut EachValue<'_>) -> Result<(), Error> {
        let sql = format!("SELECT {} FROM {}.{}", quote(column), quote(&table.schema), quote(&table.name));
        // A prepared statement returns numbers as numbers, where text would have the zeros of ZEROFILL.
        let mut rows = self.connection.conn.exec_iter(sql, ()).await?;
        let mut digits = itoa::Buffer::new();
        while let Some(row) = rows.next().await? {
            match row.as_ref(0) {
                Some(Value::NULL) => {}
                Some(Value::Int(number)) => each(digits.format(*number).as_bytes()),
                Some(Value::UInt(number)) => each(digits.format(*number).as_bytes()),
                Some(Value::Bytes(text)) => each(text),
                _ => return Err(Error(format!("{table}.{column} holds neither integers nor text"))),
            }
        }
        Ok(())
    }

    async fn check(&mut self, _: &[WantedTable]) -> Result<Vec<Finding>, Error> {
        let mut findings = check::server(&mut self.connection).await?;
        findings.extend(check::foreign_keys(&mut self.connection).await?);
        Ok(findings)
    }
}

fn parse_position(file: &str, offset: &str) -> Result<LogPosition, Error> {
    let offset = offset.parse().map_err(|_| Error("the server gave no position in its binlog".into()))?;
    Ok(LogPosition { file: file_number(file)?, offset })
}

fn cannot_tell() -> Error {
    Error("the server does not say which commits are visible".into())
}
