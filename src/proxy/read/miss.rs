//! From a miss to an answer: the gate's verdict, then one fetch for all who want the key.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, Response, StatusCode, header};

use super::Read;
use super::fill::{Fetched, Fill, Landed};
use crate::admission::permit::{Presence, Refusal};
use crate::base::detach::{IfThereIsRoom, boxed, to_the_end};
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::entry::{Entry, Stamp};
use crate::cache::flights::{Flight, Permit, Role};
use crate::cache::hints::Hint;
use crate::cache::lookup::{Found, Miss};
use crate::cache::new_entry::path_tags;
use crate::cache::outcome::{Detail, Fate, Outcome, Reason};
use crate::cache::record::Position;
use crate::cache::respond::{Answer, Fields, tailored};
use crate::cache::storing::is_trouble;
use crate::cache::tag_table::Validity;
use crate::gate::screen::Suspect;
use crate::message::body::Body;

/// One to learn what the answer depends on, one that a write outdates, and one that must then fit.
const MAX_FLIGHTS_JOINED: usize = 3;
/// A key that nothing is known of may be a long poll.
const PATIENCE_WITH_STRANGERS: Duration = Duration::from_secs(1);

enum Waited {
    Answered(Answer),
    /// Look again, and then join the flight for this key, if one is given.
    Again(Option<Key>),
    Released,
}

impl Read {
    pub async fn answer_miss(self: Arc<Self>, miss: Miss, suspect: Option<Box<Suspect>>) -> Answer {
        if let Some(suspect) = suspect {
            return Box::pin(async { suspect.verify(&self.head.headers, self.fetch_once(miss)).await }).await;
        }
        let answer = self.fetch_once(miss).await;
        self.route.show_gate(&self.head.headers, &answer);
        answer
    }

    async fn fetch_once(self: &Arc<Self>, mut miss: Miss) -> Answer {
        let hint = self.proxy.hints.get(self.hint_key(), self.arrived).filter(|_| miss.previous.is_none());
        let expected = miss.known || hint == Some(Hint::Storable) || self.route.rules.ttl.is_some();
        let disabled = self.route.rules.ttl == Some(Duration::ZERO);
        match hint {
            Some(Hint::Unstorable(reason)) if self.must_go_as_sent(reason) => return self.bypass(&miss, reason).await,
            _ if disabled && self.loses_credentials() => return self.bypass(&miss, Reason::Disabled).await,
            _ if expected && !disabled && self.may_be_signed_as_sent() => {
                return self.bypass(&miss, Reason::Partial).await;
            }
            Some(Hint::Unstorable(_)) => return self.fetch_alone(miss, false).await,
            _ if disabled || (!expected && self.is_partial()) => return self.fetch_alone(miss, false).await,
            _ if self.wants_events() || miss.previous.as_ref().is_some_and(|entry| !entry.life.is_reusable()) => {
                return self.fetch_alone(miss, expected).await;
            }
            _ => {}
        }
        let patience = (!expected && !self.route.configured).then_some(self.arrived + PATIENCE_WITH_STRANGERS);
        let mut key = miss.key;
        for _ in 0..MAX_FLIGHTS_JOINED {
            let waited = match self.proxy.flights.join(key, self.proxy.tags.position(), |at| self.is_outdated(at)) {
                Role::Lead(permit) => self.lead(permit, patience).await,
                Role::Follow(flight) => self.follow(&flight, &miss, patience).await,
                Role::Alone => break,
            };
            let next = match waited {
                Waited::Answered(answer) => return answer,
                Waited::Again(next) => next,
                Waited::Released => break,
            };
            miss = match self.look_again() {
                Found::Fresh(entry) | Found::Stale(entry) => {
                    return self.serve(&entry, Outcome::hit(&entry, Moment::now()));
                }
                Found::Miss(miss) => miss,
            };
            key = next.unwrap_or(miss.key);
        }
        self.fetch_alone(miss, expected).await
    }

    async fn lead(self: &Arc<Self>, permit: Permit<Landed>, patience: Option<Moment>) -> Waited {
        // Another flight may have landed between the lookup and the permit.
        match self.look_again() {
            Found::Miss(miss) if miss.key == permit.key() || !miss.known => {
                let presence = Presence(&self.left);
                let fetched = to_the_end(IfThereIsRoom, || self.clone().fill_for_all(miss, permit, patience)).await;
                std::mem::forget(presence);
                Waited::Answered(match fetched {
                    Ok((fetched, miss)) => self.conclude(fetched, &miss).await,
                    Err(from_another) => from_another,
                })
            }
            _ => {
                permit.land(Landed::Again);
                Waited::Again(None)
            }
        }
    }

    async fn follow(&self, flight: &Flight<Landed>, miss: &Miss, patience: Option<Moment>) -> Waited {
        let landed = match patience {
            Some(until) => tokio::time::timeout(until.since(Moment::now()), flight.landed()).await.unwrap_or(None),
            None => flight.landed().await,
        };
        let collapsed = |detail| Outcome::Forwarded { cause: miss.cause, status: None, fate: Fate::Collapsed, detail };
        let share = |entry: &Arc<Entry>| match self.fits(entry) {
            true => Waited::Answered(self.serve(entry, collapsed(entry.null.then_some(Detail::Null)))),
            false => Waited::Again(Some(self.key.narrow(&entry.selector, &self.head.headers))),
        };
        match (landed, miss.cover()) {
            (Some(Landed::Entry(entry)), _) if !entry.life.is_reusable() => Waited::Released,
            (Some(Landed::Entry(entry)), _) if self.fits(entry) && !self.may_take(entry, flight) => {
                Waited::Again(Some(entry.key))
            }
            (Some(Landed::Entry(entry)), _) => share(entry),
            (Some(Landed::Trouble(_) | Landed::Failed(..)), Some(cover)) => {
                Waited::Answered(self.serve(cover, collapsed(Some(Detail::Stale))).unconfirmed())
            }
            (Some(Landed::Trouble(Some(error))), None) => share(error),
            (Some(Landed::Failed(failure, credentials)), None) if *credentials == self.key.credentials => {
                Waited::Answered(Answer::new(self.failed(failure), collapsed(None)))
            }
            (Some(Landed::Shed), _) => Waited::Answered(self.degrade(Refusal::Busy, miss)),
            (Some(Landed::Again), _) => Waited::Again(None),
            _ => Waited::Released,
        }
    }

    /// A result is judged by this request's arrival, not by the present, or constant writes would starve it.
    fn may_take(&self, entry: &Entry, flight: &Flight<Landed>) -> bool {
        let current = self.position <= flight.position || self.proxy.validity(entry) == Validity::Valid;
        current && (!entry.life.unsettled || self.arrived < entry.life.serve_until)
    }

    /// Whether a write to this path has come since a flight began.
    pub fn is_outdated(&self, began: Position) -> bool {
        let tags = || path_tags(self.lineage(), false).collect::<Vec<_>>();
        began < self.position && self.proxy.tags.check(&tags(), &Stamp::new(began)) != Validity::Valid
    }

    fn wants_events(&self) -> bool {
        let mut accepted = self.head.headers.get_all(header::ACCEPT).iter();
        accepted.any(|line| memchr::memmem::find(line.as_bytes(), b"text/event-stream").is_some())
    }

    pub fn look_again(&self) -> Found {
        self.proxy.look_up(&self.key, &self.head.headers, Moment::now())
    }

    /// Nobody waits on this fetch, so it ends with its client.
    pub async fn fetch_alone(self: &Arc<Self>, miss: Miss, whole: bool) -> Answer {
        let whole = (whole || self.loses_credentials()) && !self.may_be_signed_as_sent();
        // Boxed, or every miss would carry a fill's state, and copy it at each move.
        let fetched = boxed(|| Fill::new(self.clone(), &miss, whole, None).run()).await;
        self.conclude(fetched, &miss).await
    }

    /// Sends the request as it came, credentials and all, and stores nothing.
    pub async fn pass(&self, miss: &Miss, reason: Reason) -> Answer {
        let outcome = Outcome::passed(miss.cause, Some(reason));
        Box::pin(self.proxy.pass(&self.route, &self.head, self.body.clone().into(), &self.peer, outcome)).await
    }

    /// Turns the result of this request's own fetch into its answer.
    async fn conclude(&self, fetched: Fetched, miss: &Miss) -> Answer {
        let forwarded = |status, fate, detail| Outcome::Forwarded { cause: miss.cause, status, fate, detail };
        let covered = |status| {
            let outcome = forwarded(status, Fate::Passed, Some(Detail::Stale));
            miss.cover().map(|cover| self.serve(cover, outcome).unconfirmed())
        };
        match fetched {
            Fetched::Refused(refusal) => self.degrade(refusal, miss),
            Fetched::Failed(failure) => {
                covered(None).unwrap_or_else(|| Answer::new(self.failed(&failure), Outcome::passed(miss.cause, None)))
            }
            Fetched::Entry { entry, headers, refused, revalidated } => {
                let status = revalidated.then_some(StatusCode::NOT_MODIFIED);
                let outcome = match refused {
                    None => forwarded(status, Fate::Stored, entry.null.then_some(Detail::Null)),
                    Some(reason) => forwarded(status, Fate::Passed, Some(Detail::NotStored(reason))),
                };
                self.serve_with(Fields::Ready(headers), &entry, outcome)
            }
            Fetched::Own { response, reason, row, whole } => {
                let status = response.status();
                let troubled = is_trouble(status) || reason == Reason::ErrorWhen;
                if let Some(answer) = troubled.then(|| covered(Some(status))).flatten() {
                    return answer;
                }
                if self.needs_its_own_request(&response, reason, whole) {
                    drop(response);
                    return self.pass(miss, reason).await;
                }
                let response = if whole { tailored(response, &self.head) } else { response };
                Answer { row, ..Answer::new(response, Outcome::passed(miss.cause, Some(reason))) }
            }
        }
    }

    /// Whether an answer that was not stored may have been another without the fill's omissions.
    fn must_go_as_sent(&self, reason: Reason) -> bool {
        self.loses_credentials() || (reason == Reason::LoginRequired && self.may_lose_access())
    }

    /// A fill leaves out credentials and ranges. That is harmless only while its answer is everybody's.
    fn needs_its_own_request(&self, response: &Response<Body>, reason: Reason, whole: bool) -> bool {
        let status = response.status();
        let wants_range = || self.head.method == Method::GET && self.head.headers.contains_key(header::RANGE);
        // A slow body goes out unread, and `error_when` might have found it asking for a login.
        let is_everybodys = reason == Reason::Slow && self.route.rules.error_when.is_none();
        (self.must_go_as_sent(reason) && !status.is_server_error() && !is_everybodys)
            || (whole && wants_range() && status == StatusCode::OK)
    }
}
