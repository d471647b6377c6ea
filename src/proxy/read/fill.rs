//! One fetch from the upstream, up to the point where its body is at hand or known not to be wanted.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header, request};

use super::Read;
use crate::admission::permit::Refusal;
use crate::admission::slots::Slot;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::conditional::{confirms, update_from_not_modified};
use crate::cache::entry::Entry;
use crate::cache::flights::Permit;
use crate::cache::hints::Hint;
use crate::cache::lookup::{Found, Miss};
use crate::cache::outcome::Reason;
use crate::cache::personal::{take_personal, token_header};
use crate::cache::record::Position;
use crate::cache::refreshes::TimelyRefresh;
use crate::cache::respond::Row;
use crate::cache::storing::{self, Arrival, Terms, is_null, is_trouble};
use crate::cache::tag_table::Validity;
use crate::fleet::leases::Lease;
use crate::message::body::{Body, Gathered, Gatherer};
use crate::message::fields::is_event_stream;
use crate::upstream::Failure;

/// A body that is still arriving after this long goes to its caller as it comes.
pub const BODY_PATIENCE: Duration = Duration::from_secs(1);

pub struct Fill {
    pub read: Arc<Read>,
    /// The entry that this fetch replaces or ends.
    pub previous: Option<Arc<Entry>>,
    pub permit: Option<Permit<Landed>>,
    /// Where the invalidation log stood before the request was sent.
    pub position: Position,
    pub began: Moment,
    /// The upstream said that `previous` is current.
    pub revalidated: bool,
    /// It asks for the whole answer, whatever the client wanted.
    pub whole: bool,
    /// `previous` will stand in for an error.
    pub covered: bool,
    /// Something has been stored under the base key.
    pub known: bool,
    /// No client waits for it.
    pub is_refresh: bool,
    /// A refresh comes with its own.
    pub slot: Option<Slot>,
    /// Other instances wait on this fetch.
    pub lease: Option<Lease>,
    /// While it is held, `previous` answers even past its lifetime.
    pub timely: Option<TimelyRefresh>,
}

/// What the request that made the fetch gets.
pub enum Fetched {
    /// `headers` are the entry's, with those that were meant for this caller alone.
    Entry {
        entry: Arc<Entry>,
        headers: HeaderMap,
        refused: Option<Reason>,
        revalidated: bool,
    },
    Own {
        response: Response<Body>,
        reason: Reason,
        row: Row,
        whole: bool,
    },
    Failed(Failure),
    Refused(Refusal),
}

/// What those who waited get.
pub enum Landed {
    Entry(Arc<Entry>),
    /// An answer that a stale copy covers for; with the server error itself, if that may be shared.
    Trouble(Option<Arc<Entry>>),
    /// With the credentials that the request carried.
    Failed(Failure, Option<Key>),
    /// The request was not sent, since no slot came free.
    Shed,
    /// Nothing was fetched, since the store had changed.
    Again,
}

impl Fill {
    pub fn new(read: Arc<Read>, miss: &Miss, whole: bool, permit: Option<Permit<Landed>>) -> Fill {
        Fill { known: miss.known, ..Fill::of(read, miss.previous.clone(), miss.cover().is_some(), whole, permit) }
    }

    pub fn refresh(read: Arc<Read>, stale: Arc<Entry>, permit: Permit<Landed>, slot: Slot) -> Fill {
        Fill { is_refresh: true, slot: Some(slot), ..Fill::of(read, Some(stale), true, true, Some(permit)) }
    }

    /// It fetches nothing, and only keeps what it is given.
    pub fn shadow(read: Arc<Read>, found: &Found) -> Fill {
        let previous = match found {
            Found::Fresh(entry) | Found::Stale(entry) => Some(entry.clone()),
            Found::Miss(miss) => miss.previous.clone(),
        };
        Fill::of(read, previous, false, false, None)
    }

    fn of(
        read: Arc<Read>,
        previous: Option<Arc<Entry>>,
        covered: bool,
        whole: bool,
        permit: Option<Permit<Landed>>,
    ) -> Fill {
        let (position, began) = (read.proxy.tags.position(), Moment::now());
        Fill {
            read,
            previous,
            permit,
            position,
            began,
            revalidated: false,
            whole,
            covered,
            known: true,
            is_refresh: false,
            slot: None,
            lease: None,
            timely: None,
        }
    }

    pub async fn run(mut self) -> Fetched {
        let ticket = match self.admit().await {
            Ok(ticket) => ticket,
            Err(refusal) => return self.turn_away(refusal),
        };
        let fetched = self.fetch().await;
        ticket.report(&fetched);
        fetched
    }

    async fn fetch(mut self) -> Fetched {
        let (head, body) = match self.exchange().await {
            Ok(response) => response.into_parts(),
            Err(failure) => return self.fail(failure),
        };
        let terms = self.judge(head.status, &head.headers, is_null(head.status));
        let rules = &self.read.route.rules;
        if !self.whole
            && self.read.is_partial()
            && (self.read.head.method == Method::HEAD || terms == Err(Reason::Partial))
        {
            return self.pass_partial(head, body);
        }
        if is_trouble(head.status) && self.covered {
            return self.pass(head, body, Reason::Status);
        }
        if let Err(reason) = terms {
            let is_read_by_rules =
                head.status.is_success() && rules.has_json_rules() && !is_event_stream(&head.headers);
            let is_shared = self.permit.is_some() && storing::may_share_error(rules, head.status, &head.headers);
            if !is_read_by_rules && !is_shared {
                return self.pass(head, body, reason);
            }
        }
        match body {
            Body::Whole(body) if body.len() <= self.read.proxy.max_body => self.keep(head, body, terms).await,
            body => Box::pin(self.gather(head, body, terms)).await,
        }
    }

    async fn gather(self, head: Parts, body: Body, terms: Result<Terms, Reason>) -> Fetched {
        let announced = usize::try_from(http_body::Body::size_hint(&body).lower()).unwrap_or(usize::MAX);
        // A body that could not be stored would only take the room of one that can.
        if terms.is_ok() && announced <= self.read.proxy.max_body && !self.read.proxy.store.has_room(announced) {
            return self.pass(head, body, Reason::NoRoom);
        }
        let mut gatherer = Gatherer::within_budget(body);
        match tokio::time::timeout(BODY_PATIENCE, gatherer.gather(self.read.proxy.max_body)).await {
            Ok(Ok(end)) => self.finish(head, gatherer.into_body(0), end, terms).await,
            Ok(Err(error)) => self.fail(Failure::from_body_error(error)),
            Err(_) => match terms {
                Ok(terms) => self.trickle(head, gatherer, terms),
                Err(reason) => self.pass(head, gatherer.into_body(0), reason),
            },
        }
    }

    pub async fn finish(self, head: Parts, body: Body, end: Gathered, terms: Result<Terms, Reason>) -> Fetched {
        match (end, body) {
            (Gathered::Complete, Body::Whole(body)) => self.keep(head, body, terms).await,
            (Gathered::NoRoom, body) => self.pass(head, body, terms.err().unwrap_or(Reason::NoRoom)),
            (Gathered::Trailers, body) => self.pass(head, body, terms.err().unwrap_or(Reason::Stream)),
            (_, body) => self.pass(head, body, terms.err().unwrap_or(Reason::TooLarge)),
        }
    }

    /// Sends the request. A 304 to seawall's own validators comes back as the full response that it stands for.
    async fn exchange(&mut self) -> Result<Response<Body>, Failure> {
        let conditions = self.conditions();
        let mut response = self.send(&conditions).await?;
        let is_not_modified = !conditions.is_empty() && response.status() == StatusCode::NOT_MODIFIED;
        if let Some(previous) = self.previous.as_ref().filter(|_| is_not_modified) {
            if confirms(response.headers(), |name| previous.content.header(name)) {
                let mut headers = previous.content.headers().collect();
                update_from_not_modified(&mut headers, response.headers());
                response = Response::new(previous.content.body().into());
                (*response.status_mut(), *response.headers_mut()) = (previous.status, headers);
                self.revalidated = true;
            } else {
                response = Box::pin(self.send(&[])).await?;
            }
        }
        if self.read.loses_credentials() {
            // A session begun for nobody must not replace the caller's.
            if response.status().is_server_error() || self.read.route.rules.drop_set_cookie {
                take_personal(response.headers_mut(), true);
            }
        } else if !self.read.may_lose_access() {
            self.read.proxy.note_status(&self.read.head.headers, response.status()).await;
        }
        Ok(response)
    }

    async fn send(&self, conditions: &[(HeaderName, HeaderValue)]) -> Result<Response<Body>, Failure> {
        let adapt = |head: &mut request::Parts| {
            self.read.adapt_for_fill(head, self.whole);
            for (name, value) in conditions {
                head.headers.insert(name, value.clone());
            }
        };
        self.read.send(adapt).await
    }

    /// After a write, soon after one, or when one may have gone unheard, a same-second `Last-Modified` would bless the old body.
    fn conditions(&self) -> Vec<(HeaderName, HeaderValue)> {
        let is_sound = |entry: &&Arc<Entry>| {
            entry.status == StatusCode::OK
                && !entry.life.unsettled
                && !self.read.proxy.is_cut_off()
                && self.read.proxy.validity(entry) == Validity::Valid
        };
        let is_whole_get = self.whole && matches!(self.read.head.method, Method::GET | Method::HEAD);
        let Some(previous) = self.previous.as_ref().filter(|_| is_whole_get).filter(is_sound) else {
            return Vec::new();
        };
        let pairs = [(header::ETAG, header::IF_NONE_MATCH), (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)];
        let condition = |(validator, condition)| {
            Some((condition, HeaderValue::from_bytes(previous.content.header(&validator)?).ok()?))
        };
        pairs.into_iter().filter_map(condition).collect()
    }

    pub fn judge(&self, status: StatusCode, headers: &HeaderMap, null: bool) -> Result<Terms, Reason> {
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) && self.read.may_lose_access() {
            return Err(Reason::LoginRequired);
        }
        let now = Moment::now();
        let arrival =
            Arrival { status, headers, null, now, wall_clock: SystemTime::now(), delay: now.since(self.began) };
        storing::judge(&self.read.route.rules, self.read.key.caller, &arrival, fastrand::f64())
    }

    /// The answer lacks some or all of its body, but shows whether the next request should ask for it.
    fn pass_partial(self, head: Parts, body: Body) -> Fetched {
        let (hints, key, now) = (&self.read.proxy.hints, self.read.hint_key(), Moment::now());
        let status = storing::whole_status(head.status);
        let terms = self.judge(status, &head.headers, is_null(status));
        if terms.is_ok() && hints.get(key, now).is_none() {
            hints.set(key, Hint::Storable, now);
        }
        let row = Row::unread(&self.read.route.rules, status);
        self.own(head, body, terms.err().unwrap_or(Reason::Partial), row)
    }

    pub fn pass(self, head: Parts, body: Body, reason: Reason) -> Fetched {
        let row = Row::unread(&self.read.route.rules, head.status);
        self.refuse(head, body, reason, row)
    }

    /// The response is not stored, and goes to its own caller alone.
    pub fn refuse(mut self, head: Parts, body: Body, reason: Reason, row: Row) -> Fetched {
        let read = self.read.clone();
        let is_error = head.status.is_server_error() || is_trouble(head.status);
        if is_trouble(head.status) || reason == Reason::ErrorWhen {
            self.land(Landed::Trouble(None));
        } else {
            self.withdraw();
            self.end_previous();
        }
        // Errors pass, and then one fetch for all matters most. But an `error_when` may be asking for a login.
        let is_lasting = !is_error && (reason != Reason::ErrorWhen || read.loses_credentials());
        if is_lasting && !matches!(reason, Reason::Disabled | Reason::NoRoom) {
            read.proxy.hints.set(read.hint_key(), Hint::Unstorable(reason), self.began);
            if let Some(name) = token_header(&head.headers).filter(|_| reason == Reason::Token) {
                read.route.advice.saw_token(&read.route, name);
            }
            read.route.advice.not_stored(&read, reason);
        }
        self.own(head, body, reason, row)
    }

    pub fn own(&self, head: Parts, body: Body, reason: Reason, row: Row) -> Fetched {
        Fetched::Own { response: Response::from_parts(head, body), reason, row, whole: self.whole }
    }

    pub fn fail(mut self, failure: Failure) -> Fetched {
        self.land(Landed::Failed(failure.clone(), self.read.key.credentials));
        Fetched::Failed(failure)
    }

    pub fn land(&mut self, landed: Landed) {
        if let Some(permit) = self.permit.take() {
            permit.land(landed);
        }
    }

    pub fn end_previous(&self) {
        if let Some(previous) = &self.previous {
            self.read.proxy.store.remove(previous);
        }
    }
}
