//! Token buckets that all instances share, and the count of those instances.

use std::time::Duration;

use super::{Error, Redis, Script};
use crate::base::digest::Key;
use crate::config::Rate;

static LIMIT: Script = Script::new(concat!(include_str!("clock.lua"), include_str!("limit.lua")));
static COUNT_INSTANCES: Script = Script::new(concat!(include_str!("clock.lua"), include_str!("count_instances.lua")));

const COUNTED_FOR_SECONDS: u32 = 5;

impl Redis {
    /// Returns zero if a token was taken, and otherwise the time until the bucket has one.
    pub async fn take_token(&self, bucket: Key, rate: Rate) -> Result<Duration, Error> {
        let Some(cost) = rate.per.checked_div(rate.count) else { return Ok(rate.per) };
        let arguments = (cost.as_micros() as u64, rate.per.as_micros() as u64);
        self.run(&LIMIT, &[&self.key("limit", bucket)], arguments).await.map(Duration::from_micros)
    }

    pub async fn count_instances(&self, this: u64) -> Result<u32, Error> {
        let keys = [&*self.key("census", "limits"), &*self.key("clock", "limits")];
        self.run(&COUNT_INSTANCES, &keys, (this, COUNTED_FOR_SECONDS)).await
    }
}
