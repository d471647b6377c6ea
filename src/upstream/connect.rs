//! Opens a connection to the upstream: name, socket, TLS.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use futures_util::stream::FuturesUnordered;
use http::HeaderValue;
use rustls::RootCertStore;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;

use super::failure::{Failure, FailureKind};
use crate::config::{self, Origin};
use crate::net::tls::{client_builder, read_pem};
use crate::net::{Socket, timeout_at};

/// How long a DNS result is kept: a burst of connections shares one lookup, and a changed address is soon followed.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);
/// The delay before the next address is tried in parallel (RFC 8305 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Even a busy connection is replaced at this age, or it would never follow a DNS change.
pub const MAX_AGE: Duration = Duration::from_secs(60);
const TLS_SEND_BUFFER: usize = 16 * 1024;
const TCP_KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

pub trait UpstreamIo: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> UpstreamIo for T {}

#[derive(Clone, Copy)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Connector {
    origin: Origin,
    host: HeaderValue,
    tls: Option<TlsClient>,
    lookup: Mutex<Option<CachedAddresses>>,
}

struct CachedAddresses {
    at: Instant,
    found: Result<Vec<SocketAddr>, Failure>,
}

struct TlsClient {
    name: ServerName<'static>,
    http1: TlsConnector,
    http2: TlsConnector,
}

impl Connector {
    pub fn new(settings: &config::UpstreamSettings) -> Result<Connector, String> {
        let (host, tls) = match &settings.url {
            Origin::Unix(_) => ("localhost", None),
            Origin::Tcp { tls: false, authority } => (authority.as_str(), None),
            Origin::Tcp { tls: true, authority } => {
                (authority.as_str(), Some(TlsClient::new(bare_host(authority), settings.ca.as_deref())?))
            }
        };
        let host = HeaderValue::from_str(host).map_err(|error| error.to_string())?;
        Ok(Connector { origin: settings.url.clone(), host, tls, lookup: Mutex::default() })
    }

    pub fn host(&self) -> &HeaderValue {
        &self.host
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn scheme(&self) -> http::uri::Scheme {
        if self.has_tls() { http::uri::Scheme::HTTPS } else { http::uri::Scheme::HTTP }
    }

    pub async fn connect(&self, protocol: Protocol, deadline: Instant) -> Result<Box<dyn UpstreamIo>, Failure> {
        let stream = timeout_at(deadline, self.open(protocol)).await;
        stream.ok_or_else(|| Failure::new(FailureKind::ConnectTimeout, "the deadline has passed"))?
    }

    async fn open(&self, protocol: Protocol) -> Result<Box<dyn UpstreamIo>, Failure> {
        let addresses = match &self.origin {
            Origin::Unix(path) => {
                return Ok(Box::new(connect_unix(path).await.map_err(not_connected)?));
            }
            Origin::Tcp { tls, authority } => {
                self.resolve(bare_host(authority), authority.port_u16().unwrap_or(if *tls { 443 } else { 80 })).await?
            }
        };
        let stream = connect_any(addresses).await.map_err(not_connected)?;
        stream.set_nodelay(true).map_err(not_connected)?;
        SockRef::from(&stream).set_tcp_keepalive(&TCP_KEEPALIVE).map_err(not_connected)?;
        let stream = Socket::new(stream);
        match &self.tls {
            Some(tls) => tls.secure(stream, protocol).await,
            None => Ok(Box::new(stream)),
        }
    }

    async fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Failure> {
        let mut last = self.lookup.lock().await;
        if let Some(lookup) = last.as_ref().filter(|lookup| lookup.at.elapsed() < LOOKUP_LIFETIME) {
            return lookup.found.clone();
        }
        let found = lookup_host((host, port)).await.map(Vec::from_iter).map_err(|e| Failure::new(FailureKind::Dns, e));
        last.insert(CachedAddresses { at: Instant::now(), found }).found.clone()
    }
}

/// Without the brackets of an IPv6 address.
fn bare_host(authority: &http::uri::Authority) -> &str {
    authority.host().trim_matches(['[', ']'])
}

async fn connect_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut attempts = FuturesUnordered::new();
    let mut error = io::Error::other("the name has no address");
    let mut addresses = addresses.into_iter();
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        match timeout(ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(latest))) => error = latest,
            Ok(None) => return Err(error),
            Err(_) => {}
        }
    }
}

async fn connect_unix(path: &Path) -> io::Result<Socket> {
    loop {
        match UnixStream::connect(path).await {
            // Where TCP waits for room in a full backlog, a unix socket fails at once.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(Duration::from_millis(10)).await,
            result => return Socket::from_fd(result?.into_std()?),
        }
    }
}

fn not_connected(error: io::Error) -> Failure {
    let kind = match error.kind() {
        io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => FailureKind::Refused,
        io::ErrorKind::TimedOut => FailureKind::ConnectTimeout,
        _ => FailureKind::Unreachable,
    };
    Failure::new(kind, error)
}

impl TlsClient {
    fn new(host: &str, ca: Option<&Path>) -> Result<TlsClient, String> {
        let config = client_builder()?.with_root_certificates(roots(ca)?).with_no_client_auth();
        let offering = |protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.to_vec()];
            TlsConnector::from(Arc::new(config))
        };
        let name = ServerName::try_from(host.to_owned()).map_err(|_| format!("{host} is not a valid name for TLS"))?;
        Ok(TlsClient { name, http1: offering(b"http/1.1"), http2: offering(b"h2") })
    }

    async fn secure(&self, stream: Socket, protocol: Protocol) -> Result<Box<dyn UpstreamIo>, Failure> {
        let connector = match protocol {
            Protocol::Http1 => &self.http1,
            Protocol::Http2 => &self.http2,
        };
        match connector.connect(self.name.clone(), stream).await {
            Ok(mut stream) => {
                stream.get_mut().1.set_buffer_limit(Some(TLS_SEND_BUFFER));
                Ok(Box::new(stream))
            }
            Err(error) => Err(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => Failure::new(FailureKind::Certificate, error),
                _ => Failure::new(FailureKind::Tls, error),
            }),
        }
    }
}

fn roots(ca: Option<&Path>) -> Result<RootCertStore, String> {
    let certificates = match ca {
        Some(path) => read_pem(path, &path.display().to_string(), "holds no PEM certificate")?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    match ca {
        _ if !roots.is_empty() => Ok(roots),
        Some(path) => Err(format!("{} holds no valid certificate", path.display())),
        None => Err("this system has no root certificates: install them, or name a PEM file in upstream.ca".into()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn a_name_that_has_moved_is_followed() {
        let (old, new) = (TcpSocket::new_v4().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        old.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let authority = format!("localhost:{}", new.local_addr().unwrap().port()).parse().unwrap();
        let connector = Connector {
            origin: Origin::Tcp { tls: false, authority },
            host: HeaderValue::from_static("localhost"),
            tls: None,
            lookup: Mutex::default(),
        };
        let remember = async |at| {
            *connector.lookup.lock().await = Some(CachedAddresses { at, found: Ok(vec![old.local_addr().unwrap()]) });
        };
        let deadline = Instant::now() + Duration::from_secs(30);
        remember(deadline).await;
        assert!(connector.connect(Protocol::Http1, deadline).await.is_err_and(|failure| !failure.maybe_delivered()));
        remember(Instant::now() - LOOKUP_LIFETIME).await;
        assert!(connector.connect(Protocol::Http1, deadline).await.is_ok());
    }
}
