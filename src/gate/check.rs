//! Decides whether a request for an unknown id is refused, or sent to the upstream as a check.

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
    /// The id is known, or the gate has not loaded yet.
    Pass,
    /// Ask the upstream, and report its answer to the `Check`.
    Verify(Check),
    Refuse(Response<Body>),
    /// Too many checks are under way: call `Gate::wait`.
    Wait,
}

/// A permit to ask the upstream about a suspect. Dropping it spends the budget, unless `unused` or `present` says not
/// to.
pub struct Check {
    gate: Arc<Gate>,
    readings: Vec<Reading>,
    /// The verdict when the check began, which decides whose budget it spends.
    verdict: Verdict,
    owed: Option<CheckKind>,
    _permit: OwnedSemaphorePermit,
}

impl Gate {
    pub fn admit(self: &Arc<Self>, readings: &[Reading], request: &HeaderMap) -> GateDecision {
        self.decide(readings, request, Moment::now(), || self.checks.clone().try_acquire_owned().ok())
    }

    /// Queues for a check, and never returns `Wait`. A waiter whose id has become known passes its permit on.
    pub async fn wait(self: &Arc<Self>, readings: &[Reading], request: &HeaderMap) -> GateDecision {
        let permit = match self.waiters.try_acquire() {
            Ok(_place) => tokio::time::timeout(MAX_WAIT, self.checks.clone().acquire_owned()).await.ok(),
            Err(_) => None,
        };
        let now = Moment::now();
        match self.decide(readings, request, now, || permit?.ok()) {
            GateDecision::Wait => {
                let (verdict, suspect) = self.judge_request(&self.state.read().known, readings);
                self.budget_for(verdict).refuse(suspect, now);
                GateDecision::Refuse(self.replies.send(&self.replies.unsure, request, now))
            }
            decided => decided,
        }
    }

    pub(super) fn decide(
        self: &Arc<Self>,
        readings: &[Reading],
        request: &HeaderMap,
        now: Moment,
        permit: impl FnOnce() -> Option<OwnedSemaphorePermit>,
    ) -> GateDecision {
        // This runs again after a wait, since a load may have added the id or restored trust.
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
            let verify = |kind, _permit| {
                GateDecision::Verify(Check {
                    gate: self.clone(),
                    readings: readings.to_vec(),
                    verdict,
                    owed: Some(kind),
                    _permit,
                })
            };
            if let Some(kind) = self.budget_for(verdict).claim(suspect, now) {
                return permit().map_or(GateDecision::Wait, |permit| verify(kind, permit));
            }
            if verifies
                && self.replies.is_new_origin(request, now)
                && self.new_origins.has_room(now)
                && let Some(permit) = permit()
            {
                self.new_origins.spend(now);
                return verify(CheckKind::First, permit);
            }
            self.budget_for(verdict).refuse(suspect, now);
        }
        let reply = if is_absent { &self.replies.absent } else { &self.replies.unsure };
        GateDecision::Refuse(self.replies.send(reply, request, now))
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
            // A create or a load added the id during the check.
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
        if let Some(kind) = self.owed {
            self.gate.budget_for(self.verdict).spend(kind, Moment::now());
        }
    }
}
