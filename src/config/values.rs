//! Parses each kind of value from its text.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use regex::Regex;
use serde::de::{Deserialize, Deserializer, Error};

use super::database_url::DatabaseUrl;
use super::dependency::Dependency;
use super::table_names::Ignored;
use super::text::{FromText, KeyValue, Member};
use crate::json::{JsonPath, JsonRule};
use crate::patterns::path::Pattern;
use crate::patterns::template::Template;

/// Leaves room to add any duration to any clock.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// Types whose `FromStr` will do, with either its own errors or the plain mismatch.
macro_rules! parsed {
    ($explain:expr; $($kind:ty: $expected:literal,)*) => {$(
        impl FromText for $kind {
            const EXPECTED: &str = $expected;

            fn from_text(text: &str) -> Result<Self, String> {
                text.trim().parse().map_err(|error| $explain(error, Self::mismatch(text)))
            }
        }
    )*};
}

parsed! { |own, _| own;
    Pattern: "a path such as \"/shops/{id}\"",
    Template: "a template such as \"shop:{id}\"",
    JsonPath: "a JSONPath such as \"$.data[*].id\"",
    JsonRule: "a filter such as \"@.data == null\"",
    DatabaseUrl: "a URL such as \"postgres://user:password@host/database\" or \"mysql://…\"",
    Ignored: "a table or a column, such as \"sessions\" or \"users.last_login\"",
    Dependency: "a table or some of its rows, such as \"categories\" or \"shops.id = {id}\"",
}

parsed! { |_, mismatch| mismatch;
    bool: "true or false",
    u64: "a whole number, 0 or more",
    usize: "a whole number, 0 or more",
    String: "text in quotes",
    PathBuf: "the path of a file",
    HeaderName: "a header name such as \"x-api-key\"",
    StatusCode: "a status such as 404",
}

impl FromText for f64 {
    const EXPECTED: &str = "a number such as 0.2";

    fn from_text(text: &str) -> Result<f64, String> {
        text.trim().parse().map_err(|_| Self::mismatch(text))
    }

    fn from_float(number: f64) -> Option<f64> {
        Some(number)
    }
}

impl FromText for Duration {
    const EXPECTED: &str = "a duration such as \"500ms\", \"30s\", \"5m\" or \"1h30m\"";

    fn from_text(text: &str) -> Result<Duration, String> {
        let text = text.trim();
        if !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || c == '.') {
            return Err(format!("`{text}` has no unit; write `\"{text}s\"` for seconds, or use ms, m, h or d"));
        }
        if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err(format!("`{text}` could mean minutes or months; write m for minutes, or count days with d"));
        }
        if text.eq_ignore_ascii_case("forever") {
            return Err("only stale_while_revalidate can last forever; write a duration such as \"365d\"".to_owned());
        }
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration > MAX_DURATION => Err(format!("`{text}` is past the limit of 100 years")),
            Ok(duration) => Ok(duration),
            Err(_) => Err(Self::mismatch(text)),
        }
    }
}

struct DurationOrForever(Duration);

impl FromText for DurationOrForever {
    const EXPECTED: &str = "a duration such as \"1m\", or \"forever\"";

    fn from_text(text: &str) -> Result<DurationOrForever, String> {
        if text.trim().eq_ignore_ascii_case("forever") { Ok(Duration::MAX) } else { Duration::from_text(text) }
            .map(DurationOrForever)
    }
}

pub fn duration_or_forever<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    DurationOrForever::read(deserializer).map(|window| Some(window.0))
}

struct ByteCount(usize);

impl FromText for ByteCount {
    const EXPECTED: &str = "a size such as \"512KiB\", \"128MiB\" or \"1GB\"";

    fn from_text(text: &str) -> Result<ByteCount, String> {
        let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| isize::try_from(size.0).ok());
        bytes.map(|bytes| ByteCount(bytes.unsigned_abs())).ok_or_else(|| Self::mismatch(text))
    }
}

pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    ByteCount::read(deserializer).map(|size| size.0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub per: Duration,
}

impl FromText for Rate {
    const EXPECTED: &str = "a rate such as \"10/s\", \"600/m\" or \"5/10s\"";

    fn from_text(text: &str) -> Result<Rate, String> {
        let rate = text.split_once('/').and_then(|(count, per)| {
            let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
            let per = Duration::from_text(&format!("{one}{per}")).ok().filter(|per| !per.is_zero())?;
            Some(Rate { count: count.trim().parse().ok()?, per })
        });
        rate.ok_or_else(|| Self::mismatch(text))
    }
}

impl FromText for Method {
    const EXPECTED: &str = "one method, such as \"POST\"";

    fn from_text(text: &str) -> Result<Method, String> {
        let name = text.trim().to_ascii_uppercase();
        // Any token is a method, so a slip would make a rule that never matches.
        let usual = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"];
        match usual.iter().map(|usual| (strsim::damerau_levenshtein(usual, &name), usual)).min() {
            Some((1, usual)) => Err(format!("`{text}` is no usual method; did you mean \"{usual}\"?")),
            _ if ["*", "ANY", "ALL"].contains(&&*name) => Err("list each method, or leave the key out".to_owned()),
            _ => name.parse().map_err(|_| Self::mismatch(text)),
        }
    }
}

pub fn methods<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Method>, D::Error> {
    let methods = Vec::read(deserializer)?;
    if methods.is_empty() {
        Err(D::Error::custom("list at least one method, or leave the key out"))
    } else {
        Ok(methods)
    }
}

#[derive(Clone, Debug)]
pub struct IdPattern(pub Regex);

impl PartialEq for IdPattern {
    fn eq(&self, other: &IdPattern) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl FromText for IdPattern {
    const EXPECTED: &str = "a regular expression such as '[1-9][0-9]*'";

    fn from_text(text: &str) -> Result<IdPattern, String> {
        // Alone first, or `a)|(b` would slip out of the anchors.
        Regex::new(text).and_then(|_| Regex::new(&format!("^(?:{text})$"))).map(IdPattern).map_err(|error| {
            let report = error.to_string();
            let cause = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("{}: {cause}", Self::mismatch(text))
        })
    }
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("hidden")
    }
}

impl FromText for Secret {
    const EXPECTED: &str = "text in quotes";

    fn from_text(text: &str) -> Result<Secret, String> {
        // A secret that was read from a file often ends in a line break.
        Ok(Secret(text.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

pub struct Token(String);

impl FromText for Token {
    const EXPECTED: &str = "text in quotes";

    fn from_text(text: &str) -> Result<Token, String> {
        // A secret that was read from a file often ends in a newline.
        match text.trim() {
            "" => Err("the admin token is empty; give it a value, or leave it out".to_owned()),
            token if token.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Ok(Token(token.to_owned())),
            _ => Err("the admin token must fit in a header; use ASCII letters, digits and punctuation".to_owned()),
        }
    }
}

pub fn token<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Secret>, D::Error> {
    Token::read(deserializer).map(|token| Some(Secret(token.0)))
}

impl FromText for HeaderValue {
    const EXPECTED: &str = "a header value: one line of text in quotes";

    fn from_text(text: &str) -> Result<HeaderValue, String> {
        text.trim().parse().map_err(|_| format!("this is not {}", Self::EXPECTED))
    }
}

impl KeyValue for HeaderMap {
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HeaderMap, D::Error> {
        const MAX_HEADERS: usize = 100;
        let table = HashMap::<Member<HeaderName>, Member<HeaderValue>>::deserialize(deserializer)?;
        if table.len() > MAX_HEADERS {
            return Err(D::Error::custom(format!("there are more than the limit of {MAX_HEADERS} headers")));
        }
        let mut headers: Vec<_> = table.into_iter().map(|(name, value)| (name.0, value.0)).collect();
        headers.sort_by(|a, b| a.0.as_str().cmp(b.0.as_str()));
        match headers.iter().find(|(name, _)| name == "content-length" || name == "transfer-encoding") {
            Some((name, _)) => Err(D::Error::custom(format!("seawall sets `{name}` itself; leave it out"))),
            None => Ok(headers.into_iter().collect()),
        }
    }
}

/// `Debug` hides a value that is marked sensitive.
pub fn secret_headers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<HeaderMap, D::Error> {
    let mut headers = HeaderMap::read(deserializer)?;
    headers.values_mut().for_each(|value| value.set_sensitive(true));
    Ok(headers)
}

/// A string is the body itself, and anything else becomes JSON.
pub fn body<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Some(match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    }))
}
