//! The certificates for `rediss://` URLs, and what to do when a handshake fails.

use std::path::Path;

use redis::{ClientTlsConfig, TlsCertificates};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::config;

/// How rustls says that a certificate is for other names.
pub const WRONG_NAME: &str = "not valid for name";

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

pub fn certificates(settings: &config::Redis) -> Result<TlsCertificates, String> {
    let mut certificates = TlsCertificates { client_tls: None, root_cert: None };
    if let Some(ca) = &settings.ca {
        certificates.root_cert = Some(read_pem::<CertificateDer>(ca, "redis.ca", "certificate")?);
    }
    if let (Some(cert), Some(key)) = (&settings.cert, &settings.key) {
        certificates.client_tls = Some(ClientTlsConfig {
            client_cert: read_pem::<CertificateDer>(cert, "redis.cert", "certificate")?,
            client_key: read_pem::<PrivateKeyDer>(key, "redis.key", "unencrypted private key")?,
        });
    }
    Ok(certificates)
}

pub fn advice(error: &str) -> Option<&'static str> {
    ADVICE.iter().find(|(sign, _)| error.contains(sign)).map(|(_, advice)| *advice)
}

/// The file must hold at least one `T`.
fn read_pem<T: PemObject>(path: &Path, setting: &str, contents: &str) -> Result<Vec<u8>, String> {
    let file = std::fs::read(path).map_err(|error| format!("cannot read {setting}: {error}"))?;
    let pem = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
    match T::from_pem_slice(pem) {
        Ok(_) => Ok(pem.to_vec()),
        Err(_) => Err(format!("{setting} holds no {contents} in PEM form")),
    }
}
