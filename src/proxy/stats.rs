//! The state of the parts that protect the upstream, for the admin listener.

use serde::Serialize;

use super::Proxy;
use crate::coordination::hot::HotKey;
use crate::coordination::{locks, slots};
use crate::model::time::Moment;

#[derive(Serialize)]
pub struct Stats {
    pub hot_keys: Vec<HotKey>,
    pub fills: slots::Usage,
    pub locks: locks::Usage,
    /// By the route's path.
    pub open_breakers: Vec<String>,
}

impl Proxy {
    pub fn stats(&self) -> Stats {
        let routes = self.routes.load();
        let open = routes.configured.iter().chain([&routes.unrouted]).filter(|route| route.breaker.is_open());
        Stats {
            hot_keys: self.hot_keys.hottest(Moment::now()),
            fills: self.slots.usage(),
            locks: self.locks.usage(),
            open_breakers: open.map(|route| route.label().to_owned()).collect(),
        }
    }
}
