//! Which logins have entries anywhere in the fleet. Only a 401 for one of those is worth a record in the log.

use std::time::Duration;

use super::{Redis, Script};
use crate::base::digest::Key;

static REMEMBER: Script = Script::new(
    "if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], '', 'PX', ARGV[1]) end",
);
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);

impl Redis {
    pub async fn remember_login(&self, login: Key, life: Duration) {
        let millis = life.min(LONGEST_LIFE).as_millis() as u64 + 1;
        _ = self.run::<()>(&REMEMBER, &[&self.key("login", login)], millis).await;
    }

    /// True if it was remembered.
    pub async fn forget_login(&self, login: Key) -> bool {
        let key = self.key("login", login);
        self.query(&key, redis::cmd("DEL").arg(&key)).await.unwrap_or(false)
    }
}
