//! Who is calling: the headers and cookies that are known to be credentials, and the tags that stand for a caller.

use http::{HeaderMap, HeaderName, header};

use super::header_kinds::{HeaderKind, header_kind};
use super::tag::Tag;
use crate::base::digest::{Digest, Key};
use crate::config;
use crate::message::fields::{cookies, split_pair};
use crate::patterns::wildcard::is_like;

/// A header or a cookie, as it enters a key.
#[derive(Clone, Copy, Debug)]
pub struct KeyField<'a> {
    pub header: &'a HeaderName,
    /// The name of the cookie or the parameter, where the header is taken apart.
    pub part: &'a [u8],
    pub value: &'a [u8],
    pub credential: bool,
    pub in_base: bool,
}

pub struct Credentials {
    /// `Authorization`, `Cookie` and `cache.credential_headers`.
    headers: Vec<HeaderName>,
    /// Those of them whose names would not give them away.
    unlikely_headers: Vec<HeaderName>,
    session_cookies: Vec<String>,
}

impl Credentials {
    pub fn new(cache: &config::Cache) -> Credentials {
        let headers = [&[header::AUTHORIZATION, header::COOKIE], &cache.credential_headers[..]].concat();
        let unlikely_headers =
            headers.iter().filter(|name| header_kind(name) != HeaderKind::Credential).cloned().collect();
        Credentials { headers, unlikely_headers, session_cookies: cache.session_cookies.clone() }
    }

    pub fn headers(&self) -> &[HeaderName] {
        &self.headers
    }

    #[inline]
    pub fn header_kind(&self, name: &HeaderName) -> HeaderKind {
        if self.unlikely_headers.contains(name) { HeaderKind::Credential } else { header_kind(name) }
    }

    /// Unless the session cookies are listed, any cookie may be one.
    pub fn lists_sessions(&self) -> bool {
        !self.session_cookies.is_empty()
    }

    pub fn is_listed_session(&self, name: &[u8], value: &[u8]) -> bool {
        let is_listed =
            |name| self.session_cookies.iter().any(|it| is_like(it.as_bytes(), name, <[u8]>::eq_ignore_ascii_case));
        is_listed(name) || hidden_cookies(value).any(is_listed)
    }

    /// A digest of a request's `Authorization` and listed session cookies, if it has any. A 401 speaks of these.
    pub fn login(&self, request: &HeaderMap) -> Option<Key> {
        let authorization = request.get_all(header::AUTHORIZATION).iter().map(|line| line.as_bytes());
        let sessions = cookies(request).filter(|(name, value)| self.is_listed_session(name, value));
        let mut digest: Option<Digest> = None;
        for value in authorization.chain(sessions.map(|(_, value)| value)) {
            digest.get_or_insert_default().part(value);
        }
        digest.as_mut().map(Digest::finish)
    }

    /// The tags of an entry that is kept for these fields. A header that only looks like a credential may be missing
    /// from the caller's writes, so it counts only for a caller who has nothing better.
    pub fn entry_tags(&self, fields: &[KeyField]) -> Vec<Tag> {
        let mut tags = self.write_tags(fields);
        if tags.iter().any(|tag| tag.is_credential()) {
            tags.retain(|tag| tag.is_credential());
        }
        tags
    }

    /// The tags that end the entries of the caller with these fields, whatever it sends besides.
    pub fn write_tags(&self, fields: &[KeyField]) -> Vec<Tag> {
        let tag = |field: &KeyField| {
            let digest =
                Digest::default().part("credential").part(field.header).part(field.part).part(field.value).finish();
            if self.headers.contains(field.header) { Tag::credential(digest) } else { Tag::of(digest) }
        };
        fields.iter().filter(|field| field.credential).map(tag).collect()
    }
}

/// Some servers also split cookies at commas and spaces, and so find `sid` in `a=1, sid=x`.
pub fn hidden_cookies(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let pairs = value.split(|byte| b", ".contains(byte)).skip(1).filter(|pair| pair.contains(&b'='));
    pairs.map(|pair| split_pair(pair, b'=').0)
}
