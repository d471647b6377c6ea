//! Remembers which logins have entries anywhere in the fleet. A 401 is written to the log only for those.

use std::time::Duration;

use super::value::MAX_TTL;
use super::{Redis, Script};
use crate::base::digest::Key;

static REMEMBER: Script = Script::new(
    "if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], '', 'PX', ARGV[1]) end",
);

impl Redis {
    pub async fn remember_login(&self, login: Key, ttl: Duration) {
        let millis = ttl.min(MAX_TTL).as_millis() as u64 + 1;
        _ = self.run::<()>(&REMEMBER, &[&self.key("login", login)], millis).await;
    }

    /// Returns true if the login was remembered.
    pub async fn forget_login(&self, login: Key) -> bool {
        let key = self.key("login", login);
        self.query(&key, redis::cmd("DEL").arg(&key)).await.unwrap_or(false)
    }
}
