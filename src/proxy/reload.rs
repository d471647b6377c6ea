//! New routes in place of the old, with all that can be kept of them.

use std::collections::HashSet;
use std::sync::Arc;

use super::background::keep_gate_loaded;
use super::parts::{Proxy, database_interests};
use super::routes::Routes;
use crate::cache::record::Record;
use crate::cache::tag::Tag;
use crate::cache::tagging::all_named_by;
use crate::config::{self, Config};

/// Returns the number of routes that are as they were.
pub fn reload(proxy: &'static Proxy, config: &Config, upstream: &'static config::UpstreamSettings) -> usize {
    let (old, new) = proxy.routes.replace(config);
    if let Some(database) = &proxy.database {
        database.reload(database_interests(config));
    }
    proxy.unseen.forget();
    new.unrouted.advice.keep_templates_of(&config.writes);

    let tags = outdated_by(&old, &new);
    if !tags.is_empty() {
        proxy.cache.invalidate(&Record { tags, ..Record::default() });
        // Other instances may still run the old settings, so they get a record that names no entry. It moves the
        // fleet's log past this point, or whatever came from Redis later would count as older.
        tokio::spawn(proxy.invalidator().publish(Record { tags: vec![Tag::named("")], ..Record::default() }));
    }

    for route in new.configured() {
        proxy.admission.add_route(&route.load);
    }
    let staying: HashSet<_> = new.all().map(Arc::as_ptr).collect();
    for route in old.all().filter(|route| !staying.contains(&Arc::as_ptr(route))) {
        proxy.admission.remove_route(&route.load);
    }
    for gated in &new.gated {
        if !old.gated.iter().any(|running| Arc::ptr_eq(&running.gate, &gated.gate)) {
            tokio::spawn(keep_gate_loaded(proxy, gated.gate.clone(), upstream));
        }
    }
    old.configured().iter().filter(|route| staying.contains(&Arc::as_ptr(route))).count()
}

/// The tags of the entries that cannot be trusted under the new settings, or if the old ones come back.
fn outdated_by(old: &Routes, new: &Routes) -> Vec<Tag> {
    let staying: HashSet<Tag> = new.all().map(|route| route.key_rules.tag()).collect();
    let mut tags: Vec<Tag> =
        old.all().map(|route| route.key_rules.tag()).filter(|tag| !staying.contains(tag)).collect();
    // A new rule had no say in the writes before it.
    let old_rules: HashSet<_> = old.write_rules().iter().map(|rule| rule.fingerprint()).collect();
    for rule in new.write_rules().iter().filter(|rule| !old_rules.contains(&rule.fingerprint())) {
        tags.extend(all_named_by(rule));
    }
    tags
}
