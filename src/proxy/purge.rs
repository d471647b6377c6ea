//! What the admin listener invalidates and announces.

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::parts::Proxy;
use crate::cache::record::Record;
use crate::cache::tag::{PathNode, Tag};
use crate::cache::tagging::node_at;
use crate::config::DEFAULT_SETTLE;
use crate::fleet::log::Delivery;
use crate::gate::creates::add_row;
use crate::patterns::fold::fold_path;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Purge {
    pub paths: Vec<String>,
    pub prefixes: Vec<String>,
    pub tags: Vec<String>,
    pub all: bool,
    pub soft: bool,
}

pub async fn purge(proxy: &Proxy, purge: &Purge) -> Option<Delivery> {
    let paths = purge.paths.iter().map(|path| node_at(path).here());
    let prefixes = purge.prefixes.iter().map(|prefix| node_at(prefix.trim_end_matches('*')).subtree());
    let named = purge.tags.iter().map(|name| Tag::named(name));
    let tags = paths.chain(prefixes).chain(named).chain(purge.all.then_some(Tag::ALL)).collect();
    proxy.invalidator().publish(Record { tags, soft: purge.soft, ..Record::default() }).await
}

/// Announces rows that were made behind seawall's back.
pub async fn created(proxy: &Proxy, paths: &[String]) -> Option<Delivery> {
    let (routes, headers) = (proxy.routes.snapshot(), HeaderMap::new());
    let mut record = Record { settle: DEFAULT_SETTLE, ..Record::default() };
    for path in paths {
        add_row(&mut record, &routes.gated, path, &headers);
        record.tags.extend(PathNode::lineage(&fold_path(path)).map(PathNode::here));
    }
    record.tags.sort_unstable();
    record.tags.dedup();
    proxy.invalidator().publish(record).await
}
