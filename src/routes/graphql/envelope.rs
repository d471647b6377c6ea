//! The four parameters of GraphQL over HTTP, from a URL or a body.
//!
//! Servers differ on what they do with a repeated or an unknown parameter, so any such request is refused here. The
//! document stays as it was spelled: a hit only needs to recognise it.

use std::borrow::Cow;
use std::fmt;

use http::request::Parts;
use http::{HeaderMap, Method, header};
use percent_encoding::percent_decode_str;
use serde::de::{self, MapAccess, SeqAccess};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use smallvec::{SmallVec, smallvec};

use super::cause::WriteCause;
use crate::base::digest::Digest;
use crate::message::coding::is_encoded;

pub const MAX_BATCH: usize = 256;

const PARAMETERS: [&str; 4] = ["query", "operationName", "variables", "extensions"];
/// Some servers take these from the URL as the name of a stored document, in place of `query`.
const DOCUMENT_IDS: [&str; 6] = ["id", "documentid", "docid", "queryid", "operationid", "hash"];

pub struct Envelopes<'a> {
    pub list: SmallVec<[Envelope<'a>; 1]>,
    pub is_batch: bool,
}

#[derive(Default)]
pub struct Envelope<'a> {
    pub document: Option<RawDocument<'a>>,
    pub operation_name: Option<Cow<'a, str>>,
    /// Both are JSON.
    pub variables: Option<Cow<'a, str>>,
    pub extensions: Option<Cow<'a, str>>,
}

/// A document as it stands in the request.
#[derive(Clone, Copy)]
pub enum RawDocument<'a> {
    JsonString(&'a str),
    UrlEncoded(&'a str),
    Plain(&'a str),
}

/// The members of a JSON object, sorted by name. No name comes twice.
#[derive(Default)]
pub struct Members<'a>(SmallVec<[(&'a str, &'a RawValue); 8]>);

impl<'a> Envelopes<'a> {
    pub fn read(request: &'a Parts, body: &'a [u8]) -> Result<Envelopes<'a>, WriteCause> {
        let query = request.uri.query().unwrap_or_default();
        if matches!(request.method, Method::GET | Method::HEAD) && body.is_empty() {
            return Envelope::from_url(query).map(Envelopes::single);
        }
        if !matches!(request.method.as_str(), "POST" | "QUERY") || is_encoded(&request.headers) {
            return Err(WriteCause::NotJson);
        }
        let media_type = utf8_media_type(&request.headers).ok_or(WriteCause::NotJson)?;
        if query.split('&').any(may_name_a_parameter) {
            return Err(WriteCause::Ambiguous);
        }
        let text = str::from_utf8(body).map_err(|_| WriteCause::NotJson)?;
        if media_type.eq_ignore_ascii_case("application/json") {
            Envelopes::from_json(text)
        } else if media_type.eq_ignore_ascii_case("application/graphql") {
            Ok(Envelopes::single(Envelope { document: Some(RawDocument::Plain(text)), ..Envelope::default() }))
        } else {
            Err(WriteCause::NotJson)
        }
    }

    fn single(envelope: Envelope<'a>) -> Envelopes<'a> {
        Envelopes { list: smallvec![envelope], is_batch: false }
    }

    fn from_json(text: &'a str) -> Result<Envelopes<'a>, WriteCause> {
        if !text.trim_ascii_start().starts_with('[') {
            return Envelope::from_json(text).map(Envelopes::single);
        }
        let BatchMembers(members) = serde_json::from_str(text).map_err(|_| WriteCause::Ambiguous)?;
        match members.len() {
            0 => Err(WriteCause::Ambiguous),
            1..=MAX_BATCH => {
                let list = members.iter().map(|member| Envelope::from_json(member.get()));
                Ok(Envelopes { list: list.collect::<Result<_, _>>()?, is_batch: true })
            }
            _ => Err(WriteCause::TooLarge),
        }
    }
}

impl<'a> Envelope<'a> {
    fn from_json(text: &'a str) -> Result<Envelope<'a>, WriteCause> {
        let mut envelope = Envelope::default();
        for (name, value) in Members::parse(text)?.0 {
            match (name, value.get()) {
                (_, "null") if PARAMETERS.contains(&name) => {}
                ("query", json) => envelope.document = Some(RawDocument::JsonString(json)),
                ("operationName", json) => envelope.operation_name = Some(plain_string(json)?.into()),
                ("variables", json) => envelope.variables = Some(json.into()),
                ("extensions", json) => envelope.extensions = Some(json.into()),
                _ => return Err(WriteCause::Ambiguous),
            }
        }
        Ok(envelope)
    }

    fn from_url(query: &'a str) -> Result<Envelope<'a>, WriteCause> {
        let mut envelope = Envelope::default();
        for pair in query.split('&') {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let is_refused = match name {
                "query" => envelope.document.replace(RawDocument::UrlEncoded(value)).is_some(),
                "operationName" => envelope.operation_name.replace(url_decoded(value)?.into()).is_some(),
                "variables" => envelope.variables.replace(url_decoded(value)?.into()).is_some(),
                "extensions" => envelope.extensions.replace(url_decoded(value)?.into()).is_some(),
                _ => may_name_a_parameter(pair),
            };
            if is_refused {
                return Err(WriteCause::Ambiguous);
            }
        }
        Ok(envelope)
    }
}

impl<'a> RawDocument<'a> {
    pub fn add_to(self, digest: &mut Digest) {
        let (form, text) = match self {
            RawDocument::JsonString(text) => ("json", text),
            RawDocument::UrlEncoded(text) => ("url", text),
            RawDocument::Plain(text) => ("plain", text),
        };
        digest.part(form).recurring_part(text.as_bytes());
    }

    pub fn decoded(self) -> Result<String, WriteCause> {
        match self {
            RawDocument::JsonString(json) => serde_json::from_str(json).map_err(|_| WriteCause::Ambiguous),
            RawDocument::UrlEncoded(text) => url_decoded(text),
            RawDocument::Plain(text) => Ok(text.to_owned()),
        }
    }
}

impl<'a> Members<'a> {
    pub fn parse(json: &'a str) -> Result<Members<'a>, WriteCause> {
        serde_json::from_str(json).map_err(|_| WriteCause::Ambiguous)
    }

    /// A parameter that is missing, empty or null has no members.
    pub fn of_parameter(json: Option<&'a str>) -> Result<Members<'a>, WriteCause> {
        match json {
            None | Some("" | "null") => Ok(Members::default()),
            Some(json) => Members::parse(json),
        }
    }

    /// A member's value, as JSON.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        let index = self.0.binary_search_by_key(&name, |(name, _)| name).ok()?;
        Some(self.0[index].1.get())
    }

    pub fn add_to(&self, digest: &mut Digest) {
        digest.part((self.0.len() as u32).to_le_bytes());
        for (name, value) in &self.0 {
            digest.part(name).part(value.get());
        }
    }

    /// The hash of an automatic persisted query, if these are extensions that have one.
    pub fn persisted_hash(&self) -> Result<Option<&'a str>, WriteCause> {
        let Some(json) = self.get("persistedQuery") else { return Ok(None) };
        let members = Members::parse(json)?;
        // urql adds `miss` when it sends the document.
        let is_known = members.0.iter().all(|(name, _)| ["version", "sha256Hash", "miss"].contains(name));
        match (members.get("version"), members.get("sha256Hash")) {
            (Some("1"), Some(hash)) if is_known => plain_string(hash).map(Some),
            _ => Err(WriteCause::UnknownHash),
        }
    }
}

/// A URL's query without the four parameters.
pub fn other_parameters(query: &str) -> String {
    let is_other = |pair: &&str| !PARAMETERS.contains(&pair.split_once('=').map_or(*pair, |(name, _)| name));
    query.split('&').filter(is_other).collect::<Vec<_>>().join("&")
}

/// Whether some server could take this pair of a URL for one that chooses the operation. Servers split pairs at `;`,
/// ignore case, and read `query[]` as `query`.
pub fn may_name_a_parameter(pair: &str) -> bool {
    pair.split(';').filter(|piece| !piece.is_empty()).any(|piece| {
        let name = percent_decode_str(piece.split_once('=').map_or(piece, |(name, _)| name));
        let stem = name.skip_while(|byte| *byte == b'[').take_while(|byte| !b"[.\0".contains(byte));
        let letters: SmallVec<[u8; 32]> = stem.filter(u8::is_ascii_alphanumeric).collect();
        PARAMETERS.iter().chain(&DOCUMENT_IDS).any(|known| letters.eq_ignore_ascii_case(known.as_bytes()))
    })
}

/// Refuses what servers decode in different ways: a `;`, a stray `%`, and bytes that are not UTF-8.
fn url_decoded(value: &str) -> Result<String, WriteCause> {
    let is_escape = |after: &str| after.as_bytes().get(..2).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit));
    if value.contains(';') || !value.split('%').skip(1).all(is_escape) {
        return Err(WriteCause::Ambiguous);
    }
    String::from_utf8(percent_decode_str(&value.replace('+', " ")).collect()).map_err(|_| WriteCause::Ambiguous)
}

/// A JSON string without escapes, which no name or hash needs.
fn plain_string(json: &str) -> Result<&str, WriteCause> {
    serde_json::from_str(json).map_err(|_| WriteCause::Ambiguous)
}

/// `None` unless there is one `Content-Type`, with no parameter but a charset of UTF-8.
fn utf8_media_type(headers: &HeaderMap) -> Option<&str> {
    let mut lines = headers.get_all(header::CONTENT_TYPE).iter();
    let (Some(line), None) = (lines.next(), lines.next()) else { return None };
    let mut parts = line.to_str().ok()?.split(';').map(str::trim_ascii);
    let media_type = parts.next()?;
    let is_utf8 = |part: &str| ["", "charset=utf-8", "charset=\"utf-8\""].iter().any(|a| part.eq_ignore_ascii_case(a));
    parts.all(is_utf8).then_some(media_type)
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members::default())
    }
}

impl<'de> de::Visitor<'de> for Members<'de> {
    type Value = Members<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with no name twice")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Members<'de>, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        self.0.sort_unstable_by_key(|(name, _)| *name);
        if self.0.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return Err(de::Error::custom("a name comes twice"));
        }
        Ok(self)
    }
}

/// The members of a batch. It keeps one more than `MAX_BATCH` at most.
struct BatchMembers<'a>(Vec<&'a RawValue>);

impl<'de> Deserialize<'de> for BatchMembers<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(BatchMembers(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for BatchMembers<'de> {
    type Value = BatchMembers<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut members: A) -> Result<BatchMembers<'de>, A::Error> {
        while let Some(member) = members.next_element()? {
            if self.0.len() <= MAX_BATCH {
                self.0.push(member);
            }
        }
        Ok(self)
    }
}
