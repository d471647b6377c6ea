//! The Bloom gate: it answers a flood of ids that do not exist, and never invents a 404. docs/gate.md has the rules.

mod check;
pub mod creates;
pub mod gated_route;
mod id;
mod known;
mod readings;
mod refusals;
mod reload;
mod reply;
pub mod screen;
mod sharing;
mod source;
#[cfg(test)]
mod tests;
mod trust;
mod verify_budget;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderMap, Response};
use parking_lot::RwLock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub use self::check::Check;
pub use self::id::is_text;
use self::id::{Id, IdHash};
use self::known::{KnownIds, SpaceLeft};
pub use self::readings::{Reading, splits};
use self::reply::Replies;
pub use self::sharing::{LogCoverage, Sharing};
use self::trust::Trust;
use self::verify_budget::{CheckKind, VerifyBudget};
use crate::admission::token_bucket::TokenBucket;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::config::{self, Rate};
use crate::database::{Database, GateFeed};
use crate::json::JsonRule;
use crate::message::body::Body;

const MAX_CHECKS: usize = 32;
const MAX_WAITERS: usize = 10_000;
const MAX_WAIT: Duration = Duration::from_secs(10);
/// Checks beyond `verify`, to learn the CORS headers for an origin that is new in the middle of a flood.
const NEW_ORIGINS: Rate = Rate { count: 4, per: Duration::from_secs(4) };
/// The budget where `verify` is zero. It is only for values that no list can rule out, such as `search` among numbers.
const UNLISTABLE: Rate = Rate { count: 4, per: Duration::from_secs(2) };

pub struct Gate {
    route: String,
    settings: config::Gate,
    error_when: Option<JsonRule>,
    state: RwLock<GateState>,
    /// The source has every row, and every create is seen. Only then is there anything to doubt.
    is_complete: bool,
    verify_budget: VerifyBudget,
    /// For ambiguous paths, so that a flood of plain ids refuses nobody who asks for `7;v=2`.
    ambiguous_budget: VerifyBudget,
    new_origins: TokenBucket,
    checks: Arc<Semaphore>,
    waiters: Semaphore,
    replies: Replies,
    /// Wakes the reload loop, and ends it when the gate is dropped.
    wake: watch::Sender<()>,
    tried: watch::Sender<bool>,
    born: Moment,
    sharing: OnceLock<Sharing>,
    /// For a `table:` source, which is complete only while the stream is up.
    database: OnceLock<&'static Database>,
    /// Instances share a load if they agree on this.
    fingerprint: Key,
}

/// Under one lock, so that nobody pairs an old filter with the trust that its successor earned.
struct GateState {
    known: KnownIds,
    trust: Trust,
    /// The id of the last filter that was taken from the fleet, or given to it.
    shared: u64,
}

/// From `Misfit` on these are suspects, and each is less surely absent than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    NotLoaded,
    Present,
    /// It fails `pattern`.
    Misfit,
    /// The source does not list it.
    Suspect,
    /// It is unlike every loaded id, as `search` is among numbers, so it may be no id at all.
    OtherShape,
    /// Its path names a known id in one reading and an unknown one in another, as `/shops/7;8` does.
    Ambiguous,
    /// The request names several ids, and not all are known.
    Several,
}

impl Verdict {
    pub fn passes(self) -> bool {
        matches!(self, Verdict::NotLoaded | Verdict::Present)
    }
}

#[derive(serde::Serialize)]
pub struct Health {
    pub loaded: bool,
    pub doubted: bool,
    pub ids: usize,
    pub failed_loads: u32,
}

pub enum GateDecision {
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
pub enum DistrustReason {
    ProvedWrong,
    UnseenCreate,
    /// The same, but the write was answered 202.
    DeferredCreate,
    TooManyLearned,
    RowsMoved,
    /// Redis was out of reach, or lost its data.
    RedisOutage,
    /// A write went through an instance that lacks this gate.
    WriterLacksGate,
}

/// What the database has to tell a route's gate, if that has a `table:` source.
pub fn feed_for(route: &config::Route) -> Option<GateFeed> {
    let settings = route.gate.as_ref()?;
    let pattern = settings.pattern.as_ref().map(|pattern| pattern.0.clone());
    Some(GateFeed {
        route: route.path.folded().as_str().into(),
        source: settings.table()?.clone(),
        pattern: pattern.as_ref().map(ToString::to_string).unwrap_or_default(),
        id_hashes: Box::new(move |id| Id::read(id, pattern.as_ref()).id_hashes().map(|id_hash| id_hash.0).collect()),
    })
}

impl Gate {
    pub fn new(route: &config::Route) -> Option<Arc<Gate>> {
        let settings = route.gate.clone()?;
        let follows_table = settings.table().is_some();
        let trust = if follows_table { Trust::of_table() } else { Trust::new(settings.reload) };
        let state = GateState { known: KnownIds::default(), trust, shared: 0 };
        let never_verifies = settings.verify.count == 0;
        Some(Arc::new(Gate {
            route: route.path.as_str().to_owned(),
            error_when: route.error_when.clone(),
            state: RwLock::new(state),
            is_complete: settings.source.is_some() && (settings.complete || never_verifies || follows_table),
            verify_budget: VerifyBudget::new(if never_verifies { UNLISTABLE } else { settings.verify }),
            ambiguous_budget: VerifyBudget::new(if never_verifies { UNLISTABLE } else { settings.verify }),
            new_origins: TokenBucket::new(NEW_ORIGINS),
            checks: Arc::new(Semaphore::new(MAX_CHECKS)),
            waiters: Semaphore::new(MAX_WAITERS),
            replies: Replies::new(settings.reply.as_ref(), settings.verify),
            wake: watch::Sender::new(()),
            tried: watch::Sender::new(settings.source.is_none()),
            born: Moment::now(),
            sharing: OnceLock::new(),
            database: OnceLock::new(),
            fingerprint: settings.fingerprint_of_load(route),
            settings,
        }))
    }

    /// `id` is as the request spells it. Nothing is changed.
    pub fn verdict(&self, id: &str) -> Verdict {
        let id = self.read(id);
        self.judge(&self.state.read().known, &id)
    }

    pub fn verdict_on(&self, readings: &[Reading]) -> Verdict {
        self.judge_request(&self.state.read().known, readings).0
    }

    /// The database's stream tells it of every new row, so writes need not.
    pub fn follows_table(&self) -> bool {
        self.settings.table().is_some()
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn health(&self) -> Health {
        let GateState { known, trust, .. } = &*self.state.read();
        let loaded = known.is_loaded() || self.settings.source.is_none();
        Health { loaded, doubted: self.is_distrusted(trust), ids: trust.size(), failed_loads: trust.failures() }
    }

    /// Whether a value is of a kind that the source lists. Among numbers, `new` and `bulk` are not.
    pub fn could_list(&self, id: &str) -> bool {
        let (id, known) = (self.read(id), &self.state.read().known);
        id.fits.unwrap_or_else(|| known.shapes().cover(id.shape))
    }

    /// Decides what becomes of a request.
    pub fn admit(self: &Arc<Self>, readings: &[Reading], request: &HeaderMap) -> GateDecision {
        self.decide(readings, request, Moment::now(), || self.checks.clone().try_acquire_owned().ok())
    }

    /// Queues for a check, and never returns `Wait`. A waiter that no longer needs its turn hands it to the next.
    pub async fn wait(self: &Arc<Self>, readings: &[Reading], request: &HeaderMap) -> GateDecision {
        let turn = match self.waiters.try_acquire() {
            Ok(_place) => tokio::time::timeout(MAX_WAIT, self.checks.clone().acquire_owned()).await.ok(),
            Err(_) => None,
        };
        let now = Moment::now();
        match self.decide(readings, request, now, || turn?.ok()) {
            GateDecision::Wait => {
                let (verdict, suspect) = self.judge_request(&self.state.read().known, readings);
                self.budget_for(verdict).refuse(suspect, now);
                GateDecision::Refuse(self.replies.unsure(request, now))
            }
            decided => decided,
        }
    }

    /// Takes the CORS headers from a null of the upstream's.
    pub fn saw_null(&self, request: &HeaderMap, response: &HeaderMap) {
        self.replies.observe(request, response, Moment::now());
    }

    /// What `learn` has to be told of an id, here or on another instance.
    pub fn id_hashes(&self, id: &str) -> Vec<u64> {
        self.read(id).id_hashes().map(|id_hash| id_hash.0).collect()
    }

    /// Takes over what a gate with other settings knew of rows that its source may not list yet.
    pub fn inherit(&self, old: &Gate) {
        let (old, mut state) = (old.state.read(), self.state.write());
        state.known.inherit(&old.known);
        if self.is_complete {
            state.trust.inherit(&old.trust);
        }
    }

    pub fn learn(&self, id_hash: u64) {
        let mut state = self.state.write();
        match state.known.learn(IdHash(id_hash)) {
            SpaceLeft::Plenty => {}
            SpaceLeft::Low => {
                state.trust.request_early_load(Moment::now());
                self.wake.send_replace(());
            }
            SpaceLeft::None => {
                drop(state);
                self.distrust(DistrustReason::TooManyLearned);
            }
        }
    }

    /// Stops the gate saying "not found" until a load that begins after now has succeeded.
    pub fn distrust(&self, why: DistrustReason) {
        if !self.is_complete {
            return;
        }
        let is_new = self.state.write().trust.distrust(why, Moment::now());
        // A table's gate is in doubt at every start, until its first load.
        if is_new && (!self.follows_table() || self.state.read().known.is_loaded()) {
            let why = match why {
                DistrustReason::UnseenCreate if self.follows_table() => {
                    "the database may have rows that its stream did not list"
                }
                DistrustReason::ProvedWrong => "the upstream has an id that the gate took for absent",
                DistrustReason::UnseenCreate => {
                    "a write may have made a row that it does not name; a write rule's `creates` can name it"
                }
                DistrustReason::DeferredCreate => {
                    "a write that was answered 202 may yet make a row that it does not name"
                }
                DistrustReason::TooManyLearned => {
                    "more ids were created since the last load than the gate can remember"
                }
                DistrustReason::RowsMoved => "rows were deleted while the pages were read",
                DistrustReason::RedisOutage => "ids that other instances created may not have reached this one",
                DistrustReason::WriterLacksGate => "a write went through an instance that does not have this gate",
            };
            tracing::warn!(route = self.route, "the gate is in doubt, and answers a flood with 429 for now: {why}");
        }
        self.wake.send_replace(());
    }

    /// While Redis is out of reach, other instances may be creating ids that this one cannot hear of.
    fn is_distrusted(&self, trust: &Trust) -> bool {
        let is_cut_off = |sharing: &Sharing| sharing.heard.borrow().is_none();
        let lacks_stream = self.database.get().is_some_and(|database| !database.is_up(Moment::now()));
        self.is_complete && (trust.is_distrusted() || self.sharing.get().is_some_and(is_cut_off) || lacks_stream)
    }

    fn budget_for(&self, verdict: Verdict) -> &VerifyBudget {
        if verdict == Verdict::Ambiguous { &self.ambiguous_budget } else { &self.verify_budget }
    }

    fn read(&self, id: &str) -> Id {
        Id::read(id, self.settings.pattern.as_ref().map(|pattern| &pattern.0))
    }

    fn judge(&self, known: &KnownIds, id: &Id) -> Verdict {
        let listed = self.settings.source.is_some();
        match id.fits {
            _ if listed && !known.is_loaded() => Verdict::NotLoaded,
            _ if known.contains(id) => Verdict::Present,
            Some(true) if !listed => Verdict::Present,
            Some(false) => Verdict::Misfit,
            None if !known.shapes().cover(id.shape) => Verdict::OtherShape,
            _ => Verdict::Suspect,
        }
    }

    /// A request passes if its first reading does, which is the closest to what was sent. The number stands for its ids
    /// among those that were refused.
    fn judge_request(&self, known: &KnownIds, readings: &[Reading]) -> (Verdict, u64) {
        let (mut verdict, mut suspect) = (Verdict::NotLoaded, 0u64);
        for (index, reading) in readings.iter().enumerate() {
            let mut worst = Verdict::NotLoaded;
            for id in reading {
                let id = self.read(id);
                suspect = suspect.rotate_left(1) ^ id.whole.0;
                worst = worst.max(self.judge(known, &id));
            }
            if reading.is_empty() || (reading.len() > 1 && !worst.passes()) {
                worst = Verdict::Several;
            }
            if worst.passes() && index == 0 {
                return (worst, suspect);
            }
            verdict = verdict.max(if worst.passes() { Verdict::Ambiguous } else { worst });
        }
        (verdict, suspect)
    }

    fn decide(
        self: &Arc<Self>,
        readings: &[Reading],
        request: &HeaderMap,
        now: Moment,
        turn: impl FnOnce() -> Option<OwnedSemaphorePermit>,
    ) -> GateDecision {
        // Judged afresh after a wait: a load may have brought the id and ended a doubt.
        let state = self.state.read();
        let (verdict, suspect) = self.judge_request(&state.known, readings);
        let is_absent = match verdict {
            Verdict::NotLoaded | Verdict::Present => return GateDecision::Pass,
            Verdict::Misfit => true,
            Verdict::Suspect => self.is_complete && !self.is_distrusted(&state.trust),
            Verdict::OtherShape | Verdict::Ambiguous | Verdict::Several => false,
        };
        drop(state);

        let verifies = self.settings.verify.count > 0;
        if verifies || verdict >= Verdict::OtherShape {
            let verify = |claim, turn| {
                GateDecision::Verify(Check {
                    gate: self.clone(),
                    readings: readings.to_vec(),
                    verdict,
                    owed: Some(claim),
                    _turn: turn,
                })
            };
            if let Some(claim) = self.budget_for(verdict).claim(suspect, now) {
                return turn().map_or(GateDecision::Wait, |turn| verify(claim, turn));
            }
            if verifies
                && self.replies.is_new_origin(request, now)
                && self.new_origins.has_room(now)
                && let Some(turn) = turn()
            {
                self.new_origins.spend(now);
                return verify(CheckKind::First, turn);
            }
            self.budget_for(verdict).refuse(suspect, now);
        }
        GateDecision::Refuse(if is_absent {
            self.replies.absent(request, now)
        } else {
            self.replies.unsure(request, now)
        })
    }
}
