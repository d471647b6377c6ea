//! The present state of each part, for the admin listener.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::admission::slots;
use crate::base::time::Moment;
use crate::cache::hot_keys::HotKey;
use crate::cache::store;
use crate::gate;
use crate::locks::local as locks;
use crate::proxy::{Proxy, Suggestion};

#[derive(Serialize)]
pub struct Stats {
    pub memory: store::Usage,
    pub redis: Option<RedisState>,
    pub hot_keys: Vec<HotKey>,
    pub fills: slots::Usage,
    pub locks: locks::Usage,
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
    pub advice: Vec<String>,
}

impl Proxy {
    pub fn stats(&self) -> Stats {
        let mut states = BTreeMap::<_, RouteState>::new();
        for route in self.routes.load_full().all() {
            let state = states.entry(route.label()).or_default();
            state.shadowed |= route.rules.shadow;
            state.breaker_open |= route.breaker.is_open();
            state.gate = state.gate.take().or_else(|| route.gate.as_ref().map(|gate| gate.health()));
            state.advice.extend(route.advice.notes(route));
        }
        Stats {
            memory: self.store.usage(),
            redis: self
                .fleet
                .as_ref()
                .map(|fleet| RedisState { up: !fleet.log.is_cut_off(), unsent: fleet.log.unsent() }),
            hot_keys: self.hot_keys.hottest(Moment::now()),
            fills: self.slots.usage(),
            locks: self.locks.usage(),
            instances: self.buckets.instances(),
            open_breakers: states.iter().filter(|(_, state)| state.breaker_open).map(|(route, _)| *route).collect(),
            states,
        }
    }

    pub fn suggestions(&self) -> Vec<Suggestion> {
        self.suggestions.best(&self.routes.load_full())
    }
}
