//! One reader for a fleet. It holds a lease, puts the changes in the fleet's log, and leaves a heartbeat beside the lease
//! that says how far the log has got. The others take that for their own progress.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::driver::KEEPALIVE_INTERVAL;
use super::part::Database;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::fleet::redis::reader::{LeaseRequest, ReaderLease};
use crate::fleet::shared_cache::Fleet;

/// Often enough to hear of a stream that is held up before any commit behind it is 100 ms old.
const POLL: Duration = Duration::from_millis(40);
const POLL_FOR_A_WRITE: Duration = Duration::from_millis(1);

/// Goes by the reader's heartbeat, until this instance gets the lease. It does not try for that before `not_before`.
pub async fn listen(database: &Database, fleet: &Fleet, group: Key, not_before: Moment) {
    let state = &database.state;
    loop {
        let request = if Moment::now() < not_before { LeaseRequest::Look } else { LeaseRequest::Hold(None) };
        match fleet.reader_lease(group, request).await {
            Some(ReaderLease::Mine) if Moment::now() >= not_before => return state.stop(),
            Some(ReaderLease::Taken(Some(progress))) => {
                // The log holds what was missed meanwhile, and that must be applied before entries are trusted again.
                if !state.is_up(Moment::now()) {
                    fleet.log().read_anew().await;
                }
                state.advance(progress);
            }
            Some(_) => state.stop(),
            None => _ = state.fail("Redis is out of reach, and with it the fleet's reader"),
        }
        if database.barrier.has_waiters() {
            sleep(POLL_FOR_A_WRITE).await;
        } else {
            _ = timeout(POLL, database.barrier.new_waiter()).await;
        }
    }
}

/// Renews the lease and the heartbeat, until another instance has the lease. Without Redis the reader reads on.
pub async fn hold(database: &Database, fleet: &Fleet, group: Key) {
    let (mut progress, mut in_log) = (database.state.subscribe(), None);
    loop {
        let latest = *progress.borrow_and_update();
        if timeout(KEEPALIVE_INTERVAL, fleet.log().flush()).await.is_ok() {
            in_log = latest;
        }
        match fleet.reader_lease(group, LeaseRequest::Hold(in_log)).await {
            Some(ReaderLease::Taken(_)) => return,
            Some(_) => _ = timeout(KEEPALIVE_INTERVAL, progress.changed()).await,
            None => sleep(KEEPALIVE_INTERVAL).await,
        }
    }
}
