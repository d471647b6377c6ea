//! All that requests share, and how it is built.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::read::fill::Landed;
use super::read::fleet::Fleet;
use super::report::suggest::Suggestions;
use super::routes::Routes;
use super::write::abandoned::Abandoned;
use crate::config::Config;
use crate::coordination::backoff::Backoff;
use crate::coordination::flights::Flights;
use crate::coordination::hot::HotKeys;
use crate::coordination::limits::Buckets;
use crate::coordination::locks::Locks;
use crate::coordination::refreshes::TimelyRefreshes;
use crate::coordination::slots::Slots;
use crate::gate::Gate;
use crate::invalidation::TagTable;
use crate::redis_tier::Redis;
use crate::redis_tier::locks::LockNodes;
use crate::store::Store;
use crate::store::compression::Compressor;
use crate::store::hints::Hints;
use crate::upstream::Upstream;

pub struct Proxy {
    pub(super) routes: ArcSwap<Routes>,
    /// Keeps a gate from learning an id while a reload hands its knowledge on.
    pub(super) swapping: parking_lot::RwLock<()>,
    /// Each write holds a receiver until its invalidation is published.
    pub(super) writes: tokio::sync::watch::Sender<()>,
    pub(super) abandoned: Abandoned,
    pub(super) store: Arc<Store>,
    pub(super) hints: Hints,
    pub(super) compressor: Compressor,
    pub(super) tags: TagTable,
    pub(super) flights: Flights<Landed>,
    pub(super) timely_refreshes: TimelyRefreshes,
    pub(super) slots: Slots,
    pub(super) backoff: Backoff,
    pub(super) buckets: Buckets,
    pub(super) hot_keys: HotKeys,
    pub(super) locks: Locks,
    pub(super) lock_nodes: Option<LockNodes>,
    pub(super) suggestions: Suggestions,
    pub(super) fleet: Option<Fleet>,
    pub(super) upstream: Upstream,
    pub(super) max_body: usize,
    pub(super) timeout: Duration,
}

impl Proxy {
    pub fn new(config: &Config) -> Result<Proxy, String> {
        let store = Arc::new(Store::new(config.cache.memory, config.cache.max_body));
        let (routes, slots) = (Routes::new(config, &Default::default()), Slots::new(config.upstream.max_fills));
        routes.configured().iter().for_each(|route| slots.enrol(&route.lanes));
        let redis = config.redis.as_ref().map(Redis::new).transpose()?;
        let lock_nodes = redis.as_ref().zip(config.redis.as_ref()).map(|(redis, it)| LockNodes::new(redis, it));
        Ok(Proxy {
            routes: ArcSwap::from_pointee(routes),
            swapping: Default::default(),
            writes: Default::default(),
            abandoned: Abandoned::default(),
            compressor: Compressor::start(store.clone()).map_err(|error| format!("cannot start a thread: {error}"))?,
            store,
            hints: Hints::default(),
            tags: TagTable::new(config.cache.tracked_tags),
            flights: Flights::default(),
            timely_refreshes: TimelyRefreshes::default(),
            slots,
            backoff: Backoff::default(),
            buckets: Buckets::new(redis.clone()),
            hot_keys: HotKeys::default(),
            locks: Locks::default(),
            lock_nodes: lock_nodes.transpose()?,
            suggestions: Suggestions::new(&config.cache),
            fleet: redis.as_ref().zip(config.redis.as_ref()).map(|(redis, settings)| Fleet::new(redis, settings)),
            upstream: Upstream::new(&config.upstream)?,
            max_body: config.cache.max_body,
            timeout: config.upstream.timeout,
        })
    }

    pub fn gates(&self) -> Vec<Arc<Gate>> {
        self.routes.load().gated().iter().map(|gated| gated.gate.clone()).collect()
    }
}
