//! One look at the upstream for a suspect.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::verify_budget::CheckKind;
use super::{DistrustReason, Gate, Reading, Verdict};
use crate::base::time::Moment;

/// Leave to ask the upstream. However it ends, it spends the budget unless it is told otherwise.
pub struct Check {
    pub(super) gate: Arc<Gate>,
    pub(super) readings: Vec<Reading>,
    /// The verdict when the check began, which decides whose budget it spends.
    pub(super) verdict: Verdict,
    pub(super) owed: Option<CheckKind>,
    pub(super) _turn: OwnedSemaphorePermit,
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
