//! A read that goes on beyond the memory, with its route and its client.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{Method, header};
use tokio::sync::SetOnce;

use crate::admission::permit::PermitRequest;
use crate::base::detach::{ABANDONED_WEIGHT, DisconnectPolicy};
use crate::base::memory::BUDGET;
use crate::cache::outcome::Reason;
use crate::cache::request::CacheRequest;
use crate::proxy::forwarder::ClientRequest;
use crate::proxy::route::Route;
use crate::routes::graphql::GraphqlRequest;
use crate::server::Peer;

pub struct Read {
    pub route: Arc<Route>,
    pub request: CacheRequest,
    pub peer: Peer,
    /// Others may be waiting for its fetch.
    pub is_leading: AtomicBool,
    pub client_left: SetOnce<()>,
}

/// Marks a request as seawall's own, which no rate limit counts.
#[derive(Clone)]
pub struct Warming;

impl Read {
    pub fn new(route: &Arc<Route>, request: CacheRequest, peer: &Peer) -> Arc<Read> {
        let (route, peer) = (route.clone(), peer.clone());
        Arc::new(Read { route, request, peer, is_leading: AtomicBool::new(false), client_left: SetOnce::new() })
    }

    pub fn graphql(&self) -> Option<&GraphqlRequest> {
        GraphqlRequest::of(&self.request.head).map(Arc::as_ref)
    }

    pub fn as_client_request(&self) -> ClientRequest<'_> {
        ClientRequest { counters: self.route.counters, head: &self.request.head, peer: &self.peer }
    }

    /// As for a request that replaces no entry.
    pub fn as_permit_request(&self) -> PermitRequest<'_> {
        let CacheRequest { head, body, .. } = &self.request;
        PermitRequest {
            route: &self.route.load,
            limit: self.route.limit().filter(|_| head.extensions.get::<Warming>().is_none()),
            head,
            body,
            url: self.route.url_hash(&head.uri, body),
            previous: None,
            has_stale_copy: false,
        }
    }

    /// Whether a fill goes without something that identifies this caller.
    pub fn loses_credentials(&self) -> bool {
        self.request.key.caller.has_credentials
            && self.route.key_rules.omissions.drops_credentials(&self.request.head.headers)
    }

    /// Whether a fill goes without anything that the upstream may need to grant access.
    pub fn may_lose_access(&self) -> bool {
        self.route.key_rules.omissions.may_drop_access(&self.request.head)
    }

    /// Whether a fill's answer that was not stored, for this reason, may be wrong for the request as it came.
    pub fn must_go_as_sent(&self, reason: Reason) -> bool {
        self.loses_credentials() || (reason == Reason::LoginRequired && self.may_lose_access())
    }

    /// Whether `Authorization` may be a signature over the method or the range, which a whole GET would break.
    pub fn may_be_signed_as_sent(&self) -> bool {
        let head = &self.request.head;
        self.request.key.caller.has_authorization
            && !self.route.key_rules.omissions.has_header(&header::AUTHORIZATION)
            && (head.method == Method::HEAD || head.headers.contains_key(header::RANGE))
    }

    pub fn wants_events(&self) -> bool {
        let mut accepted = self.request.head.headers.get_all(header::ACCEPT).iter();
        accepted.any(|line| memchr::memmem::find(line.as_bytes(), b"text/event-stream").is_some())
    }
}

/// A miss outlives its client only while others may wait for it, and only if the memory budget has room to spare.
impl DisconnectPolicy for Arc<Read> {
    fn client_left(&self) -> Option<impl Send + 'static> {
        _ = self.client_left.set(());
        if self.is_leading.load(Relaxed) { BUDGET.try_reserve_spare(ABANDONED_WEIGHT) } else { None }
    }
}
