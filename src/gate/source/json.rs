//! JSON and NDJSON. A long list is read in batches, because a parsed tree is many times the size of its text.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead as _, BufReader, Read};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::loaded_ids::{LoadedIds, SourcePage};
use crate::config;
use crate::json::{Document, JsonPath, JsonRule};

/// The most JSON text that is parsed into one tree.
const MAX_HELD: usize = 16 << 20;
const BATCH_BYTES: usize = 64 << 10;
/// JSON pointers at which common frameworks say that there is another page.
const SIGNS_OF_MORE: &[&str] = &[
    "/next",
    "/links/next",
    "/_links/next",
    "/next_page_url",
    "/next_cursor",
    "/nextPageToken",
    "/next_page",
    "/meta/next",
    "/paging/next",
    "/pagination/next",
    "/@odata.nextLink",
    "/hydra:view/hydra:next",
    "/has_more",
    "/hasMore",
];

pub struct JsonFormat {
    ids: JsonPath,
    list: Option<List>,
    next: Option<JsonPath>,
    total: Option<JsonPath>,
    error_when: Option<JsonRule>,
}

/// `$.data[*].id` split in two: the keys that lead to the list (`data`), and a path for any batch of it (`$[*].id`).
struct List {
    keys: Vec<String>,
    ids: JsonPath,
}

impl List {
    fn of(ids: &JsonPath) -> Option<List> {
        let path = ids.as_str().strip_prefix('$')?;
        let (prefix, rest) = path.find('[').map_or((path, "[*]"), |at| path.split_at(at));
        let keys: Vec<String> = prefix.split('.').skip(1).map(str::to_owned).collect();
        let is_name = |name: &String| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        let each_alone = (rest.starts_with("[*]") || rest.starts_with("[?")) && !rest.contains('$');
        (keys.iter().all(is_name) && each_alone).then_some(List { keys, ids: format!("${rest}").parse().ok()? })
    }
}

impl JsonFormat {
    pub fn new(settings: &config::GateSettings, error_when: Option<&JsonRule>) -> Option<JsonFormat> {
        let ids = settings.ids.clone()?;
        let (next, total) = (settings.next.clone(), settings.total.clone());
        Some(JsonFormat { list: List::of(&ids), ids, next, total, error_when: error_when.cloned() })
    }

    pub fn read(&self, text: impl Read, loaded_ids: &mut LoadedIds) -> Result<SourcePage, String> {
        let held = Cell::new(0);
        let mut text = BufReader::new(SizeLimited { text, held: &held });
        let mut state = ParseState { page: SourcePage::default(), loaded_ids, held: &held, rows: None };
        if text.fill_buf().map_err(|error| error.to_string())?.is_empty() {
            return Ok(state.page);
        }
        let mut parser = serde_json::Deserializer::from_reader(text);
        let mut documents = 0;
        loop {
            match parser.end() {
                Ok(()) => break,
                Err(error) if error.is_io() => return Err(error.to_string()),
                Err(_) => documents += 1,
            }
            let tree = match &self.list {
                Some(List { keys, ids }) => Walk { keys, ids, state: &mut state }.deserialize(&mut parser),
                None => de::Deserialize::deserialize(&mut parser),
            };
            let tree: Value = tree.map_err(|error| {
                if error.is_io() || error.is_data() { error.to_string() } else { format!("it is not JSON: {error}") }
            })?;
            let document = tree.into();
            if self.list.is_none() && documents == 1 {
                state.rows = self.ids.rows(&document);
            }
            self.read_document(&document, &mut state)?;
        }
        // NDJSON has a row a line.
        if documents > 1 {
            return Ok(SourcePage { rows: documents, unfinished: false, ..state.page });
        }
        Ok(SourcePage { rows: state.rows.unwrap_or(state.page.rows), ..state.page })
    }

    fn read_document(&self, document: &Document, state: &mut ParseState) -> Result<(), String> {
        if self.error_when.as_ref().is_some_and(|rule| rule.matches(document)) {
            return Err("its body matches the route's `error_when`".to_owned());
        }
        state.take(&self.ids, document)?;
        let first = |path: &Option<JsonPath>| path.as_ref()?.texts(document).into_iter().next();
        if let Some(total) = first(&self.total).and_then(|total| total.parse().ok()).filter(|total| *total > 0) {
            state.loaded_ids.expect(total);
        }
        if let Some(next) = first(&self.next).filter(|next| !next.is_empty() && next != "false") {
            state.page.next = Some(next);
        }
        // Rows of NDJSON may well have a `next` of their own, so only an envelope around a list counts.
        state.page.unfinished = state.rows.is_some()
            && SIGNS_OF_MORE.iter().filter_map(|sign| document.root().pointer(sign)).any(says_more);
        Ok(())
    }
}

struct ParseState<'a> {
    page: SourcePage,
    loaded_ids: &'a mut LoadedIds,
    /// The bytes read since the last tree was dropped.
    held: &'a Cell<usize>,
    /// The length of the list. A row can have several ids, or none.
    rows: Option<u64>,
}

impl ParseState<'_> {
    fn take(&mut self, ids: &JsonPath, document: &Document) -> Result<(), String> {
        self.held.set(0);
        let texts = ids.texts(document);
        if texts.iter().any(|id| id.len() > 15) && ids.select(document).into_iter().any(is_rounded) {
            return Err("an id is a number too large to be exact; list it as a string".to_owned());
        }
        texts.iter().try_for_each(|id| self.page.take(id, self.loaded_ids))
    }
}

fn says_more(sign: &Value) -> bool {
    match sign {
        Value::Object(link) => link.values().any(says_more),
        _ => sign == true || sign.as_u64() > Some(0) || sign.as_str() > Some(""),
    }
}

/// A number with a decimal point, or over 64 bits, is parsed as a float, which is exact only up to 53 bits.
fn is_rounded(value: &Value) -> bool {
    match value {
        Value::Array(elements) => elements.iter().any(is_rounded),
        _ => value.is_f64() && value.as_f64().is_some_and(|float| float.abs() >= 2f64.powi(53)),
    }
}

struct SizeLimited<'a, R> {
    text: R,
    held: &'a Cell<usize>,
}

impl<R: Read> Read for SizeLimited<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.held.get() > MAX_HELD {
            let fix = "page it, or name its list in `ids`, as `$.data[*].id` does";
            return Err(io::Error::other(format!("it is too large, at over {} MiB; {fix}", MAX_HELD >> 20)));
        }
        self.text.read(into).inspect(|count| self.held.set(self.held.get() + count))
    }
}

/// Parses a value as usual, except that the list at `keys` is processed in batches and keeps only the last one.
struct Walk<'a, 'r> {
    keys: &'a [String],
    ids: &'a JsonPath,
    state: &'a mut ParseState<'r>,
}

impl<'de> DeserializeSeed<'de> for Walk<'_, '_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, scalar: $type) -> Result<Value, E> {
            Ok(scalar.into())
        })*
    };
}

impl<'de> Visitor<'de> for Walk<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(name) = members.next_key::<String>()? {
            let value = match self.keys.split_first() {
                Some((step, keys)) if *step == name => {
                    members.next_value_seed(Walk { keys, ids: self.ids, state: self.state })?
                }
                _ => members.next_value()?,
            };
            object.insert(name, value);
        }
        Ok(object.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Value, A::Error> {
        let mut batch: Vec<Value> = Vec::new();
        while let Some(element) = elements.next_element()? {
            if self.keys.is_empty() {
                *self.state.rows.get_or_insert(0) += 1;
                if self.state.held.get() > BATCH_BYTES {
                    let full = Value::from(std::mem::take(&mut batch));
                    self.state.take(self.ids, &full.into()).map_err(de::Error::custom)?;
                }
            }
            batch.push(element);
        }
        Ok(batch.into())
    }
}
