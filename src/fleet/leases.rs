//! Single-flight across a fleet: one instance makes a value, and the others look for it until it lands.

use std::time::Duration;

use tokio::task::AbortHandle;

use super::redis::log::Cursor;
use super::redis::shelf::{Claim, OPEN_FOR, Parcel, Shelf, Stored};
use crate::admission::backoff::jittered;
use crate::base::digest::Key;
use crate::base::time::Moment;

/// A holder that dies delays the others by this long at most.
const LIFE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One instance's attempts to get a value, or the right to make it.
pub struct Contest<'a> {
    shelf: &'a Shelf,
    pub key: Key,
    /// The id of a value that is of no use.
    seen: Vec<u8>,
    pub follows_signposts: bool,
    /// Another instance has held the lease.
    pub has_waited: bool,
    /// Where the log stands. A lease that says so can be taken over once a write has outdated its fetch.
    pub began: Option<Cursor>,
    until: Moment,
}

pub enum Turn {
    /// The next turn passes over it.
    Value(Stored),
    Signpost(Vec<u8>),
    Lead(Lease),
    /// Redis is out of reach, the wait is over, or the last holder had nothing to share.
    Alone,
}

/// The right to make a value, renewed while it is held. Dropping it releases every waiter at once.
pub struct Lease {
    shelf: Shelf,
    pub key: Key,
    /// `None` once it has ended.
    token: Option<String>,
    renewal: AbortHandle,
}

impl Contest<'_> {
    pub fn new(shelf: &Shelf, key: Key, until: Moment) -> Contest<'_> {
        Contest { shelf, key, seen: Vec::new(), follows_signposts: false, has_waited: false, began: None, until }
    }

    /// Under constant writes, taking over would mean a fetch for every write. So only a lease that was won at the
    /// first try can be taken over.
    pub async fn next(&mut self, is_outdated: impl Fn(Cursor) -> bool) -> Turn {
        let (id, began, mut deposed) = (fastrand::u64(..), Moment::now(), String::new());
        loop {
            let token = match self.began.filter(|_| deposed.is_empty() && !self.has_waited) {
                Some(Cursor { epoch, sequence }) => format!("{id}:{epoch}:{sequence}"),
                None => id.to_string(),
            };
            match self.shelf.claim(self.key, &self.seen, self.follows_signposts, (&token, &deposed), LIFE).await {
                Ok(Claim::Value(stored)) => {
                    self.seen = stored.id().to_vec();
                    return Turn::Value(stored);
                }
                Ok(Claim::Signpost(directions)) => return Turn::Signpost(directions),
                Ok(Claim::Won) => return Turn::Lead(Lease::new(self.shelf.clone(), self.key, token)),
                Ok(Claim::Held(holder)) if deposed.is_empty() && cursor_in(&holder).is_some_and(&is_outdated) => {
                    deposed = holder;
                    continue;
                }
                Ok(Claim::Held(_)) if Moment::now() < self.until => self.has_waited = true,
                _ => return Turn::Alone,
            }
            // So waiting adds a fraction of what the fetch takes.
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
    fn new(shelf: Shelf, key: Key, token: String) -> Lease {
        let (renewer, held) = (shelf.clone(), token.clone());
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(LIFE / 3).await;
                if let Ok(false) = renewer.renew(key, &held, LIFE).await {
                    break;
                }
            }
        });
        Lease { shelf, key, token: Some(token), renewal: renewal.abort_handle() }
    }

    /// False if the value was not stored.
    pub async fn fulfil(mut self, parcel: &Parcel) -> bool {
        self.shelf.put(self.key, self.token.take().as_deref(), parcel).await
    }

    /// The value went under another key, to which a signpost now leads.
    pub async fn release(mut self) {
        if let Some(token) = self.token.take() {
            self.shelf.release(self.key, &token, Duration::ZERO).await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewal.abort();
        if let (Some(token), Ok(runtime)) = (self.token.take(), tokio::runtime::Handle::try_current()) {
            let (shelf, key) = (self.shelf.clone(), self.key);
            runtime.spawn(async move { shelf.release(key, &token, OPEN_FOR).await });
        }
    }
}
