//! Reading and adding to header fields.

use std::borrow::Borrow;

use http::header::{self, Entry};
use http::{HeaderMap, HeaderName, HeaderValue};

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

/// Whether any of the names is present. A message has so few headers that comparing them all is cheaper than hashing.
#[inline(always)]
pub fn has_any(headers: &HeaderMap, names: &[HeaderName]) -> bool {
    headers.keys().any(|name| names.contains(name))
}

/// As `get_all`, but quicker to find a field absent, which most are.
#[inline(always)]
pub fn lines(headers: &HeaderMap, name: impl Borrow<HeaderName>) -> impl Iterator<Item = &HeaderValue> {
    let name = name.borrow();
    let mut lines = has_any(headers, std::slice::from_ref(name)).then(|| headers.get_all(name).into_iter());
    std::iter::from_fn(move || lines.as_mut()?.next())
}

/// The members of a comma-separated field, over all of its lines. A comma inside quotes does not separate.
#[inline(always)]
pub fn members(headers: &HeaderMap, name: impl Borrow<HeaderName>) -> impl Iterator<Item = &[u8]> {
    lines(headers, name).flat_map(|line| split_list(line.as_bytes()))
}

/// Whether a field has this member, in any letter case.
#[inline(always)]
pub fn lists(headers: &HeaderMap, name: HeaderName, token: &[u8]) -> bool {
    members(headers, name).any(|member| member.eq_ignore_ascii_case(token))
}

pub fn split_list(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped) = (false, false);
    let separates = move |&byte: &u8| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            b'"' => quoted = !quoted,
            _ => {}
        }
        byte == b',' && !quoted
    };
    line.split(separates).map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// Adds a member to a list and leaves the list on one line, since many servers read only the first.
pub fn append_member(headers: &mut HeaderMap, name: HeaderName, member: HeaderValue) {
    match headers.entry(name) {
        Entry::Vacant(entry) => drop(entry.insert(member)),
        Entry::Occupied(mut entry) => {
            let lines: Vec<_> = entry.iter().chain([&member]).map(HeaderValue::as_bytes).collect();
            let joined = HeaderValue::from_bytes(&lines.join(&b", "[..]));
            entry.insert(joined.unwrap_or(member));
        }
    }
}

/// Splits at the first `separator`, and trims both sides. Without one, the second side is empty.
pub fn split_pair(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    match text.iter().position(|byte| *byte == separator) {
        Some(at) => (text[..at].trim_ascii(), text[at + 1..].trim_ascii()),
        None => (text.trim_ascii(), &[]),
    }
}

/// The name and value of each cookie that a request carries.
pub fn cookies(headers: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let pairs = headers.get_all(header::COOKIE).into_iter().flat_map(|line| line.as_bytes().split(|&b| b == b';'));
    pairs.filter(|pair| !pair.trim_ascii().is_empty()).map(|pair| split_pair(pair, b'='))
}

/// The `Content-Type` without its parameters; empty if there is none.
pub fn media_type(headers: &HeaderMap) -> &[u8] {
    split_pair(headers.get(header::CONTENT_TYPE).map_or(&[], HeaderValue::as_bytes), b';').0
}

pub fn is_json(headers: &HeaderMap) -> bool {
    let media_type = media_type(headers);
    media_type.eq_ignore_ascii_case(b"application/json")
        || media_type.last_chunk::<5>().is_some_and(|suffix| suffix.eq_ignore_ascii_case(b"+json"))
}

/// A reply of several parts, each of which its client acts on as it arrives.
pub fn is_in_parts(headers: &HeaderMap) -> bool {
    is_event_stream(headers) || media_type(headers).eq_ignore_ascii_case(b"multipart/mixed")
}

/// A reply that is meant to be read as it arrives, and may never end.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media_type = media_type(headers);
    let begins = |kind: &[u8]| media_type.get(..kind.len()).is_some_and(|start| start.eq_ignore_ascii_case(kind));
    begins(b"text/event-stream") || begins(b"multipart/x-mixed-replace") || begins(b"application/grpc")
}
