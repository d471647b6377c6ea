//! The Bloom gate: it answers a flood of ids that do not exist, and never invents a 404. docs/gate.md has the rules.

mod id;
mod known;
mod readings;
mod reload;
mod reply;
mod sharing;
mod source;
#[cfg(test)]
mod tests;
mod trust;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderMap, Response};
use parking_lot::RwLock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub use self::id::is_text;
use self::id::{Id, Print};
use self::known::{Known, Room};
pub use self::readings::{splits, splits_one_way};
use self::reply::Replies;
pub use self::sharing::{Heard, Sharing};
use self::trust::Trust;
use crate::config::{self, Rate};
use crate::model::body::Body;
use crate::model::json::JsonRule;
use crate::model::time::Moment;
use crate::policy::budget::Budget;

const MAX_CHECKS: usize = 32;
const MAX_WAITERS: usize = 10_000;
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Checks beyond `verify`, to learn the CORS headers for an origin that is new in the middle of a flood.
const NEW_ORIGINS: Rate = Rate { count: 4, per: Duration::from_secs(4) };

pub struct Gate {
    route: String,
    settings: config::Gate,
    error_when: Option<JsonRule>,
    state: RwLock<State>,
    absences: Budget,
    new_origins: Budget,
    checks: Arc<Semaphore>,
    waiters: Semaphore,
    replies: Replies,
    /// Wakes the reload loop, and ends it when the gate is dropped.
    nudge: watch::Sender<()>,
    tried: watch::Sender<bool>,
    born: Moment,
    sharing: OnceLock<&'static Sharing>,
}

/// Under one lock, so that nobody pairs an old filter with the trust that its successor earned.
struct State {
    known: Known,
    trust: Trust,
    /// The id of the last filter that was taken from the fleet, or given to it.
    shared: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Suspect,
    Present,
    NotLoaded,
    /// It is unlike every loaded id, as `search` is among numbers.
    OtherShape,
}

#[derive(serde::Serialize)]
pub struct Health {
    pub loaded: bool,
    pub doubted: bool,
    pub ids: usize,
    pub failed_loads: u32,
}

pub enum Admission {
    /// The id is no suspect.
    Pass,
    /// Ask the upstream, and tell the check what it said.
    Verify(Check),
    Refuse(Response<Body>),
    /// Every check is taken: call `Gate::wait`.
    Wait,
}

/// Why the filter may lack an id that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    ProvedWrong,
    UnseenCreate,
    TooManyLearned,
    RowsMoved,
    /// Redis was out of reach, or lost its data.
    Unheard,
}

impl Gate {
    pub fn new(route: &config::Route) -> Option<Arc<Gate>> {
        let settings = route.gate.clone()?;
        let state = State { known: Known::default(), trust: Trust::new(settings.reload), shared: 0 };
        Some(Arc::new(Gate {
            route: route.path.as_str().to_owned(),
            error_when: route.error_when.clone(),
            state: RwLock::new(state),
            absences: Budget::new(settings.verify),
            new_origins: Budget::new(NEW_ORIGINS),
            checks: Arc::new(Semaphore::new(MAX_CHECKS)),
            waiters: Semaphore::new(MAX_WAITERS),
            replies: Replies::new(settings.reply.as_ref()),
            nudge: watch::Sender::new(()),
            tried: watch::Sender::new(settings.source.is_none()),
            born: Moment::now(),
            sharing: OnceLock::new(),
            settings,
        }))
    }

    /// `id` is as the request spells it. Nothing is changed.
    pub fn verdict(&self, id: &str) -> Verdict {
        let id = self.read(id);
        self.judge(&self.state.read().known, &id)
    }

    pub fn health(&self) -> Health {
        let State { known, trust, .. } = &*self.state.read();
        let loaded = known.is_loaded() || self.settings.source.is_none();
        Health { loaded, doubted: self.is_doubted(trust), ids: trust.size(), failed_loads: trust.failures() }
    }

    /// Whether a value is of a kind that the source lists. Among numbers, `new` and `bulk` are not.
    pub fn could_list(&self, id: &str) -> bool {
        let (id, known) = (self.read(id), &self.state.read().known);
        id.fits.unwrap_or_else(|| known.shapes().cover(id.shape))
    }

    /// Decides what becomes of a request for an id.
    pub fn admit(self: &Arc<Self>, id: &str, request: &HeaderMap) -> Admission {
        self.decide(id, request, Moment::now(), || self.checks.clone().try_acquire_owned().ok())
    }

    /// Queues for a check, and never returns `Wait`. A waiter that no longer needs its turn hands it to the next.
    pub async fn wait(self: &Arc<Self>, id: &str, request: &HeaderMap) -> Admission {
        let turn = match self.waiters.try_acquire() {
            Ok(_place) => tokio::time::timeout(MAX_WAIT, self.checks.clone().acquire_owned()).await.ok(),
            Err(_) => None,
        };
        let now = Moment::now();
        match self.decide(id, request, now, || turn?.ok()) {
            Admission::Wait => Admission::Refuse(self.replies.unsure(request, now)),
            decided => decided,
        }
    }

    /// Takes the CORS headers from a null of the upstream's.
    pub fn saw_null(&self, request: &HeaderMap, response: &HeaderMap) {
        self.replies.observe(request, response, Moment::now());
    }

    /// What `learn` has to be told of an id, here or on another instance.
    pub fn prints(&self, id: &str) -> Vec<u64> {
        self.read(id).prints().map(|print| print.0).collect()
    }

    /// Takes over what a gate with other settings knew of rows that its source may not list yet.
    pub fn inherit(&self, old: &Gate) {
        let (old, mut state) = (old.state.read(), self.state.write());
        state.known.inherit(&old.known);
        if self.settings.source.is_some() {
            state.trust.inherit(&old.trust);
        }
    }

    pub fn learn(&self, print: u64) {
        let mut state = self.state.write();
        match state.known.learn(Print(print)) {
            Room::Plenty => {}
            Room::Low => {
                state.trust.hasten(Moment::now());
                self.nudge.send_replace(());
            }
            Room::None => {
                drop(state);
                self.doubt(Doubt::TooManyLearned);
            }
        }
    }

    /// Stops the gate saying "not found" until a load that begins after now has succeeded.
    pub fn doubt(&self, why: Doubt) {
        // A pattern alone holds no list that a create could outdate.
        if self.settings.source.is_none() && why != Doubt::ProvedWrong {
            return;
        }
        if self.state.write().trust.doubt(why, Moment::now()) {
            let why = match why {
                Doubt::ProvedWrong => "the upstream has an id that the gate took for absent",
                Doubt::UnseenCreate => {
                    "a row was created whose id could not be seen; a write rule's `creates` names it"
                }
                Doubt::TooManyLearned => "more ids were created since the last load than the gate can remember",
                Doubt::RowsMoved => "rows were deleted while the pages were read",
                Doubt::Unheard => "ids that other instances created may not have reached this one",
            };
            tracing::warn!(route = self.route, "the gate is in doubt, and answers a flood with 503 for now: {why}");
        }
        self.nudge.send_replace(());
    }

    /// While Redis is out of reach, other instances may be creating ids that this one cannot hear of.
    fn is_doubted(&self, trust: &Trust) -> bool {
        let is_cut_off = |sharing: &&Sharing| sharing.heard.borrow().is_none();
        trust.is_doubted() || (self.settings.source.is_some() && self.sharing.get().is_some_and(is_cut_off))
    }

    fn read(&self, id: &str) -> Id {
        Id::read(id, self.settings.pattern.as_ref())
    }

    fn judge(&self, known: &Known, id: &Id) -> Verdict {
        let listed = self.settings.source.is_some();
        match id.fits {
            _ if listed && !known.is_loaded() => Verdict::NotLoaded,
            _ if known.contains(id) => Verdict::Present,
            Some(true) if !listed => Verdict::Present,
            None if !known.shapes().cover(id.shape) => Verdict::OtherShape,
            _ => Verdict::Suspect,
        }
    }

    fn decide(
        self: &Arc<Self>,
        id: &str,
        request: &HeaderMap,
        now: Moment,
        turn: impl FnOnce() -> Option<OwnedSemaphorePermit>,
    ) -> Admission {
        // Judged afresh after a wait: a load may have brought the id and ended a doubt.
        let id = self.read(id);
        let state = self.state.read();
        if self.judge(&state.known, &id) != Verdict::Suspect {
            return Admission::Pass;
        }
        let doubted = self.is_doubted(&state.trust);
        drop(state);

        let verify = |turn| Admission::Verify(Check { gate: self.clone(), id, _turn: turn });
        if self.absences.has_room(now) {
            return turn().map_or(Admission::Wait, verify);
        }
        if self.settings.verify.count > 0
            && self.replies.is_new_origin(request, now)
            && self.new_origins.has_room(now)
            && let Some(turn) = turn()
        {
            self.new_origins.spend(now);
            return verify(turn);
        }
        Admission::Refuse(if doubted { self.replies.unsure(request, now) } else { self.replies.absent(request, now) })
    }
}

/// Leave to ask the upstream about one suspect. Dropping it says that the answer was an error, which proves nothing.
pub struct Check {
    gate: Arc<Gate>,
    id: Id,
    _turn: OwnedSemaphorePermit,
}

impl Check {
    /// The upstream answered with a null.
    pub fn absent(self, request: &HeaderMap, response: &HeaderMap) {
        self.gate.saw_null(request, response);
        self.gate.absences.spend(Moment::now());
    }

    /// The upstream has the row.
    pub fn present(self) {
        // A create or a load may have overtaken the check, and then the gate was not wrong.
        if !self.gate.state.read().known.contains(&self.id) {
            self.gate.doubt(Doubt::ProvedWrong);
            self.id.prints().for_each(|print| self.gate.learn(print.0));
        }
    }
}
