//! Ordering without sleeps.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Call, Reply};

/// How long anything may take before its test fails. Generous, since the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out waiting for: {what}"))
}

/// Polls until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    within(what, async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await
}

/// Lets a lifetime pass unwatched. Polling would make the key hot, and it would be refreshed before it expired.
pub async fn outlive(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis + 20)).await;
}

/// Starts shut. Clones are the same barrier.
#[derive(Clone, Default)]
pub struct Barrier(Arc<watch::Sender<bool>>);

impl Barrier {
    pub fn new() -> Barrier {
        Barrier::default()
    }

    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub fn shut(&self) {
        self.0.send_replace(false);
    }

    pub async fn wait(&self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }

    /// Wraps a handler: each answer is made when its call arrives, and sent once this barrier is open.
    pub fn holding<H: Fn(Call) -> Reply>(&self, handler: H) -> impl Fn(Call) -> Reply + use<H> {
        let barrier = self.clone();
        move |call| handler(call).after(&barrier)
    }
}
