//! Tags link an entry to the writes that invalidate it. Paths, path prefixes and credentials are tags too.

use std::borrow::Cow;

use crate::base::digest::{Digest, Key};
use crate::patterns::fold::{fold, respelled_number};

/// Paths that share this many segments count as one, which bounds the number of tags for a URL.
const MAX_DEPTH: usize = 32;
const MAX_FAMILIES: usize = 5;
const CREDENTIAL_BIT: u64 = 1 << 63;

/// 63 bits of a digest, and a bit that marks a credential. Two tags that collide only invalidate each other's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// A typical entry's tags are stored inline, so that checking them follows no pointer.
pub type Tags = smallvec::SmallVec<[Tag; 5]>;

impl Tag {
    /// Every entry carries this one without listing it.
    pub const ALL: Tag = Tag(0);
    /// Carried by the entries that every write ends, whatever its path.
    pub const ANY_WRITE: Tag = Tag(0x0da7_aba5_e000_0303);
    /// Carried by the entries that any change in the database ends.
    pub const ANY_CHANGE: Tag = Tag(0x0da7_aba5_e000_0101);
    /// Carried by the entries that depend on some tables in the database.
    pub const DATABASE: Tag = Tag(0x0da7_aba5_e000_0202);

    pub fn of(digest: Key) -> Tag {
        Tag(digest.short() & !CREDENTIAL_BIT)
    }

    pub fn named(name: &str) -> Tag {
        Tag::of_folded(&fold(name))
    }

    pub fn of_folded(name: &str) -> Tag {
        Tag::of(Digest::default().part("tag").part(name).finish())
    }

    /// Carried by the entries that have a tag which begins with one of `families`.
    pub fn family(prefix: &str) -> Tag {
        Tag::of(Digest::default().part("family").part(prefix).finish())
    }

    /// Any other tag invalidates an entry by itself. Credential tags do so only all together, since callers may share
    /// one.
    pub fn credential(digest: Key) -> Tag {
        Tag(digest.short() | CREDENTIAL_BIT)
    }

    pub fn is_credential(self) -> bool {
        self.0 & CREDENTIAL_BIT != 0
    }
}

/// The prefixes by which a folded tag can be invalidated when its end is unknown, the shortest first: the empty one,
/// its first word, and the text up to each colon or underscore. They stop at a word that begins with a digit, which is
/// likely an id. For `v1:order:7`: ``, `v1:` and `v1:order:`.
pub fn families(name: &str) -> impl Iterator<Item = &str> {
    let words = name.split_inclusive(|c: char| !c.is_alphanumeric());
    let ends = words.take_while(|word| !word.starts_with(char::is_numeric)).scan(0, |end, word| {
        *end += word.len();
        Some(*end)
    });
    let beginnings = ends.map(|end| &name[..end]).filter(|beginning| !beginning.ends_with(char::is_alphanumeric));
    let chosen = beginnings.enumerate().filter(|(count, beginning)| *count == 0 || beginning.ends_with([':', '_']));
    std::iter::once("").chain(chosen.map(|(_, beginning)| beginning)).take(MAX_FAMILIES)
}

/// A node in the tree of folded paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathNode(Key);

impl PathNode {
    const ROOT: PathNode = PathNode(Key([1; 16]));

    /// The root, each ancestor, and last the path itself.
    pub fn lineage(segments: &[String]) -> impl Iterator<Item = PathNode> {
        let below = steps(segments).take(MAX_DEPTH).scan(PathNode::ROOT, |place, step| {
            *place = PathNode(Digest::default().part(place.0.0).part(step.as_bytes()).finish());
            Some(*place)
        });
        std::iter::once(PathNode::ROOT).chain(below)
    }

    pub fn of(segments: &[String]) -> PathNode {
        PathNode::lineage(segments).last().unwrap_or(PathNode::ROOT)
    }

    /// Carried by the entries at exactly this path.
    pub fn here(self) -> Tag {
        Tag::of(self.0)
    }

    /// Carried by the entries at this path and beneath it.
    pub fn subtree(self) -> Tag {
        if self == PathNode::ROOT { Tag::ALL } else { Tag(self.here().0 ^ 1) }
    }

    /// Carried by the nulls at this path and beneath it.
    pub fn nulls(self) -> Tag {
        Tag(self.here().0 ^ 2)
    }
}

/// The steps from the root to a folded path. `boats(2)` is row 2 of `boats`, and `7:cancel` an action on row 7.
pub fn steps(segments: &[String]) -> impl Iterator<Item = Cow<'_, str>> {
    let pieces = segments.iter().flat_map(|segment| segment.split(['(', ')', ':']));
    let values = pieces.filter(|piece| !piece.is_empty()).map(key_values);
    values.map(|value| respelled_number(&value).map_or(value, Cow::Owned))
}

/// OData spells one key as `'a'` or `id='a'`, and the parts of a compound key in any order.
fn key_values(piece: &str) -> Cow<'_, str> {
    if !piece.contains(['=', '\'']) {
        return Cow::Borrowed(piece);
    }
    let values = piece.split(',').map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
    let mut values: Vec<&str> = values.map(|value| value.trim_matches('\'')).collect();
    values.sort_unstable();
    Cow::Owned(values.join(","))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::patterns::fold::fold_path;
    use crate::seeded;

    fn place(path: &str) -> PathNode {
        PathNode::of(&fold_path(path))
    }

    #[test]
    fn keys_and_actions_lie_beneath_their_collection() {
        for spelling in ["/Boats(2)", "/boats(Id=2)", "/Boats('2')", "/Boats%282%29"] {
            assert_eq!(place(spelling), place("/boats/2"), "{spelling}");
        }
        assert_eq!(place("/Lines(a=1,b=2)"), place("/Lines(b=2,a=1)"));
        assert_eq!(place("/jobs/7:cancel"), place("/jobs/7/cancel"));
        assert_ne!(place("/Boats(2)"), place("/Boats(3)"));
    }

    #[test]
    fn families_end_at_words() {
        assert_eq!(families("app:order-line:7:notes:").collect::<Vec<_>>(), ["", "app:", "app:order-line:"]);
        assert_eq!(families("v1:order_line_7_a").collect::<Vec<_>>(), ["", "v1:", "v1:order_", "v1:order_line_"]);
        assert_eq!(families("shop-corner-bakery").collect::<Vec<_>>(), ["", "shop-"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_tag_is_in_the_family_of_any_template_that_can_make_it(prefix in "[aé1:_-]{0,9}", value in "[aé1:_-]{0,9}") {
            let (tag, family) = (format!("{prefix}{value}"), families(&prefix).last().unwrap());
            prop_assert!(families(&tag).any(|its| its == family));
        }
    }
}
