//! An id as the gate sees it: hashes of its normalised forms, and its shape.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use percent_encoding::percent_decode_str;
use regex::Regex;

use crate::base::digest::Key;
use crate::patterns::fold::fold;

/// 64 bits of a folded id's digest, the same on every instance. A collision only lets a request through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdHash(pub u64);

impl Hash for IdHash {
    /// Integers hash in the machine's byte order, which would tie a filter's bits to the machine.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write(&self.0.to_le_bytes());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Number = 1,
    Uuid = 2,
    Text = 4,
}

/// The shapes among a load's ids.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shapes(pub u8);

impl Shapes {
    pub fn add(&mut self, shape: Shape) {
        self.0 |= shape as u8;
    }

    /// Where ids are free text, any value could be one.
    pub fn include(self, shape: Shape) -> bool {
        self.0 & (shape as u8 | Shape::Text as u8) != 0
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Id {
    pub whole: IdHash,
    /// What the pattern's group captured. A source may list either `7-slug` or `7`, so both count.
    pub captured: Option<IdHash>,
    pub shape: Shape,
    /// Whether it matches the pattern, if there is one.
    pub fits: Option<bool>,
}

/// Neither a number nor a UUID.
pub fn is_text(id: &str) -> bool {
    Id::read(id, None).shape == Shape::Text
}

impl Id {
    pub fn read(text: &str, pattern: Option<&Regex>) -> Id {
        // A plain number needs no folding. Skipping that matters in a load of ten million ids.
        let plain = is_digits(text) && !text.starts_with('0');
        let folded = if plain { Cow::Borrowed(text) } else { Cow::Owned(canonical(text)) };
        let shape = match &*folded {
            _ if is_uuid(text) => Shape::Uuid,
            folded if is_digits(folded.strip_prefix('-').unwrap_or(folded)) => Shape::Number,
            _ => Shape::Text,
        };
        let mut id = Id { whole: hash_of(&folded), captured: None, shape, fits: None };
        if let Some(pattern) = pattern {
            let decoded = percent_decode_str(text).decode_utf8_lossy();
            let spelling = [&*decoded, text, &*folded].into_iter().find(|spelling| pattern.is_match(spelling));
            id.fits = Some(spelling.is_some());
            let groups = spelling.filter(|_| pattern.captures_len() > 1).and_then(|text| pattern.captures(text));
            let group = groups.and_then(|groups| groups.iter().skip(1).flatten().next());
            id.captured = group.map(|group| hash_of(&canonical(group.as_str()))).filter(|part| *part != id.whole);
        }
        id
    }

    pub fn id_hashes(&self) -> impl Iterator<Item = IdHash> {
        std::iter::once(self.whole).chain(self.captured)
    }
}

/// A path's empty segments never reach `{*rest}`, so they do not count in a listed id either.
fn canonical(text: &str) -> String {
    let folded = fold(text);
    if !folded.contains('/') {
        return folded;
    }
    folded.split('/').filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join("/")
}

fn hash_of(folded: &str) -> IdHash {
    IdHash(Key::of(folded).short())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Call this before folding, which drops a UUID's dashes and some of its zeros.
fn is_uuid(text: &str) -> bool {
    matches!(text.len(), 32 | 36)
        && text.bytes().filter(u8::is_ascii_hexdigit).count() == 32
        && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn shapes() {
        let shape = |text| Id::read(text, None).shape;
        assert_eq!(["7", "007", "%37", "7.json", "-1", "0"].map(shape), [Shape::Number; 6]);
        assert_eq!(["search", "7-slug", "7.5", "-", ""].map(shape), [Shape::Text; 5]);
        let uuids = ["00000000-0000-0000-0000-000000000001", "550E8400E29B41D4A716446655440000"];
        assert_eq!(uuids.map(shape), [Shape::Uuid; 2]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_print_is_that_of_the_folded_form(text in "[0-9]{1,40}|[0-9a-fA-F%.-]{0,40}|.{0,9}") {
            prop_assert_eq!(Id::read(&text, None).whole, hash_of(&canonical(&text)));
        }
    }
}
