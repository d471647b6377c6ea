//! The cap on concurrent fills: which requests may be at the upstream now, and which wait.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub const QUEUE_WAIT: Duration = Duration::from_secs(5);
/// The limit is for each group, so that one route cannot crowd another out of the queue.
const QUEUE_LENGTH: usize = 4096;
/// One slot in this many is kept from the busiest route for the others.
const RESERVE_SHARE: usize = 32;
/// Refreshes may hold one slot in this many.
const REFRESH_SHARE: usize = 4;
/// How long a queue remembers that a waiter gave up.
const GIVE_UP_MEMORY: Duration = Duration::from_secs(1);

pub struct Slots {
    max: usize,
    /// How many routes may want a slot. With only one, no slots are reserved.
    routes: AtomicUsize,
    state: Mutex<SlotState>,
}

#[derive(Default)]
struct SlotState {
    held: usize,
    refreshing: usize,
    /// A queue for each group that has waiters. None of these groups may take a slot at present.
    queues: Vec<SlotQueue>,
    arrivals: u64,
    shed: u64,
}

/// One route's two groups of requests.
pub struct RouteSlots {
    pub clients: Arc<SlotGroup>,
    pub refreshes: Arc<SlotGroup>,
    enrolled: AtomicBool,
}

/// Clients get slots before background refreshes do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Client,
    Refresh,
}

/// The requests of one route that have the same priority.
pub struct SlotGroup {
    /// Changed only under the lock of `Slots`.
    held: AtomicUsize,
    priority: Priority,
}

type QueuePosition = (Instant, u64);

struct SlotQueue {
    group: Arc<SlotGroup>,
    waiters: BTreeMap<QueuePosition, oneshot::Sender<()>>,
    /// When a waiter last gave up, and how long it had waited.
    quit: Option<(Instant, Duration)>,
}

/// Dropping this frees the slot, or leaves the queue if the slot has not been granted yet.
pub struct Slot {
    slots: &'static Slots,
    group: Arc<SlotGroup>,
    place: Option<QueuePosition>,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct SlotUsage {
    pub max: usize,
    pub in_flight: usize,
    pub refreshing: usize,
    pub queued: usize,
    pub shed: u64,
}

impl Default for RouteSlots {
    fn default() -> RouteSlots {
        let group = |priority| Arc::new(SlotGroup { held: AtomicUsize::new(0), priority });
        RouteSlots {
            clients: group(Priority::Client),
            refreshes: group(Priority::Refresh),
            enrolled: AtomicBool::new(false),
        }
    }
}

impl Slots {
    pub fn new(max: usize) -> Slots {
        Slots { max, routes: AtomicUsize::new(0), state: Mutex::default() }
    }

    /// From now on, the other routes leave room for this one.
    pub fn enrol(&self, groups: &RouteSlots) {
        if !groups.enrolled.load(Relaxed) && !groups.enrolled.swap(true, Relaxed) {
            self.routes.fetch_add(1, Relaxed);
        }
    }

    /// Removes a route that a reload has replaced. `enrolled` stays set, so its last requests do not enrol it again.
    pub fn withdraw(&self, groups: &RouteSlots) {
        if groups.enrolled.swap(true, Relaxed) {
            self.routes.fetch_sub(1, Relaxed);
        }
    }

    pub fn try_take(&'static self, group: &Arc<SlotGroup>) -> Option<Slot> {
        self.grant(&mut self.state.lock(), group).then(|| Slot { slots: self, group: group.clone(), place: None })
    }

    /// `None` if the queue is full, or the wait has timed out.
    pub async fn take(&'static self, group: &Arc<SlotGroup>) -> Option<Slot> {
        let (wake, woken) = oneshot::channel();
        let mut slot = self.enqueue(group, wake)?;
        if slot.place.is_some() && tokio::time::timeout(QUEUE_WAIT, woken).await.is_err() {
            self.state.lock().shed += u64::from(group.priority == Priority::Client);
            return None;
        }
        slot.place = None;
        Some(slot)
    }

    pub fn usage(&self) -> SlotUsage {
        let state = self.state.lock();
        let clients = state.queues.iter().filter(|queue| queue.group.priority == Priority::Client);
        let queued = clients.map(|queue| queue.waiters.len()).sum();
        SlotUsage { max: self.max, in_flight: state.held, refreshing: state.refreshing, queued, shed: state.shed }
    }

    fn enqueue(&'static self, group: &Arc<SlotGroup>, wake: oneshot::Sender<()>) -> Option<Slot> {
        let state = &mut *self.state.lock();
        if self.grant(state, group) {
            return Some(Slot { slots: self, group: group.clone(), place: None });
        }
        let index = state.queue_of(group).unwrap_or_else(|| {
            state.queues.push(SlotQueue { group: group.clone(), waiters: BTreeMap::new(), quit: None });
            state.queues.len() - 1
        });
        let waiters = &mut state.queues[index].waiters;
        if waiters.len() >= QUEUE_LENGTH {
            state.shed += u64::from(group.priority == Priority::Client);
            return None;
        }
        state.arrivals += 1;
        let place = (Instant::now(), state.arrivals);
        waiters.insert(place, wake);
        Some(Slot { slots: self, group: group.clone(), place: Some(place) })
    }

    fn fits(&self, state: &SlotState, group: &SlotGroup) -> bool {
        let is_contested = self.routes.load(Relaxed) > 1;
        let reserve = |size: usize| if is_contested { size.div_ceil(RESERVE_SHARE).min(size - 1) } else { 0 };
        // A group gets at most half of the remaining reserve, so that two slow routes still leave slots for a third.
        let has_room = |size, taken| size - taken > reserve(size).min(group.held.load(Relaxed));
        match group.priority {
            Priority::Refresh => {
                self.max - state.held > reserve(self.max)
                    && has_room(self.max.div_ceil(REFRESH_SHARE), state.refreshing)
            }
            Priority::Client => has_room(self.max, state.held),
        }
    }

    fn grant(&self, state: &mut SlotState, group: &SlotGroup) -> bool {
        let fits = self.fits(state, group);
        if fits {
            state.held += 1;
            state.refreshing += usize::from(group.priority == Priority::Refresh);
            group.held.store(group.held.load(Relaxed) + 1, Relaxed);
        }
        fits
    }

    fn release(&self, state: &mut SlotState, group: &SlotGroup) {
        state.held -= 1;
        state.refreshing -= usize::from(group.priority == Priority::Refresh);
        group.held.store(group.held.load(Relaxed) - 1, Relaxed);
        while let Some(index) = self.next_queue(state) {
            let group = state.queues[index].group.clone();
            self.grant(state, &group);
            let next = state.queues[index].next(Instant::now());
            if let Some(wake) = next.and_then(|place| state.leave(index, place)) {
                _ = wake.send(());
            }
        }
    }

    /// Clients before refreshes, then the route that holds the fewest, then the longest wait.
    fn next_queue(&self, state: &SlotState) -> Option<usize> {
        let fitting = state.queues.iter().enumerate().filter(|(_, queue)| self.fits(state, &queue.group));
        let rank = |SlotQueue { group, waiters, .. }: &SlotQueue| {
            (group.priority, group.held.load(Relaxed), waiters.keys().next().copied())
        };
        fitting.min_by_key(|(_, queue)| rank(queue)).map(|(index, _)| index)
    }
}

impl SlotState {
    fn queue_of(&self, group: &Arc<SlotGroup>) -> Option<usize> {
        self.queues.iter().position(|queue| Arc::ptr_eq(&queue.group, group))
    }

    fn leave(&mut self, index: usize, place: QueuePosition) -> Option<oneshot::Sender<()>> {
        let wake = self.queues[index].waiters.remove(&place);
        if self.queues[index].waiters.is_empty() {
            self.queues.swap_remove(index);
        }
        wake
    }
}

impl SlotQueue {
    /// Picks the oldest waiter that has used less than half of its expected wait, or else the newest. In a long queue
    /// the oldest would give up before their answers came. The expected wait is that of the last client to give up.
    fn next(&self, now: Instant) -> Option<QueuePosition> {
        let quit = self.quit.filter(|(when, _)| now - *when < GIVE_UP_MEMORY);
        let next = match now.checked_sub(quit.map_or(QUEUE_WAIT, |(_, patience)| patience) / 2) {
            Some(cutoff) => self.waiters.range((cutoff, 0)..).next().or(self.waiters.last_key_value()),
            None => self.waiters.first_key_value(),
        };
        next.map(|(place, _)| *place)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let state = &mut *self.slots.state.lock();
        if let Some(place) = self.place
            && let Some(index) = state.queue_of(&self.group)
            && state.queues[index].waiters.contains_key(&place)
        {
            state.queues[index].quit = Some((Instant::now(), place.0.elapsed()));
            state.leave(index, place);
        } else {
            self.slots.release(state, &self.group);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;
    use futures_util::future::BoxFuture;
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn shared_by<const ROUTES: usize>(max: usize) -> (&'static Slots, &'static [RouteSlots; ROUTES]) {
        let slots: &Slots = Box::leak(Box::new(Slots::new(max)));
        let routes: &[RouteSlots; ROUTES] = Box::leak(Box::new(std::array::from_fn(|_| RouteSlots::default())));
        routes.iter().for_each(|groups| slots.enrol(groups));
        (slots, routes)
    }

    fn all(slots: &'static Slots, group: &Arc<SlotGroup>) -> Vec<Slot> {
        std::iter::from_fn(|| slots.try_take(group)).collect()
    }

    fn queued(slots: &'static Slots, group: &'static Arc<SlotGroup>) -> BoxFuture<'static, Option<Slot>> {
        let mut waiter = tokio::task::unconstrained(slots.take(group)).boxed();
        assert!((&mut waiter).now_or_never().is_none());
        waiter
    }

    #[test]
    fn a_route_takes_every_slot_only_if_it_is_alone() {
        let (slots, [only]) = shared_by(50);
        assert_eq!(all(slots, &only.clients).len(), 50);
        assert_eq!(all(slots, &only.refreshes).len(), 13);
        let (slots, routes) = shared_by::<4>(256);
        let held = routes.each_ref().map(|route| all(slots, &route.clients));
        assert_eq!(held.each_ref().map(Vec::len), [248, 4, 2, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refresh_yields_to_a_client_that_came_later() {
        let (slots, [route]) = shared_by(1);
        let held = all(slots, &route.clients);
        let (mut refresh, client) = (queued(slots, &route.refreshes), queued(slots, &route.clients));
        drop(held);
        let held = client.await.unwrap();
        assert!((&mut refresh).now_or_never().is_none());
        drop(held);
        assert!(refresh.await.is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn the_queue_is_bounded_in_length_and_time() {
        let (slots, [route]) = shared_by(1);
        let (_held, began) = (all(slots, &route.clients), Instant::now());
        let mut waiters: Vec<_> = (0..QUEUE_LENGTH).map(|_| queued(slots, &route.clients)).collect();
        assert!(slots.take(&route.clients).await.is_none() && began.elapsed().is_zero());
        assert!(waiters.remove(0).await.is_none() && began.elapsed() >= QUEUE_WAIT);
        assert_eq!(slots.usage().shed, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn once_waiters_give_up_the_turn_goes_to_one_with_time_left() {
        let (slots, [route]) = shared_by(1);
        let held = all(slots, &route.clients);
        let (quitter, mut old) = (queued(slots, &route.clients), queued(slots, &route.clients));
        tokio::time::advance(Duration::from_secs(2)).await;
        let young = queued(slots, &route.clients);
        drop((quitter, held));
        assert!((&mut old).now_or_never().is_none());
        let held = young.await.unwrap();

        let (hasty, late) = (queued(slots, &route.clients), queued(slots, &route.clients));
        drop(hasty);
        tokio::time::advance(Duration::from_millis(10)).await;
        drop(held);
        assert!((&mut old).now_or_never().is_none());
        assert!(late.await.is_some());
        assert!(old.await.is_some());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_slot_is_lost_or_made_up(max in 1..6usize, steps in prop::collection::vec((0..8usize, 0..50usize), 0..80)) {
            let (slots, routes) = shared_by::<2>(max);
            let mut claims = Vec::new();
            for (step, which) in steps {
                let route = &routes[which % 2];
                match step {
                    0..4 => claims.extend(slots.enqueue(&route.clients, oneshot::channel().0)),
                    4 => claims.extend(slots.enqueue(&route.refreshes, oneshot::channel().0)),
                    _ if claims.is_empty() => {}
                    _ => drop(claims.remove(which % claims.len())),
                }
                let usage = slots.usage();
                prop_assert!(usage.in_flight <= max && (claims.is_empty() || usage.in_flight > 0));
            }
            drop(claims);
            prop_assert_eq!(slots.usage(), SlotUsage { max, in_flight: 0, refreshing: 0, queued: 0, shed: 0 });
        }
    }
}
