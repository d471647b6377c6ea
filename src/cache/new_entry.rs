//! Makes an entry from a complete response: its variant, its tags and its lifetime.

use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use http::response::Parts;
use http::{HeaderMap, HeaderValue, header};

use super::compression::is_compressible;
use super::entry::{Entry, EntryContent, Lifetime, Selector, Stamp};
use super::key::KeyRules;
use super::memory_cache::MemoryCache;
use super::outcome::Reason;
use super::personal::{take_personal, time_left_of_login};
use super::record::Position;
use super::request::CacheRequest;
use super::storing::{Storable, ended_at};
use super::tag::{Tag, Tags};
use super::tagging;
use crate::base::time::Moment;
use crate::message::fields::{append_member, has_any, lists};

/// The fetch that an entry is made from.
pub struct EntryMaker<'a> {
    pub cache: &'a MemoryCache,
    pub key_rules: &'a KeyRules,
    pub request: &'a CacheRequest,
    /// Where the invalidation log stood, and the time, when the request was sent.
    pub position: Position,
    pub began: Moment,
}

/// What the route's rules found in a response.
pub struct Description {
    pub storable: Storable,
    pub is_null: bool,
    pub tag_names: Vec<String>,
    pub database_tags: Vec<Tag>,
}

impl EntryMaker<'_> {
    /// Leaves `head` with the entry's headers, plus those that only this caller may see.
    pub fn make(&self, head: &mut Parts, body: &[u8], description: Description, now: Moment) -> Result<Entry, Reason> {
        let Description { storable, is_null, mut tag_names, database_tags } = description;
        let request = &self.request.head.headers;
        let selector = self.key_rules.selector(&head.headers, storable.by_credential).ok_or(Reason::VaryStar)?;
        // The upstream saw the address that seawall added, which no key holds.
        if self.key_rules.varies_by(&selector, "x-forwarded-for") && !request.contains_key("x-forwarded-for") {
            return Err(Reason::Request);
        }

        tag_names.extend(tagging::named_by(&head.headers));
        let mut tags: Tags = self.request.path_tags(is_null).chain(tagging::of_names(&tag_names)?).collect();
        tags.push(self.key_rules.tag());
        tags.extend(database_tags);
        let mut lifetime = storable.lifetime;
        if self.request.key.caller.has_credentials {
            let mut fields = self.key_rules.fields(request);
            fields.retain(|field| field.in_base || selector.by_credential || selector.vary().contains(field.header));
            tags.extend(self.key_rules.credentials.entry_tags(&fields));
            if fields.iter().any(|field| field.header == header::AUTHORIZATION) {
                lifetime = within_login(lifetime, request, now)?;
            }
        }
        tags.shrink_to_fit();
        let lifetime = self.cache.settle(lifetime, &tags, self.began, now);

        let _room = self.cache.reserve(body.len())?;
        let personal = take_personal(&mut head.headers, storable.is_own_lifetime);
        let entry = Entry { is_null, tags, ..self.pack(head, body, selector, lifetime) };
        head.headers.extend(personal);
        Ok(entry)
    }

    /// Wraps a server error as an entry, for the requests that wait for its fetch. It is never stored.
    pub fn make_error(&self, head: &Parts, body: &[u8]) -> Option<Entry> {
        let selector = self.key_rules.selector(&head.headers, true)?;
        let _room = self.cache.reserve(body.len()).ok()?;
        let mut head = head.clone();
        take_personal(&mut head.headers, true);
        Some(self.pack(&mut head, body, selector, Lifetime::spent(Moment::now())))
    }

    fn pack(&self, head: &mut Parts, body: &[u8], selector: Selector, lifetime: Lifetime) -> Entry {
        let compressible = is_compressible(head.status, &head.headers, body.len());
        prepare_for_reuse(&mut head.headers, compressible);
        Entry {
            key: self.request.key.narrow(&selector, &self.request.head.headers),
            selector,
            status: head.status,
            content: EntryContent::new(&head.headers, body),
            lifetime,
            is_null: false,
            compressible,
            tags: Tags::new(),
            stamp: Stamp::new(self.position),
            compressed: Default::default(),
            compression_ordered: AtomicBool::new(false),
        }
    }
}

/// Cuts the lifetime off where the request's bearer JWT expires.
fn within_login(lifetime: Lifetime, request: &HeaderMap, now: Moment) -> Result<Lifetime, Reason> {
    match time_left_of_login(request, SystemTime::now()) {
        None => Ok(lifetime),
        Some(left) if left.is_zero() => Err(Reason::LoginExpired),
        Some(left) => Ok(ended_at(lifetime, now + left)),
    }
}

/// Puts the headers in the form that every hit sends, so that a hit need not edit them.
fn prepare_for_reuse(headers: &mut HeaderMap, compressible: bool) {
    headers.remove(header::CONTENT_LENGTH);
    if has_any(headers, &[header::AGE]) {
        headers.remove(header::AGE);
    }
    if !has_any(headers, &[header::DATE])
        && let Ok(date) = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now()))
    {
        headers.insert(header::DATE, date);
    }
    if compressible && !lists(headers, header::VARY, b"accept-encoding") {
        append_member(headers, header::VARY, const { HeaderValue::from_static("Accept-Encoding") });
    }
}
