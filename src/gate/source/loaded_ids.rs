//! The ids that one load has found so far, as 8-byte hashes, and a summary of each page.

use regex::Regex;
use unicode_normalization::UnicodeNormalization as _;

use crate::base::time::Moment;
use crate::gate::id::{Id, IdHash, Shape, Shapes};

const MAX_IDS: usize = 50_000_000;

#[derive(Default)]
pub struct LoadedIds {
    pattern: Option<Regex>,
    id_hashes: Vec<IdHash>,
    /// Values that the gate lets through, but that do not count as rows.
    allowed: Vec<IdHash>,
    shapes: Shapes,
    wants_total: bool,
    may_be_empty: bool,
    total: Option<u64>,
    /// The total fell from one page to the next.
    pub rows_moved: bool,
    /// When the source was last changed, if it is a file.
    pub written: Option<Moment>,
}

impl LoadedIds {
    pub fn new(pattern: Option<Regex>, wants_total: bool) -> LoadedIds {
        // Only a pattern that captures changes how an id is kept.
        let pattern = pattern.filter(|pattern| pattern.captures_len() > 1);
        LoadedIds { pattern, wants_total, ..LoadedIds::default() }
    }

    /// Allocates once, since the allocator would hold on to the buffers that a growing list leaves behind.
    pub fn reserve(&mut self, expected: usize) {
        self.id_hashes.reserve(expected + expected / 8);
    }

    pub fn add(&mut self, text: &str) -> Result<IdHash, String> {
        self.check_size()?;
        let id = Id::read(text, self.pattern.as_ref());
        self.shapes.add(id.shape);
        self.id_hashes.push(id.whole);
        self.allowed.extend(id.captured);
        if id.shape == Shape::Text
            && let Some(plain) = as_typed(text)
        {
            self.allow(&plain)?;
        }
        Ok(id.whole)
    }

    /// Adds a value that may not be an id. It counts neither towards the source's size nor towards the shapes of its
    /// ids.
    pub fn allow(&mut self, text: &str) -> Result<(), String> {
        self.check_size()?;
        self.allowed.extend(Id::read(text, self.pattern.as_ref()).id_hashes());
        Ok(())
    }

    /// For a source that can be trusted when it lists nothing. `shape` is then that of the ids to come.
    pub fn allow_none(&mut self, shape: Shape) {
        self.may_be_empty = true;
        if self.id_hashes.is_empty() {
            self.shapes.add(shape);
        }
    }

    /// Records the `total` that a page states.
    pub fn expect(&mut self, total: u64) {
        self.rows_moved |= self.total.is_some_and(|before| total < before);
        // The first total is kept, since some sources count only the rows that remain.
        self.total.get_or_insert(total);
    }

    pub fn has_total(&self) -> bool {
        self.total.is_some()
    }

    /// Checks that the load is complete, and returns the number of distinct ids in it.
    pub fn finish(&mut self) -> Result<usize, String> {
        self.id_hashes.sort_unstable();
        self.id_hashes.dedup();
        let found = self.id_hashes.len();
        match self.total {
            _ if found == 0 && !self.may_be_empty => Err("it lists no ids; if it is not empty, check `ids`".to_owned()),
            None if self.wants_total => Err("`total` finds no whole number in it".to_owned()),
            Some(total) if total.saturating_sub(found as u64) > 1 + total / 50 => {
                Err(format!("it lists {found} ids of a `total` of {total}; check `next` and `first_page`"))
            }
            _ => Ok(found),
        }
    }

    pub fn id_hashes(&self) -> impl Iterator<Item = IdHash> {
        self.id_hashes.iter().chain(&self.allowed).copied()
    }

    pub fn shapes(&self) -> Shapes {
        self.shapes
    }

    /// Valid only after `finish`, which sorts the hashes.
    pub fn contains(&self, id_hash: IdHash) -> bool {
        self.id_hashes.binary_search(&id_hash).is_ok()
    }

    fn check_size(&self) -> Result<(), String> {
        if self.id_hashes.len() + self.allowed.len() >= MAX_IDS {
            return Err(format!("it is too large, with over {MAX_IDS} ids"));
        }
        Ok(())
    }
}

/// What an id was, if an editor or a spreadsheet may have respelled it: by grouping its digits, curling its punctuation,
/// or parting its letters from their accents.
fn as_typed(id: &str) -> Option<String> {
    let groups = || id.split([',', '.', '\'', '’', ' ', '\u{a0}', '\u{202f}']);
    let is_number = groups().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
    if is_number && groups().skip(1).all(|group| group.len() == 3) {
        return Some(groups().collect());
    }
    if id.is_ascii() {
        return None;
    }
    let straight = |c| match c {
        '‘' | '’' => '\'',
        '“' | '”' => '"',
        '–' | '—' => '-',
        other => other,
    };
    Some(id.nfc().map(straight).collect()).filter(|plain| plain != id)
}

/// What paging needs to know of a page.
#[derive(Clone, Debug, Default)]
pub struct SourcePage {
    pub rows: u64,
    /// The page's first line, if it is text that could be either an id or a heading.
    pub first_word: Option<String>,
    pub last_id: String,
    /// A checksum of the page's ids that does not depend on their order.
    pub checksum: u64,
    pub next: Option<String>,
    /// The page seems to be one of several.
    pub unfinished: bool,
}

impl SourcePage {
    pub fn take(&mut self, id: &str, loaded_ids: &mut LoadedIds) -> Result<(), String> {
        self.checksum = self.checksum.wrapping_add(loaded_ids.add(id)?.0);
        self.rows += 1;
        id.clone_into(&mut self.last_id);
        Ok(())
    }
}
