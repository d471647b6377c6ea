//! TLS, with as much checking as the URL's `sslmode` asks for.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::config::database_url::{DatabaseUrl, TlsMode};
use crate::database::driver::Error;
use crate::net::tls::{client_builder, read_pem};

const NOT_PEM: &str = "is not in PEM form, or is encrypted";

pub async fn handshake(url: &DatabaseUrl, socket: TcpStream) -> Result<TlsStream<TcpStream>, Error> {
    let name = ServerName::try_from(url.host.clone()).map_err(|error| Error(format!("the URL's host: {error}")))?;
    let connected = TlsConnector::from(Arc::new(client_config(url).map_err(Error)?)).connect(name, socket).await;
    connected.map_err(|error| Error(format!("TLS failed: {error}; check the URL's host, sslmode and sslrootcert")))
}

fn client_config(url: &DatabaseUrl) -> Result<ClientConfig, String> {
    let mut roots = RootCertStore::empty();
    if url.tls >= TlsMode::VerifyCa {
        roots.add_parsable_certificates(match &url.ca {
            Some(ca) => read_pem(ca, "the URL's sslrootcert", NOT_PEM)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
    }
    let builder = client_builder()?;
    let algorithms = builder.crypto_provider().signature_verification_algorithms;
    let verifier = Verifier { mode: url.tls, roots, algorithms };
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let (Some(cert), Some(key)) = (&url.cert, &url.key) else { return Ok(builder.with_no_client_auth()) };
    let key: PrivateKeyDer = read_pem(key, "the URL's sslkey", NOT_PEM)?.remove(0);
    let config = builder.with_client_auth_cert(read_pem(cert, "the URL's sslcert", NOT_PEM)?, key);
    config.map_err(|error| format!("cannot use sslcert with sslkey: {error}"))
}

#[derive(Debug)]
struct Verifier {
    mode: TlsMode,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= TlsMode::VerifyCa {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
            if self.mode == TlsMode::VerifyFull {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
