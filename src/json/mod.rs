//! JSON bodies, and the RFC 9535 paths and filters that read them.

mod difference;
#[cfg(test)]
mod pruning_tests;
mod reader;
mod wanted;

use std::collections::HashSet;
use std::str::FromStr;
use std::sync::Arc;

use http::HeaderMap;
use serde_json::Value;

pub use self::difference::first_difference;
use self::wanted::unquoted;
pub use self::wanted::{Step, Wanted};
use crate::base::memory::{BUDGET, Reservation};
use crate::message::coding::{Allowance, Unreadable, decoder, is_encoded};

const MAX_NESTING: usize = 10;

/// A parsed body, or the parts of it that were wanted.
#[derive(Clone, Debug)]
pub struct Document {
    /// The body in a one-element array, so that a filter's `@` is the body itself.
    wrapped: Value,
    _room: Option<Arc<Reservation>>,
}

impl Document {
    /// All of a short text. `None` if it cannot be read.
    pub fn parse(bytes: &[u8]) -> Option<Document> {
        Document::read(&HeaderMap::new(), bytes, &Wanted::everything(), BUDGET.empty()).ok()
    }

    /// Decodes and checks all of a body, and keeps what is wanted. `room` is what has been reserved for that already.
    pub fn read(headers: &HeaderMap, body: &[u8], wanted: &Wanted, room: Reservation) -> Result<Document, Unreadable> {
        let mut allowance = Allowance::new(room, body.len());
        let root = if is_encoded(headers) {
            let decoded = decoder(headers, body, &mut allowance)?;
            let for_decoding = allowance.spent();
            let root = reader::read(decoded, wanted, &mut allowance)?;
            allowance.refund(for_decoding);
            root
        } else {
            reader::read(body, wanted, &mut allowance)?
        };
        Ok(Document { wrapped: Value::Array(vec![root]), _room: allowance.into_room().map(Arc::new) })
    }

    pub fn root(&self) -> &Value {
        &self.wrapped[0]
    }
}

impl From<Value> for Document {
    fn from(body: Value) -> Document {
        Document { wrapped: Value::Array(vec![body]), _room: None }
    }
}

/// A string or a number as the text of an id. 64-bit integers stay exact, and `7.0` is `7`.
pub fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|float| float.to_string()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// An array's elements, or any other value by itself.
pub fn elements(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A query such as `$.data[*].id`.
#[derive(Clone, Debug)]
pub struct JsonPath {
    source: String,
    query: serde_json_path::JsonPath,
    wanted: Wanted,
}

impl JsonPath {
    /// What `texts` needs of a body.
    pub fn wanted(&self) -> &Wanted {
        &self.wanted
    }

    pub fn select<'a>(&self, document: &'a Document) -> Vec<&'a Value> {
        self.query.query(document.root()).all()
    }

    /// The strings and numbers that the path finds. An array that it finds counts as its elements.
    pub fn texts(&self, document: &Document) -> Vec<String> {
        self.select(document).into_iter().flat_map(elements).filter_map(scalar_text).collect()
    }

    /// `slug` for `$[*].slug` and for `$..['slug']`. `None` for `$.results`, which names a list.
    pub fn last_member(&self) -> Option<&str> {
        let (way, name) = self.source.trim_end().trim_end_matches([']', '\'', '"']).rsplit_once(['.', '\'', '"'])?;
        let is_in_rows = way.contains(['*', '?']) || way.contains("..") || way.ends_with('.');
        (is_in_rows && !name.contains(['[', '*'])).then_some(name)
    }

    /// How many elements of a list hold what it finds. `None` if it finds nothing in a list.
    pub fn rows(&self, document: &Document) -> Option<u64> {
        let found = self.query.query_located(document.root());
        let rows = found.locations().filter_map(|way| way.get(..=way.iter().position(|step| step.is_index())?));
        let rows: HashSet<String> = rows.map(|row| format!("{row:?}")).collect();
        (!rows.is_empty()).then_some(rows.len() as u64)
    }

    pub fn as_str(&self) -> &str {
        &self.source
    }
}

impl PartialEq for JsonPath {
    fn eq(&self, other: &JsonPath) -> bool {
        self.source == other.source
    }
}

impl FromStr for JsonPath {
    type Err = String;

    fn from_str(source: &str) -> Result<JsonPath, String> {
        check_nesting(source)?;
        // The library panics on an escape that the text's end cuts short.
        if source.rfind('\\') > source.rfind(']') {
            return Err(format!("`{source}` ends inside a quoted name; close it, as in `$['a b']`"));
        }
        match source.parse() {
            Ok(query) => Ok(JsonPath { source: source.to_owned(), query, wanted: Wanted::by_path(source) }),
            Err(error) => Err(format!("`{source}` is not a JSONPath ({error}); write one like `$.data[*].id`")),
        }
    }
}

/// A filter such as `@.data == null`.
#[derive(Clone, Debug, PartialEq)]
pub struct JsonRule(JsonPath);

impl JsonRule {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// What `matches` needs of a body.
    pub fn wanted(&self) -> &Wanted {
        &self.0.wanted
    }

    pub fn matches(&self, document: &Document) -> bool {
        !self.0.query.query(&document.wrapped).is_empty()
    }
}

impl FromStr for JsonRule {
    type Err = String;

    fn from_str(source: &str) -> Result<JsonRule, String> {
        let hint = "write one like `@.code != 200`, where `@` is the body";
        check_nesting(source)?;
        // `$` would be the array around the body, and the rule would silently never match.
        if unquoted(source).any(|c| c == '$') {
            return Err(format!("`{source}` uses `$`; {hint}"));
        }
        match format!("$[?({source})]").parse() {
            Ok(query) => Ok(JsonRule(JsonPath { source: source.to_owned(), query, wanted: Wanted::by_filter(source) })),
            Err(_) => Err(format!("`{source}` is not an RFC 9535 filter; {hint}")),
        }
    }
}

/// The library's parser takes twice as long for each level.
fn check_nesting(source: &str) -> Result<(), String> {
    let mut depth = 0usize;
    for c in unquoted(source) {
        match c {
            '[' | '(' if depth == MAX_NESTING => {
                return Err(format!("`{source}` nests brackets more than {MAX_NESTING} deep; write it more simply"));
            }
            '[' | '(' => depth += 1,
            ']' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(text: &str) -> Document {
        Document::parse(text.as_bytes()).unwrap()
    }

    #[test]
    fn a_rule_reads_the_body_as_at() {
        let rule: JsonRule = "@.data == null || !@.data".parse().unwrap();
        assert!(rule.matches(&document(r#"{"code":200,"data":null}"#)));
        assert!(rule.matches(&document(r#"{"code":200}"#)));
        assert!(!rule.matches(&document(r#"{"code":200,"data":0}"#)));
        assert!("$.data == null".parse::<JsonRule>().is_err());
        assert!("@.price == '$1'".parse::<JsonRule>().is_ok());
    }

    #[test]
    fn ids_stay_exact() {
        let path: JsonPath = "$.ids".parse().unwrap();
        let body = document(r#"{"ids":[18446744073709551615,-9007199254740993,7.0,"a",null]}"#);
        assert_eq!(path.texts(&body), ["18446744073709551615", "-9007199254740993", "7", "a"]);
    }

    #[test]
    fn a_path_that_ends_in_an_escape_is_refused() {
        let whole = r#"$["\uD83D\uDE00\\"]"#;
        assert!(whole.parse::<JsonPath>().is_ok());
        assert!((2..whole.len()).all(|end| whole[..end].parse::<JsonPath>().is_err()));
    }

    #[test]
    fn a_query_nests_only_so_deep() {
        let nested = |depth| format!("@{}{}", "[?@".repeat(depth), "]".repeat(depth)).parse::<JsonRule>();
        assert!(nested(MAX_NESTING).is_ok());
        assert!(nested(100).unwrap_err().contains("more than 10 deep"));
        assert!(r#"@.a == "it's $1 [[[[[[[[[[[[\"""#.parse::<JsonRule>().is_ok());
    }
}
