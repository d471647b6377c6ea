//! The replication protocol around pgoutput's messages: the slot, keepalives and acknowledgements.

use async_trait::async_trait;
use bytes::{Buf as _, BufMut as _, Bytes, BytesMut};
use postgres_protocol::message::frontend;
use tokio::time::{Instant, timeout_at};

use super::connection::{Message, PgConnection, unexpected};
use super::pgoutput::Decoder;
use super::schema::identifier;
use crate::database::driver::{ChangeStream, Error, Event, KEEPALIVE_INTERVAL, LogPosition};

/// Before each pgoutput message: two positions and a time.
const XLOG_HEADER: usize = 24;

pub struct Replication {
    connection: PgConnection,
    decoder: Decoder,
    /// The server may drop the WAL before this.
    received: u64,
    next_status: Instant,
    /// Keepalives that were asked for, and have not come.
    unanswered: u32,
    /// The last word from the server was an answer from the middle of its log.
    was_reading: bool,
}

impl Replication {
    pub async fn start(mut connection: PgConnection, publication: &str) -> Result<Replication, Error> {
        // Making a slot waits for every open writer. With this setting the server notices meanwhile that seawall has
        // gone, but only in SQL, so the slot is not made by CREATE_REPLICATION_SLOT. Windows lacks the setting.
        let watch =
            "SELECT set_config('client_connection_check_interval', '500', false) WHERE version() !~ 'Visual|mingw'";
        connection.value(watch).await?;
        let slot = format!("seawall_{:016x}", fastrand::u64(..));
        connection
            .value(&format!("SELECT lsn FROM pg_create_logical_replication_slot('{slot}', 'pgoutput', true)"))
            .await?;

        let names = identifier(publication).replace('\'', "''");
        let start =
            format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{names}')");
        connection.send(|out| frontend::query(&start, out)).await?;
        while connection.receive().await?.kind != b'W' {}
        Ok(Replication {
            connection,
            decoder: Decoder::default(),
            received: 0,
            next_status: Instant::now(),
            unanswered: 0,
            was_reading: false,
        })
    }

    /// Acknowledges what was received, so that no WAL is held back, and asks for a keepalive.
    async fn send_status(&mut self) -> Result<(), Error> {
        self.next_status = Instant::now() + KEEPALIVE_INTERVAL;
        self.unanswered += 1;
        let mut status = BytesMut::new();
        status.put_u8(b'r');
        for _written_flushed_applied in 0..3 {
            status.put_u64(self.received);
        }
        // The server only displays the client's time.
        status.put_i64(0);
        status.put_u8(1);
        self.connection.send(|out| frontend::CopyData::new(status).map(|data| data.write(out))).await
    }

    fn read(&mut self, Message { kind, mut body, is_oversized }: Message) -> Result<(), Error> {
        match kind {
            b'd' => {}
            b'c' | b'C' => return Err(Error("the server is shutting down".to_owned())),
            _ => return Ok(()),
        }
        match body.try_get_u8() {
            Ok(b'k') => self.read_keepalive(body).ok_or_else(unexpected),
            Ok(b'w') if body.len() > XLOG_HEADER => {
                self.decoder.read(body.slice(XLOG_HEADER..), is_oversized).ok_or_else(unexpected)
            }
            _ => Err(unexpected()),
        }
    }

    fn read_keepalive(&mut self, mut body: Bytes) -> Option<()> {
        let (offset, _time, wants_reply) =
            (body.try_get_u64().ok()?, body.try_get_i64().ok()?, body.try_get_u8().ok()?);
        if wants_reply != 0 {
            self.next_status = Instant::now();
            return Some(());
        }
        // The server answers wherever it is. It sends a keepalive unasked only on reaching the end of its log.
        let is_reading = self.unanswered > 0 && offset > self.received;
        self.unanswered = self.unanswered.saturating_sub(1);
        // In the middle of a transaction, the position would claim a commit that has not been yielded.
        if !self.decoder.is_in_transaction() {
            self.received = self.received.max(offset);
            let has_backlog = std::mem::replace(&mut self.was_reading, is_reading) && is_reading;
            self.decoder.events.push_back(if has_backlog {
                Event::Backlog
            } else {
                Event::Keepalive(LogPosition { file: 0, offset })
            });
        }
        Some(())
    }
}

#[async_trait]
impl ChangeStream for Replication {
    async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.decoder.events.pop_front() {
                if let Event::Commit(commit) = &event {
                    self.received = self.received.max(commit.position.offset);
                    self.was_reading = false;
                }
                return Ok(event);
            }
            if Instant::now() >= self.next_status {
                self.send_status().await?;
            }
            if let Ok(message) = timeout_at(self.next_status, self.connection.receive()).await {
                self.read(message?)?;
            }
        }
    }
}
