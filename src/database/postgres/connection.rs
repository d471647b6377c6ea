//! One connection: logging in, messages and simple queries. No client crate with ring for its TLS can replicate.

use std::time::Duration;

use bytes::{Buf as _, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};
use tokio::net::{TcpStream, UnixStream};

use super::tls;
use crate::config::database_url::{DatabaseUrl, TlsMode};
use crate::database::driver::{EachValue, Error};

/// `synchronous_standby_names` knows a stream by this name.
pub const APPLICATION_NAME: &str = "seawall";
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A row may hold a gigabyte. Of a longer message than this, only the first `KEPT_OF_OVERSIZED` bytes are kept.
const MAX_MESSAGE: usize = 4 << 20;
const KEPT_OF_OVERSIZED: usize = 64;
const HEADER: usize = 5;
const READ_SIZE: usize = 32 << 10;

/// They override whatever the role or the database has as its defaults.
const SETTINGS: [(&str, &str); 7] = [
    ("application_name", APPLICATION_NAME),
    ("client_encoding", "UTF8"),
    ("search_path", "pg_catalog"),
    ("statement_timeout", "0"),
    // With row security, a scan would list too few rows. This makes it fail instead.
    ("row_security", "off"),
    // The barrier's message must be flushed, and must not wait for a standby.
    ("synchronous_commit", "local"),
    ("jit", "off"),
];

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Queries,
    Replication,
}

pub struct PgConnection {
    socket: Box<dyn Transport>,
    input: BytesMut,
    /// What is left of an oversized message.
    to_skip: usize,
}

pub struct Message {
    pub kind: u8,
    pub body: Bytes,
    /// `body` is only its beginning.
    pub is_oversized: bool,
}

impl PgConnection {
    pub async fn open(url: &DatabaseUrl, mode: Mode) -> Result<PgConnection, Error> {
        let open = async {
            let mut connection = PgConnection { socket: connect(url).await?, input: BytesMut::new(), to_skip: 0 };
            connection.log_in(url, mode).await?;
            Ok(connection)
        };
        let opened = tokio::time::timeout(LOGIN_TIMEOUT, open).await;
        opened.unwrap_or_else(|_| Err(Error("the server did not answer; check the URL's host and port".to_owned())))
    }

    async fn log_in(&mut self, url: &DatabaseUrl, mode: Mode) -> Result<(), Error> {
        let mut parameters = vec![("user", url.user.as_str()), ("database", url.database.as_str())];
        parameters.extend(SETTINGS);
        if mode == Mode::Replication {
            parameters.push(("replication", "database"));
        }
        self.send(|out| frontend::startup_message(parameters, out)).await?;

        let no_password = || Error("the server asks for a password, and the URL has none".to_owned());
        let password = || url.password.as_deref().map(str::as_bytes).ok_or_else(no_password);
        let mut scram = None;
        loop {
            let Message { kind, mut body, .. } = self.receive().await?;
            match kind {
                b'Z' => return Ok(()),
                b'R' => {}
                _ => continue,
            }
            // The numbers are those of the protocol's Authentication messages.
            match body.try_get_u32().map_err(|_| unexpected())? {
                0 => {}
                3 => {
                    let password = password()?;
                    self.send(|out| frontend::password_message(password, out)).await?;
                }
                5 => {
                    let salt = body[..].try_into().map_err(|_| unexpected())?;
                    let hash = md5_hash(url.user.as_bytes(), password()?, salt);
                    self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
                }
                10 => {
                    let scram = scram.insert(ScramSha256::new(password()?, ChannelBinding::unsupported()));
                    self.send(|out| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)).await?;
                }
                11 => {
                    // Hashing the password takes as long as the server likes, and this thread renews the reader's lease.
                    let mut exchange = scram.take().ok_or_else(unexpected)?;
                    let hashed = tokio::task::spawn_blocking(move || exchange.update(&body).map(|()| exchange));
                    let scram = scram.insert(hashed.await.map_err(|_| unexpected())??);
                    self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
                }
                12 => scram.as_mut().ok_or_else(unexpected)?.finish(&body)?,
                _ => return Err(Error("the server asks for a login other than a password or a certificate".into())),
            }
        }
    }

    /// Runs a query of one column, and passes on each value that is not null.
    pub async fn query(&mut self, sql: &str, each: &mut EachValue<'_>) -> Result<(), Error> {
        self.send(|out| frontend::query(sql, out)).await?;
        loop {
            let message = self.receive().await?;
            match message.kind {
                b'Z' => return Ok(()),
                b'D' if message.is_oversized => return Err(Error("a value is larger than 4 MiB".to_owned())),
                // The number of columns, the first one's length, and its bytes.
                b'D' => match message.body.split_at_checked(6).ok_or_else(unexpected)? {
                    ([_, _, 0xff, 0xff, 0xff, 0xff], _) => {}
                    (_, value) => each(value),
                },
                _ => {}
            }
        }
    }

    /// Runs a query of one row and one column.
    pub async fn value(&mut self, sql: &str) -> Result<String, Error> {
        let mut value = String::new();
        self.query(sql, &mut |bytes| value = String::from_utf8_lossy(bytes).into_owned()).await?;
        Ok(value)
    }

    pub async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<(), Error> {
        let mut output = BytesMut::new();
        write(&mut output)?;
        self.socket.write_all(&output).await?;
        Ok(self.socket.flush().await?)
    }

    /// The next message, unless it is an error. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<Message, Error> {
        loop {
            match self.buffered()? {
                Some(message) if message.kind == b'E' => return Err(server_error(&message.body)),
                Some(message) => return Ok(message),
                None => self.input.reserve(READ_SIZE),
            }
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(Error("the server closed the connection".to_owned()));
            }
        }
    }

    fn buffered(&mut self) -> Result<Option<Message>, Error> {
        let skipped = self.to_skip.min(self.input.len());
        self.input.advance(skipped);
        self.to_skip -= skipped;

        let Some(&[kind, length @ ..]) = self.input.first_chunk::<HEADER>() else { return Ok(None) };
        let length = (u32::from_be_bytes(length) as usize).checked_sub(4).ok_or_else(unexpected)?;
        let is_oversized = length > MAX_MESSAGE;
        let kept = if is_oversized { KEPT_OF_OVERSIZED } else { length };
        if self.input.len() < HEADER + kept {
            return Ok(None);
        }
        self.input.advance(HEADER);
        self.to_skip = length - kept;
        Ok(Some(Message { kind, body: self.input.split_to(kept).freeze(), is_oversized }))
    }
}

async fn connect(url: &DatabaseUrl) -> Result<Box<dyn Transport>, Error> {
    if let Some(directory) = &url.socket {
        return Ok(Box::new(UnixStream::connect(directory.join(format!(".s.PGSQL.{}", url.port))).await?));
    }
    let mut socket = TcpStream::connect((url.host.as_str(), url.port)).await?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)))?;
    if url.tls == TlsMode::Disable {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(Box::new(tls::handshake(url, socket).await?)),
        b'N' if url.tls == TlsMode::Prefer => Ok(Box::new(socket)),
        b'N' => Err(Error("the URL's sslmode asks for TLS, and the server has none; set ssl = on there".to_owned())),
        _ => Err(unexpected()),
    }
}

/// Only the main message is kept, since the details may quote a row.
fn server_error(body: &[u8]) -> Error {
    let field = |name: &[u8]| body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(name));
    let message = String::from_utf8_lossy(field(b"M").unwrap_or_default());
    let fix = match field(b"C").unwrap_or_default() {
        b"28P01" => "; check the URL's user and password, and percent-encode any / ? # @ in them",
        b"3D000" => "; check the name after the URL's last slash",
        b"08P01" => "; if this is a pooler such as PgBouncer, connect to PostgreSQL directly",
        _ => "",
    };
    Error(format!("{message}{fix}"))
}

pub fn unexpected() -> Error {
    Error("the server's answer is not one that PostgreSQL gives; check the URL's host and port".to_owned())
}
