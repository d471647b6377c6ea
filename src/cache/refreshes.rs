//! The refreshes that began while their entry could still be served. Such an entry is served until its refresh ends.

use dashmap::DashSet;

use crate::base::digest::Key;

/// Bounded by the cap on fills and its queue.
#[derive(Default)]
pub struct TimelyRefreshes(DashSet<Key, foldhash::fast::RandomState>);

/// Dropping it ends the refresh.
pub struct TimelyRefresh {
    table: &'static TimelyRefreshes,
    key: Key,
}

impl TimelyRefreshes {
    /// `None` if the key is being refreshed already.
    pub fn begin(&'static self, key: Key) -> Option<TimelyRefresh> {
        self.0.insert(key).then(|| TimelyRefresh { table: self, key })
    }

    pub fn is_running(&self, key: Key) -> bool {
        self.0.contains(&key)
    }
}

impl Drop for TimelyRefresh {
    fn drop(&mut self) {
        self.table.0.remove(&self.key);
    }
}
