//! What lately became of the fetches for each URL, so that `explain` can speak of that URL alone.
//!
//! The tables have a fixed size, and a URL takes the place of another. They hold header names, and only hashes of values.

use std::hash::{BuildHasher as _, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use foldhash::quality::FixedState;
use http::request::Parts;
use http::{HeaderName, StatusCode, header};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::signs::Signs;
use crate::cache::entry::Entry;
use crate::cache::key::KeyRules;
use crate::cache::outcome::Reason;
use crate::message::fields::cookies;

const REFUSALS: usize = 8192;
const VARIANTS: usize = 2048;
const BODIES: usize = 4096;
const MAX_PARTS: usize = 16;
const MAX_HEADER_NAME: usize = 64;

/// Each word holds 32 bits of the URL's hash, then the status, the reason and the signs.
static LAST_REFUSALS: [AtomicU64; REFUSALS] = [const { AtomicU64::new(0) }; REFUSALS];
/// In shadow mode. Each word holds 24 bits of the URL's hash, 16 of the caller's and 24 of the body's.
static LAST_BODIES: [AtomicU64; BODIES] = [const { AtomicU64::new(0) }; BODIES];
static LAST_VARIANTS: LazyLock<Box<[Mutex<Variant>]>> =
    LazyLock::new(|| (0..VARIANTS).map(|_| Mutex::default()).collect());

/// A URL under one route's settings.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct UrlHash(u64);

/// An answer that was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnstoredAnswer {
    pub status: StatusCode,
    pub reason: Reason,
    pub signs: Signs,
}

/// An entry, and what told its request apart from others for the URL.
#[derive(Clone, Default)]
pub struct Variant {
    url: UrlHash,
    pub entry: Weak<Entry>,
    pub parts: KeyedHeaders,
}

pub type KeyedHeaders = SmallVec<[KeyedHeader; 6]>;

#[derive(Clone, PartialEq, Eq)]
pub struct KeyedHeader {
    pub name: HeaderName,
    pub is_credential: bool,
    value: u64,
}

impl UrlHash {
    pub fn of(settings: u64, request: &Parts) -> UrlHash {
        UrlHash(FixedState::default().hash_one((settings, request.uri.path(), request.uri.query())))
    }

    pub fn remember_unstored(self, has_credentials: bool, answer: UnstoredAnswer) {
        let (place, print) = self.refusal_place(has_credentials);
        let UnstoredAnswer { status, reason, signs } = answer;
        let word = print << 32 | u64::from(status.as_u16()) << 16 | (reason as u64) << 8 | u64::from(signs.0);
        if place.load(Relaxed) != word {
            place.store(word, Relaxed);
        }
    }

    pub fn forget_unstored(self, has_credentials: bool) {
        let (place, print) = self.refusal_place(has_credentials);
        if place.load(Relaxed) >> 32 == print {
            place.store(0, Relaxed);
        }
    }

    pub fn last_unstored(self, has_credentials: bool) -> Option<UnstoredAnswer> {
        let (place, print) = self.refusal_place(has_credentials);
        let word = Some(place.load(Relaxed)).filter(|word| word >> 32 == print)?;
        Some(UnstoredAnswer {
            status: StatusCode::from_u16((word >> 16) as u16).ok()?,
            reason: *Reason::ALL.get(usize::from((word >> 8) as u8))?,
            signs: Signs(word as u8),
        })
    }

    /// Returns the headers of the URL's entry before this one.
    pub fn remember_variant(self, entry: &Arc<Entry>, parts: &KeyedHeaders) -> Option<KeyedHeaders> {
        let mut place = LAST_VARIANTS[self.0 as usize % VARIANTS].try_lock()?;
        let variant = Variant { url: self, entry: Arc::downgrade(entry), parts: parts.clone() };
        let last = std::mem::replace(&mut *place, variant);
        (last.url == self).then_some(last.parts)
    }

    pub fn last_variant(self) -> Option<Variant> {
        Some(LAST_VARIANTS[self.0 as usize % VARIANTS].lock().clone()).filter(|variant| variant.url == self)
    }

    /// Whether the body is the one that the URL's last caller got. `None` unless that was another caller.
    pub fn compare_with_last_caller(self, caller: impl Hash, body: &[u8]) -> Option<bool> {
        let (caller, body) = (FixedState::default().hash_one(caller) >> 48, FixedState::default().hash_one(body) >> 40);
        let word = self.0 >> 40 << 40 | caller << 24 | body;
        let changed = LAST_BODIES[self.0 as usize % BODIES].swap(word, Relaxed) ^ word;
        (changed >> 40 == 0 && changed >> 24 != 0).then_some(changed & 0xff_ffff == 0)
    }

    /// What callers with credentials are told says little about the others, so each group has its own place.
    fn refusal_place(self, has_credentials: bool) -> (&'static AtomicU64, u64) {
        let index = (self.0 as usize ^ usize::from(has_credentials)) % REFUSALS;
        (&LAST_REFUSALS[index], (self.0 >> 32 ^ u64::from(has_credentials) << 1) | 1)
    }
}

/// The headers of a request that decide whether it gets this entry.
pub fn keyed_headers(key_rules: &KeyRules, request: &Parts, entry: &Entry) -> KeyedHeaders {
    let keyed = |name: &HeaderName, is_credential, part: &[u8], value: &[u8]| {
        let value = FixedState::default().hash_one((part, value));
        (name.as_str().len() <= MAX_HEADER_NAME).then(|| KeyedHeader { name: name.clone(), is_credential, value })
    };
    let fields = key_rules.fields(&request.headers);
    let in_key = fields.iter().filter(|field| field.in_base || entry.selector.by_credential);
    let in_key = in_key.filter_map(|field| keyed(field.header, field.credential, field.part, field.value));
    let varied = entry.selector.vary().iter();
    let varied = varied.filter_map(|name| {
        let value = request.headers.get(name)?.as_bytes();
        if name != header::COOKIE {
            return keyed(name, false, b"", value);
        }
        // The cookies that a fill leaves out split nothing.
        let sent = cookies(&request.headers).filter(|(name, value)| !key_rules.omissions.has_cookie(name, value));
        let hash = sent.fold(0, |hash: u64, cookie| FixedState::default().hash_one((hash, cookie)));
        keyed(name, false, b"", &hash.to_ne_bytes())
    });
    in_key.chain(varied).take(MAX_PARTS).collect()
}
