//! `GET /stats`: the dashboard's data. Counts run from the start of the process.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::Listeners;
use super::health::{HealthLine, health_lines};
use super::state::{RouteState, Stats};
use super::suggested_file::suggested_file;
use crate::base::time::Moment;
use crate::cache::outcome::{Class, Reason};
use crate::observe::counters::{Counts, RouteCounters, hit_ratio};
use crate::observe::metrics::HAS_RELOAD_FAILED;
use crate::observe::suggest::Suggestion;
use crate::proxy::Proxy;
use crate::proxy::endpoints::{UnnamedEndpoint, suggestions, unnamed_endpoints};

type Named = BTreeMap<&'static str, u64>;

/// Tells a reader that the counts have begun again.
static PROCESS: LazyLock<u32> = LazyLock::new(|| fastrand::u32(..));

#[derive(Serialize)]
pub struct Overview {
    version: &'static str,
    uptime_seconds: f64,
    process: u32,
    listen: String,
    upstream: String,
    draining: bool,
    reload_failed: bool,
    health: Vec<HealthLine>,
    totals: TrafficStats,
    routes: Vec<RouteStats>,
    shapes: Vec<ShapeStats>,
    suggestions: Vec<Suggestion>,
    pub suggested_file: Option<String>,
    #[serde(flatten)]
    stats: Stats,
}

#[derive(Serialize)]
struct RouteStats {
    route: &'static str,
    #[serde(flatten)]
    traffic: TrafficStats,
    #[serde(flatten)]
    state: RouteState,
}

#[derive(Serialize)]
struct ShapeStats {
    shape: String,
    /// The route that serves it.
    route: &'static str,
    #[serde(flatten)]
    traffic: TrafficStats,
    advice: Vec<String>,
}

#[derive(Serialize)]
struct TrafficStats {
    requests: u64,
    hit_ratio: Option<f64>,
    outcomes: Named,
    not_stored: Named,
    /// Responses with a 5xx.
    errors: u64,
    saved: u64,
    upstream_calls: u64,
    /// 5xx, or no response.
    upstream_errors: u64,
    upstream_seconds: f64,
    shadow: Option<Shadow>,
}

#[derive(Serialize)]
struct Shadow {
    requests: u64,
    hit_ratio: f64,
    outcomes: Named,
    compared: u64,
    differed: u64,
    compared_for_another_caller: u64,
    differed_for_another_caller: u64,
}

pub(super) fn overview(proxy: &Proxy, listeners: &Listeners, is_draining: bool) -> Overview {
    let mut stats = Stats::of(proxy);
    let mut states = std::mem::take(&mut stats.states);
    let mut totals = Counts::default();
    let mut routes = Vec::new();
    for counters in RouteCounters::used() {
        let counts = counters.sum();
        totals.merge(&counts, |count| *count);
        let state = states.remove(counters.route).unwrap_or_default();
        routes.push(RouteStats { route: counters.route, traffic: TrafficStats::of(&counts), state });
    }
    let idle = |(route, state)| RouteStats { route, traffic: TrafficStats::of(&Counts::default()), state };
    routes.extend(states.into_iter().map(idle));
    routes.sort_by_key(|route| Reverse(route.traffic.requests));

    let table = proxy.routes.snapshot();
    let endpoints = unnamed_endpoints(&table);
    let mut shapes: Vec<_> = endpoints.iter().map(ShapeStats::of).collect();
    shapes.sort_by_key(|shape| Reverse(shape.traffic.requests));
    let suggestions = suggestions(&endpoints);
    let reload_failed = HAS_RELOAD_FAILED.load(Ordering::Relaxed);
    Overview {
        version: env!("CARGO_PKG_VERSION"),
        uptime_seconds: Moment::now().since(Moment(0)).as_secs_f64(),
        process: *PROCESS,
        listen: listeners.clients.to_string(),
        upstream: table.upstream.to_string(),
        draining: is_draining,
        reload_failed,
        health: health_lines(&stats, reload_failed, is_draining),
        totals: TrafficStats::of(&totals),
        routes,
        shapes,
        suggested_file: (!suggestions.is_empty())
            .then(|| suggested_file(listeners, &table, proxy.database.as_ref(), &suggestions)),
        suggestions,
        stats,
    }
}

impl ShapeStats {
    fn of(endpoint: &UnnamedEndpoint) -> ShapeStats {
        ShapeStats {
            shape: endpoint.shapes.pattern.clone(),
            route: endpoint.route.label(),
            traffic: TrafficStats::of(&endpoint.shapes.counts),
            advice: endpoint.notes(),
        }
    }
}

impl TrafficStats {
    fn of(counts: &Counts<u64>) -> TrafficStats {
        let ([unanswered, .., server_errors], [.., errors]) = (counts.upstream_calls, counts.responses);
        TrafficStats {
            requests: counts.total(),
            hit_ratio: hit_ratio(&counts.requests),
            outcomes: named(Class::ALL.map(Class::name), counts.requests),
            not_stored: named(Reason::ALL.map(Reason::name), counts.not_stored),
            errors,
            saved: counts.saved(),
            upstream_calls: counts.upstream_calls.iter().sum(),
            upstream_errors: unanswered + server_errors,
            upstream_seconds: counts.upstream_waits.micros as f64 / 1e6,
            shadow: hit_ratio(&counts.shadow).map(|hit_ratio| Shadow {
                requests: counts.shadow.iter().sum(),
                hit_ratio,
                outcomes: named(Class::ALL.map(Class::name), counts.shadow),
                compared: counts.compared.iter().sum(),
                differed: counts.differed.iter().sum(),
                compared_for_another_caller: counts.compared[1],
                differed_for_another_caller: counts.differed[1],
            }),
        }
    }
}

fn named<const N: usize>(names: [&'static str; N], counts: [u64; N]) -> Named {
    names.into_iter().zip(counts).filter(|(_, count)| *count > 0).collect()
}
