//! Commands and scripts, sent to whichever server holds their key.

use std::sync::{Arc, OnceLock};

use redis::{Cmd, FromRedisValue, RedisError, ToRedisArgs, Value};

use super::link::Lane;
use super::topology::Topology;
use crate::config::{self, RedisUrl};

const MAX_REDIRECTS: usize = 3;

/// Clones share their connections. It can be called from any thread.
#[derive(Clone)]
pub struct Redis {
    topology: Arc<Topology>,
    namespace: Arc<str>,
    lane: Lane,
}

/// The cause has been logged already.
#[derive(Debug)]
pub enum Error {
    /// Nothing was sent.
    Unreachable,
    /// It may have run, or may yet.
    Unanswered,
    Refused(RedisError),
}

pub struct Script {
    source: &'static str,
    hash: OnceLock<String>,
}

impl Script {
    pub const fn new(source: &'static str) -> Script {
        Script { source, hash: OnceLock::new() }
    }

    fn hash(&self) -> &str {
        self.hash.get_or_init(|| redis::Script::new(self.source).get_hash().to_owned())
    }
}

impl Redis {
    /// It connects in the background, on the caller's runtime, so it does not matter whether Redis is up.
    pub fn new(settings: &config::Redis) -> Result<Redis, String> {
        let topology = Topology::start(settings)?;
        Ok(Redis { topology, namespace: settings.namespace.as_str().into(), lane: Lane::Quick })
    }

    /// A further, independent server, with the namespace, timeout and `ca` of `settings`.
    pub fn server(url: &RedisUrl, settings: &config::Redis) -> Result<Redis, String> {
        let (url, cluster, sentinels) = (Some(url.clone()), Vec::new(), Vec::new());
        Redis::new(&config::Redis { url, cluster, sentinels, username: None, password: None, ..settings.clone() })
    }

    /// The same servers over other connections, so that large values hold up nothing urgent.
    pub fn bulk(&self) -> Redis {
        Redis { lane: Lane::Bulk, ..self.clone() }
    }

    /// `NAMESPACE:KIND:{GROUP}`. The keys of one script need the same group, which puts them on one Cluster node.
    pub fn key(&self, kind: &str, group: impl std::fmt::Display) -> String {
        format!("{}:{kind}:{{{group}}}", self.namespace)
    }

    /// Runs a script at most once. `arguments` is a value, a tuple or a list.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[&str],
        arguments: impl ToRedisArgs,
    ) -> Result<T, Error> {
        let command = |name, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(keys.len()).arg(keys).arg(&arguments);
            command
        };
        let key = keys.first().copied().unwrap_or_default();
        match self.query(key, &command("EVALSHA", script.hash())).await {
            Err(Error::Refused(error)) if error.code() == Some("NOSCRIPT") => {
                self.query(key, &command("EVAL", script.source)).await
            }
            result => result,
        }
    }

    /// Runs a command at most once, on the server that holds `key`.
    pub async fn query<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> Result<T, Error> {
        let value = self.send(key, command).await?;
        T::from_redis_value(value).map_err(|error| Error::Refused(error.into()))
    }

    async fn send(&self, key: &str, command: &Cmd) -> Result<Value, Error> {
        let mut result = self.topology.holder(key).await?.link(self.lane).send(command, false).await;
        for _ in 0..MAX_REDIRECTS {
            let Err(Error::Refused(error)) = &result else { break };
            let Some(node) = self.topology.redirected(error) else { break };
            result = node.link(self.lane).send(command, error.code() == Some("ASK")).await;
        }
        if matches!(result, Err(Error::Unreachable | Error::Unanswered)) {
            self.topology.doubt();
        }
        result
    }
}
