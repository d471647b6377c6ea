//! The memory budget: one count of all that the process holds outside the store.
//!
//! The store has `cache.memory`, and this budget half as much. What remains of twice `cache.memory` is for the program
//! itself, its fixed tables and the allocator's slack.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, Notify};

const MIN_LIMIT: usize = 32 << 20;
/// Up to this size a reservation may use the whole budget. Larger ones leave a quarter of it for ordinary requests.
pub const SMALL: usize = 64 << 10;

pub static BUDGET: MemoryBudget = MemoryBudget::new(MIN_LIMIT);

#[derive(Debug)]
pub struct MemoryBudget {
    limit: AtomicUsize,
    used: AtomicUsize,
    released: Notify,
    /// Waiters are served in order, so that small reservations cannot starve a large one.
    queue: Mutex<()>,
    /// Small ones have a queue of their own, so that they never wait behind a large one.
    small_queue: Mutex<()>,
}

/// Bytes that count towards the budget until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: &'static MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub const fn new(limit: usize) -> MemoryBudget {
        let (limit, used) = (AtomicUsize::new(limit), AtomicUsize::new(0));
        MemoryBudget {
            limit,
            used,
            released: Notify::const_new(),
            queue: Mutex::const_new(()),
            small_queue: Mutex::const_new(()),
        }
    }

    pub fn derive_from(&self, cache_memory: usize) {
        self.limit.store(MIN_LIMIT.max(cache_memory / 2), SeqCst);
    }

    pub fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// The most that large reservations may hold together.
    pub fn large_limit(&self) -> usize {
        self.limit() / 4 * 3
    }

    /// The limit for one body and all that is parsed from it. It is below `large_limit`, which is never entirely free.
    pub fn body_limit(&self) -> usize {
        self.limit() / 8 * 5
    }

    pub const fn empty(&'static self) -> Reservation {
        Reservation { budget: self, bytes: 0 }
    }

    pub fn try_reserve(&'static self, bytes: usize) -> Option<Reservation> {
        let mut reservation = self.empty();
        reservation.try_grow(bytes).then_some(reservation)
    }

    /// Reserves for optional work, which may never use the last quarter of the budget.
    pub fn try_reserve_spare(&'static self, bytes: usize) -> Option<Reservation> {
        let mut reservation = self.empty();
        reservation.try_grow_within(bytes, self.large_limit()).then_some(reservation)
    }

    /// Waits for room, in order of arrival. The caller sets the deadline, since there may never be enough.
    pub async fn reserve(&'static self, bytes: usize) -> Reservation {
        let _turn = if bytes <= SMALL { &self.small_queue } else { &self.queue }.lock().await;
        loop {
            let released = self.released.notified();
            if let Some(reservation) = self.try_reserve(bytes) {
                return reservation;
            }
            released.await;
        }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns false, and changes nothing, if the budget has no room.
    pub fn try_grow(&mut self, more: usize) -> bool {
        let total = self.bytes.saturating_add(more);
        let limit = if total <= SMALL { self.budget.limit() } else { self.budget.large_limit() };
        self.try_grow_within(more, limit)
    }

    fn try_grow_within(&mut self, more: usize, limit: usize) -> bool {
        let add = |used: usize| used.checked_add(more).filter(|sum| *sum <= limit);
        let has_room = self.budget.used.try_update(SeqCst, SeqCst, add).is_ok();
        if has_room {
            self.bytes += more;
        }
        has_room
    }

    /// For memory that is held already. It may overdraw the budget, which then has no room until it is repaid.
    pub fn resize(&mut self, bytes: usize) {
        if bytes > self.bytes {
            self.budget.used.fetch_add(bytes - self.bytes, SeqCst);
        } else if bytes < self.bytes {
            self.budget.used.fetch_sub(self.bytes - bytes, SeqCst);
            self.budget.released.notify_waiters();
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    #[test]
    fn large_reservations_leave_room_for_small_ones() {
        static BUDGET: MemoryBudget = MemoryBudget::new(4 << 20);
        let large = BUDGET.try_reserve(3 << 20).unwrap();
        assert!(BUDGET.try_reserve(SMALL + 1).is_none());
        assert!(BUDGET.try_reserve(SMALL).is_some());
        drop(large);
        assert_eq!(BUDGET.used(), 0);
    }

    #[test]
    fn a_waiter_gets_room_once_an_overdraft_is_repaid() {
        static BUDGET: MemoryBudget = MemoryBudget::new(4 << 20);
        let mut held = BUDGET.empty();
        held.resize(5 << 20);
        let mut waiter = Box::pin(BUDGET.reserve(1 << 20));
        assert!(waiter.as_mut().now_or_never().is_none());
        held.resize(2 << 20);
        assert_eq!(waiter.now_or_never().unwrap().bytes(), 1 << 20);
    }
}
