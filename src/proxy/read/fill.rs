//! One fill: a fetch for the cache, and those who wait for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use http::{HeaderMap, StatusCode};

use super::plan::Extent;
use super::request::Read;
use super::result::FetchResult;
use crate::admission::permit::{Permit, PermitRequest};
use crate::admission::refusal::Refusal;
use crate::base::time::Moment;
use crate::cache::flights::Leader;
use crate::cache::lookup::{Lookup, Miss};
use crate::cache::outcome::Reason;
use crate::cache::record::Position;
use crate::cache::refreshes::TimelyRefresh;
use crate::cache::storing::{self, ResponseHead, Storable};
use crate::fleet::leases::Lease;
use crate::fleet::shared_cache::{GetOrLease, SharedLookup};
use crate::proxy::parts::Proxy;

pub struct Fill {
    pub read: Arc<Read>,
    pub miss: Miss,
    pub purpose: Purpose,
    /// Where the invalidation log stood, and the time, just before the request was sent.
    pub position: Position,
    pub began: Moment,
    /// Requests in this process wait for the fill.
    pub leader: Option<Leader<FetchResult>>,
    /// Other instances wait for it.
    pub lease: Option<Lease>,
    /// While this is held, the entry that is being refreshed answers even past its lifetime.
    pub timely: Option<TimelyRefresh>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Client(Extent),
    /// No client waits for it.
    Refresh,
    /// It fetches nothing, and keeps a copy of what the client's own request got.
    Shadow,
}

impl Fill {
    pub fn new(read: &Arc<Read>, miss: Miss, purpose: Purpose, leader: Option<Leader<FetchResult>>) -> Fill {
        read.is_leading.store(leader.is_some(), Relaxed);
        let (position, began) = (read.request.position, read.request.arrived);
        Fill { read: read.clone(), miss, purpose, position, began, leader, lease: None, timely: None }
    }

    pub fn extent(&self) -> Extent {
        match self.purpose {
            Purpose::Client(extent) => extent,
            Purpose::Refresh => Extent::Whole,
            Purpose::Shadow => Extent::AsRequested,
        }
    }

    /// Whether the previous entry will answer in place of an error.
    pub fn has_stale_copy(&self) -> bool {
        self.purpose == Purpose::Refresh || self.miss.stale_if_error().is_some()
    }

    /// A flight's leader first asks the fleet. `None`: this instance is to fetch, for all if it has got the lease.
    pub async fn get_or_lease(&mut self, proxy: &Proxy, wait_until: Option<Moment>) -> Option<FetchResult> {
        let (fleet, key, request) = (proxy.fleet.as_ref()?, self.leader.as_ref()?.key(), &self.read.request);
        if proxy.is_in_outage(&self.read.route.rules) {
            return None;
        }
        let replaces = self.miss.previous.as_deref().filter(|_| self.purpose == Purpose::Refresh);
        match Box::pin(fleet.get_or_lease(&proxy.cache, SharedLookup { request, key, replaces, wait_until })).await {
            GetOrLease::Got { entry, has_waited } => return Some(FetchResult::FromRedis { entry, has_waited }),
            GetOrLease::Fetch(lease) => self.lease = lease,
        }
        // Redis may have had a copy that can answer in place of an error.
        if self.purpose != Purpose::Refresh
            && let Lookup::Miss(later) = proxy.look_up(&request.key, &request.head.headers, Moment::now())
        {
            self.miss = later;
        }
        None
    }

    pub fn permit_request<'a>(&self, read: &'a Read) -> PermitRequest<'a> {
        let previous = self.miss.previous.as_ref().map(|entry| entry.key);
        PermitRequest { previous, has_stale_copy: self.has_stale_copy(), ..read.as_permit_request() }
    }

    /// For a client's fill. It gives up its place in the queue once nobody waits for its answer.
    pub async fn admit<'a>(
        &self,
        proxy: &'static Proxy,
        read: &'a Read,
        takes_slot: bool,
    ) -> Result<Permit<'a>, Refusal> {
        let unwanted = || async {
            read.client_left.wait().await;
            if self.leader.as_ref().is_some_and(Leader::is_awaited) {
                std::future::pending::<()>().await;
            }
        };
        proxy.admission.acquire(self.permit_request(read), takes_slot, unwanted).await
    }

    /// Whether a response may be stored, for whom, and for how long.
    pub fn judge(&self, status: StatusCode, headers: &HeaderMap, is_null: bool) -> Result<Storable, Reason> {
        if self.read.route.key_rules.omissions.may_have_caused(status) {
            return Err(if self.read.may_lose_access() { Reason::LoginRequired } else { Reason::Status });
        }
        let (now, wall_clock) = (Moment::now(), SystemTime::now());
        let head = ResponseHead { status, headers, is_null, now, wall_clock, delay: now.since(self.began) };
        storing::judge(&self.read.route.rules, self.read.request.key.caller, &head, fastrand::f64())
    }

    /// Hands those who wait over to a fill that goes on in another task.
    pub fn hand_over(&mut self) -> Fill {
        let (leader, lease, timely) = (self.leader.take(), self.lease.take(), self.timely.take());
        Fill { read: self.read.clone(), miss: self.miss.clone(), leader, lease, timely, ..*self }
    }

    /// Gives the result to those who wait. If the fill is dropped first, each fetches for itself.
    pub fn finish(&mut self, result: &FetchResult) {
        self.read.is_leading.store(false, Relaxed);
        (self.lease, self.timely) = (None, None);
        if let Some(leader) = self.leader.take() {
            leader.finish(result.clone());
        }
    }
}
