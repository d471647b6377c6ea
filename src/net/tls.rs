//! What every TLS client needs: certificates from files, and the start of its settings.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ConfigBuilder, WantsVerifier};

pub fn client_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, String> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small and links statically")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())
}

/// Returns at least one item. Otherwise the message is `setting`, followed by `complaint`.
pub fn read_pem<T: PemObject>(path: &Path, setting: &str, complaint: &str) -> Result<Vec<T>, String> {
    let file = std::fs::read(path).map_err(|error| format!("cannot read {setting}: {error}"))?;
    let pem = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
    match T::pem_slice_iter(pem).collect::<Result<Vec<T>, _>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        _ => Err(format!("{setting} {complaint}")),
    }
}
