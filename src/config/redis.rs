//! The `[redis]` table.

use std::path::PathBuf;
use std::time::Duration;

use redis::{ConnectionAddr, IntoConnectionInfo as _};
use schemars::JsonSchema;
use serde::Deserialize;

use super::defaults;
use super::syntax::*;
use super::text::FromText;
use super::values::Secret;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table: write [redis], and `url` and `namespace` under it")]
pub struct RedisSettings {
    /// One server: redis://HOST:PORT, rediss://HOST:PORT or unix:PATH.
    #[serde(default, with = "Text")]
    pub url: Option<RedisUrl>,
    /// Some nodes of a Cluster, in place of `url`.
    #[serde(default, with = "List")]
    pub cluster: Vec<RedisUrl>,
    /// The Sentinels, in place of `url`. Needs `master`.
    #[serde(default, with = "List")]
    pub sentinels: Vec<RedisUrl>,
    /// The name that the Sentinels know the master by.
    #[serde(default, with = "Word")]
    pub master: Option<String>,
    /// The ACL user on the servers that hold data.
    #[serde(default, with = "Word")]
    pub username: Option<String>,
    /// The password on the servers that hold data.
    #[serde(default, with = "Word")]
    pub password: Option<Secret>,
    /// A PEM file whose certificates replace the system's roots.
    #[serde(default, with = "Text")]
    pub ca: Option<PathBuf>,
    /// A PEM file with a client certificate, for a server that asks for one. Needs `key`.
    #[serde(default, with = "Text")]
    pub cert: Option<PathBuf>,
    /// A PEM file with that certificate's private key.
    #[serde(default, with = "Text")]
    pub key: Option<PathBuf>,
    /// Instances with the same namespace are one fleet.
    #[serde(with = "Word")]
    pub namespace: String,
    /// How long a write's response is held, so that every instance has heard of it. Default: 10ms.
    #[serde(default = "defaults::millis::<10>", with = "Period")]
    pub sync_window: Duration,
    /// Caps lifetimes while Redis is out of reach. Default: 10s.
    #[serde(default = "defaults::seconds::<10>", with = "Period")]
    pub outage_ttl: Duration,
    /// The wait for one call. Default: 250ms.
    #[serde(default = "defaults::millis::<250>", with = "Period")]
    pub timeout: Duration,
    /// Independent servers. A write lock then needs a majority of them.
    #[serde(default, with = "List")]
    pub lock_nodes: Vec<RedisUrl>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedisUrl(pub Secret);

impl FromText for RedisUrl {
    const EXPECTED: &str = "a URL such as \"redis://127.0.0.1:6379\", \"rediss://user:password@host\" or \"unix:PATH\"";

    fn from_text(text: &str) -> Result<RedisUrl, String> {
        let refusal = || format!("this must be {}; percent-encode / ? # and @ in a password", Self::EXPECTED);
        match text.trim().into_connection_info().map_err(|_| refusal())?.addr() {
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                Err("certificates are always checked; remove #insecure, and name your authority in `ca`".to_owned())
            }
            _ => Ok(RedisUrl(Secret(text.trim().to_owned()))),
        }
    }
}
