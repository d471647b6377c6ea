//! A connection for queries that opens itself when it is needed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use super::driver::{Driver, Error, QuerySession};

/// Opening a connection takes several round trips, and hashing a password.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Queries {
    driver: Arc<dyn Driver>,
    timeout: Duration,
    idle: Mutex<Option<Box<dyn QuerySession>>>,
}

impl Queries {
    pub fn new(driver: Arc<dyn Driver>, timeout: Duration) -> Queries {
        Queries { driver, timeout, idle: Mutex::new(None) }
    }

    /// It is safe to cancel, at the cost of the connection.
    pub async fn run<T>(&self, query: impl AsyncFn(&mut dyn QuerySession) -> Result<T, Error>) -> Result<T, Error> {
        let mut idle = self.idle.lock().await;
        loop {
            let was_idle = idle.is_some();
            let mut session = match idle.take() {
                Some(session) => session,
                None => connect(&*self.driver).await?,
            };
            match within(self.timeout, query(&mut *session)).await {
                Ok(answer) => {
                    *idle = Some(session);
                    return Ok(answer);
                }
                // The server may have closed the connection while it was idle.
                Err(_) if was_idle => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Opens the connection ahead of its first query.
    pub async fn prepare(&self) {
        let mut idle = self.idle.lock().await;
        *idle = connect(&*self.driver).await.ok();
    }
}

pub async fn connect(driver: &dyn Driver) -> Result<Box<dyn QuerySession>, Error> {
    within(CONNECT_TIMEOUT, driver.session()).await
}

pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let silence = |_| Error(format!("the server did not answer within {}", humantime::format_duration(limit)));
    tokio::time::timeout(limit, call).await.map_err(silence)?
}
