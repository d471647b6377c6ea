//! The parts that all requests share. Each owns its state, and none of them sees the proxy.

use std::time::Duration;

use http::HeaderMap;

use super::forwarder::Forwarder;
use super::invalidator::Invalidator;
use super::read::result::FetchResult;
use super::routes::RouteTable;
use crate::admission::abandoned::WritesInFlight;
use crate::admission::permit::Admission;
use crate::admission::token_bucket::TokenBucket;
use crate::base::time::Moment;
use crate::cache::flights::Flights;
use crate::cache::key::RequestKey;
use crate::cache::lookup::Lookup;
use crate::cache::memory_cache::MemoryCache;
use crate::config::{Config, Rate};
use crate::fleet::redis::Redis;
use crate::fleet::shared_cache::Fleet;
use crate::locks::write_locks::WriteLocks;
use crate::observe::suggest::Suggestions;

/// While writes may go unheard, this many reads go to the upstream although memory has a copy.
const OUTAGE_READS: Rate = Rate { count: 20, per: Duration::from_secs(1) };

pub struct Proxy {
    pub routes: RouteTable,
    pub cache: MemoryCache,
    pub fleet: Option<Fleet>,
    pub admission: Admission,
    pub locks: WriteLocks,
    pub writes: WritesInFlight,
    pub suggestions: Suggestions,
    pub(super) flights: Flights<FetchResult>,
    pub(super) forwarder: Forwarder,
    pub(super) outage_reads: TokenBucket,
}

impl Proxy {
    pub fn new(config: &Config) -> Result<Proxy, String> {
        let redis = config.redis.as_ref().map(Redis::new).transpose()?;
        let redis_with_settings = redis.as_ref().zip(config.redis.as_ref());
        let proxy = Proxy {
            routes: RouteTable::new(config),
            cache: MemoryCache::new(&config.cache)?,
            fleet: redis_with_settings.map(|(redis, settings)| Fleet::new(redis, settings)),
            admission: Admission::new(config.upstream.max_fills, redis.clone()),
            locks: WriteLocks::new(redis_with_settings)?,
            writes: WritesInFlight::default(),
            suggestions: Suggestions::new(&config.cache),
            flights: Flights::default(),
            forwarder: Forwarder::new(&config.upstream)?,
            outage_reads: TokenBucket::new(OUTAGE_READS),
        };
        for route in proxy.routes.load().configured() {
            proxy.admission.add_route(&route.load);
        }
        Ok(proxy)
    }

    pub(super) fn invalidator(&self) -> Invalidator<'_> {
        Invalidator { routes: &self.routes, cache: &self.cache, fleet: self.fleet.as_ref() }
    }

    #[inline]
    pub(super) fn look_up(&self, key: &RequestKey, request: &HeaderMap, now: Moment) -> Lookup {
        self.cache.look_up(key, request, now, self.outage_ttl())
    }

    /// The greatest age of an entry while writes may go unheard. `None` while all is well.
    #[inline]
    pub fn outage_ttl(&self) -> Option<Duration> {
        self.fleet.as_ref()?.outage_ttl()
    }

    /// Resolves once every write that the fleet has answered is known here, or Redis is out of reach.
    pub async fn catch_up(&self) {
        if let Some(fleet) = &self.fleet {
            fleet.log().catch_up(Moment::now()).await;
        }
    }
}
