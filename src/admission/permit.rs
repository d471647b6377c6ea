//! Whether a read may go to the upstream now: backoff, the breaker, the rate limit and the cap on fills.

use std::hash::BuildHasher as _;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::SetOnce;

use super::breaker::Passage;
use super::slots::Slot;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::flights::Permit;
use crate::cache::hints::Hint;
use crate::cache::lookup::Miss;
use crate::cache::outcome::{Detail, Outcome, Reason};
use crate::cache::respond::Answer;
use crate::cache::storing::is_trouble;
use crate::message::problem::Problem;
use crate::proxy::read::Read;
use crate::proxy::read::fill::{Fetched, Fill, Landed};
use crate::proxy::routes::Route;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No slot came free.
    Busy,
    /// The breaker is open, or this key keeps failing.
    Failing,
    /// With the time until the caller's bucket has a token.
    Limited(Duration),
    /// The limit's key has too many values, or too long a one.
    Unkeyed,
}

/// Leave to send one request. What came of it goes back to the breaker.
pub struct Ticket {
    read: Arc<Read>,
    /// `None` where the breaker has no say.
    passage: Option<Passage>,
    /// The entry that is being replaced.
    previous: Option<Key>,
    is_refresh: bool,
    _slot: Option<Slot>,
}

/// Tells a queued fill that its own client has left, unless it is forgotten first.
pub struct Presence<'a>(pub &'a SetOnce<()>);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        _ = self.0.set(());
    }
}

impl Refusal {
    pub fn problem(self) -> Problem {
        let unavailable = |part, detail| {
            Problem::own(StatusCode::SERVICE_UNAVAILABLE, part, detail).retry_after(Duration::from_secs(1))
        };
        match self {
            Refusal::Busy => unavailable("overload", "The upstream has as many requests as it can take."),
            Refusal::Failing => unavailable("breaker", "The upstream is failing, and is being given time to recover."),
            Refusal::Limited(wait) => {
                Problem::own(StatusCode::TOO_MANY_REQUESTS, "limit", "The rate limit is used up.").retry_after(wait)
            }
            Refusal::Unkeyed => {
                Problem::refusal(StatusCode::BAD_REQUEST, "The rate limit's key is too long, or has too many values.")
                    .from_part("limit")
            }
        }
    }
}

impl Fill {
    pub async fn admit(&mut self) -> Result<Ticket, Refusal> {
        let (read, is_refresh) = (self.read.clone(), self.is_refresh);
        let previous = self.previous.as_ref().map(|entry| entry.key);
        if !is_refresh {
            let is_resting =
                self.covered && previous.is_some_and(|key| read.proxy.backoff.holds_clients(key, self.began));
            if is_resting {
                return Err(Refusal::Failing);
            }
            read.qualify(self.covered).await?;
            if self.takes_a_slot() {
                self.slot = Some(match read.proxy.slots.try_take(&read.route.lanes.clients) {
                    Some(slot) => slot,
                    None => Box::pin(self.queue()).await.ok_or(Refusal::Busy)?,
                });
            }
        }
        let passage = read.pass_breaker(self.covered, self.began)?;
        Ok(Ticket { read, passage, previous, is_refresh, _slot: self.slot.take() })
    }

    /// A key that has no route and has never been cacheable may be a long poll.
    fn takes_a_slot(&self) -> bool {
        let Read { proxy, route, .. } = &*self.read;
        let hint = || proxy.hints.get(self.read.hint_key(), self.began);
        match route.configured {
            true => self.whole || (route.rules.ttl.is_none() && hint().is_none()),
            false => self.whole && (self.known || hint() == Some(Hint::Storable)),
        }
    }

    async fn queue(&mut self) -> Option<Slot> {
        let Read { proxy, route, left, .. } = &*self.read;
        let is_unwanted = || left.initialized() && !self.permit.as_ref().is_some_and(Permit::is_awaited);
        let abandoned = async {
            left.wait().await;
            if !is_unwanted() {
                std::future::pending::<()>().await;
            }
        };
        let slot = tokio::select! {
            slot = proxy.slots.take(&route.lanes.clients) => slot,
            () = abandoned => None,
        };
        if is_unwanted() {
            // Whoever joins just now starts afresh.
            self.land(Landed::Again);
            return None;
        }
        (self.position, self.began) = (proxy.tags.position(), Moment::now());
        slot
    }

    pub fn turn_away(mut self, refusal: Refusal) -> Fetched {
        // The others depend on the caller's key, URL and stale copy, so each waiter is judged for itself.
        self.land(if refusal == Refusal::Busy { Landed::Shed } else { Landed::Again });
        Fetched::Refused(refusal)
    }
}

impl Read {
    /// Passes a request as it came. It takes a slot only if it stands in for a fill.
    pub async fn bypass(self: &Arc<Self>, miss: &Miss, reason: Reason) -> Answer {
        let passage = match self.qualify(false).await.and_then(|()| self.pass_breaker(false, self.arrived)) {
            Ok(passage) => passage,
            Err(refusal) => return self.degrade(refusal, miss),
        };
        let _slot = match if reason == Reason::Partial { self.proxy.take_slot(&self.route).await } else { Ok(None) } {
            Ok(slot) => slot,
            Err(refusal) => return self.degrade(refusal, miss),
        };
        let answer = self.pass(miss, reason).await;
        if let Some(worked) = self.verdict(answer.response.status(), false) {
            self.tell_breaker(passage, worked);
        }
        answer
    }

    /// What the breaker would stop spends no token, and what the limit stops uses up no probe.
    async fn qualify(&self, covered: bool) -> Result<(), Refusal> {
        let breaker = &self.route.breaker;
        if breaker.is_open() && self.heeds_breaker(covered) && !breaker.would_admit(self.url(), Moment::now()) {
            return Err(Refusal::Failing);
        }
        if self.route.rules.limit.is_some() {
            Box::pin(self.proxy.charge_read(&self.route, &self.head, &self.body)).await?;
        }
        Ok(())
    }

    fn pass_breaker(&self, covered: bool, now: Moment) -> Result<Option<Passage>, Refusal> {
        let admit = || self.route.breaker.admit(self.url(), now).ok_or(Refusal::Failing);
        self.heeds_breaker(covered).then(admit).transpose()
    }

    /// Requests without a route have nothing in common, so their breaker stops only those that have a stale copy.
    fn heeds_breaker(&self, covered: bool) -> bool {
        self.route.configured || covered
    }

    /// Whether the upstream works. `None` for a 500 from a URL that never has: many apps answer so to a junk id.
    fn verdict(&self, status: StatusCode, has_entry: bool) -> Option<bool> {
        if status == StatusCode::INTERNAL_SERVER_ERROR
            && !has_entry
            && !self.route.breaker.believes_an_error_of(self.url())
        {
            return None;
        }
        Some(!is_failure(status))
    }

    fn tell_breaker(&self, passage: Option<Passage>, worked: bool) {
        let (Some(passage), route) = (passage, &self.route) else { return };
        if worked && route.breaker.succeeded(self.url(), passage) {
            tracing::info!(route = route.label(), "the breaker closed");
        } else if !worked && route.breaker.failed(self.url(), Moment::now()) {
            tracing::warn!(route = route.label(), "the breaker opened: most fetches fail");
        }
    }

    fn url(&self) -> u64 {
        url_hash(&self.route, &self.head.uri, &self.body)
    }

    /// A stale copy, else the route's fallback, else the refusal itself.
    pub fn degrade(&self, refusal: Refusal, miss: &Miss) -> Answer {
        if let Some(cover) = miss.cover() {
            let ttl = cover.life.ttl(Moment::now()).min(0);
            return self.serve(cover, Outcome::Hit { ttl, detail: Some(Detail::Stale) }).unconfirmed();
        }
        let problem = refusal.problem();
        let response = match self.route.rules.fallback.as_ref().filter(|_| problem.status.is_server_error()) {
            Some(fallback) => fallback.in_place_of(problem, StatusCode::OK),
            None => problem.response(),
        };
        self.proxy.refusal(self.route.tally, &self.head.headers, response)
    }
}

/// What the breaker tells requests apart by: the same for every caller.
pub fn url_hash(route: &Route, uri: &http::Uri, body: &[u8]) -> u64 {
    let kept = uri.query().filter(|_| !route.rules.ignore_query.is_empty()).map(|query| route.keying.kept_query(query));
    foldhash::quality::FixedState::default().hash_one((
        uri.path(),
        kept.as_deref().or(uri.query()).unwrap_or_default(),
        body,
    ))
}

impl Ticket {
    pub fn report(self, fetched: &Fetched) {
        let Read { proxy, route, .. } = &*self.read;
        // `None`: it says nothing of the upstream's health.
        let (worked, is_trouble) = match fetched {
            Fetched::Refused(_) => return,
            Fetched::Entry { .. } => {
                proxy.slots.enrol(&route.lanes);
                (Some(true), false)
            }
            Fetched::Failed(failure) => ((!failure.is_clients_fault()).then_some(false), true),
            // It may be asking for a login, unless this key has had a good answer before.
            Fetched::Own { reason: Reason::ErrorWhen, .. } => (self.previous.map(|_| false), true),
            Fetched::Own { response, .. } => {
                (self.read.verdict(response.status(), self.previous.is_some()), is_trouble(response.status()))
            }
        };
        match self.previous {
            Some(key) if is_trouble => proxy.backoff.failed(key, self.is_refresh, Moment::now(), fastrand::f64()),
            Some(key) => proxy.backoff.succeeded(key),
            None => {}
        }
        if let Some(worked) = worked {
            self.read.tell_breaker(self.passage, worked);
        }
    }
}

fn is_failure(status: StatusCode) -> bool {
    status.is_server_error() && is_trouble(status)
}
