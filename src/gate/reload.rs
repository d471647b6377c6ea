//! The loop that keeps a gate's filter current.

use std::sync::Arc;
use std::time::Duration;

use super::bloom_gate::Gate;
use super::id::IdHash;
use super::known::Filter;
use super::sharing::FleetAnswer;
use super::source::{self, LoadedIds};
use super::trust::{DistrustReason, Load};
use crate::base::time::Moment;
use crate::config::{self, GateSource};
use crate::database::Database;
use crate::fleet::shared_cache::Fleet;

/// A reason to load a table is announced twice in quick succession, and a load that began in between would not count.
const PAUSE_BEFORE_TABLE: Duration = Duration::from_millis(50);

impl Gate {
    /// Loads and reloads until nobody else holds the gate.
    pub async fn run(
        self: Arc<Self>,
        upstream: &'static config::UpstreamSettings,
        fleet: Option<&'static Fleet>,
        database: Option<&'static Database>,
    ) {
        if let Some(database) = database.filter(|_| self.follows_table()) {
            _ = self.database.set(database);
            database.first_try().await;
        }
        if let Some(fleet) = fleet {
            _ = self.fleet.set(fleet);
        }
        let (mut woken, weak) = (self.wake.subscribe(), Arc::downgrade(&self));
        drop(self);
        while let Some(gate) = weak.upgrade() {
            let rest = gate.load_if_due(upstream).await;
            drop(gate);
            // Look again when the pause is over, when the gate asks for an early load, or when it is dropped.
            let _ = tokio::time::timeout(rest, woken.changed()).await;
        }
    }

    /// Resolves once the first load has succeeded or failed.
    pub async fn first_try(&self) {
        let _ = self.tried.subscribe().wait_for(|tried| *tried).await;
    }

    /// Returns the time until the next load is due.
    async fn load_if_due(self: &Arc<Self>, upstream: &config::UpstreamSettings) -> Duration {
        let now = Moment::now();
        let Some(source) = &self.settings.source else {
            return Moment::NEVER.since(now);
        };
        if self.state.read().trust.next_load() <= now {
            if let Some(database) = self.database.get() {
                // Without a stream, rows that are added during the load would be missed.
                if !database.is_up(now) {
                    self.tried.send_replace(true);
                    return PAUSE_BEFORE_TABLE;
                }
                tokio::time::sleep(PAUSE_BEFORE_TABLE).await;
            }
            let began = Moment::now();
            if let Err(cause) = self.load(source, upstream, began).await {
                self.fail(&cause, began);
            }
            self.tried.send_replace(true);
        }
        self.state.read().trust.next_load().since(Moment::now())
    }

    pub(super) async fn load(
        self: &Arc<Self>,
        source: &GateSource,
        upstream: &config::UpstreamSettings,
        began: Moment,
    ) -> Result<(), String> {
        // A file's filter is not shared, since each instance has its own file.
        let fleet = self.fleet.get().filter(|_| !matches!(source, GateSource::File(_)));
        let (lease, began) = match fleet {
            None => (None, began),
            Some(fleet) => match self.ask_fleet(fleet).await {
                FleetAnswer::LoadHere(lease) => (lease, Moment::now()),
                FleetAnswer::Filter(id, load, filter) => {
                    self.state.write().shared = id;
                    self.state.write().trust.accept(load.ids, Moment::now())?;
                    self.install(filter, &[], load);
                    return Ok(());
                }
            },
        };
        let (expected, store) = (self.state.read().trust.size(), fleet.map(|fleet| fleet.store()));
        let servers = source::Servers { upstream, redis: store, database: self.database.get().copied() };
        let loaded_ids = source::load(source, &self.settings, self.error_when.as_ref(), servers, expected).await?;
        let (gate, is_shared) = (self.clone(), lease.is_some());
        let (load, bytes) = source::blocking(move || {
            let (load, filter, listed) = gate.build(loaded_ids, began)?;
            let bytes = is_shared.then(|| filter.to_bytes());
            gate.install(filter, &listed, load);
            Ok((load, bytes))
        })
        .await?;
        // A load frees several times the filter's size. Return that memory to the system.
        _ = tokio::task::spawn_blocking(|| mimalloc::collect(true)).await;
        if let (Some(store), Some(lease), Some(bytes)) = (store, lease, bytes) {
            self.share(store, lease, load, bytes).await;
        }
        Ok(())
    }

    /// Makes a filter, and lists the learned ids that it contains.
    fn build(&self, mut found: LoadedIds, began: Moment) -> Result<(Load, Filter, Vec<IdHash>), String> {
        let ids = found.finish()?;
        self.state.write().trust.accept(ids, Moment::now())?;
        let filter = Filter::build(found.id_hashes(), found.shapes(), self.settings.false_positive_rate)?;
        let mut listed = self.state.read().known.learned();
        listed.retain(|id_hash| found.contains(*id_hash));
        let load = Load { ids, began, ended: Moment::now(), rows_moved: found.rows_moved, written: found.written };
        Ok((load, filter, listed))
    }

    fn install(&self, filter: Filter, listed: &[IdHash], Load { ids, began, ended, rows_moved, written }: Load) {
        // A row may have slipped between two pages, and there is no earlier filter that has it, so load again.
        let first = !self.state.read().known.is_loaded();
        if first && rows_moved {
            self.distrust(DistrustReason::RowsMoved);
        }
        let mut state = self.state.write();
        let _retired = state.known.install(filter, listed);
        let recovered = state.trust.is_distrusted();
        state.trust.loaded(began, written, ended);
        drop(state);

        let millis = ended.since(began).as_millis() as u64;
        if first || recovered {
            tracing::info!(route = self.route, ids, millis, "the gate has loaded");
        } else {
            tracing::debug!(route = self.route, ids, millis, "the gate has reloaded");
        }
    }

    fn fail(&self, cause: &str, began: Moment) {
        let mut state = self.state.write();
        state.trust.failed(began, Moment::now());
        let effect = match (state.known.is_loaded(), self.is_distrusted(&state.trust)) {
            (false, _) => "lets everything through",
            (true, false) => "keeps the ids it has",
            (true, true) => "answers a flood with 429",
        };
        drop(state);
        tracing::warn!(route = self.route, "the gate could not load its source, and {effect}: {cause}");
    }
}
