//! Write locks on one Redis, or on a majority of independent servers (Redlock).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::ToRedisArgs;

use super::{Error, Redis, Script};
use crate::base::digest::Key;
use crate::config;

static TAKE: Script = Script::new(concat!(include_str!("clock.lua"), include_str!("lock_take.lua")));
static KEEP: Script = Script::new(concat!(include_str!("clock.lua"), include_str!("lock_keep.lua")));
static RELEASE: Script = Script::new(include_str!("lock_release.lua"));

/// A waiter that has not polled for this long loses its place in the queue.
const WAITER_TIMEOUT_MILLIS: u64 = 250;
/// How long a lock's last fencing token is kept after its lease. By then even a slow clock has passed the token.
const TOKEN_RETENTION_MILLIS: u64 = 60_000;

pub struct LockNodes {
    nodes: Vec<Redis>,
    highest_token: AtomicU64,
    /// Since when no majority of the nodes has answered.
    silent_since: Mutex<Option<Instant>>,
}

/// Identifies one write. Owners sort by arrival time, so every node favours the same waiter.
pub struct Owner(String);

#[derive(Debug, PartialEq, Eq)]
pub enum LockAttempt {
    /// Holds a fencing token that is higher than any earlier one for this lock.
    Taken(u64),
    Busy,
    Unreachable,
}

impl Owner {
    pub fn arrived(ago: Duration) -> Owner {
        let arrival = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(ago);
        Owner(format!("{:020}{:020}", arrival.as_micros(), fastrand::u64(..)))
    }
}

impl LockNodes {
    pub fn new(redis: &Redis, settings: &config::RedisSettings) -> Result<LockNodes, String> {
        let mut nodes: Vec<_> =
            settings.lock_nodes.iter().map(|url| Redis::server(url, settings)).collect::<Result<_, _>>()?;
        if nodes.is_empty() {
            nodes.push(redis.clone());
        }
        Ok(LockNodes { nodes, highest_token: AtomicU64::new(0), silent_since: Mutex::default() })
    }

    pub fn is_single(&self) -> bool {
        self.nodes.len() == 1
    }

    /// How long a majority has been out of reach.
    pub fn outage(&self) -> Duration {
        self.silent_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub async fn take(&self, name: Key, owner: &Owner, lease: Duration) -> LockAttempt {
        let arguments =
            (&owner.0, millis(lease), WAITER_TIMEOUT_MILLIS, TOKEN_RETENTION_MILLIS, self.highest_token.load(Relaxed));
        let answers = self.on_all(&TAKE, name, arguments).await;
        let tokens = || answers.iter().flatten().copied().filter(|token| *token > 0);
        if let Some(token) = tokens().max().filter(|_| self.is_majority(tokens().count())) {
            self.highest_token.fetch_max(token, Relaxed);
            return LockAttempt::Taken(token);
        }
        // Release a minority of grants, since they may keep another write from its majority.
        let granted = self.nodes.iter().zip(&answers).filter(|(_, answer)| matches!(answer, Ok(1..)));
        join_all(granted.map(|(node, _)| run(node, &RELEASE, name, &owner.0))).await;
        if self.is_majority(answers.iter().flatten().count()) { LockAttempt::Busy } else { LockAttempt::Unreachable }
    }

    /// Renews the lock, and returns whether a majority confirmed it. Those nodes record `token`, so the next is higher.
    pub async fn keep(&self, name: Key, owner: &Owner, lease: Duration, token: u64) -> bool {
        let answers = self.on_all(&KEEP, name, (&owner.0, millis(lease), TOKEN_RETENTION_MILLIS, token)).await;
        self.is_majority(answers.iter().filter(|answer| matches!(answer, Ok(1))).count())
    }

    pub async fn release(&self, name: Key, owner: &Owner) {
        self.on_all(&RELEASE, name, &owner.0).await;
    }

    async fn on_all(&self, script: &Script, name: Key, arguments: impl ToRedisArgs) -> Vec<Result<u64, Error>> {
        let asked = Instant::now();
        let answers = join_all(self.nodes.iter().map(|node| run(node, script, name, &arguments))).await;
        let mut since = self.silent_since.lock();
        *since = (!self.is_majority(answers.iter().flatten().count())).then(|| since.unwrap_or(asked));
        answers
    }

    fn is_majority(&self, count: usize) -> bool {
        count > self.nodes.len() / 2
    }
}

async fn run(node: &Redis, script: &Script, name: Key, arguments: impl ToRedisArgs) -> Result<u64, Error> {
    node.run(script, &[&node.key("lock", name), &node.key("clock", name)], arguments).await
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
