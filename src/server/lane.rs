//! A few places for small requests that are kept free however full the budget is.
//!
//! Each kind of request may take only some of them, so a flood of one kind leaves places for the others.

use std::hash::{DefaultHasher, Hash as _, Hasher as _};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const PLACES: usize = 96;
const PLACES_PER_KIND: usize = 16;
const KINDS: usize = 1024;

static TAKEN: AtomicUsize = AtomicUsize::new(0);
static TAKEN_BY_KIND: [AtomicUsize; KINDS] = [const { AtomicUsize::new(0) }; KINDS];

/// Requests with one method and one path, apart from segments with a digit, which are likely to be ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(usize);

impl Kind {
    pub fn of(method: &[u8], path: &[u8]) -> Kind {
        let mut hasher = DefaultHasher::new();
        method.hash(&mut hasher);
        for segment in path.split(|byte| *byte == b'/').filter(|segment| !segment.iter().any(u8::is_ascii_digit)) {
            segment.hash(&mut hasher);
        }
        Kind(hasher.finish() as usize % KINDS)
    }

    /// From the start of an HTTP/1 request.
    pub fn of_raw(request: &[u8]) -> Kind {
        let mut words = request.split(|byte| b" ?\r\n".contains(byte));
        Kind::of(words.next().unwrap_or_default(), words.next().unwrap_or_default())
    }

    pub fn has_place(self) -> bool {
        TAKEN.load(Relaxed) < PLACES && TAKEN_BY_KIND[self.0].load(Relaxed) < PLACES_PER_KIND
    }

    /// Threads that race may each take one too many.
    pub fn take_place(self) -> Option<PathNode> {
        if !self.has_place() {
            return None;
        }
        TAKEN.fetch_add(1, Relaxed);
        TAKEN_BY_KIND[self.0].fetch_add(1, Relaxed);
        Some(PathNode(self))
    }
}

pub struct PathNode(Kind);

impl Drop for PathNode {
    fn drop(&mut self) {
        let PathNode(Kind(kind)) = *self;
        TAKEN.fetch_sub(1, Relaxed);
        TAKEN_BY_KIND[kind].fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_kind_leaves_places_for_others() {
        let report = |id| Kind::of_raw(format!("GET /reports/{id}?page=a HTTP/1.1\r\n").as_bytes());
        let flood: Vec<_> = (0..PLACES).filter_map(|id| report(id).take_place()).collect();
        assert_eq!(flood.len(), PLACES_PER_KIND);
        assert!(!Kind::of(b"GET", b"/reports/7").has_place() && Kind::of(b"GET", b"/shops/7").has_place());
        drop(flood);
        assert!(report(0).has_place());
    }
}
