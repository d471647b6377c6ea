//! Who is calling: the headers and cookies that are known to be credentials, and the tags that stand for a caller.

use http::{HeaderMap, HeaderName, header};
use smallvec::SmallVec;

use super::header_kinds::{HeaderKind, header_kind};
use super::tag::Tag;
use crate::base::digest::{Digest, Key};
use crate::config;
use crate::message::fields::{cookies, split_pair};
use crate::patterns::wildcard::is_like;

/// Endings of the names of logins, without punctuation. A header's name must mention a user, since apps have tokens
/// too.
const SESSION_COOKIES: [&str; 5] = ["session", "sessionid", "sid", "token", "jwt"];
const LOGIN_HEADERS: [&str; 8] =
    ["user", "userid", "usertoken", "authtoken", "session", "sessionid", "sessiontoken", "jwt"];
const CSRF_PARTS: [&str; 4] = ["csrf", "xsrf", "antiforgery", "verificationtoken"];
/// In a fleet, each login of a request that gets 401 costs a call to Redis.
const MAX_LOGINS: usize = 8;

/// How surely a credential identifies its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Strength {
    /// A header that only looks like a credential.
    Likely,
    /// A credential that callers may share, such as an API key or a consent cookie. These count only all together.
    Shareable,
    /// A credential that belongs to one caller.
    Login,
}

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
    /// The listed headers whose names do not look like credentials.
    unlikely_headers: Vec<HeaderName>,
    session_cookies: Vec<String>,
}

impl Credentials {
    pub fn new(cache: &config::CacheSettings) -> Credentials {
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

    /// A digest for each of a request's `Authorization` and listed session cookies. A 401 invalidates these logins: the
    /// entries that were stored for one carry `Tag::of` its digest.
    pub fn logins(&self, request: &HeaderMap) -> Vec<Key> {
        let lines = request.get_all(header::AUTHORIZATION).iter();
        let authorization = lines.map(|line| digest(&header::AUTHORIZATION, b"", line.as_bytes()));
        let sessions = cookies(request).filter(|(name, value)| self.is_listed_session(name, value));
        authorization
            .chain(sessions.map(|(name, value)| digest(&header::COOKIE, name, value)))
            .take(MAX_LOGINS)
            .collect()
    }

    /// The credential tags of an entry that is keyed by these fields. Only the strongest credentials count, since the
    /// others may be missing from the caller's writes, or be sent by other callers too.
    pub fn entry_tags(&self, fields: &[KeyField]) -> Vec<Tag> {
        let strongest = fields.iter().filter_map(|field| self.strength(field)).max();
        fields.iter().filter(|field| self.strength(field) == strongest).filter_map(|field| self.tag(field)).collect()
    }

    /// The tags by which a write invalidates its caller's entries, whatever other headers the caller sends.
    pub fn write_tags(&self, fields: &[KeyField]) -> Vec<Tag> {
        fields.iter().filter_map(|field| self.tag(field)).collect()
    }

    fn tag(&self, field: &KeyField) -> Option<Tag> {
        let is_shareable = self.strength(field)? == Strength::Shareable;
        let digest = digest(field.header, field.part, field.value);
        Some(if is_shareable { Tag::credential(digest) } else { Tag::of(digest) })
    }

    /// `None` if the field identifies nobody. A CSRF token is sent with some requests only, and may change each time.
    fn strength(&self, field: &KeyField) -> Option<Strength> {
        if !field.credential {
            return None;
        }
        let is_cookie = field.header == header::COOKIE;
        if field.header == header::AUTHORIZATION || (is_cookie && self.lists_sessions()) {
            return Some(Strength::Login);
        }
        let (name, logins) =
            if is_cookie { (field.part, &SESSION_COOKIES[..]) } else { (field.header.as_ref(), &LOGIN_HEADERS[..]) };
        let letters: SmallVec<[u8; 64]> =
            name.iter().filter(|byte| byte.is_ascii_alphabetic()).map(u8::to_ascii_lowercase).collect();
        if CSRF_PARTS.iter().any(|part| letters.windows(part.len()).any(|window| window == part.as_bytes())) {
            None
        } else if logins.iter().any(|end| letters.ends_with(end.as_bytes())) {
            Some(Strength::Login)
        } else if self.headers.contains(field.header) {
            Some(Strength::Shareable)
        } else {
            Some(Strength::Likely)
        }
    }
}

fn digest(header: &HeaderName, cookie: &[u8], value: &[u8]) -> Key {
    Digest::default().part("credential").part(header).part(cookie).part(value).finish()
}

/// Some servers also split cookies at commas and spaces, and so find `sid` in `a=1, sid=x`.
pub fn hidden_cookies(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let pairs = value.split(|byte| b", ".contains(byte)).skip(1).filter(|pair| pair.contains(&b'='));
    pairs.map(|pair| split_pair(pair, b'=').0)
}
