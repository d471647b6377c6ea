//! A read that the memory could not answer at once, and all that its fetch needs to know.

pub mod admit;
pub mod fill;
pub mod fleet;
pub mod keep;
pub mod lookup;
pub mod miss;
pub mod refresh;
pub mod screen;
pub mod trickle;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, Response, header};
use tokio::sync::SetOnce;

use super::Proxy;
use super::pass::send_on;
use super::respond::{Answer, Fields, Row, Selection};
use super::routes::Route;
use crate::model::body::Body;
use crate::model::digest::{Digest, Key};
use crate::model::entry::Entry;
use crate::model::fields::{has_any, lines, members};
use crate::model::fold::fold_path;
use crate::model::outcome::Outcome;
use crate::model::record::Position;
use crate::model::tag::Place;
use crate::model::time::Moment;
use crate::policy::conditional::PARTIAL_HEADERS;
use crate::routing::key::RequestKey;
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
    location: OnceLock<Location>,
}

pub struct Location {
    pub folded: Vec<String>,
    /// The root, each ancestor, and the path itself.
    pub lineage: Vec<Place>,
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
        let (left, location) = (SetOnce::new(), OnceLock::new());
        Arc::new(Read { proxy, route, head, key, arrived, position, body, left, peer, location })
    }

    pub fn location(&self) -> &Location {
        self.location.get_or_init(|| {
            let folded = fold_path(self.head.uri.path());
            Location { lineage: Place::lineage(&folded).collect(), folded }
        })
    }

    /// Whether the upstream could answer it, as sent, with less than the whole body.
    pub fn is_partial(&self) -> bool {
        self.head.method == Method::HEAD || has_any(&self.head.headers, &PARTIAL_HEADERS)
    }

    /// Whether a fill goes without something that identifies this caller.
    pub fn loses_credentials(&self) -> bool {
        self.key.caller.has_credentials && self.head.headers.keys().any(|name| self.route.keying.strips(name))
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
        for name in self.head.headers.keys() {
            if self.route.keying.strips(name) || (whole && PARTIAL_HEADERS.contains(name)) {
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
