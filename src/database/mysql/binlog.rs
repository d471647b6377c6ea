//! The binlog's events, as the events that both databases share.
//!
//! The binlog holds only transactions that are being committed, each in one piece. Whatever is not understood is
//! reported as `Everything`, with a `Commit` of its own, since it may be the last event of its transaction.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use mysql_async::binlog::events::{
    AnonymousGtidEvent, Event as RawEvent, GtidEvent, QueryEvent, RotateEvent, TableMapEvent,
};
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest};

use super::connect::MysqlConnection;
use super::rows::Layout;
use super::state::DriverState;
use crate::database::catalogue::TableName;
use crate::database::driver::{ChangeStream, Commit, Error, Event, KEEPALIVE_INTERVAL, LogPosition};

/// The server gives a table a new id each time that it opens it. Past this many, all are forgotten at the next commit.
const MAX_TABLE_MAPS: usize = 1024;

/// How statements begin that change nothing by themselves.
const HARMLESS_STATEMENTS: [&str; 5] = ["SAVEPOINT ", "RELEASE SAVEPOINT ", "ROLLBACK TO ", "XA START ", "XA END "];

/// The server sets it on an event that a replica need not understand.
const IGNORABLE_FLAG: u16 = 0x80;

/// What an event's type means here. Types from 160 up are MariaDB's.
enum Kind {
    Begin,
    TableMap,
    Rows,
    /// Rows of which only the table can be read.
    OpaqueRows,
    Statement,
    Commit,
    Rotate,
    /// It stands between transactions, and changes no data.
    Marker,
    /// It stands within a transaction, and changes no data.
    Annotation,
    Unknown,
}

impl Kind {
    fn of(event: &RawEvent) -> Kind {
        match event.header().event_type_raw() {
            // A GTID: plain, anonymous, tagged, and MariaDB's.
            33 | 34 | 42 | 162 => Kind::Begin,
            19 => Kind::TableMap,
            // Inserts, updates and deletes, in two versions.
            23..=25 | 30..=32 => Kind::Rows,
            // Partial JSON updates, and compressed rows.
            39 | 166..=171 => Kind::OpaqueRows,
            2 => Kind::Statement,
            // XID and XA PREPARE. A later XA COMMIT is a statement.
            16 | 38 => Kind::Commit,
            4 => Kind::Rotate,
            // Stop, format description, heartbeats, the GTIDs before this file, checkpoint, start of encryption.
            3 | 15 | 27 | 41 | 35 | 163 | 161 | 164 => Kind::Marker,
            // The SQL behind some rows; a compressed transaction, whose events the client library yields next.
            29 | 160 | 40 => Kind::Annotation,
            _ if event.header().flags_raw() & IGNORABLE_FLAG != 0 => Kind::Annotation,
            _ => Kind::Unknown,
        }
    }
}

/// What a table's id stands for in the row events that follow.
struct TableMap {
    /// The event's bytes. Every statement repeats them, and they seldom change.
    source: Vec<u8>,
    name: TableName,
    /// `None` if its rows cannot be read.
    layout: Option<Layout>,
}

pub struct Binlog {
    stream: BinlogStream,
    shared: Arc<DriverState>,
    database: String,
    is_mariadb: bool,
    /// The transaction that is being read, up to the last event.
    current: Commit,
    table_maps: HashMap<u64, TableMap>,
    /// At most two events, which one raw event gave.
    ready: VecDeque<Event>,
}

impl Binlog {
    /// Starts after `last_commit`, which is in `file`.
    pub async fn open(
        connection: MysqlConnection,
        shared: Arc<DriverState>,
        file: &str,
        last_commit: Commit,
    ) -> Result<Binlog, Error> {
        let MysqlConnection { mut conn, is_mariadb, database, .. } = connection;
        let period = KEEPALIVE_INTERVAL.as_nanos();
        // Capability 4 has MariaDB send its own event types as they are.
        conn.query_drop(format!(
            "SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}, \
             @mariadb_slave_capability = 4"
        ))
        .await?;
        // A second reader with the same id would evict the first, and people give their replicas low ids.
        let server_id = fastrand::u32(1 << 24..);
        let request =
            BinlogStreamRequest::new(server_id).with_filename(file.as_bytes()).with_pos(last_commit.position.offset);
        let stream = conn.get_binlog_stream(request).await?;
        {
            let mut progress = shared.progress.lock();
            progress.position = last_commit.position;
            progress.binlog_was_reset = false;
        }
        let (table_maps, ready) = Default::default();
        let mut binlog = Binlog { stream, shared, database, is_mariadb, current: last_commit, table_maps, ready };
        // A refusal comes in place of the first event.
        binlog.read_event().await?;
        Ok(binlog)
    }

    pub fn report_everything(&mut self) {
        self.ready.push_back(Event::Everything);
        self.commit();
    }

    async fn read_event(&mut self) -> Result<(), Error> {
        let event = self.stream.next().await.ok_or_else(|| Error("the server ended the binlog stream".into()))??;
        // Events that are made up for the stream, and some within a transaction, say 0.
        let end = u64::from(event.header().log_pos());
        self.current.position.offset = self.current.position.offset.max(end);
        match Kind::of(&event) {
            Kind::Begin => self.begin(&event),
            Kind::TableMap => self.map_table(&event)?,
            Kind::Rows => self.report_rows(&event, |layout| layout.read(&event)),
            Kind::OpaqueRows => self.report_rows(&event, |_| None),
            Kind::Statement => self.report_statement(event.read_event::<QueryEvent>()?.query_raw()),
            Kind::Commit => self.commit(),
            // A made-up one only repeats which file comes next.
            Kind::Rotate if end == 0 => {}
            Kind::Rotate => {
                let next: RotateEvent = event.read_event()?;
                self.current.position = LogPosition { file: file_number(&next.name())?, offset: next.position() };
                self.ready.push_back(Event::Keepalive(self.current.position));
            }
            // The binlog may end in one of these, and a write may be waiting for the stream to reach that end.
            Kind::Marker => self.ready.push_back(Event::Keepalive(self.current.position)),
            Kind::Annotation => {}
            Kind::Unknown => self.report_everything(),
        }
        Ok(())
    }

    fn begin(&mut self, event: &RawEvent) {
        self.current.transaction = self.shared.progress.lock().count_transaction();
        self.current.time = commit_time(event);
    }

    fn commit(&mut self) {
        self.ready.push_back(Event::Commit(self.current));
        if self.table_maps.len() > MAX_TABLE_MAPS {
            self.table_maps.clear();
        }
    }

    fn map_table(&mut self, event: &RawEvent) -> Result<(), Error> {
        let map: TableMapEvent = event.read_event()?;
        if self.table_maps.get(&map.table_id()).is_some_and(|known| known.source == event.data()) {
            return Ok(());
        }
        let name = TableName::new(map.database_name(), map.table_name());
        let layout = Layout::new(name.clone(), &map, self.is_mariadb);
        self.table_maps.insert(map.table_id(), TableMap { source: event.data().to_vec(), name, layout });
        Ok(())
    }

    fn report_rows(&mut self, event: &RawEvent, read: impl FnOnce(&Layout) -> Option<Event>) {
        let Some(table) = table_id(event).and_then(|id| self.table_maps.get(&id)) else {
            return self.report_everything();
        };
        if table.name.schema != self.database && !self.shared.outside_parents.lock().contains(&table.name) {
            return;
        }
        let rows = table.layout.as_ref().and_then(read);
        self.ready.push_back(rows.unwrap_or_else(|| Event::Table(table.name.clone())));
    }

    /// The server writes these few statements itself, so they have one spelling.
    fn report_statement(&mut self, sql: &[u8]) {
        match sql {
            b"BEGIN" => {}
            // A rollback is logged only if it could not undo everything.
            b"COMMIT" | b"ROLLBACK" => self.commit(),
            _ if HARMLESS_STATEMENTS.iter().any(|start| sql.starts_with(start.as_bytes())) => {}
            _ => self.report_everything(),
        }
    }
}

#[async_trait]
impl ChangeStream for Binlog {
    async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                let mut progress = self.shared.progress.lock();
                progress.position = self.current.position;
                return if progress.binlog_was_reset { Err(was_reset()) } else { Ok(event) };
            }
            self.read_event().await?;
        }
    }
}

impl Drop for Binlog {
    fn drop(&mut self) {
        self.shared.progress.lock().position = LogPosition::default();
    }
}

pub fn was_reset() -> Error {
    Error("the binlog was reset".into())
}

/// `binlog.000012` is file 12.
pub fn file_number(name: &str) -> Result<u64, Error> {
    let number = name.rsplit_once('.').and_then(|(_, digits)| digits.parse().ok());
    number.ok_or_else(|| Error(format!("the binlog file {name:?} has no number")))
}

/// Every kind of row event begins with it, in six bytes.
fn table_id(event: &RawEvent) -> Option<u64> {
    let mut id = [0; 8];
    id[..6].copy_from_slice(event.data().get(..6)?);
    Some(u64::from_le_bytes(id))
}

/// MySQL logs microseconds. MariaDB logs only the second, whose end is taken so that no lag is made up.
fn commit_time(gtid: &RawEvent) -> i64 {
    let micros = match gtid.header().event_type_raw() {
        33 | 42 => gtid.read_event::<GtidEvent>().map(|gtid| gtid.immediate_commit_timestamp()).ok(),
        34 => gtid.read_event::<AnonymousGtidEvent>().map(|gtid| gtid.0.immediate_commit_timestamp()).ok(),
        _ => None,
    };
    micros.map_or((i64::from(gtid.header().timestamp()) + 1) * 1_000_000, |micros| micros as i64)
}
