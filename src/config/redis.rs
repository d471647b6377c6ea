//! The `[redis]` table.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo as _};
use serde::Deserialize;

use super::text::{self, FromText};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table: write [redis], and `url` and `namespace` under it")]
pub struct RedisSettings {
    #[serde(default, with = "text")]
    pub url: Option<RedisUrl>,
    #[serde(default, with = "text")]
    pub cluster: Vec<RedisUrl>,
    #[serde(default, with = "text")]
    pub sentinels: Vec<RedisUrl>,
    #[serde(default, with = "text")]
    pub master: Option<String>,
    /// These two are for the servers that hold data, and replace what the URL says.
    #[serde(default, with = "text")]
    pub username: Option<String>,
    #[serde(default, with = "text")]
    pub password: Option<Password>,
    /// A PEM file whose certificates replace the system's roots.
    #[serde(default, with = "text")]
    pub ca: Option<PathBuf>,
    /// PEM files of a client certificate and its private key, for a server that asks for one.
    #[serde(default, with = "text")]
    pub cert: Option<PathBuf>,
    #[serde(default, with = "text")]
    pub key: Option<PathBuf>,
    #[serde(with = "text")]
    pub namespace: String,
    #[serde(default = "millis::<10>", with = "text")]
    pub sync_window: Duration,
    #[serde(default = "millis::<10_000>", with = "text")]
    pub outage_ttl: Duration,
    #[serde(default = "millis::<250>", with = "text")]
    pub timeout: Duration,
    /// Independent servers. If there are any, locks are kept on a majority of them.
    #[serde(default, with = "text")]
    pub lock_nodes: Vec<RedisUrl>,
}

fn millis<const COUNT: u64>() -> Duration {
    Duration::from_millis(COUNT)
}

/// It may hold a password, so it is never shown.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisUrl(pub String);

#[derive(Clone, PartialEq, Eq)]
pub struct Password(pub String);

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("hidden")
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("hidden")
    }
}

impl FromText for RedisUrl {
    const EXPECTED: &str = "a URL such as \"redis://127.0.0.1:6379\", \"rediss://user:password@host\" or \"unix:PATH\"";

    fn from_text(text: &str) -> Result<RedisUrl, String> {
        let refusal = || format!("this must be {}; percent-encode / ? # and @ in a password", Self::EXPECTED);
        match text.trim().into_connection_info().map_err(|_| refusal())?.addr() {
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                Err("certificates are always checked; remove #insecure, and name your authority in `ca`".to_owned())
            }
            _ => Ok(RedisUrl(text.trim().to_owned())),
        }
    }
}

impl FromText for Password {
    const EXPECTED: &str = "text in quotes";

    fn from_text(text: &str) -> Result<Password, String> {
        // A secret that was read from a file often ends in a line break.
        Ok(Password(text.trim_end_matches(['\r', '\n']).to_owned()))
    }
}
