//! New routes in place of the old, with all that can be kept of them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Proxy;
use super::routes::{Route, Routes, fingerprint_of};
use super::write::effects::all_named_by;
use crate::base::time::Moment;
use crate::cache::key::Keying;
use crate::cache::record::Record;
use crate::cache::tag::Tag;
use crate::config::{self, Config};
use crate::gate::Gate;

/// The routes of the configuration before, by path. At the start there are none.
#[derive(Default)]
pub struct Previous<'a>(HashMap<&'a str, Vec<&'a Arc<Route>>>);

impl<'a> Previous<'a> {
    fn of(routes: &'a Routes) -> Previous<'a> {
        let mut previous = Previous::default();
        for route in routes.all() {
            previous.0.entry(route.rules.path.as_str()).or_default().push(route);
        }
        previous
    }

    fn at(&self, rules: &config::Route) -> impl Iterator<Item = &'a Arc<Route>> {
        self.0.get(rules.path.as_str()).into_iter().flatten().copied()
    }

    /// The running route, if nothing about it has changed.
    pub fn route(&self, rules: &config::Route, keying: &Keying, configured: bool) -> Option<Arc<Route>> {
        let written = format!("{rules:?}");
        let mut alike = self.at(rules).filter(|old| old.keying.tag() == keying.tag() && old.configured == configured);
        alike.find(|old| format!("{:?}", old.rules) == written && same_gate(&old.rules, rules)).cloned()
    }

    /// The running gate if its settings are the same, or else a new one that knows of the rows its forerunners saw made.
    pub fn gate(&self, rules: &config::Route) -> Option<Arc<Gate>> {
        if let Some(old) = self.at(rules).find(|old| same_gate(&old.rules, rules)) {
            return old.gate.clone();
        }
        let gate = Gate::new(rules)?;
        let forerunners = self.0.values().flatten().filter(|old| old.rules.path.overlaps(&rules.path));
        forerunners.filter_map(|old| old.gate.as_ref()).for_each(|old| gate.inherit(old));
        Some(gate)
    }
}

fn same_gate(old: &config::Route, new: &config::Route) -> bool {
    // `Debug` hides the values of a gate's headers.
    let [old, new] = [old, new].map(|rules| {
        let written = format!("{:?}", (&rules.gate, &rules.error_when, &rules.methods));
        (written, rules.gate.as_ref().map(|gate| &gate.headers))
    });
    old == new
}

/// What a reload did.
pub struct Reloaded {
    /// The routes that are as they were.
    pub unchanged: usize,
    /// The gates that have yet to be run.
    pub new_gates: Vec<Arc<Gate>>,
}

impl Proxy {
    pub fn reload(&'static self, config: &Config) -> Reloaded {
        let swapping = self.swapping.write();
        let old = self.routes.load_full();
        let new = Arc::new(Routes::new(config, &Previous::of(&old)));
        self.routes.store(new.clone());
        drop(swapping);
        new.unrouted.advice.keep_templates_of(&config.writes);

        // Were the old settings to come back, their entries would have missed the writes in between.
        let [before, after] = [&old, &new].map(|routes| routes.all().map(|route| route.keying.tag()));
        let after: HashSet<Tag> = after.collect();
        let mut tags: Vec<Tag> = before.filter(|tag| !after.contains(tag)).collect();
        // A new rule had no say in the writes before it.
        let old_rules: HashSet<_> = old.write_rules().iter().map(|rule| fingerprint_of(rule)).collect();
        let new_rules = config.writes.iter().filter(|rule| !old_rules.contains(&fingerprint_of(rule)));
        tags.extend(new_rules.flat_map(all_named_by));
        if !tags.is_empty() {
            self.tags.append(&Record { tags, ..Record::default() }, Moment::now());
            // Other instances may still run those settings, so they get a record that names no entry. It moves the
            // fleet's log past this point, or whatever came from Redis later would count as older.
            tokio::spawn(self.publish(Record { tags: vec![Tag::named("")], ..Record::default() }));
        }

        new.configured().iter().for_each(|route| self.slots.enrol(&route.lanes));
        let staying: HashSet<_> = new.all().map(Arc::as_ptr).collect();
        let stays = |route: &&Arc<Route>| staying.contains(&Arc::as_ptr(route));
        old.all().filter(|route| !stays(route)).for_each(|route| self.slots.withdraw(&route.lanes));

        let is_new = |gate: &Arc<Gate>| !old.gated().iter().any(|gated| Arc::ptr_eq(&gated.gate, gate));
        let new_gates = self.gates().into_iter().filter(is_new).collect();
        Reloaded { unchanged: old.configured().iter().filter(stays).count(), new_gates }
    }
}
