//! Writes with the same lock run one at a time.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, Response, StatusCode};
use tokio::time::Instant;

use super::distributed::{FleetLock, Unreachable};
use super::local::{LocalLock, LocalLocks, LockUsage};
use crate::base::digest::Key;
use crate::config;
use crate::fleet::redis::Redis;
use crate::fleet::redis::locks::LockNodes;
use crate::json::Document;
use crate::message::body::Body;
use crate::message::problem::{Problem, Refuser};
use crate::patterns::template::{PastLimits, Scope};
use crate::upstream::Failure;

const FENCING_TOKEN: HeaderName = HeaderName::from_static("seawall-fencing-token");
const MAX_LOCKS_A_WRITE: usize = 100;
/// The shortest wait in a fleet: even with `lock_wait = 0`, a write needs time to ask Redis.
const ONE_TRY: Duration = Duration::from_millis(100);

const BUSY: &str = "Other writes held the lock for too long. This one was not sent.";
const NO_REDIS: &str = "The lock is kept in Redis, which is out of reach. The write was not sent.";

/// Every lock of one write.
pub struct LockGuard {
    token: u64,
    hold: Duration,
    fleet: Option<FleetLock>,
    _local: Vec<LocalLock>,
}

pub struct WriteLocks {
    local: LocalLocks,
    /// The Redis servers that keep a fleet's locks.
    nodes: Option<LockNodes>,
}

impl WriteLocks {
    pub fn new(redis: Option<(&Redis, &config::RedisSettings)>) -> Result<WriteLocks, String> {
        let nodes = redis.map(|(redis, settings)| LockNodes::new(redis, settings)).transpose()?;
        Ok(WriteLocks { local: LocalLocks::default(), nodes })
    }

    pub fn usage(&self) -> LockUsage {
        self.local.usage()
    }

    /// Dropping the future gives up the wait, and whatever it has taken so far.
    pub async fn acquire(
        &'static self,
        rules: &[&config::WriteSettings],
        head: &Parts,
        request: Option<&Document>,
    ) -> Result<LockGuard, Problem> {
        let (mut names, mut wait, mut hold) = (Vec::new(), Duration::ZERO, Duration::ZERO);
        for rule in rules.iter().filter(|rule| !rule.lock.is_empty()) {
            names.extend(names_of(rule, head, request)?);
            (wait, hold) = (wait.max(rule.lock_wait), hold.max(rule.lock_hold));
        }
        names.sort_unstable();
        names.dedup();
        let arrived = Instant::now();
        let taking = async {
            let local = self.local.take(&names).await.ok_or(BUSY)?;
            let fleet = match &self.nodes {
                Some(nodes) => Some(FleetLock::take(nodes, names, arrived).await.map_err(|Unreachable| NO_REDIS)?),
                None => None,
            };
            let token = fleet.as_ref().map_or_else(|| self.local.next_token(), FleetLock::token);
            Ok(LockGuard { token, hold, fleet, _local: local })
        };
        let wait = if self.nodes.is_some() { wait.max(ONE_TRY) } else { wait };
        tokio::time::timeout(wait, taking)
            .await
            .unwrap_or(Err(BUSY))
            .map_err(|why| Problem::unavailable(Refuser::Lock, why))
    }
}

impl LockGuard {
    pub fn add_fencing_token(&self, request: &mut HeaderMap) {
        request.insert(FENCING_TOKEN, self.token.into());
    }

    /// Call this after the write's invalidation is published, so that the next holder cannot read an old entry.
    pub async fn release(mut self, may_still_commit: bool) {
        if may_still_commit {
            if let Some(fleet) = &self.fleet {
                fleet.extend(self.hold).await;
            }
            tokio::spawn(async move {
                tokio::time::sleep(self.hold).await;
                drop(self);
            });
        } else if let Some(fleet) = self.fleet.take() {
            fleet.release().await;
        }
    }
}

/// After a timeout or a lost connection, here or at a gateway further on, the app may still be running the write.
pub fn may_still_commit(result: &Result<Response<Body>, Failure>) -> bool {
    match result {
        Ok(response) => matches!(response.status(), StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT),
        Err(failure) => failure.maybe_delivered(),
    }
}

/// Removes a client's own token, also in the spellings that CGI-style servers take for the same name.
pub fn remove_fencing_token(request: &mut HeaderMap) {
    let is_token = |name: &&HeaderName| {
        name.as_str().starts_with("seawall") && name.as_str().replace('_', "-") == FENCING_TOKEN.as_str()
    };
    while let Some(name) = request.keys().find(is_token).cloned() {
        request.remove(name);
    }
}

/// The names of a rule's locks for this request, normalised and hashed.
fn names_of(rule: &config::WriteSettings, head: &Parts, request: Option<&Document>) -> Result<Vec<Key>, Problem> {
    if !rule.path.has_usual_values(head.uri.path()) {
        let detail = format!("A typed parameter of `{}` does not have its usual form.", rule.path.as_str());
        return Err(Problem::refusal(StatusCode::BAD_REQUEST, detail).by(Refuser::Lock));
    }
    let parameters = rule.path.capture_for_locks(&head.method, head.uri.path());
    let scope = Scope { request, ..Scope::new(&parameters, head.uri.query(), &head.headers) };
    let mut names = Vec::new();
    for template in &rule.lock {
        let fault = match template.expand_locks(&scope, MAX_LOCKS_A_WRITE.saturating_sub(names.len())) {
            Ok(values) if values.is_empty() => "finds nothing in this request".to_owned(),
            Err(PastLimits) => format!("is too long, or makes more than {MAX_LOCKS_A_WRITE} locks for this request"),
            Ok(values) => {
                names.extend(values.iter().map(Key::of));
                continue;
            }
        };
        let detail = format!("The lock `{}` {fault}.", template.as_str());
        return Err(Problem::refusal(StatusCode::BAD_REQUEST, detail).by(Refuser::Lock));
    }
    Ok(names)
}
