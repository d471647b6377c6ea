//! Slots that are reserved for small requests, however full the memory budget is.
//!
//! Each class of request may take only some of the slots, so a flood of one class cannot lock out the others.

use std::hash::{DefaultHasher, Hash as _, Hasher as _};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SLOTS: usize = 96;
const SLOTS_PER_CLASS: usize = 16;
const CLASSES: usize = 1024;

static TAKEN: AtomicUsize = AtomicUsize::new(0);
static TAKEN_BY_CLASS: [AtomicUsize; CLASSES] = [const { AtomicUsize::new(0) }; CLASSES];

/// Requests with one method and one path, apart from segments with a digit, which are likely to be ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestClass(usize);

impl RequestClass {
    pub fn of(method: &[u8], path: &[u8]) -> RequestClass {
        let mut hasher = DefaultHasher::new();
        method.hash(&mut hasher);
        for segment in path.split(|byte| *byte == b'/').filter(|segment| !segment.iter().any(u8::is_ascii_digit)) {
            segment.hash(&mut hasher);
        }
        RequestClass(hasher.finish() as usize % CLASSES)
    }

    /// Classifies an HTTP/1 request from its first bytes.
    pub fn of_raw(request: &[u8]) -> RequestClass {
        let mut words = request.split(|byte| b" ?\r\n".contains(byte));
        RequestClass::of(words.next().unwrap_or_default(), words.next().unwrap_or_default())
    }

    pub fn has_free_slot(self) -> bool {
        TAKEN.load(Relaxed) < SLOTS && TAKEN_BY_CLASS[self.0].load(Relaxed) < SLOTS_PER_CLASS
    }

    /// Threads that race may each take one too many.
    pub fn take_slot(self) -> Option<ReservedSlot> {
        if !self.has_free_slot() {
            return None;
        }
        TAKEN.fetch_add(1, Relaxed);
        TAKEN_BY_CLASS[self.0].fetch_add(1, Relaxed);
        Some(ReservedSlot(self))
    }
}

pub struct ReservedSlot(RequestClass);

impl Drop for ReservedSlot {
    fn drop(&mut self) {
        let ReservedSlot(RequestClass(class)) = *self;
        TAKEN.fetch_sub(1, Relaxed);
        TAKEN_BY_CLASS[class].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_leaves_places_for_others() {
        let report = |id| RequestClass::of_raw(format!("GET /reports/{id}?page=a HTTP/1.1\r\n").as_bytes());
        let flood: Vec<_> = (0..SLOTS).filter_map(|id| report(id).take_slot()).collect();
        assert_eq!(flood.len(), SLOTS_PER_CLASS);
        assert!(
            !RequestClass::of(b"GET", b"/reports/7").has_free_slot()
                && RequestClass::of(b"GET", b"/shops/7").has_free_slot()
        );
        drop(flood);
        assert!(report(0).has_free_slot());
    }
}
