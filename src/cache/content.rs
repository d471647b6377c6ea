//! An entry's headers and body, packed into one allocation of their own.
//!
//! A hit mostly waits for RAM, so all that it sends is contiguous. Copying also frees the connection's read buffer.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf as _, BufMut as _, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::base::charge::{BodyCharge, ChargedBody};

macro_rules! names {
    ($($name:literal)*) => { [$(HeaderName::from_static($name)),*] };
}

/// These header names are packed as their index. Their order matters only to speed.
static COMMON: [HeaderName; 34] = names! {
    "date" "content-type" "cache-control" "etag" "server" "vary" "last-modified" "expires" "content-encoding"
    "content-language" "accept-ranges" "allow" "link" "location" "pragma" "x-powered-by" "x-request-id" "x-runtime"
    "x-total-count" "access-control-allow-origin" "access-control-allow-credentials" "access-control-expose-headers"
    "x-content-type-options" "x-frame-options" "x-xss-protection" "x-dns-prefetch-control" "x-download-options"
    "x-permitted-cross-domain-policies" "strict-transport-security" "content-security-policy" "referrer-policy"
    "cross-origin-opener-policy" "cross-origin-resource-policy" "origin-agent-cluster"
};
/// Marks a name that is not in `COMMON`. The name's length and text follow.
const SPELLED_OUT: u8 = u8::MAX;

const LENGTH: usize = size_of::<u32>();

#[derive(Clone, Debug)]
pub struct EntryContent {
    /// Where the body starts; for each header its name, the length of its value and the value; then the body.
    packed: Arc<[u8]>,
    charge: BodyCharge,
}

enum Name<'a> {
    Common(&'static HeaderName),
    SpelledOut(&'a [u8]),
}

/// None of these carries anything personal.
pub fn is_common(name: &HeaderName) -> bool {
    COMMON.contains(name)
}

impl EntryContent {
    pub fn new(headers: &HeaderMap, body: &[u8]) -> EntryContent {
        let mut fields = Vec::with_capacity(64 * headers.len());
        let put = |fields: &mut Vec<u8>, text: &[u8]| {
            fields.put_u32_le(text.len() as u32);
            fields.put_slice(text);
        };
        for (name, value) in headers {
            match COMMON.iter().position(|common| common == name) {
                Some(index) => fields.put_u8(index as u8),
                None => {
                    fields.put_u8(SPELLED_OUT);
                    put(&mut fields, name.as_ref());
                }
            }
            put(&mut fields, value.as_bytes());
        }
        let body_start = LENGTH + fields.len();
        // Made in place, since an `Arc` made from a `Vec` would copy the body a second time.
        let mut packed: Arc<[u8]> = std::iter::repeat_n(0, body_start + body.len()).collect();
        let mut room = Arc::make_mut(&mut packed);
        room.put_u32_le(body_start as u32);
        room.put_slice(&fields);
        room.put_slice(body);
        EntryContent { charge: BodyCharge::of(packed.len()), packed }
    }

    pub fn headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        self.lend().headers()
    }

    pub fn body(&self) -> Bytes {
        self.lend().body()
    }

    /// The body, for a caller that keeps none of it.
    pub fn body_bytes(&self) -> &[u8] {
        &self.packed[self.body_start()..]
    }

    /// Touches several CPU cache lines at once, so that their loads overlap.
    pub fn preload(&self) {
        // For large content, touch only the headers: the body is often sent from its compressed copy.
        let lines = if self.packed.len() <= 2048 { 32 } else { 4 };
        std::hint::black_box(self.packed.iter().step_by(64).take(lines).fold(0, |any, byte| any | byte));
    }

    pub fn lend(&self) -> LocalContent<'_> {
        LocalContent { content: self, shared: Bytes::from_owner(ChargedBody(self.packed.clone(), self.charge.clone())) }
    }

    /// The first value of a header.
    pub fn header(&self, wanted: &HeaderName) -> Option<&[u8]> {
        let found = self.fields().find(|(name, _)| match name {
            Name::Common(name) => *name == wanted,
            Name::SpelledOut(name) => *name == wanted.as_str().as_bytes(),
        });
        found.map(|(_, value)| &self.packed[value])
    }

    /// The allocator rounds a size up by as much as a quarter.
    pub fn weight(&self) -> usize {
        mimalloc::good_size(self.packed.len())
    }

    pub fn charged(&self) -> usize {
        BodyCharge::size_for(self.packed.len())
    }

    fn body_start(&self) -> usize {
        (&self.packed[..]).get_u32_le() as usize
    }

    fn fields(&self) -> impl Iterator<Item = (Name<'_>, Range<usize>)> {
        let end = self.body_start();
        let mut rest = &self.packed[LENGTH..end];
        let take = move |rest: &mut &[u8]| {
            let length = rest.try_get_u32_le().ok()? as usize;
            let start = end - rest.len();
            *rest = rest.get(length..)?;
            Some(start..start + length)
        };
        std::iter::from_fn(move || {
            let name = match COMMON.get(usize::from(rest.try_get_u8().ok()?)) {
                Some(name) => Name::Common(name),
                None => Name::SpelledOut(&self.packed[take(&mut rest)?]),
            };
            Some((name, take(&mut rest)?))
        })
    }
}

/// A handle with a reference count of its own, so that workers that slice one hot entry do not contend for a counter.
pub struct LocalContent<'a> {
    content: &'a EntryContent,
    shared: Bytes,
}

impl<'a> LocalContent<'a> {
    pub fn body(&self) -> Bytes {
        self.shared.slice(self.content.body_start()..)
    }

    pub fn headers(self) -> impl Iterator<Item = (HeaderName, HeaderValue)> + 'a {
        self.content.fields().filter_map(move |(name, value)| {
            let name = match name {
                Name::Common(name) => name.clone(),
                Name::SpelledOut(name) => HeaderName::from_bytes(name).ok()?,
            };
            Some((name, HeaderValue::from_maybe_shared(self.shared.slice(value)).ok()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{headers, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_packed_comes_out_unchanged(
            fields in prop::collection::vec(("etag|vary|x-runtime|[a-c]{1,300}", "[ -~]{0,300}"), 0..8),
            body in prop::collection::vec(any::<u8>(), 0..50),
        ) {
            let given = headers(&fields.iter().map(|(name, value)| (&**name, &**value)).collect::<Vec<_>>());
            let content = EntryContent::new(&given, &body);
            prop_assert_eq!(content.body(), body);
            prop_assert!(given.keys().all(|name| content.header(name) == Some(given[name].as_bytes())));
            prop_assert_eq!(content.headers().collect::<HeaderMap>(), given);
        }
    }
}
