//! A sample is a copy that would have crossed between callers. It is never served, only compared with their fetches.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, StatusCode, header};

use crate::base::digest::{Digest, Key};
use crate::cache::entry::{Entry, EntryContent, Selector, Stamp};
use crate::cache::key::RequestKey;
use crate::cache::outcome::Reason;
use crate::cache::tag::Tag;

/// Where the sample for a group's entry is kept.
pub fn key(shared: &RequestKey) -> RequestKey {
    shared.within(Key::of("sample"))
}

/// A copy of `entry` under another key. `user` fetched it, where that is known.
pub fn new(entry: &Entry, key: Key, selector: Selector, user: Option<Key>) -> Arc<Entry> {
    let mut tags = entry.tags.clone();
    tags.extend(user.map(fetched_by));
    Arc::new(Entry {
        key,
        selector,
        content: EntryContent::new(&entry.content.headers().collect(), entry.content.body_bytes()),
        tags,
        stamp: Stamp::new(entry.stamp.read().0),
        compressed: Default::default(),
        compression_ordered: Default::default(),
        ..*entry
    })
}

pub fn is_fetched_by(sample: &Entry, user: Key) -> bool {
    sample.tags.contains(&fetched_by(user))
}

fn fetched_by(user: Key) -> Tag {
    Tag::of(Digest::default().part("fetched by").part(user.0).finish())
}

/// Whether an answer that could not be stored still shows that its caller is treated otherwise than the sample's.
pub fn is_contradicted(sample: StatusCode, status: StatusCode, reason: Reason) -> bool {
    let is_about_access = matches!(status.as_u16(), 200 | 301..=303 | 307 | 308 | 401..=404 | 410 | 451);
    is_about_access && (status != sample || reason == Reason::Private)
}

/// The headers in which two answers with the same content differ. Any of them may name a caller.
pub fn differing_headers(a: &HeaderMap, b: &HeaderMap) -> Vec<HeaderName> {
    let names = a.keys().chain(b.keys().filter(|name| !a.contains_key(*name)));
    names.filter(|name| !describes_the_content(name) && a.get_all(*name) != b.get_all(*name)).cloned().collect()
}

/// An entry needs these, and they differ with the moment of a fetch or with its coding.
fn describes_the_content(name: &HeaderName) -> bool {
    use header::{CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, DATE, ETAG, EXPIRES, LAST_MODIFIED, VARY};
    [CACHE_CONTROL, CONTENT_ENCODING, CONTENT_TYPE, DATE, ETAG, EXPIRES, LAST_MODIFIED, VARY].contains(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::headers;

    #[test]
    fn a_header_that_either_caller_alone_has_differs() {
        let a = headers(&[("date", "1"), ("x-user", "ann"), ("x-admin", "1"), ("link", "next")]);
        let b = headers(&[("date", "2"), ("x-user", "bob"), ("x-trial", "1"), ("link", "next")]);
        assert_eq!(differing_headers(&a, &b), ["x-user", "x-admin", "x-trial"]);
    }

    #[test]
    fn a_refusal_contradicts_a_sample_and_an_outage_does_not() {
        let contradicts =
            |status, reason| is_contradicted(StatusCode::OK, StatusCode::from_u16(status).unwrap(), reason);
        assert!(
            contradicts(403, Reason::Status) && contradicts(302, Reason::Status) && contradicts(200, Reason::Private)
        );
        assert!(!contradicts(503, Reason::Status) && !contradicts(429, Reason::Status));
        assert!(!contradicts(200, Reason::NoRoom));
    }
}
