//! The time limit on a response's head. It starts again whenever the upstream accepts more of an upload.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::failure::{Failure, FailureKind};
use super::upload::UploadProgress;
use crate::net::Grace;

pub struct ResponseTimer {
    pub until: Instant,
    pub upload: Option<UploadProgress>,
    timeout: Duration,
    grace: Grace,
}

impl ResponseTimer {
    pub fn start(now: Instant, timeout: Duration, upload: Option<UploadProgress>) -> ResponseTimer {
        ResponseTimer { until: now + timeout, upload, timeout, grace: Grace::default() }
    }

    pub async fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let mut work = pin!(work);
        loop {
            match timeout_at(self.until, &mut work).await {
                Ok(value) => return Ok(value),
                Err(_) => self.extend()?,
            };
        }
    }

    /// Call at `until`. Postpones it if the upload has progressed or a grace period applies, and fails otherwise.
    pub fn extend(&mut self) -> Result<Instant, Failure> {
        let later = self.upload.as_ref().map(|upload| upload.awaits_upstream_since() + self.timeout);
        let later = later.filter(|&later| later > self.until);
        if later.is_some() {
            self.grace = Grace::default();
        }
        self.until = later.or_else(|| self.grace.extend(self.until)).ok_or_else(|| {
            Failure::new(
                FailureKind::ResponseTimeout,
                format_args!("waited {}", humantime::format_duration(self.timeout)),
            )
        })?;
        Ok(self.until)
    }
}

/// Resolves once the upstream has accepted no part of the upload for `limit`.
pub async fn upload_stalled(upload: UploadProgress, limit: Duration) {
    _ = ResponseTimer::start(upload.awaits_upstream_since(), limit, Some(upload))
        .wait_for(std::future::pending::<()>())
        .await;
    tracing::warn!("an upload is cut off: the upstream has answered it, and reads no more");
}
