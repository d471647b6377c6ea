//! Reads while Redis is out of reach, when another instance may have written unheard.

use std::sync::Arc;

use super::Read;
use crate::cache::entry::Entry;
use crate::cache::lookup::Miss;
use crate::cache::outcome::{Cause, Outcome};
use crate::cache::respond::Answer;
use crate::proxy::Proxy;

impl Proxy {
    #[inline]
    pub(crate) fn is_cut_off(&self) -> bool {
        self.fleet.as_ref().is_some_and(|fleet| fleet.log.is_cut_off())
    }
}

impl Read {
    /// Light traffic goes to the upstream, each read by itself, since a fetch that is under way may be old too. Only
    /// what is beyond that gets the copy.
    pub async fn answer_in_outage(self: Arc<Self>, copy: Arc<Entry>) -> Answer {
        if self.proxy.fleet().is_some_and(|fleet| fleet.outage_reads.try_spend(self.arrived).is_ok()) {
            let miss = Miss { key: copy.key, cause: Cause::Stale, previous: Some(copy), known: true };
            return self.fetch_alone(miss, true).await;
        }
        if self.proxy.is_due(&copy, &self.route, &self.head, &self.body, self.arrived) {
            self.begin_refresh(copy.clone());
        }
        self.serve(&copy, Outcome::hit(&copy, self.arrived))
    }
}
