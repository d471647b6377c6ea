//! The parts that all requests share. Each owns its state, and none of them sees the proxy.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;

use super::forwarder::Forwarder;
use super::invalidator::Invalidator;
use super::read::result::FetchResult;
use super::routes::RouteTable;
use crate::admission::abandoned::WritesInFlight;
use crate::admission::permit::Admission;
use crate::admission::token_bucket::TokenBucket;
use crate::auth::login::Login;
use crate::base::time::Moment;
use crate::cache::flights::Flights;
use crate::cache::key::RequestKey;
use crate::cache::lookup::{Lookup, Outage};
use crate::cache::memory_cache::MemoryCache;
use crate::config::{self, Config, Rate};
use crate::database::{Database, Dependent, Interests};
use crate::fleet::redis::Redis;
use crate::fleet::shared_cache::Fleet;
use crate::gate;
use crate::locks::write_locks::WriteLocks;
use crate::observe::unseen::UnseenChanges;

/// While writes may go unheard, this many reads go to the upstream although memory has a copy.
const OUTAGE_READS: Rate = Rate { count: 20, per: Duration::from_secs(1) };

pub struct Proxy {
    pub routes: RouteTable,
    pub cache: MemoryCache,
    pub fleet: Option<Fleet>,
    pub database: Option<Database>,
    pub admission: Admission,
    pub locks: WriteLocks,
    pub writes: WritesInFlight,
    pub unseen: UnseenChanges,
    pub(super) flights: Flights<FetchResult>,
    pub(super) checks: Flights<Login>,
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
            database: config.database.as_ref().map(|settings| Database::new(settings, database_interests(config))),
            admission: Admission::new(config.upstream.max_fills, redis.clone()),
            locks: WriteLocks::new(redis_with_settings)?,
            writes: WritesInFlight::default(),
            unseen: UnseenChanges::default(),
            flights: Flights::default(),
            checks: Flights::default(),
            forwarder: Forwarder::new(&config.upstream)?,
            outage_reads: TokenBucket::new(OUTAGE_READS),
        };
        for route in proxy.routes.load().configured() {
            proxy.admission.add_route(&route.load);
        }
        Ok(proxy)
    }

    pub(super) fn invalidator(&self) -> Invalidator<'_> {
        Invalidator {
            routes: &self.routes,
            cache: &self.cache,
            fleet: self.fleet.as_ref(),
            database: self.database.as_ref(),
        }
    }

    #[inline]
    pub(super) fn look_up(&self, key: &RequestKey, request: &HeaderMap, now: Moment) -> Lookup {
        self.cache.look_up(key, request, now, self.outage(now))
    }

    #[inline]
    pub fn outage(&self, now: Moment) -> Outage {
        Outage {
            redis_ttl: self.fleet.as_ref().and_then(Fleet::outage_ttl),
            stream: self.database.as_ref().and_then(|database| database.outage(now)),
        }
    }

    /// Whether a write to a route's entries may go unheard, here or by the instance that filled one in Redis.
    pub(super) fn is_in_outage(&self, route: &config::RouteSettings) -> bool {
        let outage = self.outage(Moment::now());
        outage.redis_ttl.is_some() || (outage.stream.is_some() && route.may_depend_on_database())
    }

    /// Resolves once every write that the fleet has answered is known here, or Redis is out of reach.
    pub async fn catch_up(&self) {
        if let Some(fleet) = &self.fleet {
            fleet.log().catch_up(Moment::now()).await;
        }
    }
}

/// What a configuration wants of its database.
pub fn database_interests(config: &Config) -> Interests {
    let dependent = |route: &config::RouteSettings| Dependent {
        name: format!("the route {}", route.path.as_str()),
        depends_on: route.named_dependencies(),
    };
    let of_auth =
        |auth: &config::AuthSettings| Dependent { name: "[auth]".to_owned(), depends_on: auth.depends_on.clone() };
    Interests {
        dependents: config
            .routes
            .iter()
            .filter(|route| route.ttl != Some(Duration::ZERO))
            .map(dependent)
            .chain(config.auth.iter().map(of_auth))
            .collect(),
        gates: config.routes.iter().filter_map(gate::feed_for).map(Arc::new).collect(),
    }
}
