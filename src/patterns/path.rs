//! Path patterns such as `/shops/{id}` and `/files/{*rest}`.

use std::fmt;
use std::str::FromStr;

use http::Method;

use super::fold::{fold, fold_path, fold_segments, is_uuid, split_action, without_action, without_extension};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    Literal(String),
    /// `{name}`: one segment.
    Parameter(String),
    /// `{*name}`: the remainder, which may be empty.
    Rest(String),
}

/// The `int` of `{id:int}`. A value of a type has one usual form, so no upstream can take it for another value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParameterType {
    Int,
    Uuid,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Pattern {
    source: String,
    segments: Vec<Segment>,
    /// By the index of the segment.
    types: Vec<(usize, ParameterType)>,
}

impl ParameterType {
    pub fn is_usual(self, value: &str) -> bool {
        match self {
            ParameterType::Uuid => is_uuid(value.as_bytes()),
            ParameterType::Int => match value.strip_prefix('-').unwrap_or(value).as_bytes() {
                [b'1'..=b'9', rest @ ..] => rest.iter().all(u8::is_ascii_digit),
                _ => value == "0",
            },
        }
    }

    /// Whether an upstream may read a folded value as an id that folds otherwise, as it may read `+7` or `0x7` as 7.
    fn may_be_respelled(self, folded: &str) -> bool {
        let value = split_action(folded).map_or(folded, |(row, _)| row);
        match self {
            // A parser of numbers may skip signs and spaces, but stops at a letter.
            ParameterType::Int => {
                !self.is_usual(value) && value.chars().find(|c| c.is_alphanumeric()).is_some_and(char::is_numeric)
            }
            ParameterType::Uuid => {
                let digits = value.replace("urn:", "").replace("uuid:", "");
                !value.bytes().all(|byte| byte.is_ascii_hexdigit())
                    && digits.chars().all(|c| c.is_ascii_hexdigit() || !c.is_alphabetic())
            }
        }
    }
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

    pub fn is_typed(&self, name: &str) -> bool {
        self.types.iter().any(|(index, _)| matches!(&self.segments[*index], Segment::Parameter(typed) if typed == name))
    }

    /// Whether each typed parameter has its usual form in a path as it was sent.
    #[inline]
    pub fn has_usual_values(&self, path: &str) -> bool {
        self.types.iter().all(|(index, kind)| segments(path).nth(*index).is_some_and(|value| kind.is_usual(value)))
    }

    /// The index of the first typed parameter of a folded path that may stand for any id.
    pub fn first_unknown_id(&self, folded: &[String]) -> Option<usize> {
        let is_unknown = |(index, kind): &&(usize, ParameterType)| {
            folded.get(*index).is_some_and(|value| kind.may_be_respelled(value))
        };
        self.types.iter().find(is_unknown).map(|(index, _)| *index)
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
        Pattern { segments: self.segments.iter().map(fold_literal).collect(), ..self.clone() }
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

    /// The folded parameters of a path, in each way that an upstream may read it to match.
    fn capture_folded(&self, path: &str) -> Parameters {
        let splits = [fold_path(path), fold_segments(path)];
        let stems = splits.iter().filter_map(|split| without_extension(split)).collect::<Vec<_>>();
        self.capture_each(splits.iter().chain(&stems))
    }

    /// The same, but a parameter at the end of the path keeps its extension.
    pub fn capture_with_extension(&self, path: &str) -> Parameters {
        let parameters = self.capture_each([fold_path(path), fold_segments(path)].iter());
        if parameters.is_empty() { self.capture_folded(path) } else { parameters }
    }

    fn capture_each<'a>(&self, splits: impl Iterator<Item = &'a Vec<String>>) -> Parameters {
        splits.filter(|split| self.matches_folded(split)).flat_map(|split| self.capture(split)).collect()
    }

    /// The folded parameters, and the same as they were sent. A purge may name a tag either way.
    pub fn capture_for_tags(&self, path: &str) -> Parameters {
        let mut parameters = self.capture_folded(path);
        if self.matches_folded(&fold_segments(path)) {
            parameters.extend(self.capture(&segments(path).collect::<Vec<_>>()));
        }
        parameters
    }

    /// The same, and the row that a POST acts on: `7:cancel` is an action on row 7.
    pub fn capture_for_locks(&self, method: &Method, path: &str) -> Parameters {
        let mut parameters = self.capture_for_tags(path);
        if method != Method::POST {
            return parameters;
        }
        let folded = fold_path(path);
        let stem = without_extension(&folded).unwrap_or(folded);
        if let Some(row) = without_action(&stem).filter(|row| self.matches_folded(row)) {
            parameters.extend(self.capture(&row));
        }
        parameters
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
        let (mut segments, mut types) = (Vec::new(), Vec::new());
        for (index, text) in self::segments(source).enumerate() {
            let (untyped, kind) = split_type(text)?;
            segments.push(segment(&untyped)?);
            types.extend(kind.map(|kind| (index, kind)));
        }
        if segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::Rest(_))) {
            return Err(format!("in `{source}`, `{{*name}}` takes the remainder, so it must come last"));
        }
        let pattern = Pattern { source: source.to_owned(), segments, types };
        let names: Vec<&str> = pattern.parameter_names().collect();
        if let Some((_, name)) = names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
            return Err(format!("`{source}` names `{name}` twice; rename one"));
        }
        Ok(pattern)
    }
}

/// The segments of a path as sent. Repeated and trailing slashes make none.
pub fn segments(path: &str) -> impl DoubleEndedIterator<Item = &str> + Clone {
    path.split(['/']).filter(|segment| !segment.is_empty())
}

/// Takes `{id:int}` apart into `{id}` and its type.
fn split_type(text: &str) -> Result<(String, Option<ParameterType>), String> {
    let inner = text.strip_prefix('{').and_then(|inner| inner.strip_suffix('}'));
    let Some((name, kind)) = inner.and_then(|inner| inner.split_once(':')) else { return Ok((text.to_owned(), None)) };
    let kind = match kind {
        _ if name.starts_with('*') => return Err(format!("the remainder has no type; write `{{{name}}}`")),
        "int" => ParameterType::Int,
        "uuid" => ParameterType::Uuid,
        _ => return Err(format!("`{text}` has an unknown type; write `{{id:int}}`, `{{id:uuid}}` or `{{id}}`")),
    };
    Ok((format!("{{{name}}}"), Some(kind)))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typed_value_has_one_usual_form() {
        let pattern: Pattern = "/items/{id:int}/notes/{note:uuid}".parse().unwrap();
        let uuid = "550e8400-e29b-41d4-a716-446655440000";
        let is_usual = |id: &str, note: &str| pattern.has_usual_values(&format!("/items/{id}/notes/{note}"));
        assert!(is_usual("7", uuid) && is_usual("0", uuid) && is_usual("-7", &uuid.to_uppercase()));
        for id in ["+7", "007", "-0", "7.0", "0x7", "%37", "7;a", "7.json", "-", "seven"] {
            assert!(!is_usual(id, uuid), "{id}");
        }
        assert!(!is_usual("7", &uuid.replace('-', "")) && !is_usual("7", &format!("urn:uuid:{uuid}")));
    }

    #[test]
    fn only_a_value_that_could_parse_stands_for_any_id() {
        for (kind, respelled, other) in [
            (ParameterType::Int, ["+7", "0x7", "7abc", "+7:cancel"], ["7", "7:cancel", "import-v2", "search"]),
            (ParameterType::Uuid, ["{a1}", "urn:uuid:a1", "1-1-1-1-1", " a1"], ["a1", "a1:cancel", "import-v2", "new"]),
        ] {
            assert_eq!(respelled.map(|value| kind.may_be_respelled(value)), [true; 4]);
            assert_eq!(other.map(|value| kind.may_be_respelled(value)), [false; 4]);
        }
    }

    #[test]
    fn a_bad_type_is_refused_with_the_fix() {
        assert!("/items/{id:number}".parse::<Pattern>().unwrap_err().contains("`{id:int}`"));
        assert!("/items/{*rest:int}".parse::<Pattern>().unwrap_err().contains("`{*rest}`"));
    }
}
