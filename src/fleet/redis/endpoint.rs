//! Opens a connection to one Redis server, and describes why a connection or a call failed.

use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, PushInfo, PushKind};
use redis::{RedisError, RedisResult};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::tls::{self, RedisTls};

/// The least time allowed for DNS, TCP, TLS and the login together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const UNSUPPORTED: &str = "this server is not supported: seawall needs Redis 7 or later, or Valkey";

/// Why a call failed. The cause has been logged already.
#[derive(Debug)]
pub enum Error {
    /// The command was not sent.
    Unreachable,
    /// The command may have run, or may run yet.
    Unanswered,
    Refused(RedisError),
}

impl Error {
    pub(super) fn has_code(&self, code: &str) -> bool {
        matches!(self, Error::Refused(error) if error.code() == Some(code))
    }
}

#[derive(Clone)]
pub struct Endpoint {
    pub info: ConnectionInfo,
    /// Present if any URL is `rediss://`.
    pub tls: Option<Arc<RedisTls>>,
    pub timeout: Duration,
}

/// The connection closes when its last clone is dropped.
#[derive(Clone)]
pub struct RedisConnection {
    pub calls: MultiplexedConnection,
    /// The task that reads and writes a TLS stream. The redis crate has its own for other streams.
    _driver: Option<Arc<JoinSet<()>>>,
}

impl Endpoint {
    pub fn address(&self) -> &ConnectionAddr {
        self.info.addr()
    }

    pub fn host(&self) -> Option<&str> {
        match self.address() {
            ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => Some(host),
            _ => None,
        }
    }

    /// Connects and checks with a PING. `wake` is notified of a disconnection, and of each pub/sub message.
    pub async fn connect(&self, wake: Arc<Notify>) -> Result<RedisConnection, String> {
        let on_push = move |push: PushInfo| {
            if matches!(push.kind, PushKind::Disconnection | PushKind::Message) {
                wake.notify_one();
            }
            Ok::<(), ()>(())
        };
        let settings = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut connection =
            answer(CONNECT_TIMEOUT.max(self.timeout), self.open(settings.set_push_sender(on_push))).await?;
        answer(self.timeout, redis::cmd("PING").exec_async(&mut connection.calls)).await?;
        Ok(connection)
    }

    async fn open(&self, settings: AsyncConnectionConfig) -> RedisResult<RedisConnection> {
        let (ConnectionAddr::TcpTls { host, port, .. }, Some(tls)) = (self.address(), &self.tls) else {
            let client = Client::open(self.info.clone())?;
            let calls = client.get_multiplexed_async_connection_with_config(&settings).await?;
            return Ok(RedisConnection { calls, _driver: None });
        };
        let stream = tls.connect(host, *port).await?;
        let (calls, work) =
            MultiplexedConnection::new_with_config(self.info.redis_settings(), stream, settings).await?;
        let mut driver = JoinSet::new();
        driver.spawn(work);
        Ok(RedisConnection { calls, _driver: Some(Arc::new(driver)) })
    }
}

/// A timeout in two halves. A process that was paused wakes to an expired timer, and the second half lets it read an
/// answer that arrived during the pause.
pub async fn pause_safe_timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = std::pin::pin!(work);
    match tokio::time::timeout(limit / 2, &mut work).await {
        Ok(done) => Some(done),
        Err(_) => tokio::time::timeout(limit / 2, work).await.ok(),
    }
}

pub async fn answer<T>(limit: Duration, call: impl Future<Output = RedisResult<T>>) -> Result<T, String> {
    let result = pause_safe_timeout(limit, call).await.ok_or_else(|| format!("it did not answer within {limit:?}"))?;
    result.map_err(|error| describe(&error))
}

pub fn describe(error: &RedisError) -> String {
    let whole = error.to_string();
    // Redis repeats the arguments of a command that it does not know, and those of a login hold the password.
    let text = whole.split(", with args").next().unwrap_or_default();
    if text.contains("NOAUTH") {
        return "it wants a password; put one in the URL, or in redis.password".to_owned();
    }
    if text.contains("WRONGPASS") || error.kind() == ErrorKind::AuthenticationFailed {
        return "authentication failed: the password or the user name is wrong".to_owned();
    }
    if error.code() == Some("OOM") {
        return "its memory is full; set maxmemory-policy to volatile-lru".to_owned();
    }
    if text.contains("can't run this command") || text.contains("no permissions to run") {
        return format!("its user lacks a command that seawall needs; docs/fleet.md has the ACL ({text})");
    }
    // Redis 6 cannot read the flags on a script's first line.
    if text.contains("unexpected symbol near '#'") {
        return UNSUPPORTED.to_owned();
    }
    if text.contains("unknown command") || text.contains("NOPROTO") || error.kind() == ErrorKind::RESP3NotSupported {
        return format!("{UNSUPPORTED} ({text})");
    }
    match tls::advice(text) {
        Some(advice) => format!("{advice} ({text})"),
        None => text.to_owned(),
    }
}
