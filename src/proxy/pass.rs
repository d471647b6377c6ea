//! Requests that change nothing and that the cache has no part in.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;

use super::Proxy;
use super::routes::Route;
use crate::admission::permit::Refusal;
use crate::admission::slots::Slot;
use crate::cache::conditional::restore_etags;
use crate::cache::outcome::{Cause, Outcome, Reason};
use crate::cache::respond::{Answer, Row};
use crate::locks::write_locks::remove_token;
use crate::message::body::Body;
use crate::server::Peer;
use crate::upstream::{self, Retry};

impl Proxy {
    /// A read that the cache cannot key is no way round its route's gate and limit.
    pub(crate) async fn bypass(
        &'static self,
        route: Arc<Route>,
        head: Parts,
        body: Body,
        peer: Peer,
        reason: Reason,
        is_capped: bool,
    ) -> Answer {
        if route.gate.is_some() {
            self.catch_up().await;
        }
        let suspect = match if route.rules.shadow { Ok(None) } else { route.screen(&head) } {
            Ok(suspect) => suspect,
            Err(refusal) => return Answer::own(*refusal),
        };
        let fetch = async {
            let _slot = match self.admit_bypass(&route, &head, is_capped).await {
                Ok(slot) => slot,
                Err(refusal) => return self.refusal(route.tally, &head.headers, refusal.problem().response()),
            };
            self.pass(&route, &head, body, &peer, Outcome::passed(Cause::Bypass, Some(reason))).await
        };
        match suspect {
            Some(suspect) => Box::pin(suspect.verify(&head.headers, fetch)).await,
            None => fetch.await,
        }
    }

    async fn admit_bypass(
        &'static self,
        route: &Route,
        head: &Parts,
        is_capped: bool,
    ) -> Result<Option<Slot>, Refusal> {
        self.charge_read(route, head, &Bytes::new()).await?;
        if is_capped { self.take_slot(route).await } else { Ok(None) }
    }

    /// A place under the cap on fills, for a read that would be a fill if it could be stored.
    pub(crate) async fn take_slot(&'static self, route: &Route) -> Result<Option<Slot>, Refusal> {
        if route.rules.shadow || route.rules.ttl.is_none_or(|ttl| ttl.is_zero()) {
            return Ok(None);
        }
        self.slots.take(&route.lanes.clients).await.map(Some).ok_or(Refusal::Busy)
    }

    pub(crate) async fn pass(&self, route: &Route, head: &Parts, body: Body, peer: &Peer, outcome: Outcome) -> Answer {
        let result = self.send(route.tally, head, &|head| send_on(head, peer), body, Retry::Allowed).await;
        let response = result.unwrap_or_else(|failure| self.failed(route.tally, &head.headers, &failure));
        self.note_status(&head.headers, response.status()).await;
        Answer { row: Row::unread(&route.rules, response.status()), ..Answer::new(response, outcome) }
    }
}

/// Makes a client's head into the one that the upstream gets.
pub fn send_on(head: &mut Parts, peer: &Peer) {
    restore_etags(&mut head.headers);
    remove_token(&mut head.headers);
    upstream::prepare(head, peer.address.as_ref());
}
