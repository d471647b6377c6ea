//! `GET /metrics`.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;

use super::state::Stats;
use crate::auth::claim::ClaimState;
use crate::auth::login::CheckResult;
use crate::cache::outcome::{Class, Reason};
use crate::message::body::Body;
use crate::observe::counters::{CALLERS, CODES, Counts, RouteCounters, TRIALS};
use crate::observe::graphql::add_operations;
use crate::observe::metrics::*;
use crate::proxy::Proxy;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn scrape(proxy: &Proxy) -> Body {
    let mut scrape = Scrape::default();
    for counters in RouteCounters::used() {
        add_counts(&mut scrape, counters.route, &counters.sum());
    }
    add_operations(&mut scrape);
    for route in proxy.routes.load().configured() {
        route.graphql_advice.add_fields(&mut scrape);
    }
    for (route, changes) in proxy.unseen.totals() {
        scrape.add(&UNSEEN_CHANGES, &[route], changes);
    }
    add_state(&mut scrape, &Stats::of(proxy));
    if let Some(bytes) = resident_bytes() {
        scrape.add(&RESIDENT, &[], bytes);
    }
    scrape.add(&RELOAD_FAILED, &[], u8::from(HAS_RELOAD_FAILED.load(Relaxed)));
    scrape.add(&LOG_LOST, &[], LOG_LINES_LOST.load(Relaxed));
    scrape.add(&BUILD, &[env!("CARGO_PKG_VERSION")], 1);
    Body::stream(StreamBody::new(stream::iter(scrape.pieces().map(|piece| Ok(Frame::data(piece.into()))))))
}

/// A series appears with its first count, which keeps a scrape of many routes small.
fn add_counts(scrape: &mut Scrape, route: &str, counts: &Counts<u64>) {
    let mut add = |metric, labels: &[&str], counts: &[u64]| {
        for (label, count) in labels.iter().zip(counts).filter(|(_, count)| **count > 0) {
            scrape.add(metric, &[route, label], count);
        }
    };
    add(&REQUESTS, &Class::ALL.map(Class::name), &counts.requests);
    add(&RESPONSES, &CODES, &counts.responses);
    add(&NOT_STORED, &Reason::ALL.map(Reason::name), &counts.not_stored);
    add(&UPSTREAM_CALLS, &CODES, &counts.upstream_calls);
    add(&SHADOW_REQUESTS, &Class::ALL.map(Class::name), &counts.shadow);
    add(&SHADOW_COMPARED, &CALLERS, &counts.compared);
    add(&SHADOW_DIFFERED, &CALLERS, &counts.differed);
    add(&AUTH_CHECKS, &CheckResult::ALL.map(CheckResult::name), &counts.checks);
    add(&SHARED_BY_COMPARED, &TRIALS, &counts.trials);
    scrape.add(&SAVED, &[route], counts.saved());
    scrape.add_histogram(&REQUEST_DURATION, route, &counts.waits);
    scrape.add_histogram(&UPSTREAM_DURATION, route, &counts.upstream_waits);
}

fn add_state(scrape: &mut Scrape, stats: &Stats) {
    let Stats { memory, fills, locks, .. } = stats;
    scrape.add(&MEMORY, &[], memory.bytes);
    scrape.add(&MEMORY_LIMIT, &[], memory.limit);
    scrape.add(&ENTRIES, &[], memory.entries);
    scrape.add(&FILLS_LIMIT, &[], fills.max);
    for (state, count) in [("in_flight", fills.in_flight), ("refreshing", fills.refreshing), ("queued", fills.queued)] {
        scrape.add(&FILLS, &[state], count);
    }
    for (state, count) in [("held", locks.held), ("waiting", locks.waiting)] {
        scrape.add(&LOCKS, &[state], count);
    }
    if let Some(redis) = &stats.redis {
        scrape.add(&REDIS_UP, &[], u8::from(redis.up));
        scrape.add(&REDIS_OUTBOX, &[], redis.unsent);
    }
    if let Some(database) = &stats.database {
        scrape.add(&DATABASE_UP, &[], u8::from(database.up));
        scrape.add(&DATABASE_LAG, &[], database.lag_seconds);
    }
    for (route, state) in &stats.states {
        scrape.add(&BREAKER_OPEN, &[route], u8::from(state.breaker_open));
        if let Some(current) = state.shared_by {
            for name in ClaimState::ALL.map(ClaimState::name) {
                scrape.add(&SHARED_BY_STATE, &[route, name], u8::from(name == current));
            }
        }
        if let Some(gate) = &state.gate {
            scrape.add(&GATE_LOADED, &[route], u8::from(gate.loaded));
            scrape.add(&GATE_DOUBTED, &[route], u8::from(gate.doubted));
            scrape.add(&GATE_IDS, &[route], gate.ids);
            scrape.add(&GATE_FAILURES, &[route], gate.failed_loads);
        }
    }
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
