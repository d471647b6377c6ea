//! Write locks within one process. Waiters queue in order, so only the first contends with other instances.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::OwnedMutexGuard;

use crate::base::digest::Key;

const MAX_USERS_OF_A_LOCK: usize = 10_000;
const MAX_NAMES: usize = 100_000;

#[derive(Default)]
pub struct LocalLocks {
    table: Mutex<HashMap<Key, LockQueue>>,
    last_token: AtomicU64,
}

#[derive(Default)]
struct LockQueue {
    /// Tokio's mutex is fair.
    mutex: Arc<tokio::sync::Mutex<()>>,
    /// The holder and the waiters.
    users: usize,
}

/// Dropping this releases the lock, or leaves its queue.
pub struct LocalLock {
    locks: &'static LocalLocks,
    name: Key,
    guard: Option<OwnedMutexGuard<()>>,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct LockUsage {
    pub held: usize,
    pub waiting: usize,
}

impl LocalLocks {
    /// `names` must be sorted, which rules out deadlock. `None` if too many writes are waiting already.
    pub async fn take(&'static self, names: &[Key]) -> Option<Vec<LocalLock>> {
        let mut held = Vec::with_capacity(names.len());
        for &name in names {
            let (mut lock, mutex) = self.enqueue(name)?;
            lock.guard = Some(mutex.lock_owned().await);
            held.push(lock);
        }
        Some(held)
    }

    /// A fencing token: the time in microseconds, so that tokens keep rising after a restart.
    pub fn next_token(&self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        let after = |last: u64| now.max(last + 1);
        after(self.last_token.update(Relaxed, Relaxed, after))
    }

    pub fn usage(&self) -> LockUsage {
        let table = self.table.lock();
        LockUsage { held: table.len(), waiting: table.values().map(|queue| queue.users - 1).sum() }
    }

    fn enqueue(&'static self, name: Key) -> Option<(LocalLock, Arc<tokio::sync::Mutex<()>>)> {
        let mut table = self.table.lock();
        if table.get(&name).map_or(table.len() >= MAX_NAMES, |queue| queue.users >= MAX_USERS_OF_A_LOCK) {
            return None;
        }
        let queue = table.entry(name).or_default();
        queue.users += 1;
        Some((LocalLock { locks: self, name, guard: None }, queue.mutex.clone()))
    }
}

impl Drop for LocalLock {
    fn drop(&mut self) {
        self.guard = None;
        if let Entry::Occupied(mut queue) = self.locks.table.lock().entry(self.name) {
            queue.get_mut().users -= 1;
            if queue.get().users == 0 {
                queue.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    #[test]
    fn a_waiter_that_leaves_gives_back_all_that_it_took() {
        let locks: &LocalLocks = Box::leak(Box::default());
        let names = [Key::of("a"), Key::of("b")];
        let second = locks.take(&names[1..]).now_or_never().unwrap();
        let mut both = locks.take(&names).boxed();
        assert!((&mut both).now_or_never().is_none());
        assert_eq!(locks.usage(), LockUsage { held: 2, waiting: 1 });
        drop(both);
        assert!(locks.take(&names[..1]).now_or_never().is_some());
        drop(second);
        assert_eq!(locks.usage(), LockUsage { held: 0, waiting: 0 });
    }

    #[test]
    fn tokens_rise_faster_than_the_clock_and_past_a_restart() {
        let locks = LocalLocks::default();
        let tokens: Vec<u64> = (0..1000).map(|_| locks.next_token()).collect();
        assert!(tokens.is_sorted_by(|a, b| a < b) && LocalLocks::default().next_token() >= tokens[0]);
    }
}
