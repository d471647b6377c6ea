//! Whether a request may go to the upstream now: backoff, the breaker, the rate limit and the cap on fills.

use bytes::Bytes;
use futures_util::FutureExt as _;
use http::StatusCode;
use http::request::Parts;

use super::backoff::Backoff;
use super::breaker::{Breaker, BreakerPass};
use super::buckets::Buckets;
use super::rate_limit::RateLimit;
use super::refusal::Refusal;
use super::slots::{Priority, RouteSlots, Slot, SlotUsage, Slots};
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::storing::is_trouble;
use crate::fleet::redis::Redis;

pub struct Admission {
    slots: Slots,
    backoff: Backoff,
    pub buckets: Buckets,
}

/// One route's share of the slots, and its breaker.
pub struct RouteLoad {
    label: &'static str,
    is_configured: bool,
    groups: RouteSlots,
    breaker: Breaker,
}

/// A read that is to go to the upstream.
#[derive(Clone, Copy)]
pub struct PermitRequest<'a> {
    pub route: &'a RouteLoad,
    pub limit: Option<RateLimit<'a>>,
    pub head: &'a Parts,
    pub body: &'a Bytes,
    /// A hash of the target, the same for every caller.
    pub url: u64,
    /// The entry that the answer would replace.
    pub previous: Option<Key>,
    /// Whether the previous entry can answer in place of an error.
    pub has_stale_copy: bool,
}

/// A permit for one upstream request. `report` gives its result to the breaker and the backoff.
pub struct Permit<'a> {
    admission: &'a Admission,
    route: &'a RouteLoad,
    url: u64,
    previous: Option<Key>,
    /// `None` if the breaker does not apply to this request.
    pass: Option<BreakerPass>,
    priority: Priority,
    _slot: Option<Slot>,
    pub issued: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpstreamResult {
    GaveAnEntry,
    Answered(StatusCode),
    /// The body matches `error_when`.
    AnsweredWithError,
    Failed,
    /// The exchange broke through the client's fault.
    WasCutOff,
}

impl RouteLoad {
    pub fn new(label: &'static str, is_configured: bool) -> RouteLoad {
        RouteLoad { label, is_configured, groups: RouteSlots::default(), breaker: Breaker::default() }
    }

    pub fn is_breaker_open(&self) -> bool {
        self.breaker.is_open()
    }
}

impl PermitRequest<'_> {
    /// Requests without a route have nothing in common, so their breaker stops only those that have a stale copy.
    fn heeds_breaker(&self) -> bool {
        self.route.is_configured || self.has_stale_copy
    }
}

impl Admission {
    pub fn new(max_fills: usize, redis: Option<Redis>) -> Admission {
        Admission { slots: Slots::new(max_fills), backoff: Backoff::default(), buckets: Buckets::new(redis) }
    }

    /// Admits a client's read. `unwanted` resolves once nobody waits for the answer. The breaker is consulted before
    /// the rate limit, but a probe is taken after it, so a refusal by one costs nothing from the other.
    pub async fn acquire<'a, F: Future<Output = ()>>(
        &'static self,
        request: PermitRequest<'a>,
        takes_slot: bool,
        unwanted: impl Fn() -> F,
    ) -> Result<Permit<'a>, Refusal> {
        let (route, mut now) = (request.route, Moment::now());
        let is_backing_off = |key| request.has_stale_copy && self.backoff.holds_clients(key, now);
        let is_broken = request.heeds_breaker() && !route.breaker.would_admit(request.url, now);
        if is_broken || request.previous.is_some_and(is_backing_off) {
            return Err(Refusal::Failing);
        }
        if let Some(limit) = request.limit {
            Box::pin(limit.charge_read(&self.buckets, request.head, request.body)).await?;
        }
        let mut slot = if takes_slot { self.slots.try_take(&route.groups.clients) } else { None };
        if takes_slot && slot.is_none() {
            slot = Some(Box::pin(self.queue(route, unwanted)).await?);
            now = Moment::now();
        }
        self.issue(request, slot, Priority::Client, now)
    }

    async fn queue<F: Future>(&'static self, route: &RouteLoad, unwanted: impl Fn() -> F) -> Result<Slot, Refusal> {
        let slot = tokio::select! {
            slot = self.take_slot(route) => slot,
            _ = unwanted() => return Err(Refusal::Unwanted),
        };
        // The clients may have left at the moment that the slot came free.
        if unwanted().now_or_never().is_some() { Err(Refusal::Unwanted) } else { slot }
    }

    pub async fn take_slot(&'static self, route: &RouteLoad) -> Result<Slot, Refusal> {
        self.slots.take(&route.groups.clients).await.ok_or(Refusal::Busy)
    }

    /// Whether a refresh may begin. If so, no other refresh of that entry begins until `end_refresh`.
    pub fn claim_refresh(&self, route: &RouteLoad, url: u64, key: Key, now: Moment) -> bool {
        route.breaker.would_admit(url, now) && self.backoff.claim(key, now)
    }

    pub async fn take_refresh_slot(&'static self, route: &RouteLoad) -> Option<Slot> {
        self.slots.take(&route.groups.refreshes).await
    }

    pub fn acquire_for_refresh<'a>(&'a self, request: PermitRequest<'a>, slot: Slot) -> Result<Permit<'a>, Refusal> {
        self.issue(request, Some(slot), Priority::Refresh, Moment::now())
    }

    pub fn end_refresh(&self, key: Key, claimed: Moment) {
        self.backoff.unclaim(key, claimed);
    }

    fn issue<'a>(
        &'a self,
        request: PermitRequest<'a>,
        slot: Option<Slot>,
        priority: Priority,
        now: Moment,
    ) -> Result<Permit<'a>, Refusal> {
        let PermitRequest { route, url, previous, .. } = request;
        let mut pass = None;
        if request.heeds_breaker() {
            pass = Some(route.breaker.admit(url, now).ok_or(Refusal::Failing)?);
        }
        Ok(Permit { admission: self, route, url, previous, pass, priority, _slot: slot, issued: now })
    }

    /// From now on, the other routes leave slots for this one.
    pub fn add_route(&self, route: &RouteLoad) {
        self.slots.enrol(&route.groups);
    }

    pub fn remove_route(&self, route: &RouteLoad) {
        self.slots.withdraw(&route.groups);
    }

    pub fn usage(&self) -> SlotUsage {
        self.slots.usage()
    }
}

impl Permit<'_> {
    pub fn report(self, upstream_result: UpstreamResult) {
        let Permit { admission, route, url, .. } = self;
        if upstream_result == UpstreamResult::GaveAnEntry {
            admission.add_route(route);
        }
        match self.previous {
            Some(key) if upstream_result.is_trouble() => {
                admission.backoff.failed(key, self.priority == Priority::Refresh, Moment::now(), fastrand::f64());
            }
            Some(key) => admission.backoff.succeeded(key),
            None => {}
        }
        let Some(pass) = self.pass else { return };
        match upstream_result.shows_health(self.previous.is_some(), || route.breaker.believes_an_error_of(url)) {
            Some(true) if route.breaker.succeeded(url, pass) => {
                tracing::info!(route = route.label, "the breaker closed");
            }
            Some(false) if route.breaker.failed(url, Moment::now()) => {
                tracing::warn!(route = route.label, "the breaker opened: most fetches fail");
            }
            _ => {}
        }
    }
}

impl UpstreamResult {
    fn is_trouble(self) -> bool {
        match self {
            UpstreamResult::GaveAnEntry => false,
            UpstreamResult::Answered(status) => is_trouble(status),
            UpstreamResult::AnsweredWithError | UpstreamResult::Failed | UpstreamResult::WasCutOff => true,
        }
    }

    /// Whether the upstream works. `None` if this result says nothing either way.
    fn shows_health(self, had_entry: bool, has_url_worked: impl FnOnce() -> bool) -> Option<bool> {
        match self {
            UpstreamResult::GaveAnEntry => Some(true),
            // Many apps answer a junk id with 500.
            UpstreamResult::Answered(StatusCode::INTERNAL_SERVER_ERROR) => {
                (had_entry || has_url_worked()).then_some(false)
            }
            UpstreamResult::Answered(status) => Some(!(status.is_server_error() && is_trouble(status))),
            // The body may be asking for a login, unless this key has had a good answer before.
            UpstreamResult::AnsweredWithError => had_entry.then_some(false),
            UpstreamResult::Failed => Some(false),
            UpstreamResult::WasCutOff => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_has_worked_can_show_that_the_upstream_fails() {
        let answered = |status| UpstreamResult::Answered(StatusCode::from_u16(status).unwrap());
        assert_eq!(answered(500).shows_health(false, || false), None);
        assert_eq!(answered(500).shows_health(false, || true), Some(false));
        assert_eq!(answered(503).shows_health(false, || false), Some(false));
        assert_eq!(answered(429).shows_health(false, || false), Some(true));
        assert_eq!(UpstreamResult::AnsweredWithError.shows_health(false, || true), None);
        assert_eq!(UpstreamResult::AnsweredWithError.shows_health(true, || false), Some(false));
    }
}
