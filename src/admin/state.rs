//! The present state of each part, for the admin listener.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::admission::slots::SlotUsage;
use crate::base::time::Moment;
use crate::cache::hot_keys::HotKey;
use crate::cache::store::StoreUsage;
use crate::database::{self, Database};
use crate::gate;
use crate::locks::local::LockUsage;
use crate::observe::pulse::{PULSE, Waiting};
use crate::proxy::Proxy;

#[derive(Serialize)]
pub struct Stats {
    pub memory: StoreUsage,
    pub redis: Option<RedisState>,
    pub database: Option<database::StreamHealth>,
    pub hot_keys: Vec<HotKey>,
    pub waiting: Waiting,
    pub fills: SlotUsage,
    pub locks: LockUsage,
    /// Those that share the fleet's rate limits, when last counted.
    pub instances: u32,
    /// By the route's path.
    pub open_breakers: Vec<&'static str>,
    /// Routes that differ only in their methods share a label, and so a state.
    #[serde(skip)]
    pub states: BTreeMap<&'static str, RouteState>,
}

#[derive(Serialize)]
pub struct RedisState {
    pub up: bool,
    pub unsent: usize,
}

#[derive(Default, Serialize)]
pub struct RouteState {
    pub shadowed: bool,
    pub breaker_open: bool,
    pub gate: Option<gate::Health>,
    /// `testing`, `sharing` or `refuted`.
    pub shared_by: Option<&'static str>,
    pub advice: Vec<String>,
}

impl Stats {
    pub fn of(proxy: &Proxy) -> Stats {
        let mut states = BTreeMap::<_, RouteState>::new();
        let routes = proxy.routes.snapshot();
        for route in routes.all() {
            let state = states.entry(route.label()).or_default();
            state.shadowed |= route.rules.shadow;
            state.breaker_open |= route.load.is_breaker_open();
            if state.gate.is_none() {
                state.gate = route.gate.as_ref().map(|gated| gated.gate.health());
            }
            state.shared_by = state.shared_by.or(route.claim.as_ref().map(|claim| claim.state().name()));
            state.advice.extend(route.notes(proxy.database.as_ref()));
        }
        for report in proxy.unseen.reports() {
            states.entry(report.route).or_default().advice.push(report.advice);
        }
        if let Some(note) = proxy.unseen.misplaced_purge() {
            states.entry(routes.unrouted.label()).or_default().advice.push(note);
        }
        states.entry(routes.rehearsal.label()).or_default().advice.extend(routes.rehearsal.advice.notes());
        let log = proxy.fleet.as_ref().map(|fleet| fleet.log());
        Stats {
            memory: proxy.cache.usage(),
            redis: log.map(|log| RedisState { up: !log.is_cut_off(), unsent: log.unsent() }),
            database: proxy.database.as_ref().map(Database::health),
            hot_keys: proxy.cache.hot_keys(),
            waiting: PULSE.waiting(Moment::now()),
            fills: proxy.admission.usage(),
            locks: proxy.locks.usage(),
            instances: proxy.admission.buckets.instances(),
            open_breakers: states.iter().filter(|(_, state)| state.breaker_open).map(|(route, _)| *route).collect(),
            states,
        }
    }
}
