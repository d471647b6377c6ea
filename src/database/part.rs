//! What the rest of seawall asks of the database.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::activity::TableActivity;
use super::barrier::Barrier;
use super::catalogue::{ColumnType, TableName};
use super::changes::Changes;
use super::depends::{self, Dependencies};
use super::driver::{Driver, Error, Finding};
use super::interests::{Dependent, Interests};
use super::mysql::Mysql;
use super::postgres::Postgres;
use super::queries::Queries;
use super::state::StreamState;
use super::tables::Tables;
use super::translate::{Translator, id_text};
use super::{check, queries};
use crate::base::time::Moment;
use crate::cache::lookup::StreamOutage;
use crate::cache::record::Record;
use crate::config;
use crate::config::database_url::Engine;
use crate::config::dependency::{Dependency, TablePart};
use crate::config::table_names::ColumnName;
use crate::patterns::template::Scope;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// A stream that waits for the app's open transactions does not hold up the start for longer.
const FIRST_TRY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Database {
    pub(super) settings: config::DatabaseSettings,
    pub(super) driver: Arc<dyn Driver>,
    pub(super) interests: watch::Sender<Arc<Interests>>,
    pub(super) tables: Tables,
    /// For the barrier and for confirming commits, which must not wait behind a catalogue.
    pub(super) queries: Queries,
    pub(super) barrier: Barrier,
    pub(super) state: StreamState,
    activity: Mutex<TableActivity>,
}

#[derive(serde::Serialize)]
pub struct StreamHealth {
    pub up: bool,
    pub lag_seconds: f64,
    /// Why there is no stream.
    pub trouble: Option<String>,
}

impl Database {
    /// It connects only once `follow` runs.
    pub fn new(settings: &config::DatabaseSettings, interests: Interests) -> Database {
        let driver = driver(settings);
        Database {
            settings: settings.clone(),
            interests: watch::Sender::new(Arc::new(interests)),
            tables: Tables::new(driver.clone()),
            queries: Queries::new(driver.clone(), QUERY_TIMEOUT),
            driver,
            barrier: Barrier::default(),
            state: StreamState::new(),
            activity: Mutex::default(),
        }
    }

    pub fn reload(&self, interests: Interests) {
        self.interests.send_replace(Arc::new(interests));
        self.warn_of_names();
    }

    /// Resolves once there is a stream, or the first try for one has failed.
    pub async fn first_try(&self) {
        _ = tokio::time::timeout(FIRST_TRY_TIMEOUT, self.state.first_try()).await;
    }

    /// What an entry with this `depends_on` must carry. `None` stands for every table.
    pub fn dependencies(&self, depends_on: Option<&[Dependency]>, scope: &Scope) -> Dependencies {
        self.tables.index().dependencies(depends_on, scope, self.settings.outage_ttl)
    }

    /// Whether these name something, and only tables that are followed.
    pub fn follows_all(&self, depends_on: &[Dependency]) -> bool {
        let index = self.tables.index();
        let is_followed = |dependency: &Dependency| {
            let tables = index.find(&dependency.table);
            !tables.is_empty() && tables.iter().all(|table| table.not_followed.is_none())
        };
        !depends_on.is_empty() && depends_on.iter().all(is_followed)
    }

    /// Whether the stream is live, and not behind.
    #[inline]
    pub fn is_up(&self, now: Moment) -> bool {
        self.state.is_up(now)
    }

    /// `None` while the stream is live, and not behind.
    #[inline]
    pub fn outage(&self, now: Moment) -> Option<StreamOutage> {
        if self.is_up(now) {
            return None;
        }
        Some(StreamOutage { since: self.state.current_at(), ttl: self.settings.outage_ttl })
    }

    /// Resolves once all that has been committed so far is in the invalidation log. If that cannot be known in time,
    /// it returns the record that makes up for it.
    pub async fn barrier(&self) -> Option<Record> {
        if self.barrier.wait(&self.state).await {
            return None;
        }
        Some(self.everything(self.settings.settle))
    }

    /// The record that says that anything in the database may have changed.
    pub(super) fn everything(&self, settle: Duration) -> Record {
        let mut changes = Changes::default();
        self.interests().everything(&mut changes);
        changes.record(settle)
    }

    /// Passes on every id in a gate's source, over a connection of its own.
    pub async fn scan(&self, source: &ColumnName, mut each: impl FnMut(&str) + Send) -> Result<ColumnType, Error> {
        let (table, column, kind) = check::gate_column(&self.tables.index(), source).map_err(Error)?;
        let mut session = queries::connect(&*self.driver).await?;
        session.scan(&table, &column, &mut |value| each(&id_text(value))).await?;
        Ok(kind)
    }

    pub fn health(&self) -> StreamHealth {
        let (now, current_at) = (Moment::now(), self.state.current_at());
        let up = self.is_up(now);
        let lag = match self.state.progress() {
            Some(progress) if up => progress.lag,
            // With no stream yet, it has been behind since the process began.
            _ => now.since(current_at.max(Moment(0))),
        };
        StreamHealth { up, lag_seconds: lag.as_secs_f64(), trouble: self.state.trouble().filter(|_| !up) }
    }

    /// Names the table that keeps ending every entry with this `depends_on`, if there is one.
    pub fn advice(&self, name: &str, depends_on: Option<&[Dependency]>) -> Option<String> {
        let busy = self.activity.lock().busy(Moment::now());
        busy.iter().find(|table| depends_on_all_of(depends_on, table)).map(|table| busy_advice(table, name, depends_on))
    }

    /// In a fleet, only the reader knows.
    pub fn tables_changed_since(&self, since: Moment) -> Vec<String> {
        self.activity.lock().changed_since(since).map(TableName::to_string).collect()
    }

    pub(super) fn interests(&self) -> Arc<Interests> {
        self.interests.borrow().clone()
    }

    pub(super) fn translator(&self) -> Translator {
        Translator::new(self.tables.index(), self.interests(), &self.settings.ignore)
    }

    pub(super) fn warn_of_names(&self) {
        let index = self.tables.index();
        if !index.catalogue.tables.is_empty() {
            for finding in check::names(&index, &self.interests(), &self.settings.ignore) {
                tracing::warn!("{}; `seawall check --connect` says more", finding.problem);
            }
        }
    }

    pub(super) fn note_activity<'a>(&self, tables: impl Iterator<Item = &'a TableName>, now: Moment) {
        let mut activity = self.activity.lock();
        for table in tables.filter(|table| activity.note(table, now)) {
            let interests = self.interests();
            let emptied = |dependent: &&Dependent| depends_on_all_of(dependent.depends_on.as_deref(), table);
            if let Some(Dependent { name, depends_on }) = interests.dependents.iter().find(emptied) {
                tracing::warn!("{}", busy_advice(table, name, depends_on.as_deref()));
            }
        }
    }
}

fn busy_advice(table: &TableName, dependent: &str, depends_on: Option<&[Dependency]>) -> String {
    // A table that a `depends_on` names is one that answers are made from, so it must not be ignored.
    let fix = match depends_on {
        None => "add a depends_on, or list the table in database.ignore if no answer reads it",
        Some(_) => "name the rows or columns that it needs in depends_on, or add a narrow list: see docs/database.md",
    };
    format!("changes to the table {table} keep emptying {dependent}; {fix}")
}

/// For `seawall check --connect`. The errors come first.
pub async fn check_connection(settings: &config::DatabaseSettings, interests: &Interests) -> Vec<Finding> {
    let check = async {
        let mut session = queries::connect(&*driver(settings)).await?;
        let Ok(catalogue) = session.catalogue().await.map_err(|error| tracing::debug!("{error}")) else {
            return queries::connect(&*driver(settings)).await?.check(&[]).await;
        };
        let index = depends::Index::new(catalogue);
        let mut findings = check::names(&index, interests, &settings.ignore);
        findings.extend(session.check(&check::wanted(&index, interests, &settings.ignore)).await?);
        Ok(findings)
    };
    let checked = queries::within(Duration::from_secs(60), check).await;
    let mut findings = checked.unwrap_or_else(|error| vec![Finding::error(format!("{}: {error}", settings.url), "")]);
    findings.sort_by_key(|finding| finding.severity);
    findings
}

fn driver(settings: &config::DatabaseSettings) -> Arc<dyn Driver> {
    match settings.url.engine {
        Engine::Postgres => Arc::new(Postgres { url: settings.url.clone(), publication: settings.publication.clone() }),
        Engine::Mysql => Arc::new(Mysql::new(settings.url.clone())),
    }
}

fn depends_on_all_of(depends_on: Option<&[Dependency]>, table: &TableName) -> bool {
    let names_it = |it: &Dependency| it.part == TablePart::Whole && it.table.matches(&table.schema, &table.name);
    depends_on.is_none_or(|depends_on| depends_on.iter().any(names_it))
}
