//! Single-flight across a fleet: one instance holds a lease and makes the value, and the others poll for it.

use std::time::Duration;

use tokio::task::AbortHandle;

use super::redis::log::Cursor;
use super::redis::store::{ClaimResult, LEASE_TTL, OPEN_FOR, RedisStore};
use super::redis::value::{EncodedValue, StoredValue};
use crate::base::digest::Key;
use crate::base::time::{Moment, jittered};

const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One instance's attempts to get a value, or the right to make it.
pub struct LeaseAttempt<'a> {
    store: &'a RedisStore,
    pub key: Key,
    /// The id of the last value that was returned. Redis does not send it again.
    seen: Vec<u8>,
    pub follows_vary_index: bool,
    /// This instance has waited for another's lease.
    pub has_waited: bool,
    /// The log's cursor before the fetch. It goes in the token, so others can take over a fetch that a write outdates.
    pub began: Option<Cursor>,
    until: Moment,
}

pub enum LeaseOutcome {
    /// The next call skips this value.
    Value(StoredValue),
    VaryIndex(Vec<u8>),
    Lead(Lease),
    /// Fetch without a lease: Redis is out of reach, the wait is over, or the last holder stored nothing.
    Alone,
}

/// The right to make a value, renewed while it is held. Dropping it lets every waiter fetch for itself.
pub struct Lease {
    store: RedisStore,
    pub key: Key,
    /// `None` once the lease has ended.
    token: Option<String>,
    renewal: AbortHandle,
}

impl LeaseAttempt<'_> {
    pub fn new(store: &RedisStore, key: Key, until: Moment) -> LeaseAttempt<'_> {
        LeaseAttempt { store, key, seen: Vec::new(), follows_vary_index: false, has_waited: false, began: None, until }
    }

    /// Polls until there is a value or the lease is won. Only a lease that was won at the first try can be taken over,
    /// or constant writes would cause a fetch for every write.
    pub async fn next(&mut self, is_outdated: impl Fn(Cursor) -> bool) -> LeaseOutcome {
        let (id, began, mut replaced_holder) = (fastrand::u64(..), Moment::now(), String::new());
        loop {
            let token = match self.began.filter(|_| replaced_holder.is_empty() && !self.has_waited) {
                Some(Cursor { epoch, sequence }) => format!("{id}:{epoch}:{sequence}"),
                None => id.to_string(),
            };
            match self.store.claim(self.key, &self.seen, self.follows_vary_index, (&token, &replaced_holder)).await {
                Ok(ClaimResult::Value(stored)) => {
                    self.seen = stored.id().to_vec();
                    return LeaseOutcome::Value(stored);
                }
                Ok(ClaimResult::VaryIndex(directions)) => return LeaseOutcome::VaryIndex(directions),
                Ok(ClaimResult::Won) => return LeaseOutcome::Lead(Lease::new(self.store.clone(), self.key, token)),
                Ok(ClaimResult::Held(holder))
                    if replaced_holder.is_empty() && cursor_in(&holder).is_some_and(&is_outdated) =>
                {
                    replaced_holder = holder;
                    continue;
                }
                Ok(ClaimResult::Held(_)) if Moment::now() < self.until => self.has_waited = true,
                _ => return LeaseOutcome::Alone,
            }
            // The pause grows with the wait, so polling adds only a fraction to the time of the fetch.
            let now = Moment::now();
            let pause = jittered((now.since(began) / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE));
            tokio::time::sleep(pause.min(self.until.since(now))).await;
        }
    }
}

fn cursor_in(token: &str) -> Option<Cursor> {
    let mut numbers = token.split(':').skip(1).map(|number| number.parse().ok());
    Some(Cursor { epoch: numbers.next()??, sequence: numbers.next()?? })
}

impl Lease {
    fn new(store: RedisStore, key: Key, token: String) -> Lease {
        let (renewer, held) = (store.clone(), token.clone());
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(LEASE_TTL / 3).await;
                if let Ok(false) = renewer.renew(key, &held).await {
                    break;
                }
            }
        });
        Lease { store, key, token: Some(token), renewal: renewal.abort_handle() }
    }

    /// Stores the value and ends the lease. False if the value was not stored.
    pub async fn fulfil(mut self, value: &EncodedValue) -> bool {
        self.store.put(self.key, self.token.take().as_deref(), value).await
    }

    /// Ends the lease when the value was stored under a variant's key, which the Vary index now leads to.
    pub async fn release(mut self) {
        if let Some(token) = self.token.take() {
            self.store.release(self.key, &token, Duration::ZERO).await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewal.abort();
        if let (Some(token), Ok(runtime)) = (self.token.take(), tokio::runtime::Handle::try_current()) {
            let (store, key) = (self.store.clone(), self.key);
            runtime.spawn(async move { store.release(key, &token, OPEN_FOR).await });
        }
    }
}
