//! What the last answer for a key was like, when no entry is there to tell.

use std::time::Duration;

use quick_cache::sync::Cache;

use crate::model::digest::Key;
use crate::model::outcome::Reason;
use crate::model::time::Moment;

const CAPACITY: usize = 32_768;
const LIFETIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Requests need not wait on each other.
    Unstorable(Reason),
    /// The next request should ask for the whole answer, which can be stored.
    Storable,
}

pub struct Hints(Cache<Key, (Hint, Moment)>);

impl Default for Hints {
    fn default() -> Hints {
        Hints(Cache::new(CAPACITY))
    }
}

impl Hints {
    pub fn get(&self, key: Key, now: Moment) -> Option<Hint> {
        let (hint, given) = self.0.get(&key)?;
        (hint == Hint::Storable || now < given + LIFETIME).then_some(hint)
    }

    /// The last hint, however old, without making it recent.
    pub fn peek(&self, key: Key) -> Option<Hint> {
        self.0.peek(&key).map(|(hint, _)| hint)
    }

    pub fn set(&self, key: Key, hint: Hint, now: Moment) {
        // A busy key renews its hint now and then, not with every request.
        if !self.0.peek(&key).is_some_and(|(held, given)| held == hint && now < given + LIFETIME / 2) {
            self.0.insert(key, (hint, now));
        }
    }

    pub fn clear(&self, key: Key) {
        if self.0.contains_key(&key) {
            self.0.remove(&key);
        }
    }
}
