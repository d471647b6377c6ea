//! One look at the upstream for a suspect.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Response};
use tokio::sync::OwnedSemaphorePermit;

use super::bloom_gate::{Gate, Verdict};
use super::readings::Reading;
use super::trust::DistrustReason;
use super::verify_budget::CheckKind;
use crate::base::time::Moment;
use crate::message::body::Body;

const MAX_WAIT: Duration = Duration::from_secs(10);

pub enum GateDecision {
    /// The id is no suspect.
    Pass,
    /// Ask the upstream, and tell the check what it said.
    Verify(Check),
    Refuse(Response<Body>),
    /// Every check is taken: call `Gate::wait`.
    Wait,
}

/// Leave to ask the upstream. However it ends, it spends the budget unless it is told otherwise.
pub struct Check {
    gate: Arc<Gate>,
    readings: Vec<Reading>,
    /// The verdict when the check began, which decides whose budget it spends.
    verdict: Verdict,
    owed: Option<CheckKind>,
    _turn: OwnedSemaphorePermit,
}

impl Gate {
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

    pub(super) fn decide(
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

impl Check {
    /// The answer came from the cache, or from another request's fetch.
    pub fn unused(mut self) {
        self.owed = None;
    }

    /// The upstream has the row.
    pub fn present(mut self) {
        match self.gate.verdict_on(&self.readings) {
            // The answer may be for a known id, with the unknown one only there to get past the gate.
            Verdict::Several => return,
            // A create or a load has overtaken the check.
            Verdict::Present | Verdict::NotLoaded => {}
            // The answer may be for the known id, so it proves nothing of the other.
            Verdict::Ambiguous => {}
            Verdict::Misfit | Verdict::Suspect | Verdict::OtherShape => self.learn(),
        }
        self.owed = None;
    }

    fn learn(&self) {
        let ids = || self.readings.iter().flatten();
        // A word such as `search` among numbers says nothing about the list.
        if ids().any(|id| self.gate.verdict(id) == Verdict::Suspect) {
            self.gate.distrust(DistrustReason::ProvedWrong);
        }
        ids().flat_map(|id| self.gate.id_hashes(id)).for_each(|id_hash| self.gate.learn(id_hash));
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        if let Some(claim) = self.owed {
            self.gate.budget_for(self.verdict).spend(claim, Moment::now());
        }
    }
}
