//! Commands and scripts, sent to whichever server holds their key.

use std::fmt::Write as _;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::{Cmd, FromRedisValue, RedisResult, ToRedisArgs, Value};

use super::endpoint::{Error, describe};
use super::link::{LinkKind, RedisNode};
use super::topology::Topology;
use crate::base::time::Moment;
use crate::config::{self, RedisUrl};

const MAX_REDIRECTS: usize = 3;
/// The pause between tries while a Cluster moves the keys of a slot.
const MIGRATION_PAUSE: Duration = Duration::from_millis(5);
const RUN_ID_LENGTH: usize = 40;
const USUAL_ARGUMENTS: usize = 16;
const USUAL_COMMAND_LENGTH: usize = 512;

/// A client that any thread can call. Clones share their connections.
#[derive(Clone)]
pub struct Redis {
    topology: Arc<Topology>,
    namespace: Arc<str>,
    link_kind: LinkKind,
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
    /// Connects in the background, on the caller's runtime, so Redis need not be up yet.
    pub fn new(settings: &config::RedisSettings) -> Result<Redis, String> {
        let topology = Topology::start(settings)?;
        Ok(Redis { topology, namespace: settings.namespace.as_str().into(), link_kind: LinkKind::Quick })
    }

    /// A client for an independent server, with the namespace, timeout and certificates of `settings`.
    pub fn server(url: &RedisUrl, settings: &config::RedisSettings) -> Result<Redis, String> {
        let (url, cluster, sentinels) = (Some(url.clone()), Vec::new(), Vec::new());
        Redis::new(&config::RedisSettings {
            url,
            cluster,
            sentinels,
            username: None,
            password: None,
            ..settings.clone()
        })
    }

    /// A client for the same servers over other connections, so that large transfers do not delay urgent calls.
    pub(super) fn with_link_kind(&self, link_kind: LinkKind) -> Redis {
        Redis { link_kind, ..self.clone() }
    }

    pub fn timeout(&self) -> Duration {
        self.topology.timeout
    }

    /// `NAMESPACE:KIND:{GROUP}`. The keys of one script need the same group, which puts them on one Cluster node.
    pub fn key(&self, kind: &str, group: impl std::fmt::Display) -> String {
        let mut key = String::with_capacity(self.namespace.len() + 64);
        _ = write!(key, "{}:{kind}:{{{group}}}", self.namespace);
        key
    }

    /// Runs a script at most once. `arguments` is a value, a tuple or a list.
    pub async fn run<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[&str],
        arguments: impl ToRedisArgs,
    ) -> Result<T, Error> {
        match self.evaluate("EVALSHA", script.hash(), keys, &arguments).await {
            Err(error) if error.has_code("NOSCRIPT") => self.evaluate("EVAL", script.source, keys, &arguments).await,
            result => result,
        }
    }

    /// EVAL with a script's source, or EVALSHA with its hash.
    pub(super) async fn evaluate<T: FromRedisValue>(
        &self,
        verb: &str,
        script: &str,
        keys: &[&str],
        arguments: impl ToRedisArgs,
    ) -> Result<T, Error> {
        let mut command = Cmd::with_capacity(USUAL_ARGUMENTS, USUAL_COMMAND_LENGTH);
        command.arg(verb).arg(script).arg(keys.len()).arg(keys).arg(arguments);
        self.query(keys.first().copied().unwrap_or_default(), &command).await
    }

    /// Runs a command at most once, on the server that holds `key`.
    pub async fn query<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> Result<T, Error> {
        let deadline = Moment::now() + self.timeout();
        loop {
            let (node, result) = self.send(key, command).await?;
            match result {
                Ok(value) => return T::from_redis_value(value).map_err(|error| Error::Refused(error.into())),
                Err(error) if error.code() == Some("TRYAGAIN") && Moment::now() < deadline => {
                    tokio::time::sleep(MIGRATION_PAUSE).await;
                }
                Err(error) => {
                    if !matches!(error.code(), Some("NOSCRIPT" | "MOVED" | "ASK")) {
                        node.link(self.link_kind).warn(&describe(&error));
                    }
                    return Err(Error::Refused(error));
                }
            }
        }
    }

    /// The run id of the server that holds `key`. `None` if the server refuses INFO, or gives no real run id.
    pub(super) async fn run_id(&self, key: &str) -> Result<Option<String>, Error> {
        // INFO has no key, so it would not be redirected.
        let node = if self.topology.is_cluster {
            self.send(key, redis::cmd("PTTL").arg(key)).await?.0
        } else {
            self.topology.holder(key).await?
        };
        let Ok(info) = self.send_to(&node, redis::cmd("INFO").arg("server"), false).await? else { return Ok(None) };
        let info = String::from_redis_value(info).unwrap_or_default();
        let run_id = info.lines().find_map(|line| line.strip_prefix("run_id:"));
        Ok(run_id.filter(|id| id.len() == RUN_ID_LENGTH).map(str::to_owned))
    }

    /// Follows redirects, and returns the last server with its answer.
    async fn send(&self, key: &str, command: &Cmd) -> Result<(Arc<RedisNode>, RedisResult<Value>), Error> {
        let mut node = self.topology.holder(key).await?;
        let mut answer = self.send_to(&node, command, false).await?;
        for _ in 0..MAX_REDIRECTS {
            let Err(error) = &answer else { break };
            let Some(next) = self.topology.redirected(&node, error) else { break };
            answer = self.send_to(&next, command, error.code() == Some("ASK")).await?;
            node = next;
        }
        Ok((node, answer))
    }

    /// The inner error is the server's refusal.
    async fn send_to(&self, node: &RedisNode, command: &Cmd, asking: bool) -> Result<RedisResult<Value>, Error> {
        match node.link(self.link_kind).send(command, asking).await {
            Ok(value) => Ok(Ok(value)),
            Err(Error::Refused(error)) => Ok(Err(error)),
            Err(error) => {
                self.topology.recheck();
                Err(error)
            }
        }
    }
}
