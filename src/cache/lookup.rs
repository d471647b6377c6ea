//! What the memory holds for a request, as a decision.

use std::sync::Arc;

use http::HeaderMap;

use super::entry::Entry;
use super::key::RequestKey;
use super::outcome::Cause;
use super::store::Lookup;
use super::tag_table::Validity;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::proxy::Proxy;

pub enum Found {
    Fresh(Arc<Entry>),
    /// To be served while a refresh runs.
    Stale(Arc<Entry>),
    Miss(Miss),
}

#[derive(Clone)]
pub struct Miss {
    /// The narrowest key known for the request.
    pub key: Key,
    pub cause: Cause,
    /// An entry that has expired, or that a soft record names.
    pub previous: Option<Arc<Entry>>,
    /// Something has been stored under the base key.
    pub known: bool,
}

impl Miss {
    /// The copy that may stand in for an error.
    pub fn cover(&self) -> Option<&Arc<Entry>> {
        self.previous.as_ref().filter(|entry| Moment::now() < entry.life.cover_until)
    }
}

impl Proxy {
    pub(crate) fn look_up(&self, key: &RequestKey, request: &HeaderMap, now: Moment) -> Found {
        self.decide(self.store.get(key.base, |selector| key.narrow(selector, request)), now)
    }

    /// Serving, shadow mode and `explain` all go by this.
    pub(crate) fn decide(&self, lookup: Lookup, now: Moment) -> Found {
        let miss = |cause, previous| Found::Miss(Miss { key: lookup.key, cause, previous, known: lookup.known });
        let Some(entry) = lookup.entry else {
            return miss(if lookup.known { Cause::VaryMiss } else { Cause::UriMiss }, None);
        };
        let trusted = self.fleet.as_ref().is_none_or(|fleet| !fleet.distrusts(&entry, now));
        match self.validity(&entry) {
            Validity::Valid if trusted && now < entry.life.fresh_until => Found::Fresh(entry),
            Validity::Valid if trusted && now < entry.life.serve_until => Found::Stale(entry),
            Validity::Valid
                if trusted && now < entry.life.cover_until && self.timely_refreshes.is_running(entry.key) =>
            {
                Found::Stale(entry)
            }
            Validity::Valid | Validity::Soft if now < entry.life.keep_until => miss(Cause::Stale, Some(entry)),
            _ => miss(Cause::UriMiss, None),
        }
    }

    pub(crate) fn validity(&self, entry: &Entry) -> Validity {
        self.tags.check(&entry.tags, &entry.stamp)
    }
}
