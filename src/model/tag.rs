//! What ties an entry to the writes that end it. Paths, prefixes and credentials are tags too.

use super::digest::{Digest, Key};
use super::fold::fold;

/// Paths that agree this far count as one, which bounds the tags of any URL.
const MAX_DEPTH: usize = 32;

/// 64 bits of a digest. Two tags that collide only invalidate each other's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// A usual entry's tags lie within it, so that judging it waits for no more memory.
pub type Tags = smallvec::SmallVec<[Tag; 5]>;

impl Tag {
    /// Every entry carries this one without listing it.
    pub const ALL: Tag = Tag(0);

    pub fn named(name: &str) -> Tag {
        Tag(Digest::default().part("tag").part(fold(name)).finish().short())
    }

    pub fn credential(name: &[u8], value: &[u8]) -> Tag {
        Tag(Digest::default().part("credential").part(name).part(value).finish().short())
    }
}

/// A node in the tree of folded paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(Key);

impl Place {
    const ROOT: Place = Place(Key([1; 16]));

    /// The root, each ancestor, and last the path itself.
    pub fn lineage(segments: &[String]) -> impl Iterator<Item = Place> {
        let below = segments.iter().take(MAX_DEPTH).scan(Place::ROOT, |place, segment| {
            *place = Place(Digest::default().part(place.0.0).part(segment).finish());
            Some(*place)
        });
        std::iter::once(Place::ROOT).chain(below)
    }

    pub fn of(segments: &[String]) -> Place {
        Place::lineage(segments).last().unwrap_or(Place::ROOT)
    }

    /// Carried by the entries at exactly this path.
    pub fn here(self) -> Tag {
        Tag(self.0.short())
    }

    /// Carried by the entries at this path and beneath it.
    pub fn subtree(self) -> Tag {
        if self == Place::ROOT { Tag::ALL } else { Tag(self.0.short() ^ 1) }
    }

    /// Carried by the nulls at this path and beneath it.
    pub fn nulls(self) -> Tag {
        Tag(self.0.short() ^ 2)
    }
}
