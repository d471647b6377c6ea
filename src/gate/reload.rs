//! The loop that keeps a gate's filter current.

use std::sync::Arc;
use std::time::Duration;

use super::known::Filter;
use super::source::{self, Harvest};
use super::{Doubt, Gate};
use crate::config::{self, GateSource};
use crate::model::time::Moment;

impl Gate {
    /// Loads and reloads until nobody else holds the gate.
    pub async fn run(self: Arc<Self>, upstream: &'static config::Upstream) {
        let (mut nudged, weak) = (self.nudge.subscribe(), Arc::downgrade(&self));
        drop(self);
        while let Some(gate) = weak.upgrade() {
            let rest = gate.tend(upstream).await;
            drop(gate);
            // Nudged, dropped or rested: each calls for another look.
            let _ = tokio::time::timeout(rest, nudged.changed()).await;
        }
    }

    /// Resolves once the first load has ended, well or badly.
    pub async fn first_try(&self) {
        let _ = self.tried.subscribe().wait_for(|tried| *tried).await;
    }

    /// Loads if that is due, and returns how long there is nothing to do.
    async fn tend(self: &Arc<Self>, upstream: &config::Upstream) -> Duration {
        let now = Moment::now();
        let Some(source) = &self.settings.source else {
            return self.state.write().trust.outwait(now).since(now);
        };
        if self.state.read().trust.next_load() <= now {
            if let Err(cause) = self.load(source, upstream, now).await {
                self.fail(&cause, now);
            }
            self.tried.send_replace(true);
        }
        self.state.read().trust.next_load().since(Moment::now())
    }

    pub(super) async fn load(
        self: &Arc<Self>,
        source: &GateSource,
        upstream: &config::Upstream,
        began: Moment,
    ) -> Result<(), String> {
        let expected = self.state.read().trust.size();
        let harvest = source::load(source, &self.settings, self.error_when.as_ref(), upstream, expected).await?;
        let gate = self.clone();
        source::blocking(move || gate.install(harvest, began)).await
    }

    fn install(&self, mut harvest: Harvest, began: Moment) -> Result<(), String> {
        let ids = harvest.finish()?;
        self.state.write().trust.accept(ids, Moment::now())?;
        let filter = Filter::build(harvest.prints(), harvest.shapes(), self.settings.false_positive_rate)?;
        let mut listed = self.state.read().known.learned();
        listed.retain(|print| harvest.contains(*print));

        // With no earlier filter to make up for a row that slipped between two pages, it takes a second load.
        let first = !self.state.read().known.is_loaded();
        if first && harvest.rows_moved {
            self.doubt(Doubt::RowsMoved);
        }
        let mut state = self.state.write();
        let _retired = state.known.install(filter, &listed);
        let recovered = state.trust.is_doubted();
        state.trust.loaded(began, harvest.written, Moment::now());
        drop(state);

        let millis = Moment::now().since(began).as_millis() as u64;
        if first || recovered {
            tracing::info!(route = self.route, ids, millis, "the gate has loaded");
        } else {
            tracing::debug!(route = self.route, ids, millis, "the gate has reloaded");
        }
        Ok(())
    }

    fn fail(&self, cause: &str, began: Moment) {
        let mut state = self.state.write();
        state.trust.failed(began, Moment::now());
        let effect = match (state.known.is_loaded(), state.trust.is_doubted()) {
            (false, _) => "lets everything through",
            (true, false) => "keeps the ids it has",
            (true, true) => "answers a flood with 503",
        };
        drop(state);
        tracing::warn!(route = self.route, "the gate could not load its source, and {effect}: {cause}");
    }
}
