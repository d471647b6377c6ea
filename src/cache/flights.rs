//! Single-flight: one request, the leader, fetches a key, and the others wait for its result.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use dashmap::{DashMap, Entry};
use tokio::sync::SetOnce;

use super::record::Position;
use crate::base::digest::Key;

/// Flights outlive their clients, so the limit on connections does not bound their number.
const MAX_FLIGHTS: usize = 20_000;

pub struct Flights<T> {
    table: DashMap<Key, Arc<Flight<T>>, foldhash::fast::RandomState>,
    count: AtomicUsize,
}

pub struct Flight<T> {
    /// Where the invalidation log stood before its fetch began.
    pub position: Position,
    result: SetOnce<Option<T>>,
    /// The outdated flight that this one replaced.
    replaced: Weak<Flight<T>>,
}

pub enum Joined<T: 'static> {
    Leader(Leader<T>),
    Waiter(Arc<Flight<T>>),
    TableFull,
}

/// The right to fetch a key. Dropping it wakes every waiter without a result.
pub struct Leader<T: 'static> {
    flights: &'static Flights<T>,
    key: Key,
    flight: Arc<Flight<T>>,
}

impl<T> Default for Flights<T> {
    fn default() -> Flights<T> {
        Flights { table: DashMap::default(), count: AtomicUsize::new(0) }
    }
}

impl<T> Flights<T> {
    /// A flight that `is_outdated` is replaced by a new one. The new flight cannot itself be replaced until the old one
    /// has ended, or constant writes would cause a fetch for every write.
    pub fn join(&'static self, key: Key, position: Position, is_outdated: impl FnOnce(Position) -> bool) -> Joined<T> {
        let slot = self.table.entry(key);
        let replaced = match &slot {
            Entry::Occupied(held) => {
                let flight = held.get();
                let is_second = flight.replaced.upgrade().is_some_and(|first| !first.result.initialized());
                if is_second || !is_outdated(flight.position) {
                    return Joined::Waiter(flight.clone());
                }
                Arc::downgrade(flight)
            }
            Entry::Vacant(_) => Weak::new(),
        };
        if self.count.load(Ordering::Relaxed) >= MAX_FLIGHTS {
            return Joined::TableFull;
        }
        self.count.fetch_add(1, Ordering::Relaxed);
        let flight = Arc::new(Flight { position, result: SetOnce::new(), replaced });
        slot.insert(flight.clone());
        Joined::Leader(Leader { flights: self, key, flight })
    }

    pub fn is_flying(&self, key: Key) -> bool {
        self.table.contains_key(&key)
    }
}

impl<T> Flight<T> {
    /// `None`: the fetch has nothing to share.
    pub async fn result(&self) -> Option<&T> {
        self.result.wait().await.as_ref()
    }
}

impl<T> Leader<T> {
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn finish(self, result: T) {
        self.end(Some(result));
    }

    /// Whether any request waits for the flight. The table and the leader hold references too.
    pub fn is_awaited(&self) -> bool {
        let is_listed = self.flights.table.get(&self.key).is_some_and(|held| Arc::ptr_eq(&held, &self.flight));
        Arc::strong_count(&self.flight) > 1 + usize::from(is_listed)
    }

    fn end(&self, result: Option<T>) {
        if !self.flight.result.initialized() {
            // Leave the table first, or a waiter that wants another try would join this flight again.
            self.flights.table.remove_if(&self.key, |_, held| Arc::ptr_eq(held, &self.flight));
            self.flights.count.fetch_sub(1, Ordering::Relaxed);
            _ = self.flight.result.set(result);
        }
    }
}

impl<T> Drop for Leader<T> {
    fn drop(&mut self) {
        self.end(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_outdated_flight_is_replaced_once() {
        let flights: &Flights<u8> = Box::leak(Box::default());
        let join = |position| flights.join(Key::of("a"), Position(position), |began| began < Position(position));
        let (Joined::Leader(first), Joined::Waiter(on_first)) = (join(0), join(0)) else { panic!("one leads") };
        let (Joined::Leader(second), Joined::Waiter(on_second)) = (join(1), join(2)) else { panic!("one replaces it") };
        first.finish(1);
        assert!(flights.is_flying(Key::of("a")));
        drop(second);
        assert_eq!((on_first.result().await, on_second.result().await), (Some(&1), None));
        assert!(!flights.is_flying(Key::of("a")));
    }
}
