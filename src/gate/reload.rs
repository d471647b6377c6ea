//! The loop that keeps a gate's filter current.

use std::sync::Arc;
use std::time::Duration;

use super::id::IdHash;
use super::known::Filter;
use super::sharing::{FleetAnswer, Sharing};
use super::source::{self, LoadedIds};
use super::{DistrustReason, Gate};
use crate::base::time::Moment;
use crate::config::{self, GateSource};
use crate::database::Database;

/// Each reason to load a table is announced again within moments, and a load that began in between would not count.
const PAUSE_BEFORE_TABLE: Duration = Duration::from_millis(50);

/// What is known of a load, besides its ids.
#[derive(Clone, Copy)]
pub struct Load {
    pub ids: usize,
    pub began: Moment,
    pub ended: Moment,
    pub rows_moved: bool,
    /// When the source was last changed, if it is a file.
    pub written: Option<Moment>,
}

impl Gate {
    /// Loads and reloads until nobody else holds the gate.
    pub async fn run(
        self: Arc<Self>,
        upstream: &'static config::Upstream,
        sharing: Option<Sharing>,
        database: Option<&'static Database>,
    ) {
        if let Some(database) = database.filter(|_| self.follows_table()) {
            _ = self.database.set(database);
            database.first_try().await;
        }
        sharing.into_iter().for_each(|sharing| _ = self.sharing.set(sharing));
        let (mut woken, weak) = (self.wake.subscribe(), Arc::downgrade(&self));
        drop(self);
        while let Some(gate) = weak.upgrade() {
            let rest = gate.load_if_due(upstream).await;
            drop(gate);
            // Nudged, dropped or rested: each calls for another look.
            let _ = tokio::time::timeout(rest, woken.changed()).await;
        }
    }

    /// Resolves once the first load has ended, well or badly.
    pub async fn first_try(&self) {
        let _ = self.tried.subscribe().wait_for(|tried| *tried).await;
    }

    /// Loads if that is due, and returns how long there is nothing to do.
    async fn load_if_due(self: &Arc<Self>, upstream: &config::Upstream) -> Duration {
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
        upstream: &config::Upstream,
        began: Moment,
    ) -> Result<(), String> {
        // Each instance has a file of its own.
        let sharing = self.sharing.get().filter(|_| !matches!(source, GateSource::File(_)));
        let (lease, began) = match sharing {
            None => (None, began),
            Some(sharing) => match self.ask_fleet(sharing).await {
                FleetAnswer::LoadHere(lease) => (lease, Moment::now()),
                FleetAnswer::Filter(id, load, filter) => {
                    self.state.write().shared = id;
                    self.state.write().trust.accept(load.ids, Moment::now())?;
                    self.install(filter, &[], load);
                    return Ok(());
                }
            },
        };
        let (expected, store) = (self.state.read().trust.size(), sharing.map(|sharing| &sharing.store));
        let servers = source::Servers { upstream, redis: store, database: self.database.get().copied() };
        let loaded_ids = source::load(source, &self.settings, self.error_when.as_ref(), servers, expected).await?;
        let (gate, for_all) = (self.clone(), lease.is_some());
        let (load, bytes) = source::blocking(move || gate.build(loaded_ids, began, for_all)).await?;
        // A load frees several times what the filter holds.
        _ = tokio::task::spawn_blocking(|| mimalloc::collect(true)).await;
        if let Some(((store, lease), bytes)) = store.zip(lease).zip(bytes) {
            self.share(store, lease, load, bytes).await;
        }
        Ok(())
    }

    /// Makes and installs a filter. With `for_all`, it returns the filter's bytes too.
    fn build(
        &self,
        mut loaded_ids: LoadedIds,
        began: Moment,
        for_all: bool,
    ) -> Result<(Load, Option<Vec<u8>>), String> {
        let ids = loaded_ids.finish()?;
        self.state.write().trust.accept(ids, Moment::now())?;
        let filter = Filter::build(loaded_ids.id_hashes(), loaded_ids.shapes(), self.settings.false_positive_rate)?;
        let mut listed = self.state.read().known.learned();
        listed.retain(|id_hash| loaded_ids.contains(*id_hash));
        let bytes = for_all.then(|| filter.to_bytes());
        let load =
            Load { ids, began, ended: Moment::now(), rows_moved: loaded_ids.rows_moved, written: loaded_ids.written };
        self.install(filter, &listed, load);
        Ok((load, bytes))
    }

    fn install(&self, filter: Filter, listed: &[IdHash], Load { ids, began, ended, rows_moved, written }: Load) {
        // With no earlier filter to make up for a row that slipped between two pages, it takes a second load.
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
