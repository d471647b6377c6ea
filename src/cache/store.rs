//! The memory store: bounded in bytes, and resistant to scans.
//!
//! A base key holds either its only entry, or a Vary index that says how its variants are told apart.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle, EntryAction};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};

use super::entry::{Entry, EntryContent, Selector};
use crate::base::charge::{self, StoredBytes};
use crate::base::digest::Key;
use crate::base::memory::{BUDGET, Reservation, SMALL};
use crate::base::time::Moment;

/// One part in this many of the memory is for nulls only, so that a flood of them cannot evict the working set.
const NULL_SHARE: usize = 10;
/// The most variants that `Vary` may make of one key. The oldest is evicted.
pub const MAX_VARIANTS: usize = 128;
/// The bytes that the table and the allocator spend on each item.
const OVERHEAD: usize = 192;
const TYPICAL_WEIGHT: usize = 2048;

pub struct Store {
    rows: Partition,
    nulls: Partition,
    limit: usize,
}

#[derive(serde::Serialize)]
pub struct StoreUsage {
    pub bytes: u64,
    pub limit: usize,
    /// Includes the Vary indexes.
    pub entries: usize,
}

type Partition = Cache<Key, WeightedItem, ItemWeighter>;

struct WeightedItem {
    item: Item,
    /// Kept here because an entry grows when it is compressed, and the cache must see each change.
    weight: usize,
    stay: StoredBytes,
}

impl WeightedItem {
    fn of(entry: &Arc<Entry>) -> WeightedItem {
        let item = Item::Entry(entry.clone(), entry.content.clone());
        WeightedItem { item, weight: entry.weight() + OVERHEAD, stay: StoredBytes::of(entry.charged()) }
    }
}

/// A clone is not in the store, so its bytes do not count as stored.
impl Clone for WeightedItem {
    fn clone(&self) -> WeightedItem {
        WeightedItem { item: self.item.clone(), weight: self.weight, stay: StoredBytes::default() }
    }
}

enum Item {
    /// The item also points to the entry's content, so that a hit can load both from RAM at once.
    Entry(Arc<Entry>, EntryContent),
    VaryIndex(Arc<VaryIndex>),
}

/// `quick_cache` returns clones, so a hit first touches its entry here. The preloads come first, because an atomic
/// reference count stalls later loads.
impl Clone for Item {
    fn clone(&self) -> Item {
        match self {
            Item::Entry(entry, content) => {
                entry.preload();
                content.preload();
                Item::Entry(entry.clone(), content.clone())
            }
            Item::VaryIndex(vary_index) => Item::VaryIndex(vary_index.clone()),
        }
    }
}

struct VaryIndex {
    selector: Selector,
    variants: Mutex<Variants>,
}

struct Variants {
    counted: VecDeque<Key>,
    keep_until: Moment,
}

#[derive(Clone)]
struct ItemWeighter;

impl Weighter<Key, WeightedItem> for ItemWeighter {
    fn weight(&self, _: &Key, stored: &WeightedItem) -> u64 {
        stored.weight as u64
    }
}

impl Item {
    fn selector(&self) -> &Selector {
        match self {
            Item::Entry(entry, _) => &entry.selector,
            Item::VaryIndex(vary_index) => &vary_index.selector,
        }
    }

    fn into_entry(self) -> Option<Arc<Entry>> {
        match self {
            Item::Entry(entry, _) => Some(entry),
            Item::VaryIndex(_) => None,
        }
    }

    fn is(&self, entry: &Arc<Entry>) -> bool {
        matches!(self, Item::Entry(held, _) if Arc::ptr_eq(held, entry))
    }
}

pub struct StoreLookup {
    /// The narrowest key known for the request.
    pub key: Key,
    pub entry: Option<Arc<Entry>>,
    /// Something has been stored under the base key.
    pub is_known: bool,
}

impl Store {
    pub fn new(memory: usize, max_body: usize) -> Store {
        let nulls = memory / NULL_SHARE;
        Store { rows: partition(memory - nulls, max_body), nulls: partition(nulls, max_body), limit: memory }
    }

    /// `narrow` gives the request's key under a selector.
    pub fn get(&self, base: Key, narrow: impl FnOnce(&Selector) -> Key) -> StoreLookup {
        find(base, narrow, |key| self.item(key))
    }

    /// As `get`, but what it finds does not count as used.
    pub fn peek(&self, base: Key, narrow: impl FnOnce(&Selector) -> Key) -> StoreLookup {
        find(base, narrow, |key| self.rows.peek(&key).or_else(|| self.nulls.peek(&key)).map(|stored| stored.item))
    }

    pub fn usage(&self) -> StoreUsage {
        let Store { rows, nulls, limit } = self;
        StoreUsage { bytes: rows.weight() + nulls.weight(), limit: *limit, entries: rows.len() + nulls.len() }
    }

    /// Whether a new entry with a body of this length may be made.
    ///
    /// An evicted entry lives on while clients read it. Such entries may fill the store's free space, and then a part
    /// of the budget. Large new entries are refused first.
    pub fn has_room(&self, length: usize) -> bool {
        self.overflow() <= if length <= SMALL { BUDGET.limit() / 2 } else { BUDGET.limit() / 8 }
    }

    /// Reserves memory for copying a body into an entry. Hold it until the entry is inserted.
    pub fn reserve(&self, length: usize) -> Option<Reservation> {
        if !self.has_room(length) {
            return None;
        }
        // A worker makes one copy at a time, so small copies need not be counted.
        if length <= SMALL { Some(BUDGET.empty()) } else { BUDGET.try_reserve(length) }
    }

    /// Charges the budget with the bytes that all entries, evicted or not, hold beyond the store's limit.
    pub fn overflow(&self) -> usize {
        charge::overflow(|| self.limit.saturating_sub(self.usage().bytes as usize))
    }

    /// False if the entry is too large for the memory. A `personal` variant does not count towards `MAX_VARIANTS`.
    pub fn insert(&self, base: Key, entry: &Arc<Entry>, personal: bool) -> bool {
        let stored = WeightedItem::of(entry);
        // The cache would drop an item near one shard's budget without saying so.
        if stored.weight as u64 > self.partitions(entry.is_null).0.shard_capacity() / 4 * 3 {
            return false;
        }
        self.put(entry.key, stored, entry.is_null);
        self.overflow();
        if entry.key != base {
            self.index_variant(base, entry, personal);
        }
        true
    }

    /// Removes the entry, unless a newer one has taken its place.
    pub fn remove(&self, entry: &Arc<Entry>) {
        self.partitions(entry.is_null).0.remove_if(&entry.key, |stored| stored.item.is(entry));
    }

    /// Drops the entries that `is_dead` selects, and the Vary indexes whose variants have all expired. No lock is held
    /// long.
    pub fn sweep(&self, now: Moment, is_dead: impl Fn(&Entry) -> bool) {
        let is_spent = |stored: &WeightedItem| match &stored.item {
            Item::Entry(entry, _) => is_dead(entry),
            Item::VaryIndex(vary_index) => vary_index.variants.lock().keep_until <= now,
        };
        for partition in [&self.rows, &self.nulls] {
            for (key, _) in partition.iter().filter(|(_, stored)| is_spent(stored)) {
                partition.remove_if(&key, is_spent);
            }
        }
    }

    pub(super) fn reweigh(&self, entry: &Arc<Entry>) {
        self.partitions(entry.is_null).0.entry(&entry.key, Some(Duration::ZERO), |_, stored| {
            if stored.item.is(entry) {
                (stored.weight, stored.stay) = (entry.weight() + OVERHEAD, StoredBytes::of(entry.charged()));
            }
            EntryAction::Retain(())
        });
    }

    /// Adds a variant to the Vary index under its base key.
    fn index_variant(&self, base: Key, entry: &Entry, personal: bool) {
        let keep_until = entry.lifetime.keep_until;
        // An index among the nulls would be evicted in a flood, so a variant that is no null needs one among the rows.
        let held = if entry.is_null { self.item(base) } else { self.rows.get(&base).map(|stored| stored.item) };
        let vary_index = match held.filter(|item| *item.selector() == entry.selector) {
            Some(Item::Entry(..)) => return,
            Some(Item::VaryIndex(vary_index)) => vary_index,
            None => {
                let variants = Mutex::new(Variants { counted: VecDeque::new(), keep_until });
                let vary_index = Arc::new(VaryIndex { selector: entry.selector.clone(), variants });
                let weight = size_of::<VaryIndex>() + entry.selector.weight() + OVERHEAD;
                let item = Item::VaryIndex(vary_index.clone());
                self.put(base, WeightedItem { item, weight, stay: StoredBytes::default() }, entry.is_null);
                vary_index
            }
        };
        let mut variants = vary_index.variants.lock();
        variants.keep_until = variants.keep_until.max(keep_until);
        if !personal && !variants.counted.contains(&entry.key) {
            variants.counted.push_back(entry.key);
        }
        let oldest = if variants.counted.len() > MAX_VARIANTS { variants.counted.pop_front() } else { None };
        drop(variants);
        if let Some(oldest) = oldest {
            self.rows.remove(&oldest);
            self.nulls.remove(&oldest);
        }
    }

    fn item(&self, key: Key) -> Option<Item> {
        self.rows.get(&key).or_else(|| self.nulls.get(&key)).map(|stored| stored.item)
    }

    fn put(&self, key: Key, stored: WeightedItem, null: bool) {
        let (own, other) = self.partitions(null);
        own.insert(key, stored);
        other.remove(&key);
    }

    fn partitions(&self, null: bool) -> (&Partition, &Partition) {
        if null { (&self.nulls, &self.rows) } else { (&self.rows, &self.nulls) }
    }
}

fn find(base: Key, narrow: impl FnOnce(&Selector) -> Key, item_at: impl Fn(Key) -> Option<Item>) -> StoreLookup {
    let Some(item) = item_at(base) else { return StoreLookup { key: base, entry: None, is_known: false } };
    let key = narrow(item.selector());
    let item = if key == base { Some(item) } else { item_at(key) };
    StoreLookup { key, entry: item.and_then(Item::into_entry), is_known: true }
}

fn partition(bytes: usize, max_body: usize) -> Partition {
    // As many shards as leave each with room for the largest body.
    let shards = 1 << (bytes / max_body.saturating_mul(2).max(1 << 20)).clamp(1, 64).ilog2();
    let options = OptionsBuilder::new()
        .shards(shards)
        .weight_capacity(bytes as u64)
        .estimated_items_capacity((bytes / TYPICAL_WEIGHT).max(64))
        .build()
        .expect("both capacities are given");
    Cache::with_options(options, ItemWeighter, DefaultHashBuilder::default(), DefaultLifecycle::default())
}
