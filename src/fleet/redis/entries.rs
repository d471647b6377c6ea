//! The stored form of an entry. It holds nothing of the request but digests.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::log::Cursor;
use super::store::{EncodedValue, StoredValue};
use super::wire::{Reader, Writer};
use crate::base::digest::Key;
use crate::cache::entry::{Entry, EntryContent, Lifetime, Selector, Stamp};
use crate::cache::record::Position;

/// Fewer than a header table can hold, and more than an upstream may send.
const MAX_HEADERS: u64 = 10_000;

/// `began` is where the fleet's log stood when the entry's fetch began.
pub fn pack(entry: &Entry, began: Cursor, life: Duration) -> EncodedValue {
    let body = entry.content.body();
    EncodedValue::with_payload(body.len(), life, |out, now| {
        let Lifetime { born, fresh_until, serve_stale_until, stale_if_error_until, keep_until, unsettled } =
            entry.lifetime;
        out.number(began.epoch).number(began.sequence).flags([entry.is_null, entry.compressible, unsettled]);
        for moment in [born, fresh_until, serve_stale_until, stale_if_error_until, keep_until] {
            out.moment(moment, now);
        }
        out.bytes(directions(&entry.selector)).tags(&entry.tags).number(entry.status.as_u16().into());
        out.number(entry.content.headers().count() as u64);
        for (name, value) in entry.content.headers() {
            out.bytes(name).bytes(value);
        }
        out.bytes(&body);
    })
}

/// `locate` gives the local position that corresponds to a cursor, if there is one.
pub fn unpack(stored: &StoredValue, key: Key, locate: impl FnOnce(Cursor) -> Option<Position>) -> Option<Entry> {
    let (mut from, written) = stored.open()?;
    let position = locate(Cursor { epoch: from.number()?, sequence: from.number()? })?;
    let [null, compressible, unsettled] = from.flags()?;
    let mut moment = || from.moment(written);
    let life = Lifetime {
        born: moment()?,
        fresh_until: moment()?,
        serve_stale_until: moment()?,
        stale_if_error_until: moment()?,
        keep_until: moment()?,
        unsettled,
    };
    let (selector, tags) = (selector(from.bytes()?)?, from.tags()?.into());
    let status = StatusCode::from_u16(from.number()?.try_into().ok()?).ok()?;
    let mut headers = HeaderMap::new();
    for _ in 0..from.number().filter(|count| *count <= MAX_HEADERS)? {
        let (name, value) = (HeaderName::from_bytes(from.bytes()?), HeaderValue::from_bytes(from.bytes()?));
        headers.try_append(name.ok()?, value.ok()?).ok()?;
    }
    Some(Entry {
        key,
        selector,
        status,
        content: EntryContent::new(&headers, from.bytes()?),
        lifetime: life,
        is_null: null,
        compressible,
        tags,
        stamp: Stamp::new(position),
        compressed: Default::default(),
        compression_ordered: Default::default(),
    })
}

/// What a signpost says.
pub fn directions(selector: &Selector) -> Vec<u8> {
    let mut out = Writer::default();
    out.flags([selector.by_credential]).number(selector.vary().len() as u64);
    for name in selector.vary() {
        out.bytes(name);
    }
    out.0
}

pub fn selector(directions: &[u8]) -> Option<Selector> {
    let mut from = Reader(directions);
    let [by_credential] = from.flags()?;
    Some(Selector::new(from.list(|from| HeaderName::from_bytes(from.bytes()?).ok())?, by_credential))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::time::Moment;
    use crate::cache::tag::Tag;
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
            let stored = EncodedValue::new(SECOND, |out, _| out.0.extend(&junk)).aged(Duration::ZERO);
            prop_assert!(unpack(&stored, Key::default(), |_| Some(Position(0))).is_none());
        }
    }
}
