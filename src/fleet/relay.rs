//! What the database's reader, and those who go by it, need of the fleet.

use async_trait::async_trait;

use super::log::Log;
use super::redis::Redis;
use crate::base::digest::Key;
use crate::database::{LeaseRequest, ReaderLease, ReaderRelay};

pub struct FleetRelay<'a> {
    pub(super) redis: &'a Redis,
    pub(super) log: &'a Log,
    pub(super) me: u64,
}

#[async_trait]
impl ReaderRelay for FleetRelay<'_> {
    async fn exchange(&self, group: Key, request: LeaseRequest) -> Option<ReaderLease> {
        self.redis.reader_lease(group, self.me, request).await.ok()
    }

    async fn flush(&self) {
        self.log.flush().await;
    }

    async fn catch_up(&self) {
        self.log.read_anew().await;
    }
}
