//! Accounts for cached bodies until the last client has finished with them, which may be long after their eviction.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::memory::{BUDGET, Reservation};

/// Smaller bodies are covered by the charge of the connection or stream that sends them, so their hits count nothing.
const LEAST_CHARGED: usize = 16 << 10;

/// The bytes of all charged bodies, and of those among them that are in the store.
static ALIVE: AtomicUsize = AtomicUsize::new(0);
static STORED: AtomicUsize = AtomicUsize::new(0);
/// The bytes by which evicted bodies exceed the store's free space.
static OVERFLOW: Mutex<Reservation> = Mutex::new(BUDGET.empty());

/// Counts a body until its last clone is dropped.
#[derive(Clone, Debug)]
pub struct BodyCharge {
    _alive: Option<Arc<Alive>>,
}

/// A body with its charge, to be the owner of a `Bytes`.
pub struct ChargedBody<T>(pub T, pub BodyCharge);

/// Counts charged bytes as in the store until it is dropped.
#[derive(Default)]
pub struct StoredBytes(usize);

#[derive(Debug)]
struct Alive(usize);

/// Brings the budget up to date, and returns how many bytes of it are held by bodies outside the store.
pub fn overflow(free_in_store: impl FnOnce() -> usize) -> usize {
    let outside = || ALIVE.load(Relaxed).saturating_sub(STORED.load(Relaxed));
    if outside() == 0 {
        return 0;
    }
    let free = free_in_store();
    let mut overflow = OVERFLOW.lock();
    overflow.resize(outside().saturating_sub(free));
    overflow.bytes()
}

impl BodyCharge {
    pub fn of(length: usize) -> BodyCharge {
        let size = BodyCharge::size_for(length);
        let alive = (size > 0).then(|| {
            ALIVE.fetch_add(size, Relaxed);
            Arc::new(Alive(size))
        });
        BodyCharge { _alive: alive }
    }

    pub fn size_for(length: usize) -> usize {
        if length < LEAST_CHARGED { 0 } else { length }
    }
}

impl Drop for Alive {
    fn drop(&mut self) {
        ALIVE.fetch_sub(self.0, Relaxed);
        repay(self.0);
    }
}

impl StoredBytes {
    pub fn of(charged: usize) -> StoredBytes {
        if charged > 0 {
            STORED.fetch_add(charged, Relaxed);
            repay(charged);
        }
        StoredBytes(charged)
    }
}

impl Drop for StoredBytes {
    fn drop(&mut self) {
        if self.0 > 0 {
            STORED.fetch_sub(self.0, Relaxed);
        }
    }
}

/// Releases bytes that were freed or have entered the store.
fn repay(bytes: usize) {
    let mut overflow = OVERFLOW.lock();
    let rest = overflow.bytes().saturating_sub(bytes);
    overflow.resize(rest);
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for ChargedBody<T> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}
