//! A read that the memory could not answer at once, and all that its fetch needs to know.

pub mod fill;
pub mod miss;
pub mod outage;
pub mod refresh;
pub mod slow_body;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, Response, header};
use tokio::sync::SetOnce;

use super::Proxy;
use super::pass::send_on;
use super::routes::Route;
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;
use crate::cache::conditional::PARTIAL_HEADERS;
use crate::cache::entry::Entry;
use crate::cache::key::RequestKey;
use crate::cache::outcome::{Detail, Outcome};
use crate::cache::record::Position;
use crate::cache::respond::{Answer, Fields, Row, Selection};
use crate::cache::tag::Place;
use crate::message::body::Body;
use crate::message::fields::{has_any, lines, members};
use crate::patterns::fold::fold_path;
use crate::server::Peer;
use crate::upstream::{Failure, Retry};

pub struct Read {
    pub proxy: &'static Proxy,
    pub route: Arc<Route>,
    pub head: Parts,
    pub key: RequestKey,
    pub arrived: Moment,
    /// Where the invalidation log stood on arrival. Nothing older may answer it.
    pub position: Position,
    pub body: Bytes,
    /// Set if the client leaves while a fill that it began goes on.
    pub left: SetOnce<()>,
    peer: Peer,
    lineage: OnceLock<Vec<Place>>,
}

impl Read {
    pub fn new(
        proxy: &'static Proxy,
        route: Arc<Route>,
        head: Parts,
        body: Bytes,
        peer: &Peer,
        key: RequestKey,
        arrived: Moment,
    ) -> Arc<Read> {
        let (position, peer) = (proxy.tags.position(), peer.clone());
        let (left, lineage) = (SetOnce::new(), OnceLock::new());
        Arc::new(Read { proxy, route, head, key, arrived, position, body, left, peer, lineage })
    }

    /// The root, each ancestor, and the path itself.
    pub fn lineage(&self) -> &[Place] {
        self.lineage.get_or_init(|| Place::lineage(&fold_path(self.head.uri.path())).collect())
    }

    /// Whether the upstream could answer it, as sent, with less than the whole body.
    pub fn is_partial(&self) -> bool {
        self.head.method == Method::HEAD || has_any(&self.head.headers, &PARTIAL_HEADERS)
    }

    /// Whether a fill goes without something that identifies this caller.
    pub fn loses_credentials(&self) -> bool {
        self.key.caller.has_credentials && self.route.keying.omissions.drops_credentials(&self.head.headers)
    }

    /// Whether a fill goes without anything that the upstream may need to grant access.
    pub fn may_lose_access(&self) -> bool {
        self.route.keying.omissions.may_drop_access(&self.head)
    }

    /// Whether `Authorization` may be a signature over the method or the range, which a whole GET would break.
    pub fn may_be_signed_as_sent(&self) -> bool {
        self.key.caller.has_authorization
            && !self.route.keying.omissions.has_header(&header::AUTHORIZATION)
            && (self.head.method == Method::HEAD || self.head.headers.contains_key(header::RANGE))
    }

    pub fn hint_key(&self) -> Key {
        hint_key(&self.key)
    }

    pub fn fits(&self, entry: &Entry) -> bool {
        self.key.narrow(&entry.selector, &self.head.headers) == entry.key
    }

    /// Whether the entry is for this caller's credentials alone.
    pub fn is_personal(&self, entry: &Entry) -> bool {
        self.key.caller.has_credentials && entry.selector.by_credential
    }

    /// Makes the head that of a fill. With `whole`, it asks for all of the answer, whatever the client wanted.
    pub fn adapt_for_fill(&self, head: &mut Parts, whole: bool) {
        if self.route.rules.ttl != Some(Duration::ZERO) {
            self.route.keying.omissions.apply(head);
        }
        if whole && has_any(&head.headers, &PARTIAL_HEADERS) {
            for name in PARTIAL_HEADERS {
                head.headers.remove(name);
            }
        }
        if whole && head.method == Method::HEAD {
            head.method = Method::GET;
        }
    }

    /// Sends the request as it came, apart from what `adapt` changes.
    pub async fn send(&self, adapt: impl Fn(&mut Parts) + Sync) -> Result<Response<Body>, Failure> {
        let adapt = |head: &mut Parts| {
            send_on(head, &self.peer);
            adapt(head);
        };
        self.proxy.send(self.route.tally, &self.head, &adapt, self.body.clone().into(), Retry::Allowed).await
    }

    pub fn failed(&self, failure: &Failure) -> Response<Body> {
        self.proxy.failed(self.route.tally, &self.head.headers, failure)
    }

    pub fn serve(&self, entry: &Arc<Entry>, outcome: Outcome) -> Answer {
        // Without Redis, this instance cannot know that no other has written since the entry's fetch began.
        let outcome = if self.proxy.is_cut_off() { outcome.with_detail(Detail::Stale) } else { outcome };
        self.serve_with(Fields::Spare(HeaderMap::new()), entry, outcome)
    }

    pub fn serve_with(&self, fields: Fields, entry: &Arc<Entry>, outcome: Outcome) -> Answer {
        let response = Selection::new(entry, &self.head, &self.proxy.compressor).response(fields, Moment::now());
        Answer { row: Row::of(entry.status, entry.null), ..Answer::new(response, outcome) }
    }
}

/// What callers with credentials are told says little about the others, so each group has its own hint.
pub fn hint_key(key: &RequestKey) -> Key {
    if key.caller.has_credentials { Digest::default().part(key.base.0).finish() } else { key.base }
}

/// A header that `Connection` names never reaches the upstream, so it must not reach a key either:
/// `Connection: Accept-Language` would store the default language under another's name.
pub fn drop_connection_options(request: &mut HeaderMap) {
    if lines(request, header::CONNECTION).all(|value| value == "keep-alive" || value == "close") {
        return;
    }
    let named: Vec<HeaderName> = members(request, header::CONNECTION).flat_map(HeaderName::from_bytes).collect();
    let needed = [header::HOST, header::UPGRADE, header::TE, header::CONTENT_LENGTH, header::TRANSFER_ENCODING];
    for name in named.iter().filter(|name| !needed.contains(name) && *name != header::CONNECTION) {
        request.remove(name);
    }
}
