//! Groups the paths that no route names by their shape, such as `/shops/{id}`.
//!
//! The shapes form a tree of fixed size that only grows, so finding one takes no lock and no allocation.

use std::collections::BTreeMap;
use std::hash::BuildHasher as _;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use foldhash::fast::FixedState;
use http::StatusCode;
use parking_lot::Mutex;

use super::counters::{Counts, ThreadCounts};
use super::evidence::Evidence;
use crate::routes::tree::segments;

const MAX_SHAPES: usize = 1024;
const MAX_DEPTH: usize = 12;
/// More names than this in one place are ids, however they look.
const MAX_NAMES: usize = 40;
/// At the first segment, that would take in most of an API, so it has more room and never becomes an id.
const MAX_FIRST_NAMES: usize = 256;
const MAX_NAME: usize = 32;
/// What stands for a segment that is no name.
const ID: &str = "{id}";
pub const OTHER_PATHS: &str = "(other paths)";

static SHAPES: LazyLock<ShapeTree> = LazyLock::new(ShapeTree::new);

#[derive(Default)]
pub struct PathShape {
    /// `None` for the root, and for the shape of all other paths.
    parent: Option<&'static PathShape>,
    segment: Box<str>,
    /// How many names have followed it.
    names: AtomicUsize,
    id: OnceLock<&'static PathShape>,
    pub counts: ThreadCounts,
    pub evidence: Evidence,
}

/// The shapes that have one pattern. There are several if names were seen before their place turned out to hold ids.
pub struct ShapeGroup {
    pub pattern: String,
    pub counts: Counts<u64>,
    pub members: Vec<&'static PathShape>,
}

struct ShapeTree {
    root: &'static PathShape,
    other: &'static PathShape,
    /// A hash table of the shapes that end in a name, by parent and name. It is never more than half full.
    named: Box<[OnceLock<&'static PathShape>]>,
    /// Held while a shape is added.
    all: Mutex<Vec<&'static PathShape>>,
    size: AtomicUsize,
}

/// `None` if the shape is new, and there is room for it.
#[inline]
pub fn find(path: &str) -> Option<&'static PathShape> {
    SHAPES.find(path)
}

/// The shape of a request that has ended. Paths that do not exist take no room, or a scanner would fill the table.
pub fn of_answered(path: &str, status: Option<StatusCode>) -> &'static PathShape {
    let may_exist = status.is_some_and(|status| !matches!(status.as_u16(), 400 | 404));
    find(path).unwrap_or_else(|| if may_exist { SHAPES.learn(path) } else { SHAPES.other })
}

/// Every pattern that has had a request.
pub fn groups() -> Vec<ShapeGroup> {
    SHAPES.groups()
}

impl PathShape {
    pub fn pattern(&self) -> String {
        if self.parent.is_none() {
            return self.segment.to_string();
        }
        let mut lineage: Vec<&PathShape> = std::iter::successors(Some(self), |shape| shape.parent).collect();
        lineage.reverse();
        let (mut pattern, mut ids) = (String::new(), 0);
        for pair in lineage.windows(2) {
            let (parent, shape) = (pair[0], pair[1]);
            if &*shape.segment == ID || parent.takes_any_name() {
                ids += 1;
                pattern += &if ids == 1 { format!("/{ID}") } else { format!("/{{id{ids}}}") };
            } else {
                pattern.extend(["/", &shape.segment]);
            }
        }
        pattern
    }

    fn takes_any_name(&self) -> bool {
        self.parent.is_some() && self.names.load(Relaxed) > MAX_NAMES
    }
}

/// Whether a route with this pattern would hold one endpoint. `/{id}` would take in most of an API.
pub fn names_an_endpoint(pattern: &str) -> bool {
    pattern.starts_with('/') && !pattern.starts_with("/{")
}

impl ShapeTree {
    fn new() -> ShapeTree {
        let top = |label: &str| &*Box::leak(Box::new(PathShape { segment: label.into(), ..PathShape::default() }));
        let (root, other) = (top("/"), top(OTHER_PATHS));
        let named = (0..2 * MAX_SHAPES).map(|_| OnceLock::new()).collect();
        ShapeTree { root, other, named, all: Mutex::new(vec![root, other]), size: AtomicUsize::new(0) }
    }

    fn find(&self, path: &str) -> Option<&'static PathShape> {
        let mut shape = self.root;
        for (depth, segment) in segments(path).enumerate() {
            if depth == MAX_DEPTH {
                return Some(self.other);
            }
            shape = match self.child(shape, segment) {
                Some(child) => child,
                None if self.has_room_beneath(shape) => return None,
                None => return Some(self.other),
            };
        }
        Some(shape)
    }

    #[cold]
    fn learn(&self, path: &str) -> &'static PathShape {
        if segments(path).nth(MAX_DEPTH).is_some() {
            return self.other;
        }
        let (mut all, mut shape) = (self.all.lock(), self.root);
        for segment in segments(path) {
            shape = match self.child(shape, segment) {
                Some(child) => child,
                None if self.has_room_beneath(shape) => self.add(shape, segment, &mut all),
                None => return self.other,
            };
        }
        shape
    }

    fn child(&self, parent: &PathShape, segment: &str) -> Option<&'static PathShape> {
        if starts_as_a_name(segment) && !parent.takes_any_name() {
            let known = self.place(parent, segment).get();
            if known.is_some() || is_name(segment) {
                return known.copied();
            }
        }
        parent.id.get().copied()
    }

    fn add(&self, parent: &'static PathShape, segment: &str, all: &mut Vec<&'static PathShape>) -> &'static PathShape {
        if is_name(segment) {
            parent.names.fetch_add(1, Relaxed);
        }
        let (place, segment) = match is_name(segment) && !parent.takes_any_name() {
            true => (self.place(parent, segment), segment),
            false => (&parent.id, ID),
        };
        place.get_or_init(|| {
            let shape = Box::leak(Box::new(PathShape {
                parent: Some(parent),
                segment: segment.into(),
                ..PathShape::default()
            }));
            all.push(shape);
            self.size.fetch_add(1, Relaxed);
            shape
        })
    }

    /// Where this name is, or would go.
    fn place(&self, parent: &PathShape, name: &str) -> &OnceLock<&'static PathShape> {
        let mut index = FixedState::default().hash_one((std::ptr::from_ref(parent).addr(), name)) as usize;
        loop {
            let place = &self.named[index % (2 * MAX_SHAPES)];
            let is_it =
                |shape: &&PathShape| shape.parent.is_some_and(|it| std::ptr::eq(it, parent)) && *shape.segment == *name;
            if place.get().is_none_or(is_it) {
                return place;
            }
            index = index.wrapping_add(1);
        }
    }

    fn has_room_beneath(&self, parent: &PathShape) -> bool {
        self.size.load(Relaxed) < MAX_SHAPES && parent.names.load(Relaxed) < MAX_FIRST_NAMES
    }

    fn groups(&self) -> Vec<ShapeGroup> {
        let all = self.all.lock().clone();
        let mut members = BTreeMap::<String, Vec<&PathShape>>::new();
        for shape in all.into_iter().filter(|shape| shape.counts.is_used()) {
            members.entry(shape.pattern()).or_default().push(shape);
        }
        let group = |(pattern, members): (String, Vec<&'static PathShape>)| {
            let mut counts = Counts::default();
            members.iter().for_each(|shape| counts.merge(&shape.counts.sum(), |count| *count));
            ShapeGroup { pattern, counts, members }
        };
        members.into_iter().map(group).collect()
    }
}

fn starts_as_a_name(segment: &str) -> bool {
    segment.len() <= MAX_NAME
        && segment.bytes().next().is_some_and(|first| first.is_ascii_alphabetic() || first == b'_')
}

/// A word such as `shops`, `v2` or `order-items`. Anything else is taken for an id, so that no token, address or
/// character with a meaning in TOML or in a pattern gets into a report.
fn is_name(segment: &str) -> bool {
    let count = |test: fn(&u8) -> bool| segment.bytes().filter(test).count();
    let (digits, capitals) = (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase));
    starts_as_a_name(segment)
        && (digits == 0 || (digits <= 2 && segment.len() <= 8 && !segment.contains(['-', '_'])))
        && (capitals <= 4 || segment.len() <= 8)
        && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{config, seeded};

    /// Each pattern, with its number of requests.
    fn learned(paths: impl IntoIterator<Item = String>) -> Vec<(String, u64)> {
        let shapes = ShapeTree::new();
        for path in paths {
            shapes.find(&path).unwrap_or_else(|| shapes.learn(&path)).counts.mine().requests[0].add(1);
        }
        assert!(shapes.all.lock().len() <= MAX_SHAPES + 2);
        shapes.groups().into_iter().map(|group| (group.pattern, group.counts.total())).collect()
    }

    #[test]
    fn ids_are_generalised() {
        let cases = [
            ("/", "/"),
            ("/api/v2/shops/7/", "/api/v2/shops/{id}"),
            ("/shops/7.json/order-items/f47ac10b-58cc-4372-a567-0e02b2c3d479", "/shops/{id}/order-items/{id2}"),
            ("/oauth2/users/ann%40example.com", "/oauth2/users/{id}"),
            ("/reset/aZbYcXdWeVfU", "/reset/{id}"),
            ("/cart;jsessionid=abc", "/{id}"),
            ("/items/sku-7", "/items/{id}"),
            (&"/a".repeat(MAX_DEPTH + 1), OTHER_PATHS),
        ];
        for (path, pattern) in cases {
            assert_eq!(learned([path.to_owned()]), [(pattern.to_owned(), 1)]);
        }
    }

    #[test]
    fn many_names_in_one_place_become_one_id_and_keep_their_counts() {
        let slug =
            |number: usize| format!("/posts/{}{}/likes", (b'a' + number as u8 % 26) as char, "x".repeat(number / 26));
        assert_eq!(learned((0..200).map(slug)), [("/posts/{id}/likes".to_owned(), 200)]);
    }

    #[test]
    fn a_million_paths_fit_the_table_and_all_are_counted() {
        let mut random = fastrand::Rng::with_seed(1);
        let paths =
            (0..1_000_000).map(|_| (0..3).flat_map(|_| ['/', random.lowercase(), random.lowercase()]).collect());
        assert_eq!(learned(paths).iter().map(|(_, requests)| requests).sum::<u64>(), 1_000_000);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_paths_give_valid_routes(paths in prop::collection::vec(r#"/[aA](/[aA1{}*:"\\.%<#é\n]{0,3}){0,3}"#, 1..30)) {
            let routes = learned(paths).into_iter().map(|(path, _)| format!("[[route]]\npath = \"{path}\"\nttl = '1s'\n"));
            let file = format!("upstream.url = 'http://app'\n{}", routes.collect::<String>());
            prop_assert_eq!(config::parse(&file).err().map(|error| error.to_string()), None);
        }
    }
}
