//! Keeps the allocator from holding on to freed memory, which no budget counts.

use std::time::Duration;

use mimalloc::sys::{mi_option_arena_purge_immediate_size, mi_option_purge_delay};

use super::memory::BUDGET;

/// Up to this `cache.memory`, the process has no room to spare.
const TIGHT_MEMORY: usize = 64 << 20;
const LEAST_RETURNED_AT_ONCE: usize = 512 << 10;
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// While the budget is in heavy use, the allocator returns every freed page at once. That costs page faults.
pub async fn limit_slack(memory: usize) {
    // A freed block is usually kept for seconds, and reused. One of this size goes back to the system at once.
    let returned_at_once = (memory.saturating_sub(TIGHT_MEMORY) / 16).max(LEAST_RETURNED_AT_ONCE);
    mimalloc::option_set(mi_option_arena_purge_immediate_size, (returned_at_once / 1024) as std::ffi::c_long);
    let usual_delay = mimalloc::option_get(mi_option_purge_delay);
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let is_under_pressure = BUDGET.used() > BUDGET.limit() / 2;
        if is_under_pressure {
            // What is waiting out the usual delay goes first.
            mimalloc::collect(true);
        }
        mimalloc::option_set(mi_option_purge_delay, if is_under_pressure { 0 } else { usual_delay });
    }
}
