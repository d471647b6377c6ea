//! The catalogue as it was last read. PostgreSQL's stream says nothing of DDL, so it is polled.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::watch;

use super::depends::Index;
use super::driver::{Driver, Error};
use super::queries::Queries;

const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Tables {
    queries: Queries,
    /// Empty until the first reading, so that every entry depends on everything.
    index: ArcSwap<Index>,
    failures: watch::Sender<Error>,
}

impl Tables {
    pub fn new(driver: Arc<dyn Driver>) -> Tables {
        let failures = watch::Sender::new(Error(String::new()));
        Tables { queries: Queries::new(driver, TIMEOUT), index: ArcSwap::default(), failures }
    }

    pub fn index(&self) -> Arc<Index> {
        self.index.load_full()
    }

    /// Reads the catalogue, and returns the one before if that was different.
    pub async fn refresh(&self) -> Result<Option<Arc<Index>>, Error> {
        let read = self.queries.run(async |session| session.catalogue().await).await;
        let catalogue = read.inspect_err(|error| _ = self.failures.send_replace(error.clone()))?;
        if catalogue == self.index().catalogue {
            return Ok(None);
        }
        Ok(Some(self.index.swap(Arc::new(Index::new(catalogue)))))
    }

    /// Resolves when a reading next fails. A stream cannot be trusted without them.
    pub async fn failure(&self) -> Error {
        let mut failures = self.failures.subscribe();
        _ = failures.changed().await;
        failures.borrow().clone()
    }
}
