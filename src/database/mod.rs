//! Follows a database's log of changes, and turns each change into tags. docs/database.md has the rules.
//!
//! A `driver` yields events, the `reader` has them `translate`d and appends them to the invalidation log, and `depends`
//! gives entries the matching `tags`. A write's response waits at the `barrier`. In a fleet, the `relay` picks one reader.

mod activity;
mod barrier;
pub mod catalogue;
mod changes;
mod check;
mod depends;
pub mod driver;
mod follow;
mod interests;
mod lag;
pub mod mysql;
mod postgres;
mod queries;
mod reader;
mod relay;
mod state;
mod tables;
mod tags;
#[cfg(test)]
mod tests;
mod translate;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use self::activity::Activity;
use self::barrier::Barrier;
pub use self::catalogue::ColumnType;
use self::catalogue::TableName;
use self::changes::Changes;
pub use self::depends::Dependencies;
use self::driver::{Driver, Error};
pub use self::driver::{Finding, LogPosition, Severity};
pub use self::interests::{Dependent, GateFeed, Interests};
use self::mysql::Mysql;
use self::postgres::Postgres;
use self::queries::Queries;
pub use self::relay::{Lease, LeaseRequest, Relay};
pub use self::state::Progress;
use self::state::State;
use self::tables::Tables;
use self::translate::Translator;
use crate::base::time::Moment;
use crate::cache::record::Record;
use crate::cache::tag::Tag;
use crate::config;
use crate::config::database_url::Engine;
use crate::config::table_names::{ColumnName, Dependency};
use crate::patterns::template::Scope;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// A stream that waits for the app's open transactions does not hold up the start for longer.
const FIRST_TRY_TIMEOUT: Duration = Duration::from_secs(5);

/// The invalidation log.
pub trait Log: Send + Sync {
    /// Applies a record here at once, and queues it for the fleet.
    fn append(&self, record: Record);
}

pub struct Database {
    settings: config::Database,
    driver: Arc<dyn Driver>,
    log: Box<dyn Log>,
    interests: watch::Sender<Arc<Interests>>,
    tables: Tables,
    /// For the barrier and for confirming commits, which must not wait behind a catalogue.
    queries: Queries,
    barrier: Barrier,
    state: State,
    activity: Mutex<Activity>,
}

#[derive(serde::Serialize)]
pub struct Health {
    pub up: bool,
    pub lag_seconds: f64,
    /// Why there is no stream.
    pub trouble: Option<String>,
}

impl Database {
    /// It connects only once `run` is called.
    pub fn new(settings: &config::Database, interests: Interests, log: Box<dyn Log>) -> Database {
        let driver = driver(settings);
        Database {
            settings: settings.clone(),
            log,
            interests: watch::Sender::new(Arc::new(interests)),
            tables: Tables::new(driver.clone()),
            queries: Queries::new(driver.clone(), QUERY_TIMEOUT),
            driver,
            barrier: Barrier::default(),
            state: State::new(),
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
        self.tables.index().dependencies(depends_on, scope)
    }

    /// Whether the stream is live, and not behind.
    #[inline]
    pub fn is_up(&self, now: Moment) -> bool {
        self.state.is_up(now)
    }

    /// If an entry with these tags may have missed a change, the moment up to which it has missed none.
    #[inline]
    pub fn unsure_since(&self, tags: &[Tag], now: Moment) -> Option<Moment> {
        if self.is_up(now) || !tags.iter().any(|tag| [tags::ANY_CHANGE, tags::EVERYTHING].contains(tag)) {
            return None;
        }
        Some(self.state.current_at())
    }

    /// Resolves once all that has been committed so far is in the invalidation log.
    pub async fn barrier(&self) {
        if !self.barrier.wait(&self.state).await {
            let mut changes = Changes::default();
            self.interests().everything(&mut changes);
            self.append(&changes);
        }
    }

    /// Passes on every id in a gate's source, over a connection of its own.
    pub async fn scan(&self, source: &ColumnName, mut each: impl FnMut(&str) + Send) -> Result<ColumnType, Error> {
        let (table, column, kind) = check::gate_column(&self.tables.index(), source).map_err(Error)?;
        let mut session = queries::connect(&*self.driver).await?;
        session.scan(&table, &column, &mut |value| each(&id_text(value))).await?;
        Ok(kind)
    }

    pub fn health(&self) -> Health {
        let (now, current_at) = (Moment::now(), self.state.current_at());
        let up = self.is_up(now);
        let lag = match self.state.progress() {
            Some(progress) if up => progress.lag,
            // With no stream yet, it has been behind since the process began.
            _ => now.since(current_at.max(Moment(0))),
        };
        Health { up, lag_seconds: lag.as_secs_f64(), trouble: self.state.trouble().filter(|_| !up) }
    }

    /// The table that most often ends every entry with this `depends_on`, if one does so all the time.
    pub fn busy_table(&self, depends_on: Option<&[Dependency]>) -> Option<String> {
        let busy = self.activity.lock().busy(Moment::now());
        busy.iter().find(|table| depends_on_all_of(depends_on, table)).map(TableName::to_string)
    }

    fn interests(&self) -> Arc<Interests> {
        self.interests.borrow().clone()
    }

    fn translator(&self) -> Translator {
        Translator::new(self.tables.index(), self.interests(), &self.settings.ignore)
    }

    fn append(&self, changes: &Changes) {
        self.log.append(changes.record(self.settings.settle));
    }

    async fn refresh_catalogue(&self) -> Result<(), Error> {
        let Some(old) = self.tables.refresh().await? else { return Ok(()) };
        self.warn_of_names();
        // Before the first reading, entries depend on everything, and the first stream ends them.
        if !old.catalogue.tables.is_empty() {
            let mut changes = Changes::default();
            self.translator().difference(&old.catalogue, &mut changes);
            if !changes.is_empty() {
                self.append(&changes);
            }
        }
        Ok(())
    }

    fn warn_of_names(&self) {
        let index = self.tables.index();
        if !index.catalogue.tables.is_empty() {
            for finding in check::names(&index, &self.interests(), &self.settings.ignore) {
                tracing::warn!("{}; `seawall check --connect` says more", finding.problem);
            }
        }
    }

    fn note_activity<'a>(&self, tables: impl Iterator<Item = &'a TableName>, now: Moment) {
        let mut activity = self.activity.lock();
        for table in tables.filter(|table| activity.note(table, now)) {
            let interests = self.interests();
            let emptied = |dependent: &&Dependent| depends_on_all_of(dependent.depends_on.as_deref(), table);
            if let Some(Dependent { name, .. }) = interests.dependents.iter().find(emptied) {
                tracing::warn!("{}", busy_advice(&table.to_string(), name));
            }
        }
    }
}

pub fn busy_advice(table: &str, dependent: &str) -> String {
    format!(
        "changes to the table {table} keep emptying {dependent}; list it in database.ignore if answers do not depend \
         on it, or narrow the route's depends_on"
    )
}

/// For `seawall check --connect`. The errors come first.
pub async fn check_connection(settings: &config::Database, interests: &Interests) -> Vec<Finding> {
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

fn driver(settings: &config::Database) -> Arc<dyn Driver> {
    match settings.url.engine {
        Engine::Postgres => Arc::new(Postgres::new(settings.url.clone(), &settings.publication)),
        Engine::Mysql => Arc::new(Mysql::new(settings.url.clone())),
    }
}

fn depends_on_all_of(depends_on: Option<&[Dependency]>, table: &TableName) -> bool {
    let names_it = |it: &Dependency| it.rows.is_none() && it.table.matches(&table.schema, &table.name);
    depends_on.is_none_or(|depends_on| depends_on.iter().any(names_it))
}

/// A `CHAR` column pads its values with spaces, which a URL does not.
fn id_text(value: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(value.trim_ascii_end())
}
