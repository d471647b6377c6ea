//! Opening a connection to one server, and saying why that or a call failed.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ErrorKind, PushInfo, PushKind};
use redis::{RedisError, RedisFuture, RedisResult};
use tokio::sync::Notify;

use super::link::patiently;
use super::tls;

/// The least time allowed for DNS, TCP, TLS and the login together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const UNSUPPORTED: &str = "this server is not supported: seawall needs Redis 7 or later, or Valkey";

#[derive(Clone)]
pub struct Endpoint {
    pub client: Client,
    /// For a server that was announced by its IP address: the same port under each name in the configured URLs.
    /// Its certificate may be for one of those.
    pub aliases: Vec<Client>,
}

/// Leads every name to one address.
struct FixedAddress(IpAddr);

impl AsyncDNSResolver for FixedAddress {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as Box<_>) })
    }
}

impl Endpoint {
    pub fn new(client: Client) -> Endpoint {
        Endpoint { client, aliases: Vec::new() }
    }

    pub fn address(&self) -> &ConnectionAddr {
        self.client.get_connection_info().addr()
    }

    pub fn host(&self) -> Option<&str> {
        match self.address() {
            ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => Some(host),
            _ => None,
        }
    }

    /// A connection that has just answered in time. `wake` hears of its end, and of any message that it subscribes to.
    pub async fn connect(&self, timeout: Duration, wake: Arc<Notify>) -> Result<MultiplexedConnection, String> {
        let on_push = move |push: PushInfo| {
            if matches!(push.kind, PushKind::Disconnection | PushKind::Message) {
                wake.notify_one();
            }
            Ok::<(), ()>(())
        };
        let settings = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut connection = answer(CONNECT_TIMEOUT.max(timeout), self.open(settings.set_push_sender(on_push))).await?;
        answer(timeout, redis::cmd("PING").exec_async(&mut connection)).await?;
        Ok(connection)
    }

    async fn open(&self, settings: AsyncConnectionConfig) -> RedisResult<MultiplexedConnection> {
        let mut result = self.client.get_multiplexed_async_connection_with_config(&settings).await;
        let Some(ip) = self.host().and_then(|host| host.parse().ok()) else { return result };
        let settings = settings.set_dns_resolver(FixedAddress(ip));
        for alias in &self.aliases {
            if !result.as_ref().is_err_and(|error| error.to_string().contains(tls::WRONG_NAME)) {
                break;
            }
            result = alias.get_multiplexed_async_connection_with_config(&settings).await;
        }
        result
    }
}

pub async fn answer<T>(limit: Duration, call: impl Future<Output = RedisResult<T>>) -> Result<T, String> {
    let result = patiently(limit, call).await.ok_or_else(|| format!("it did not answer within {limit:?}"))?;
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
