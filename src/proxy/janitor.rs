//! Reclaims dead entries, and restamps the living so that the tag table can forget.

use std::time::{Duration, Instant};

use super::Proxy;
use crate::base::memory::BUDGET;
use crate::base::time::Moment;
use crate::cache::tag_table::Validity;

const SHORTEST_REST: Duration = Duration::from_secs(5);
/// Resting this many times as long as a sweep took keeps sweeps under 1% of a core.
const REST_FACTOR: u32 = 100;
/// The allocator keeps a freed block for seconds, where no budget counts it. One of this size goes back at once.
const RETURNED_AT_ONCE_KIB: std::ffi::c_long = 512;
const PRESSURE_CHECK: Duration = Duration::from_millis(200);

impl Proxy {
    pub async fn keep_tidy(&'static self) {
        tokio::spawn(limit_slack());
        let mut rest = SHORTEST_REST;
        loop {
            _ = tokio::time::timeout(rest, self.tags.crowded()).await;
            let began = Instant::now();
            _ = tokio::task::spawn_blocking(|| self.tags.tidy(|| self.sweep(Moment::now()))).await;
            rest = SHORTEST_REST.max(began.elapsed() * REST_FACTOR);
        }
    }

    fn sweep(&self, now: Moment) {
        self.store.sweep(now, |entry| entry.life.keep_until <= now || self.validity(entry) == Validity::Invalid);
        self.store.overflow();
        // By itself the allocator returns freed memory only while the process is busy.
        mimalloc::collect(true);
    }
}

/// While the budget is in heavy use, the allocator returns every freed page at once. That costs page faults.
async fn limit_slack() {
    use mimalloc::sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay};
    mimalloc::option_set(mi_option_arena_purge_immediate_size, RETURNED_AT_ONCE_KIB);
    let usual_delay = mimalloc::option_get(mi_option_purge_delay);
    loop {
        tokio::time::sleep(PRESSURE_CHECK).await;
        let is_pressed = BUDGET.used() > BUDGET.limit() / 2;
        if is_pressed {
            // What waits for the usual delay goes first.
            mimalloc::collect(true);
        }
        mimalloc::option_set(mi_option_purge_delay, if is_pressed { 0 } else { usual_delay });
    }
}
