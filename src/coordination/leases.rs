//! Single-flight across a fleet: one instance makes a value, and the others look for it until it lands.

use std::time::Duration;

use tokio::task::AbortHandle;

use crate::model::digest::Key;
use crate::model::time::Moment;
use crate::redis_tier::shelf::{Claim, Parcel, Shelf, Stored};

/// A holder that dies delays the others by this long at most.
const LIFE: Duration = Duration::from_secs(2);
/// Long enough for every waiter to look once more.
const OPEN_FOR: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// One instance's attempts to get a value, or the right to make it.
pub struct Contest<'a> {
    shelf: &'a Shelf,
    pub key: Key,
    /// The id of a value that is of no use.
    pub seen: Vec<u8>,
    pub follows_signposts: bool,
    /// Another instance has held the lease.
    pub has_waited: bool,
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
    token: Option<u64>,
    renewal: AbortHandle,
}

impl Contest<'_> {
    pub fn new(shelf: &Shelf, key: Key, until: Moment) -> Contest<'_> {
        Contest { shelf, key, seen: Vec::new(), follows_signposts: false, has_waited: false, until }
    }

    pub async fn next(&mut self) -> Turn {
        let (token, began) = (fastrand::u64(..), Moment::now());
        loop {
            match self.shelf.claim(self.key, &self.seen, self.follows_signposts, token, LIFE).await {
                Ok(Claim::Value(stored)) => {
                    self.seen = stored.id().to_vec();
                    return Turn::Value(stored);
                }
                Ok(Claim::Signpost(directions)) => return Turn::Signpost(directions),
                Ok(Claim::Won) => return Turn::Lead(Lease::new(self.shelf.clone(), self.key, token)),
                Ok(Claim::Held) if Moment::now() < self.until => self.has_waited = true,
                _ => return Turn::Alone,
            }
            // So waiting adds a fraction of what the fetch takes.
            let now = Moment::now();
            let pause = (now.since(began) / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64() / 2.0);
            tokio::time::sleep(pause.min(self.until.since(now))).await;
        }
    }
}

impl Lease {
    fn new(shelf: Shelf, key: Key, token: u64) -> Lease {
        let renewer = shelf.clone();
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(LIFE / 3).await;
                if let Ok(false) = renewer.renew(key, token, LIFE).await {
                    break;
                }
            }
        });
        Lease { shelf, key, token: Some(token), renewal: renewal.abort_handle() }
    }

    /// False if the value was not stored.
    pub async fn fulfil(mut self, parcel: &Parcel) -> bool {
        self.shelf.put(self.key, self.token.take(), parcel).await
    }

    /// The value went under another key, to which a signpost now leads.
    pub async fn release(mut self) {
        if let Some(token) = self.token.take() {
            self.shelf.release(self.key, token, Duration::ZERO).await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewal.abort();
        if let (Some(token), Ok(runtime)) = (self.token, tokio::runtime::Handle::try_current()) {
            let (shelf, key) = (self.shelf.clone(), self.key);
            runtime.spawn(async move { shelf.release(key, token, OPEN_FOR).await });
        }
    }
}
