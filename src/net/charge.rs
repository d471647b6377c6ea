//! The share of the memory budget that connections and requests hold.
//!
//! Each thread counts its own charges in a ledger, and updates the shared budget only in large steps. While memory is
//! plentiful, a request therefore touches no shared counter.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::memory::{BUDGET, Reservation};

const STEP: usize = 128 * 1024;

thread_local! {
    /// Leaked, since a charge may be dropped on another thread.
    static LEDGER: &'static Ledger = Box::leak(Box::new(Ledger::new()));
}

/// The priority of a request for memory. As the budget fills, the priorities are refused in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// An optional buffer that only makes work faster.
    Speed,
    /// Work that is large or lasts long.
    Bulk,
    Ordinary,
    /// A little more for work that has begun. It may overdraw the budget.
    Urgent,
}

impl Need {
    pub fn has_room(self, bytes: usize) -> bool {
        (bytes <= STEP && !is_memory_short()) || self.fits(bytes)
    }

    fn fits(self, bytes: usize) -> bool {
        let sixteenths = match self {
            Need::Speed => 8,
            Need::Bulk => 13,
            Need::Ordinary => 16,
            Need::Urgent => 18,
        };
        BUDGET.used() + bytes <= BUDGET.limit() / 16 * sixteenths
    }

    /// Returns false if there is still no room after `patience`. It reserves nothing, so charge before the next await.
    pub async fn wait_for_room(self, bytes: usize, patience: Duration) -> bool {
        let mut pauses = Pauses::default();
        while !self.has_room(bytes) {
            if pauses.total >= patience {
                return false;
            }
            pauses.take_one().await;
        }
        true
    }
}

/// Whether there is no room for `Need::Speed`. A thread notices that within two steps of its own use.
pub fn is_memory_short() -> bool {
    LEDGER.with(|ledger| ledger.is_short.load(Relaxed) && ledger.look_at_budget())
}

/// Backoff for polling the budget. Waking every waiter at each release would cost more.
#[derive(Default)]
pub struct Pauses {
    total: Duration,
}

impl Pauses {
    pub async fn take_one(&mut self) {
        let pause = (self.total / 4).clamp(Duration::from_millis(2), Duration::from_millis(250));
        self.total += pause;
        tokio::time::sleep(pause).await;
    }
}

struct Ledger {
    held: AtomicUsize,
    /// The size of `reservation`, to be read without its lock.
    covered: AtomicUsize,
    reservation: Mutex<Reservation>,
    is_short: AtomicBool,
}

impl Ledger {
    fn new() -> Ledger {
        Ledger { held: 0.into(), covered: 0.into(), reservation: Mutex::new(BUDGET.empty()), is_short: false.into() }
    }

    fn change(&self, from: usize, to: usize) {
        let difference = to.wrapping_sub(from);
        let held = self.held.fetch_add(difference, Relaxed).wrapping_add(difference);
        if !(held..=held + 2 * STEP).contains(&self.covered.load(Relaxed)) {
            let mut reservation = self.reservation.lock();
            reservation.resize(held + STEP);
            self.covered.store(held + STEP, Relaxed);
            self.look_at_budget();
        }
    }

    fn look_at_budget(&self) -> bool {
        let is_short = !Need::Speed.fits(0);
        self.is_short.store(is_short, Relaxed);
        is_short
    }
}

/// Bytes that count towards the budget until this is dropped.
#[derive(Default)]
pub struct Charge {
    ledger: Option<&'static Ledger>,
    bytes: usize,
}

impl Charge {
    /// For memory that is needed whether or not there is room.
    pub fn of(bytes: usize) -> Charge {
        let mut charge = Charge::default();
        charge.set(bytes);
        charge
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.ledger.get_or_insert_with(|| LEDGER.with(|ledger| *ledger)).change(self.bytes, bytes);
            self.bytes = bytes;
        }
    }

    pub fn add(&mut self, more: usize) {
        self.set(self.bytes + more);
    }

    /// Returns false, and changes nothing, if the charge would grow and the budget has no room.
    pub fn try_set(&mut self, bytes: usize, need: Need) -> bool {
        let has_room = bytes <= self.bytes || need.has_room(bytes - self.bytes);
        if has_room {
            self.set(bytes);
        }
        has_room
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_covers_its_charges_closely_wherever_they_are_dropped() {
        let ledger = LEDGER.with(|ledger| *ledger);
        let mut chance = fastrand::Rng::with_seed(1);
        let mut charges: Vec<_> = (0..8).map(|_| Charge::default()).collect();
        for _ in 0..1000 {
            charges[chance.usize(..8)].set(chance.usize(..2 * STEP));
            let held: usize = charges.iter().map(Charge::bytes).sum();
            assert!((held..=held + 2 * STEP).contains(&ledger.reservation.lock().bytes()));
        }
        std::thread::spawn(move || drop(charges)).join().unwrap();
        assert_eq!(ledger.held.load(Relaxed), 0);
    }
}
