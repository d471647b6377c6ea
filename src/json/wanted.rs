//! Which parts of a body can matter to a query.
//!
//! serde_json_path does not expose its syntax tree, so this scans the text of a query that it has accepted. When in
//! doubt, the scan keeps more of the body.

use std::sync::Arc;

use smallvec::SmallVec;

const QUOTES: [char; 2] = ['\'', '"'];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Member(String),
    Element(usize),
    /// Every member or element.
    Each,
    /// Everything beneath, at any depth.
    All,
}

/// A path from the root. Each value on it is kept, and an array or object keeps only the children that the next step
/// names.
pub type Way = Vec<Step>;

/// The parts of a body to keep. By default, none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted(SmallVec<[Arc<[Way]>; 4]>);

impl Wanted {
    pub fn everything() -> Wanted {
        Wanted::along(vec![vec![Step::All]])
    }

    pub fn along(ways: Vec<Way>) -> Wanted {
        Wanted(SmallVec::from_elem(ways.into(), 1))
    }

    /// For a valid query from `$`. An array that it finds counts as its elements.
    pub(super) fn by_path(source: &str) -> Wanted {
        if unquoted(source).filter(|c| *c == '$').count() > 1 {
            return Wanted::everything();
        }
        let mut scanner = QueryScanner::new(source);
        scanner.take('$');
        let mut way = scanner.segments(Way::new());
        way.push(Step::Each);
        scanner.ways.push(way);
        Wanted::along(scanner.ways)
    }

    /// For a valid filter whose `@` is the body.
    pub(super) fn by_filter(source: &str) -> Wanted {
        let mut scanner = QueryScanner::new(source);
        scanner.expression(&Way::new());
        // A rule such as `@.a)][?(@.b` closes the bracket that it is put in.
        if scanner.rest.is_empty() { Wanted::along(scanner.ways) } else { Wanted::everything() }
    }

    pub(super) fn ways(&self) -> impl Iterator<Item = &[Step]> {
        self.0.iter().flat_map(|ways| ways.iter()).map(Vec::as_slice)
    }
}

impl<'a> FromIterator<&'a Wanted> for Wanted {
    fn from_iter<I: IntoIterator<Item = &'a Wanted>>(parts: I) -> Wanted {
        Wanted(parts.into_iter().flat_map(|part| part.0.iter().cloned()).collect())
    }
}

struct QueryScanner<'a> {
    rest: &'a str,
    /// What a filter needs beneath the values that it tests.
    beneath: Option<Step>,
    ways: Vec<Way>,
}

impl<'a> QueryScanner<'a> {
    fn new(source: &'a str) -> QueryScanner<'a> {
        let bare: String = unquoted(source).filter(|c| !c.is_ascii_whitespace()).collect();
        // A literal is never an array or object, so contents matter only where two queries are compared, or in a length.
        let beneath = if bare.contains("=@") || bare.contains("value(") {
            Some(Step::All)
        } else if bare.contains("length(") {
            Some(Step::Each)
        } else {
            None
        };
        QueryScanner { rest: source, beneath, ways: Vec::new() }
    }

    fn take(&mut self, expected: char) -> bool {
        let Some(rest) = self.rest.trim_ascii_start().strip_prefix(expected) else { return false };
        self.rest = rest;
        true
    }

    /// Reads the segments after a `$` or `@` that stands at `way`, and returns the way to what they find.
    fn segments(&mut self, mut way: Way) -> Way {
        loop {
            if self.take('.') {
                if self.take('.') {
                    way.push(Step::All);
                }
                way.extend(self.shorthand());
            } else if self.take('[') {
                let step = self.bracket(&way);
                way.push(step);
            } else {
                return way;
            }
        }
    }

    /// What follows a dot. `None` for the bracket in `..[0]`.
    fn shorthand(&mut self) -> Option<Step> {
        if self.take('*') {
            return Some(Step::Each);
        }
        let rest = self.rest.trim_ascii_start();
        self.rest = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || !c.is_ascii());
        let name = &rest[..rest.len() - self.rest.len()];
        (!name.is_empty()).then(|| Step::Member(name.to_owned()))
    }

    /// Reads the selectors after a `[`. Anything but one plain name or index may select each child.
    fn bracket(&mut self, way: &Way) -> Step {
        let start = self.rest;
        self.expression(&[way.as_slice(), &[Step::Each]].concat());
        let selectors = start[..start.len() - self.rest.len()].trim_ascii();
        self.take(']');
        if let Ok(index) = selectors.parse() {
            return Step::Element(index);
        }
        let name = selectors.strip_prefix(QUOTES).and_then(|name| name.strip_suffix(QUOTES));
        match name {
            Some(name) if !name.contains(QUOTES) && !name.contains('\\') => Step::Member(name.to_owned()),
            _ => Step::Each,
        }
    }

    /// Reads up to a `]`, and notes each query from an `@` that stands at `current`.
    fn expression(&mut self, current: &Way) {
        while let Some(c) = self.rest.chars().next().filter(|c| *c != ']') {
            self.rest = &self.rest[c.len_utf8()..];
            if c == '@' {
                let mut way = self.segments(current.clone());
                way.extend(self.beneath.clone());
                self.ways.push(way);
            } else if QUOTES.contains(&c) {
                self.skip_string(c);
            }
        }
    }

    fn skip_string(&mut self, quote: char) {
        let mut chars = self.rest.chars();
        while let Some(c) = chars.next().filter(|c| *c != quote) {
            if c == '\\' {
                chars.next();
            }
        }
        self.rest = chars.as_str();
    }
}

/// The characters of a query that stand outside its strings.
pub(super) fn unquoted(source: &str) -> impl Iterator<Item = char> {
    let (mut quote, mut escaped) = (None, false);
    source.chars().filter(move |&c| {
        match (quote, c) {
            (None, '\'' | '"') => quote = Some(c),
            (None, _) => return true,
            _ if escaped => escaped = false,
            (_, '\\') => escaped = true,
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        false
    })
}
