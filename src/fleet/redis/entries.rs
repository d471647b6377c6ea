//! A cache entry as a value in Redis. Of the request it holds only digests.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

use super::log::Cursor;
use super::value::{EncodedValue, StoredValue};
use crate::base::digest::Key;
use crate::cache::entry::{Entry, EntryContent, Lifetime, Selector, Stamp};
use crate::cache::record::Position;
use crate::cache::tag::Tag;

/// Fewer than a `HeaderMap` can hold, and more than an upstream may send.
const MAX_HEADERS: usize = 10_000;

/// All of an entry but its body, which is the value's payload. Changing this needs a new `value::VERSION`.
#[derive(Serialize, Deserialize)]
struct EntryMetadata<'a> {
    /// Where the fleet's log stood when the entry's fetch began.
    began: Cursor,
    status: u16,
    /// The moments of `Lifetime`, in the order of its fields.
    moments: [i64; 5],
    unsettled: bool,
    is_null: bool,
    compressible: bool,
    selector: &'a [u8],
    tags: Vec<u64>,
    headers: Vec<(&'a str, &'a [u8])>,
}

pub fn pack(entry: &Entry, began: Cursor, ttl: Duration) -> EncodedValue {
    let Lifetime { born, fresh_until, serve_stale_until, stale_if_error_until, keep_until, unsettled } = entry.lifetime;
    let headers: Vec<_> = entry.content.headers().collect();
    let metadata = EntryMetadata {
        began,
        status: entry.status.as_u16(),
        moments: [born, fresh_until, serve_stale_until, stale_if_error_until, keep_until].map(|moment| moment.0),
        unsettled,
        is_null: entry.is_null,
        compressible: entry.compressible,
        selector: &encode_selector(&entry.selector),
        tags: entry.tags.iter().map(|tag| tag.0).collect(),
        headers: headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect(),
    };
    EncodedValue::new(ttl, &metadata, &entry.content.body())
}

/// `locate` translates a cursor in the fleet's log to a position in this process, if it can.
pub fn unpack(stored: &StoredValue, key: Key, locate: impl FnOnce(Cursor) -> Option<Position>) -> Option<Entry> {
    let (metadata, body, clock) = stored.decode::<EntryMetadata>()?;
    let EntryMetadata { began, status, moments, unsettled, is_null, compressible, .. } = metadata;
    let position = locate(began)?;
    if metadata.headers.len() > MAX_HEADERS {
        return None;
    }
    let mut headers = HeaderMap::with_capacity(metadata.headers.len());
    for (name, value) in metadata.headers {
        headers.try_append(name.parse::<HeaderName>().ok()?, HeaderValue::from_bytes(value).ok()?).ok()?;
    }
    let [born, fresh_until, serve_stale_until, stale_if_error_until, keep_until] = moments.map(|at| clock.to_local(at));
    let lifetime = Lifetime { born, fresh_until, serve_stale_until, stale_if_error_until, keep_until, unsettled };
    Some(Entry {
        key,
        selector: decode_selector(metadata.selector)?,
        status: StatusCode::from_u16(status).ok()?,
        content: EntryContent::new(&headers, body),
        lifetime,
        is_null,
        compressible,
        tags: metadata.tags.into_iter().map(Tag).collect(),
        stamp: Stamp::new(position),
        compressed: Default::default(),
        compression_ordered: Default::default(),
    })
}

/// The contents of a Vary index. They carry no version, so this format must not change.
pub fn encode_selector(selector: &Selector) -> Vec<u8> {
    let vary: Vec<&str> = selector.vary().iter().map(HeaderName::as_str).collect();
    postcard::to_allocvec(&(selector.by_credential, vary)).unwrap_or_default()
}

pub fn decode_selector(bytes: &[u8]) -> Option<Selector> {
    let (by_credential, vary): (bool, Vec<&str>) = postcard::from_bytes(bytes).ok()?;
    let vary = vary.iter().map(|name| name.parse().ok()).collect::<Option<_>>()?;
    Some(Selector::new(vary, by_credential))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::time::Moment;
    use crate::{headers, seeded};

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn an_entry_keeps_its_contents_and_goes_on_ageing() {
        let (now, fields) = (Moment::now(), headers(&[("etag", "\"1\""), ("link", "a"), ("link", "b")]));
        let sent = Entry {
            key: Key::of("a"),
            selector: Selector::new(vec![http::header::ACCEPT], true),
            status: StatusCode::GONE,
            content: EntryContent::new(&fields, b"{}"),
            lifetime: Lifetime {
                fresh_until: now + SECOND * 100,
                serve_stale_until: Moment::NEVER,
                ..Lifetime::spent(now)
            },
            is_null: true,
            compressible: false,
            tags: vec![Tag(7)].into(),
            stamp: Stamp::new(Position(1)),
            compressed: Default::default(),
            compression_ordered: Default::default(),
        };
        let began = Cursor { epoch: u64::MAX, sequence: 3 };
        let stored = pack(&sent, began, SECOND * 500).aged(SECOND * 90);
        let got = unpack(&stored, sent.key, |cursor| (cursor == began).then_some(Position(9))).unwrap();
        assert_eq!(
            (&got.selector, got.status, got.is_null, &got.tags),
            (&sent.selector, sent.status, true, &sent.tags)
        );
        assert_eq!((got.content.headers().collect::<HeaderMap>(), got.content.body()), (fields, "{}".into()));
        assert_eq!(
            (got.stamp.read().0, got.lifetime.fresh_until.since(got.lifetime.born)),
            (Position(9), SECOND * 100)
        );
        assert!((SECOND * 89..=SECOND * 91).contains(&now.since(got.lifetime.born)));
        assert!(got.lifetime.serve_stale_until > now + SECOND * 1_000_000);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn junk_with_a_right_checksum_is_a_miss(junk: Vec<u8>) {
            let stored = EncodedValue::new(SECOND, &(), &junk).aged(Duration::ZERO);
            prop_assert!(unpack(&stored, Key::default(), |_| Some(Position(0))).is_none());
        }
    }
}
