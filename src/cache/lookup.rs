//! What the memory holds for a request.

use std::sync::Arc;

use super::entry::Entry;
use super::outcome::Cause;
use crate::base::digest::Key;
use crate::base::time::Moment;

pub enum Lookup {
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
    /// The entry that a fetch would replace. It has expired, or a soft record names it.
    pub previous: Option<Arc<Entry>>,
    /// Something has been stored under the base key.
    pub is_known: bool,
    /// `previous` could be served, but a write may have gone unheard. So may one since any fetch that is under way.
    pub is_outage_check: bool,
}

impl Miss {
    /// For an entry that is fetched again although it could still be served.
    pub fn despite(entry: Arc<Entry>) -> Miss {
        Miss { key: entry.key, cause: Cause::Stale, previous: Some(entry), is_known: true, is_outage_check: false }
    }

    /// The copy that may answer in place of an error.
    pub fn stale_if_error(&self) -> Option<&Arc<Entry>> {
        self.previous.as_ref().filter(|entry| Moment::now() < entry.lifetime.stale_if_error_until)
    }
}
