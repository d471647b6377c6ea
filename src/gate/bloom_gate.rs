//! The state of one route's gate: which ids it knows, and its verdict on the ids in a request.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderMap;
use parking_lot::RwLock;
use tokio::sync::{Semaphore, watch};

use super::id::{Id, IdHash, Shape};
use super::known::{KnownIds, SpaceLeft};
use super::readings::Reading;
use super::reply::Replies;
use super::trust::{DistrustReason, Trust};
use super::verify_budget::VerifyBudget;
use crate::admission::token_bucket::TokenBucket;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::config::{self, Rate};
use crate::database::{Database, GateFeed};
use crate::fleet::shared_cache::Fleet;
use crate::json::JsonRule;

pub(super) const MAX_CHECKS: usize = 32;
const MAX_WAITERS: usize = 10_000;
/// Checks beyond `verify`, to learn the CORS headers for an origin that is new in the middle of a flood.
const NEW_ORIGINS: Rate = Rate { count: 4, per: Duration::from_secs(4) };
/// The budget when `verify` is zero, only for values that the source cannot rule out, such as `search` among numbers.
pub(super) const UNLISTABLE: Rate = Rate { count: 4, per: Duration::from_secs(2) };

pub struct Gate {
    pub(super) route: String,
    pub(super) settings: config::GateSettings,
    pub(super) error_when: Option<JsonRule>,
    pub(super) state: RwLock<GateState>,
    /// The source lists every row and every create is seen, so the gate may answer 404 while it trusts its filter.
    pub(super) is_complete: bool,
    pub(super) verify_budget: VerifyBudget,
    /// For ambiguous paths, so that a flood of plain ids refuses nobody who asks for `7;v=2`.
    pub(super) ambiguous_budget: VerifyBudget,
    pub(super) new_origins: TokenBucket,
    pub(super) checks: Arc<Semaphore>,
    pub(super) waiters: Semaphore,
    pub(super) replies: Replies,
    /// Wakes the reload loop, and ends it when the gate is dropped.
    pub(super) wake: watch::Sender<()>,
    pub(super) tried: watch::Sender<bool>,
    pub(super) born: Moment,
    pub(super) fleet: OnceLock<&'static Fleet>,
    /// For a `table:` source, which is complete only while the stream is up.
    pub(super) database: OnceLock<&'static Database>,
    /// Instances share a filter only if their fingerprints are equal.
    pub(super) fingerprint: Key,
}

/// These share a lock, so that a request never judges with an old filter and the trust of a newer one.
pub(super) struct GateState {
    pub(super) known: KnownIds,
    pub(super) trust: Trust,
    /// The id of the last filter that was taken from the fleet, or given to it.
    pub(super) shared: u64,
}

/// The variants from `Misfit` on are suspects, ordered from the most to the least certainly absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    NotLoaded,
    Present,
    /// The id does not match `pattern`.
    Misfit,
    /// The source does not list the id.
    Suspect,
    /// The value is unlike every loaded id, such as `search` among numbers, so it may not be an id at all.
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

/// Describes a gate with a `table:` source to the database reader, which reports its new rows.
pub fn feed_for(route: &config::RouteSettings) -> Option<GateFeed> {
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
    pub fn new(route: &config::RouteSettings) -> Option<Arc<Gate>> {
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
            fleet: OnceLock::new(),
            database: OnceLock::new(),
            fingerprint: settings.fingerprint_of_load(route),
            settings,
        }))
    }

    /// Judges an id as the request spells it, without side effects.
    pub fn verdict(&self, id: &str) -> Verdict {
        let id = self.read(id);
        self.judge(&self.state.read().known, &id)
    }

    pub fn verdict_on(&self, readings: &[Reading]) -> Verdict {
        self.judge_request(&self.state.read().known, readings).0
    }

    /// Whether the gate learns new rows from the database's stream, and so not from writes.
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
        id.fits.unwrap_or_else(|| known.shapes().include(id.shape))
    }

    /// Whether the ids are text. Where a pattern takes `7` from `7-corner-bakery`, the text is no part of the id.
    pub fn lists_text(&self) -> bool {
        let captures = self.settings.pattern.as_ref().is_some_and(|pattern| pattern.0.captures_len() > 1);
        !captures && self.state.read().known.shapes().include(Shape::Text)
    }

    /// Remembers the CORS headers of a null response from the upstream, for the gate's own replies.
    pub fn saw_null(&self, request: &HeaderMap, response: &HeaderMap) {
        self.replies.observe(request, response, Moment::now());
    }

    /// The hashes to pass to `learn` for an id, on this instance or another.
    pub fn id_hashes(&self, id: &str) -> Vec<u64> {
        self.read(id).id_hashes().map(|id_hash| id_hash.0).collect()
    }

    /// After a reload, takes over the old gate's learned ids, which the source may not list yet.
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

    /// Stops the gate answering 404 until a later load has succeeded. Logs and metrics call this "in doubt".
    pub fn distrust(&self, reason: DistrustReason) {
        if !self.is_complete {
            return;
        }
        let is_new = self.state.write().trust.distrust(reason, Moment::now());
        // A table's gate is in doubt at every start, until its first load.
        if is_new && (!self.follows_table() || self.state.read().known.is_loaded()) {
            let reason = match reason {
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
            tracing::warn!(route = self.route, "the gate is in doubt, and answers a flood with 429 for now: {reason}");
        }
        self.wake.send_replace(());
    }

    /// While Redis is out of reach, other instances may be creating ids that this one cannot hear of.
    pub(super) fn is_distrusted(&self, trust: &Trust) -> bool {
        let is_cut_off = self.fleet.get().is_some_and(|fleet| fleet.log().coverage().is_none());
        let lacks_stream = self.database.get().is_some_and(|database| !database.is_up(Moment::now()));
        self.is_complete && (trust.is_distrusted() || is_cut_off || lacks_stream)
    }

    pub(super) fn budget_for(&self, verdict: Verdict) -> &VerifyBudget {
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
            None if !known.shapes().include(id.shape) => Verdict::OtherShape,
            _ => Verdict::Suspect,
        }
    }

    /// A request passes if its first reading does, which is the closest to what was sent. Also returns a hash of its
    /// ids, by which a retry is recognised.
    pub(super) fn judge_request(&self, known: &KnownIds, readings: &[Reading]) -> (Verdict, u64) {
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
}
