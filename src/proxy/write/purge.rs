//! What the admin listener invalidates and announces.

use http::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::cache::record::Record;
use crate::cache::tag::{Place, Tag};
use crate::cache::tagging::place_of;
use crate::config::DEFAULT_SETTLE;
use crate::gate::creates::add_row;
use crate::patterns::fold::fold_path;
use crate::proxy::Proxy;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Purge {
    pub paths: Vec<String>,
    pub prefixes: Vec<String>,
    pub tags: Vec<String>,
    pub all: bool,
    pub soft: bool,
}

impl Proxy {
    pub async fn purge(&self, purge: &Purge) {
        let paths = purge.paths.iter().map(|path| place_of(path).here());
        let prefixes = purge.prefixes.iter().map(|prefix| place_of(prefix.trim_end_matches('*')).subtree());
        let named = purge.tags.iter().map(|name| Tag::named(name));
        let tags = paths.chain(prefixes).chain(named).chain(purge.all.then_some(Tag::ALL)).collect();
        self.publish(Record { tags, soft: purge.soft, ..Record::default() }).await;
    }

    /// Announces rows that were made behind seawall's back.
    pub async fn created(&self, paths: &[String]) {
        let (routes, headers) = (self.routes.load_full(), HeaderMap::new());
        let mut record = Record { settle: DEFAULT_SETTLE, ..Record::default() };
        for path in paths {
            add_row(&mut record, routes.gated(), path, &headers);
            record.tags.extend(Place::lineage(&fold_path(path)).map(Place::here));
        }
        record.tags.sort_unstable();
        record.tags.dedup();
        self.publish(record).await;
    }
}
