//! What PostgreSQL and MySQL have in common. Only their own folders know a wire protocol or any SQL.
//!
//! Callers put a time limit on every call. A `QuerySession` or a `ChangeStream` that failed, or whose call was cancelled, is dropped
//! and never used again, so no call has to be safe to cancel.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::catalogue::{Catalogue, TableName};

/// A quiet stream yields a keepalive at least this often.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(100);

#[async_trait]
pub trait Driver: Send + Sync {
    /// Opens a connection for queries.
    async fn session(&self) -> Result<Box<dyn QuerySession>, Error>;

    /// Opens a stream at the log's present position. Every commit that the stream will not yield is visible when this
    /// returns. It fails if the server is set up so that changes would be missed, or so that a stream would harm it.
    /// It may wait for as long as the server makes it.
    async fn stream(&self) -> Result<Box<dyn ChangeStream>, Error>;
}

#[async_trait]
pub trait QuerySession: Send {
    /// Polled every few seconds, so it should take one or two queries.
    async fn catalogue(&mut self) -> Result<Catalogue, Error>;

    /// A position at or past every commit so far. A stream reports it, or a later one, without waiting for further
    /// writes or for `KEEPALIVE_INTERVAL`: a write's response waits for that.
    async fn position(&mut self) -> Result<LogPosition, Error>;

    /// For each commit, whether a query that starts from now on sees it.
    async fn visible(&mut self, commits: &[Commit]) -> Result<Vec<bool>, Error>;

    /// Passes on every value of a column that is not null, spelled as in `Cell::Value`, without holding them all.
    async fn scan(&mut self, table: &TableName, column: &str, each: &mut EachValue<'_>) -> Result<(), Error>;

    /// What the server's settings and the role lack, and what else is particular to this kind of database.
    /// `wanted` may name tables and columns that do not exist; the caller reports those.
    async fn check(&mut self, wanted: &[WantedTable]) -> Result<Vec<Finding>, Error>;
}

pub type EachValue<'a> = dyn FnMut(&[u8]) + Send + 'a;

#[async_trait]
pub trait ChangeStream: Send {
    /// The next event. It answers the server's keepalives meanwhile.
    async fn next(&mut self) -> Result<Event, Error>;
}

/// Changes take effect at the next `Commit`. A change that was rolled back may be reported; one that was committed must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Rows(Arc<Relation>, Vec<RowChange>),
    /// Any row of this table may have changed, or been added.
    Table(TableName),
    /// Anything may have changed, the catalogue included.
    Everything,
    Commit(Commit),
    /// The server is alive, and every commit up to this position has been yielded.
    Keepalive(LogPosition),
    /// The server is alive, but has been reading its log for a while without coming to a commit or to the end.
    Backlog,
}

/// A table as the log describes it, which may be ahead of the catalogue or behind it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub table: TableName,
    pub columns: Vec<String>,
}

/// A row before and after a change, with one cell for each of the relation's columns. An insert has no `before`, and a
/// delete has no `after`. An update has both, even if every cell of one is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowChange {
    pub before: Option<Vec<Cell>>,
    pub after: Option<Vec<Cell>>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Cell {
    /// The log does not say.
    Unknown,
    /// Only in an update's `after`: the log leaves the value out because it is the same as before.
    Unchanged,
    Null,
    /// Spelled as the column's `ColumnType` says. For `Other`, any bytes that differ whenever the values do.
    Value(Bytes),
}

/// A row's content must never reach a log.
impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Cell::Unknown => "Unknown",
            Cell::Unchanged => "Unchanged",
            Cell::Null => "Null",
            Cell::Value(_) => "Value",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Commit {
    /// Where the transaction ends in the log.
    pub position: LogPosition,
    /// Whatever else `QuerySession::visible` needs, such as a transaction's id.
    pub transaction: u64,
    /// When it was committed, in microseconds since 1970 by the server's clock.
    pub time: i64,
}

/// A place in the database's log. PostgreSQL's log is all in file 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogPosition {
    pub file: u64,
    pub offset: u64,
}

/// A table that the config names, and those of its columns by which it picks rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedTable {
    pub table: TableName,
    /// The columns in `depends_on`. Their values before a change are needed too.
    pub compared: Vec<String>,
    /// The columns that gates `SELECT`.
    pub scanned: Vec<String>,
}

/// One line of `seawall check --connect`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub severity: Severity,
    /// What is wrong, as a sentence without its full stop.
    pub problem: String,
    /// The SQL or the setting that mends it, ready to paste. It may have several lines, or none.
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The database cannot be followed as the config asks.
    Error,
    /// It works, but could be safer or give more hits.
    Advice,
}

impl Finding {
    pub fn error(problem: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: Severity::Error, problem: problem.into(), fix: fix.into() }
    }

    pub fn advice(problem: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: Severity::Advice, problem: problem.into(), fix: fix.into() }
    }
}

/// Splits off the first `length` bytes of a message from the server. `None` if it is shorter.
pub fn take(data: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= data.len()).then(|| data.split_to(length))
}

/// The cause, and the fix if one is known. It is logged, so it holds no password and no row's content.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error(error.to_string())
    }
}

impl From<Finding> for Error {
    fn from(finding: Finding) -> Error {
        if finding.fix.is_empty() {
            return Error(finding.problem);
        }
        Error(format!("{}; to fix it: {}", finding.problem, finding.fix.replace('\n', " ")))
    }
}
