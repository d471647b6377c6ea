//! Path patterns such as `/shops/{id}` and `/files/{*rest}`.

use std::fmt;
use std::str::FromStr;

use super::fold::{fold, fold_path, fold_segments};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    Literal(String),
    /// `{name}`: one segment.
    Parameter(String),
    /// `{*name}`: the remainder, which may be empty.
    Rest(String),
}

#[derive(Clone, PartialEq, Eq)]
pub struct Pattern {
    source: String,
    segments: Vec<Segment>,
}

/// The values of a pattern's parameters, by name.
pub type Parameters = Vec<(String, String)>;

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.source
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn parameter_names(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Literal(_) => None,
            Segment::Parameter(name) | Segment::Rest(name) => Some(name.as_str()),
        })
    }

    pub fn is_catch_all(&self) -> bool {
        matches!(self.segments[..], [Segment::Rest(_)])
    }

    /// Of two patterns that match one path, the more specific has the greater value.
    pub fn exactness(&self) -> Vec<u8> {
        let rank = |segment: &Segment| match segment {
            Segment::Literal(_) => 2,
            Segment::Parameter(_) => 1,
            Segment::Rest(_) => 0,
        };
        self.segments.iter().map(rank).chain([3]).collect()
    }

    /// Whether some path, in some spelling, matches both.
    pub fn overlaps(&self, other: &Pattern) -> bool {
        let (mut ours, mut theirs) = (self.segments.iter(), other.segments.iter());
        loop {
            match (ours.next(), theirs.next()) {
                (None, None) | (Some(Segment::Rest(_)), _) | (_, Some(Segment::Rest(_))) => return true,
                (None, _) | (_, None) => return false,
                (Some(Segment::Literal(a)), Some(Segment::Literal(b))) if fold(a) != fold(b) => return false,
                _ => {}
            }
        }
    }

    /// The pattern that matches the folded form of every path that this one matches.
    pub fn folded(&self) -> Pattern {
        let fold_literal = |segment: &Segment| match segment {
            Segment::Literal(text) => Segment::Literal(fold(text)),
            other => other.clone(),
        };
        Pattern { source: self.source.clone(), segments: self.segments.iter().map(fold_literal).collect() }
    }

    pub fn is_folded(&self) -> bool {
        self.segments.iter().all(|segment| !matches!(segment, Segment::Literal(text) if *text != fold(text)))
    }

    /// Names the parts of a path that matches.
    pub fn capture(&self, path: &[impl AsRef<str>]) -> Parameters {
        let named = self.segments.iter().enumerate().filter_map(|(index, segment)| match segment {
            Segment::Literal(_) => None,
            Segment::Parameter(name) => Some((name.clone(), path.get(index)?.as_ref().to_owned())),
            Segment::Rest(name) => {
                let rest: Vec<&str> = path.iter().skip(index).map(AsRef::as_ref).collect();
                Some((name.clone(), rest.join("/")))
            }
        });
        named.collect()
    }

    /// The folded parameters of a path, in each way that an upstream may split it to match.
    pub fn capture_folded(&self, path: &str) -> Parameters {
        let splits = [fold_path(path), fold_segments(path)];
        splits.iter().filter(|split| self.matches_folded(split)).flat_map(|split| self.capture(split)).collect()
    }

    fn matches_folded(&self, path: &[String]) -> bool {
        let agrees = |(index, segment): (usize, &Segment)| match segment {
            Segment::Literal(text) => path.get(index) == Some(&fold(text)),
            Segment::Parameter(_) => index < path.len(),
            Segment::Rest(_) => true,
        };
        let is_open = matches!(self.segments.last(), Some(Segment::Rest(_)));
        (is_open || path.len() == self.segments.len()) && self.segments.iter().enumerate().all(agrees)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(source: &str) -> Result<Pattern, String> {
        if !source.starts_with('/') {
            return Err(format!("the path `{source}` must start with `/`"));
        }
        if source.contains(['?', '#', ' ']) {
            return Err(format!("the path `{source}` holds a query, fragment or space; give the path alone"));
        }
        let segments = source.split('/').filter(|text| !text.is_empty()).map(segment).collect::<Result<Vec<_>, _>>()?;
        if segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::Rest(_))) {
            return Err(format!("in `{source}`, `{{*name}}` takes the remainder, so it must come last"));
        }
        let pattern = Pattern { source: source.to_owned(), segments };
        let names: Vec<&str> = pattern.parameter_names().collect();
        if let Some((_, name)) = names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
            return Err(format!("`{source}` names `{name}` twice; rename one"));
        }
        Ok(pattern)
    }
}

fn segment(text: &str) -> Result<Segment, String> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
    match text.strip_prefix('{').and_then(|inner| inner.strip_suffix('}')) {
        Some(name) if is_name(name) => Ok(Segment::Parameter(name.to_owned())),
        Some(name) if name.strip_prefix('*').is_some_and(is_name) => Ok(Segment::Rest(name[1..].to_owned())),
        _ if text.contains(['{', '}', '*', '<']) || text.starts_with(':') => Err(format!(
            "`{text}` is no path segment; write `{{name}}` for one segment or `{{*rest}}` for the remainder"
        )),
        // Clients send other letters percent-encoded.
        _ => Ok(Segment::Literal(percent_encoding::utf8_percent_encode(text, percent_encoding::CONTROLS).to_string())),
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(f)
    }
}
