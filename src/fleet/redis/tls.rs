//! TLS for `rediss://` URLs, and what to do when a handshake fails.
//!
//! The redis crate's own TLS is not used: it fails if the system's roots cannot be read, even when `ca` replaces them,
//! and it checks a certificate only against the host that it dials.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::select_ok;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::config;
use crate::net::tls::{client_builder, read_pem};

/// The text of rustls's error for a certificate that lists other names.
const WRONG_NAME: &str = "not valid for name";
const NO_CERTIFICATE: &str = "holds no certificate in PEM form";
const NO_KEY: &str = "holds no unencrypted private key in PEM form";

/// A part of an error's text, and the advice for it.
const ADVICE: [(&str, &str); 4] = [
    (
        "CaUsedAsEndEntity",
        "its certificate is an authority's, which cannot also be a server's; sign a server certificate with it, or make \
         the self-signed one again with `openssl req -x509 -addext basicConstraints=CA:FALSE \
         -addext subjectAltName=DNS:HOST`",
    ),
    ("UnknownIssuer", "its certificate is not trusted; name the PEM file of its authority in redis.ca"),
    (WRONG_NAME, "its certificate must list the URL's host in subjectAltName"),
    ("CertificateRequired", "it asks for a client certificate; set redis.cert and redis.key"),
];

pub struct RedisTls {
    connector: TlsConnector,
    /// The hosts in the configured URLs.
    names: Vec<String>,
}

impl RedisTls {
    pub fn new(settings: &config::RedisSettings, names: Vec<String>) -> Result<RedisTls, String> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &settings.ca {
            Some(ca) => read_pem(ca, "redis.ca", NO_CERTIFICATE)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = client_builder()?.with_root_certificates(roots);
        let config = match (&settings.cert, &settings.key) {
            (Some(cert), Some(key)) => {
                let chain: Vec<CertificateDer> = read_pem(cert, "redis.cert", NO_CERTIFICATE)?;
                let key: PrivateKeyDer = read_pem(key, "redis.key", NO_KEY)?.remove(0);
                let config = builder.with_client_auth_cert(chain, key);
                config.map_err(|error| format!("cannot use redis.cert with redis.key: {error}"))?
            }
            _ => builder.with_no_client_auth(),
        };
        Ok(RedisTls { connector: Arc::new(config).into(), names })
    }

    /// Clusters and Sentinels announce IP addresses, so the certificate may instead name any configured host.
    pub async fn connect(&self, host: &str, port: u16) -> io::Result<TlsStream<TcpStream>> {
        let mut result = self.handshake(host, port, host).await;
        if host.parse::<IpAddr>().is_err() {
            return result;
        }
        for name in self.names.iter().filter(|name| *name != host) {
            if !result.as_ref().is_err_and(|error| error.to_string().contains(WRONG_NAME)) {
                break;
            }
            result = self.handshake(host, port, name).await;
        }
        result
    }

    async fn handshake(&self, host: &str, port: u16, name: &str) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let addresses = lookup_host((host, port)).await?;
        let attempts: Vec<_> = addresses.map(|address| Box::pin(TcpStream::connect(address))).collect();
        if attempts.is_empty() {
            return Err(io::Error::other("its name has no address"));
        }
        let (socket, _) = select_ok(attempts).await?;
        socket.set_nodelay(true)?;
        self.connector.connect(name, socket).await
    }
}

pub fn advice(error: &str) -> Option<&'static str> {
    ADVICE.iter().find(|(sign, _)| error.contains(sign)).map(|(_, advice)| *advice)
}
