//! A read that the memory could not answer at once, as the cache and the fleet see it.

use std::sync::OnceLock;

use bytes::Bytes;
use http::Method;
use http::request::Parts;

use super::conditional::PARTIAL_HEADERS;
use super::entry::Entry;
use super::key::RequestKey;
use super::record::Position;
use super::tag::{PathNode, Tag};
use crate::base::time::Moment;
use crate::message::fields::has_any;
use crate::patterns::fold::{fold_path, without_extension};

pub struct CacheRequest {
    pub head: Parts,
    pub body: Bytes,
    pub key: RequestKey,
    pub arrived: Moment,
    /// Where the invalidation log stood on arrival. Nothing older may answer the request.
    pub position: Position,
    /// The root, each ancestor, and the path itself; then the path without its extension.
    places: OnceLock<(Vec<PathNode>, Option<PathNode>)>,
}

impl CacheRequest {
    pub fn new(head: Parts, body: Bytes, key: RequestKey, arrived: Moment, position: Position) -> CacheRequest {
        CacheRequest { head, body, key, arrived, position, places: OnceLock::new() }
    }

    /// Whether the upstream could answer the request, as sent, with less than the whole body.
    pub fn is_partial(&self) -> bool {
        self.head.method == Method::HEAD || has_any(&self.head.headers, &PARTIAL_HEADERS)
    }

    /// Whether the entry is this request's variant.
    pub fn fits(&self, entry: &Entry) -> bool {
        self.key.narrow(&entry.selector, &self.head.headers) == entry.key
    }

    /// The tags that the request's entry gets from its path. `/items/7.csv` gets those of `/items/7` too.
    pub fn path_tags(&self, is_null: bool) -> impl Iterator<Item = Tag> {
        let (lineage, stem) = self.places.get_or_init(|| {
            let path = fold_path(self.head.uri.path());
            (PathNode::lineage(&path).collect(), without_extension(&path).map(|stem| PathNode::of(&stem)))
        });
        let nodes = || lineage.iter().chain(stem);
        let subtrees = nodes().skip(1).map(|node| node.subtree());
        let nulls = nodes().filter(move |_| is_null).map(|node| node.nulls());
        subtrees.chain(nulls).chain(lineage.last().into_iter().chain(stem).map(|node| node.here()))
    }
}
