//! Conditional and range requests, answered from a complete response (RFC 9110 13 and 14).

use std::borrow::Cow;
use std::ops::Range;

use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::directives::{date, number};
use crate::message::coding::Coding;
use crate::message::fields::{has_any, members, split_pair};

/// The request headers that can make the upstream leave out some or all of the body.
pub const PARTIAL_HEADERS: [HeaderName; 4] =
    [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE, header::RANGE, header::IF_RANGE];

/// Whether the client's copy is current. `field` reads a header of the response.
pub fn is_not_modified<'a>(request: &HeaderMap, field: impl Fn(&HeaderName) -> Option<&'a [u8]>) -> bool {
    if request.contains_key(header::IF_NONE_MATCH) {
        let opaque = |tag: &[u8]| plain_etag(without_weak_prefix(tag)).into_owned();
        let current = field(&header::ETAG).map(opaque);
        return members(request, header::IF_NONE_MATCH).any(|tag| tag == b"*" || Some(opaque(tag)) == current);
    }
    let Some(since) = request.get(header::IF_MODIFIED_SINCE).and_then(|value| date(value.as_bytes())) else {
        return false;
    };
    // RFC 9111 4.3.2: without `Last-Modified`, `Date` is used. It must be earlier, since two versions can share a date.
    match field(&header::LAST_MODIFIED) {
        Some(modified) => date(modified).is_some_and(|at| at <= since),
        None => field(&header::DATE).and_then(date).is_some_and(|at| at < since),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Portion {
    Whole,
    Bytes(Range<usize>),
    Unsatisfiable,
}

/// What `Range` and `If-Range` ask of a body of `length` bytes. Several ranges get the whole.
pub fn portion<'a>(request: &HeaderMap, length: usize, field: impl Fn(&HeaderName) -> Option<&'a [u8]>) -> Portion {
    let Some(range) = request.get(header::RANGE) else { return Portion::Whole };
    let still_current = request.get(header::IF_RANGE).map(HeaderValue::as_bytes).is_none_or(|validator| {
        !validator.starts_with(b"W/")
            && [header::ETAG, header::LAST_MODIFIED].iter().any(|n| field(n) == Some(validator))
    });
    let (unit, span) = split_pair(range.as_bytes(), b'=');
    if !still_current || !unit.eq_ignore_ascii_case(b"bytes") || !span.contains(&b'-') || length == 0 {
        return Portion::Whole;
    }
    let offset = |digits| number(digits).map(|offset| usize::try_from(offset).unwrap_or(usize::MAX));
    let (first, last) = split_pair(span, b'-');
    let wanted = match (offset(first), offset(last)) {
        (Some(first), Some(last)) if first <= last => first..last.saturating_add(1).min(length),
        (Some(first), None) if last.is_empty() => first..length,
        (None, Some(suffix)) if first.is_empty() => length.saturating_sub(suffix)..length,
        _ => return Portion::Whole,
    };
    if wanted.start < length { Portion::Bytes(wanted) } else { Portion::Unsatisfiable }
}

/// Whether `If-Range` may refer to a compressed body. A date does not say which coding the client has, and ranges are
/// cut from the plain body.
pub fn may_resume_a_coded_body(request: &HeaderMap) -> bool {
    request.get(header::IF_RANGE).is_some_and(|validator| !validator.as_bytes().ends_with(b"\""))
        && Coding::preferred(request).is_some()
}

/// The ETag of a compressed body. A strong ETag names exact bytes, so it gets a suffix; a weak one stays as it is.
pub fn coded_etag(etag: &HeaderValue, coding: Coding) -> Option<HeaderValue> {
    let open = etag.as_bytes().strip_suffix(b"\"").filter(|open| open.starts_with(b"\""))?;
    HeaderValue::from_bytes(&[open, etag_suffix(coding)].concat()).ok()
}

/// Removes seawall's suffix from the ETags in a request, so that the upstream recognises them in `If-Match`.
pub fn restore_etags(request: &mut HeaderMap) {
    const CONDITIONS: [HeaderName; 2] = [header::IF_MATCH, header::IF_NONE_MATCH];
    if !has_any(request, &CONDITIONS) {
        return;
    }
    for name in CONDITIONS {
        if members(request, &name).any(|tag| matches!(plain_etag(tag), Cow::Owned(_))) {
            let tags: Vec<Cow<[u8]>> = members(request, &name).map(plain_etag).collect();
            if let Ok(restored) = HeaderValue::from_bytes(&tags.join(&b", "[..])) {
                request.insert(name, restored);
            }
        }
    }
}

fn without_weak_prefix(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"W/").unwrap_or(tag)
}

fn plain_etag(tag: &[u8]) -> Cow<'_, [u8]> {
    let open = Coding::ALL.into_iter().find_map(|coding| tag.strip_suffix(etag_suffix(coding)));
    open.map_or(Cow::Borrowed(tag), |open| Cow::Owned([open, b"\""].concat()))
}

fn etag_suffix(coding: Coding) -> &'static [u8] {
    match coding {
        Coding::Gzip => b"+seawall-gzip\"",
        Coding::Zstd => b"+seawall-zstd\"",
    }
}

/// RFC 9111 4.3.4: a 304 validates a stored response only if their validators match.
pub fn confirms<'a>(not_modified: &HeaderMap, field: impl Fn(&HeaderName) -> Option<&'a [u8]>) -> bool {
    if let Some(tag) = not_modified.get(header::ETAG) {
        return field(&header::ETAG).map(without_weak_prefix) == Some(without_weak_prefix(tag.as_bytes()));
    }
    match (not_modified.get(header::LAST_MODIFIED), field(&header::LAST_MODIFIED)) {
        (Some(modified), Some(stored)) => date(modified.as_bytes()) == date(stored),
        _ => true,
    }
}

/// Updates stored headers from a 304 (RFC 9111 3.2), except those that describe the stored bytes.
pub fn update_from_not_modified(stored: &mut HeaderMap, not_modified: &HeaderMap) {
    const BODY_HEADERS: [&str; 6] =
        ["content-length", "content-encoding", "content-range", "content-md5", "content-digest", "etag"];
    stored.remove(header::DATE);
    for name in not_modified.keys().filter(|name| !BODY_HEADERS.contains(&name.as_str())) {
        stored.remove(name);
        for value in not_modified.get_all(name) {
            stored.append(name, value.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{headers, seeded};

    fn etag(name: &HeaderName) -> Option<&'static [u8]> {
        (name == header::ETAG).then_some(b"\"v1\"")
    }

    #[test]
    fn tags_compare_weakly_and_across_codings() {
        let matches = |tags| is_not_modified(&headers(&[("if-none-match", tags)]), etag);
        assert!(matches(r#"W/"v1""#) && matches(r#""a,b", "v1+seawall-gzip""#) && matches("*"));
        assert!(!matches(r#""v2""#));

        let coded = coded_etag(&HeaderValue::from_static("\"v1\""), Coding::Zstd).unwrap();
        let mut request = headers(&[("if-match", coded.to_str().unwrap())]);
        restore_etags(&mut request);
        assert_eq!(request["if-match"], "\"v1\"");
    }

    #[test]
    fn single_ranges_are_cut() {
        let cut = |range| portion(&headers(&[("range", range)]), 10, etag);
        assert_eq!(cut("bytes=2-4"), Portion::Bytes(2..5));
        assert_eq!(cut("bytes=8-"), Portion::Bytes(8..10));
        assert_eq!(cut("bytes=-30"), Portion::Bytes(0..10));
        assert_eq!([cut("bytes=10-"), cut("bytes=-0")], [Portion::Unsatisfiable, Portion::Unsatisfiable]);
        assert!(["bytes=4-2", "bytes=0-1,3-4", "items=0-1", "bytes=3"].iter().all(|r| cut(r) == Portion::Whole));
        assert_eq!(portion(&headers(&[("range", "bytes=2-4"), ("if-range", "\"v0\"")]), 10, etag), Portion::Whole);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_portion_lies_within_the_body(span in "[0-9]{0,22}-?[0-9]{0,22}", length in 0..50usize) {
            if let Portion::Bytes(cut) = portion(&headers(&[("range", &format!("bytes={span}"))]), length, etag) {
                prop_assert!(cut.start < cut.end && cut.end <= length);
            }
        }
    }
}
