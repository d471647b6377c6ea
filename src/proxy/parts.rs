//! All that requests share, and how it is built.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;

use super::read::fill::Landed;
use super::routes::Routes;
use crate::admission::abandoned::Abandoned;
use crate::admission::backoff::Backoff;
use crate::admission::buckets::Buckets;
use crate::admission::slots::Slots;
use crate::cache::compression::Compressor;
use crate::cache::flights::Flights;
use crate::cache::hints::Hints;
use crate::cache::hot_keys::HotKeys;
use crate::cache::refreshes::TimelyRefreshes;
use crate::cache::store::Store;
use crate::cache::tag_table::TagTable;
use crate::config::Config;
use crate::fleet::redis::Redis;
use crate::fleet::redis::locks::LockNodes;
use crate::fleet::shared_cache::Fleet;
use crate::gate::Gate;
use crate::locks::local::Locks;
use crate::observe::suggest::Suggestions;
use crate::upstream::Upstream;

pub struct Proxy {
    pub(crate) routes: ArcSwap<Routes>,
    /// Keeps a gate from learning an id while a reload hands its knowledge on.
    pub(crate) swapping: parking_lot::RwLock<()>,
    /// Each write holds a receiver until its invalidation is published.
    pub(crate) writes: tokio::sync::watch::Sender<()>,
    pub(crate) abandoned: Abandoned,
    pub(crate) store: Arc<Store>,
    pub(crate) hints: Hints,
    pub(crate) compressor: Compressor,
    pub(crate) tags: TagTable,
    pub(crate) flights: Flights<Landed>,
    pub(crate) timely_refreshes: TimelyRefreshes,
    pub(crate) slots: Slots,
    pub(crate) backoff: Backoff,
    pub(crate) buckets: Buckets,
    pub(crate) hot_keys: HotKeys,
    pub(crate) locks: Locks,
    pub(crate) lock_nodes: Option<LockNodes>,
    pub(crate) suggestions: Suggestions,
    pub(crate) fleet: Option<Fleet>,
    pub(crate) upstream: Upstream,
    pub(crate) max_body: usize,
    pub(crate) timeout: Duration,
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
