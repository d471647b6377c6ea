//! Reading header fields.

use http::header::{self, AsHeaderName};
use http::{HeaderMap, HeaderName};

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

/// The members of a comma-separated field, over all of its lines. A comma inside quotes does not separate.
pub fn members(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    headers.get_all(name).into_iter().flat_map(|line| split_list(line.as_bytes()))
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

/// Splits at the first `separator`, and trims both sides. Without one, the second side is empty.
pub fn split_pair(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    match memchr::memchr(separator, text) {
        Some(at) => (text[..at].trim_ascii(), text[at + 1..].trim_ascii()),
        None => (text.trim_ascii(), &[]),
    }
}

/// The name and value of each cookie that a request carries.
pub fn cookies(headers: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let pairs = headers.get_all(header::COOKIE).into_iter().flat_map(|line| line.as_bytes().split(|&b| b == b';'));
    pairs.filter(|pair| !pair.trim_ascii().is_empty()).map(|pair| split_pair(pair, b'='))
}

/// The `Content-Type` without its parameters, in lower case; empty if there is none.
pub fn media_type(headers: &HeaderMap) -> Vec<u8> {
    let value = headers.get(header::CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    split_pair(value, b';').0.to_ascii_lowercase()
}

pub fn is_json(headers: &HeaderMap) -> bool {
    let media_type = media_type(headers);
    media_type == b"application/json" || media_type.ends_with(b"+json")
}

/// A reply that is meant to be read as it arrives, and may never end.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media_type = media_type(headers);
    [&b"text/event-stream"[..], b"multipart/x-mixed-replace", b"application/grpc"]
        .iter()
        .any(|t| media_type.starts_with(t))
}
