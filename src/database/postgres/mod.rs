//! PostgreSQL 14 and later, through logical replication on a temporary slot.

mod check;
mod connection;
mod pgoutput;
mod schema;
mod stream;
mod tls;

use async_trait::async_trait;

use self::connection::{Mode, PgConnection, unexpected};
use self::schema::{Schema, identifier, qualified};
use self::stream::Replication;
use super::catalogue::{Catalogue, TableName};
use super::driver::{ChangeStream, Commit, Driver, EachValue, Error, Finding, LogPosition, QuerySession, WantedTable};
use crate::config::database_url::DatabaseUrl;

/// Only flushed WAL is streamed, and an asynchronous commit is not flushed yet. Committing an empty message flushes it.
const POSITION: &str = "SELECT CASE WHEN pg_current_wal_insert_lsn() <= pg_current_wal_flush_lsn() \
    THEN pg_current_wal_flush_lsn() ELSE pg_logical_emit_message(true, 'seawall', '') END - '0/0'";

pub struct Postgres {
    pub url: DatabaseUrl,
    pub publication: String,
}

struct PostgresSession {
    connection: PgConnection,
    publication: String,
}

#[async_trait]
impl Driver for Postgres {
    async fn session(&self) -> Result<Box<dyn QuerySession>, Error> {
        let connection = PgConnection::open(&self.url, Mode::Queries).await?;
        Ok(Box::new(PostgresSession { connection, publication: self.publication.clone() }))
    }

    async fn stream(&self) -> Result<Box<dyn ChangeStream>, Error> {
        // On an ordinary connection, since a replication connection already takes a WAL sender.
        let mut connection = PgConnection::open(&self.url, Mode::Queries).await?;
        let schema = Schema::read(&mut connection, &self.publication).await?;
        if let Some(obstacle) = check::obstacles(&schema).into_iter().chain(check::lack_of_room(&schema)).next() {
            return Err(obstacle.into());
        }
        drop(connection);
        let connection = PgConnection::open(&self.url, Mode::Replication).await?;
        Ok(Box::new(Replication::start(connection, &self.publication).await?))
    }
}

#[async_trait]
impl QuerySession for PostgresSession {
    async fn catalogue(&mut self) -> Result<Catalogue, Error> {
        let schema = Schema::read(&mut self.connection, &self.publication).await?;
        // Settings and publications change under a running stream, which says nothing of it.
        match check::obstacles(&schema).into_iter().next() {
            Some(obstacle) => Err(obstacle.into()),
            None => Ok(schema.catalogue()),
        }
    }

    async fn position(&mut self) -> Result<LogPosition, Error> {
        let offset = self.connection.value(POSITION).await?.parse().map_err(|_| unexpected())?;
        Ok(LogPosition { file: 0, offset })
    }

    async fn visible(&mut self, commits: &[Commit]) -> Result<Vec<bool>, Error> {
        let snapshot = self.connection.value("SELECT pg_current_snapshot()").await?;
        let snapshot = Snapshot::parse(&snapshot).ok_or_else(unexpected)?;
        Ok(commits.iter().map(|commit| snapshot.sees(commit.transaction as u32)).collect())
    }

    async fn scan(&mut self, table: &TableName, column: &str, each: &mut EachValue<'_>) -> Result<(), Error> {
        self.connection.query(&format!("SELECT {} FROM {}", identifier(column), qualified(table)), each).await
    }

    async fn check(&mut self, wanted: &[WantedTable]) -> Result<Vec<Finding>, Error> {
        let schema = Schema::read(&mut self.connection, &self.publication).await?;
        Ok(check::findings(&schema, wanted))
    }
}

/// The stream gives only the low 32 bits of a transaction's id, which wrap around.
struct Snapshot {
    first_unfinished: u32,
    running: Vec<u32>,
}

impl Snapshot {
    /// From `xmin:xmax:running,running`.
    fn parse(text: &str) -> Option<Snapshot> {
        let id = |text: &str| text.parse::<u64>().ok().map(|id| id as u32);
        let (_, rest) = text.split_once(':')?;
        let (xmax, running) = rest.split_once(':')?;
        let running = running.split_terminator(',').map(id).collect::<Option<_>>()?;
        Some(Snapshot { first_unfinished: id(xmax)?, running })
    }

    fn sees(&self, transaction: u32) -> bool {
        let is_earlier = transaction.wrapping_sub(self.first_unfinished).cast_signed() < 0;
        is_earlier && !self.running.contains(&transaction)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_sees_what_has_finished_across_a_wraparound() {
        let snapshot = Snapshot::parse("4294967290:4294967299:4294967290,4294967297").unwrap();
        let seen = [4294967289, 4294967290, 4294967295, 1, 2, 3].map(|id| snapshot.sees(id));
        assert_eq!(seen, [true, false, true, false, true, false]);
        assert!(Snapshot::parse("7:7:").unwrap().sees(6));
    }
}
