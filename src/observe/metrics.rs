//! Each metric, declared once for the scrape and for docs/monitoring.md, and the Prometheus text format.

use std::fmt::{Display, Write as _};
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::counters::{BOUNDS_MICROS, Histogram};

/// Lines that were dropped because standard error did not take them in time.
pub static LOG_LINES_LOST: AtomicU64 = AtomicU64::new(0);
pub static HAS_RELOAD_FAILED: AtomicBool = AtomicBool::new(false);

pub struct Metric {
    pub name: &'static str,
    pub kind: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

macro_rules! metrics {
    ($($constant:ident: $kind:ident $name:literal [$($label:ident),*] $help:literal;)*) => {
        $(pub const $constant: Metric = Metric {
            name: concat!("seawall_", $name),
            kind: stringify!($kind),
            labels: &[$(stringify!($label)),*],
            help: $help,
        };)*
        pub const ALL: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    REQUESTS: counter "requests_total" [route, outcome] "Requests, by what became of them.";
    RESPONSES: counter "responses_total" [route, code] "Responses, by class of status.";
    NOT_STORED: counter "not_stored_total" [route, reason] "Reads whose answer was not stored, by reason.";
    SAVED: counter "upstream_calls_saved_total" [route] "Reads that the cache, another's fetch or the gate answered.";
    REQUEST_DURATION: histogram "request_duration_seconds" [route] "Time until the response's head.";
    UPSTREAM_CALLS: counter "upstream_calls_total" [route, code] "Calls to the upstream, refreshes included.";
    UPSTREAM_DURATION: histogram "upstream_duration_seconds" [route] "Time until the upstream's response head.";
    GRAPHQL_OPERATIONS: counter "graphql_operations_total" [route, operation, outcome] "GraphQL operations, by name.";
    GRAPHQL_UNLISTED: counter "graphql_unlisted_fills_total" [route, field] "Stored queries with this unlisted field.";
    MEMORY: gauge "cache_bytes" [] "Memory that entries hold.";
    MEMORY_LIMIT: gauge "cache_limit_bytes" [] "The setting cache.memory.";
    ENTRIES: gauge "cache_entries" [] "Items in the memory.";
    RESIDENT: gauge "resident_bytes" [] "Resident memory of the process, on Linux.";
    GATE_LOADED: gauge "gate_loaded" [route] "1 once the gate can judge ids.";
    GATE_DOUBTED: gauge "gate_doubted" [route] "1 while a complete gate answers a flood with 429.";
    GATE_IDS: gauge "gate_ids" [route] "Ids in the gate's last good load.";
    GATE_FAILURES: gauge "gate_failed_loads" [route] "Loads of the gate's source that have failed in a row.";
    BREAKER_OPEN: gauge "breaker_open" [route] "1 while the route's breaker is open.";
    FILLS: gauge "fills" [state] "Fetches for the cache: in_flight, refreshing or queued.";
    FILLS_LIMIT: gauge "fills_limit" [] "The setting upstream.max_fills.";
    LOCKS: gauge "locks" [state] "Write locks that are held, and writes that are waiting.";
    REDIS_UP: gauge "redis_up" [] "1 while Redis is in reach and its log has been caught up with.";
    REDIS_OUTBOX: gauge "redis_unsent_records" [] "Invalidations that have yet to reach Redis.";
    DATABASE_UP: gauge "database_up" [] "1 while the database's stream is live and not behind.";
    DATABASE_LAG: gauge "database_lag_seconds" [] "How far that stream is behind, or for how long it has been down.";
    AUTH_CHECKS: counter "auth_checks_total" [route, result] "Checks of a caller: grouped, ungrouped, denied or failed.";
    SHARED_BY_STATE: gauge "shared_by_state" [route, state] "1 for the state that a shared_by is in: testing, sharing or refuted.";
    SHARED_BY_COMPARED: counter "shared_by_compared_total" [route, result] "Answers within a group that were the same, or different.";
    UNSEEN_CHANGES: counter "unseen_changes_total" [route] "Refreshes that found a change which nothing had invalidated.";
    SHADOW_REQUESTS: counter "shadow_requests_total" [route, outcome] "Shadowed reads, by what they would have been.";
    SHADOW_COMPARED: counter "shadow_compared_total" [route, caller] "Copies that were compared with the real answer.";
    SHADOW_DIFFERED: counter "shadow_differed_total" [route, caller] "Copies that differed from the real answer.";
    RELOAD_FAILED: gauge "reload_failed" [] "1 while the last attempt to reload the file has failed.";
    LOG_LOST: counter "log_lines_lost_total" [] "Log lines dropped because standard error was not read in time.";
    BUILD: gauge "build_info" [version] "Always 1.";
}

/// A scrape of many routes is megabytes long, and one text that grew to that size would take several times the memory.
const PIECE: usize = 16 << 10;

/// One scrape. Samples may be added in any order, and come out grouped by metric.
pub struct Scrape(Vec<Vec<String>>);

impl Default for Scrape {
    fn default() -> Scrape {
        let heading =
            |Metric { name, kind, help, .. }: &Metric| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        Scrape(ALL.iter().map(|metric| vec![heading(metric)]).collect())
    }
}

impl Scrape {
    /// `labels` are the values for the metric's own, in their order.
    pub fn add(&mut self, metric: &Metric, labels: &[&str], value: impl Display) {
        self.line(metric, "", labels, value);
    }

    pub fn add_histogram(&mut self, metric: &Metric, route: &str, histogram: &Histogram<u64>) {
        let bounds = BOUNDS_MICROS.iter().map(|micros| (*micros as f64 / 1e6).to_string()).chain(["+Inf".to_owned()]);
        let mut count = 0;
        for (bound, within) in bounds.zip(histogram.buckets) {
            count += within;
            self.line(metric, "_bucket", &[route, &bound], count);
        }
        self.line(metric, "_sum", &[route], histogram.micros as f64 / 1e6);
        self.line(metric, "_count", &[route], count);
    }

    fn line(&mut self, metric: &Metric, suffix: &str, labels: &[&str], value: impl Display) {
        let Some(index) = ALL.iter().position(|known| known.name == metric.name) else { return };
        let pieces = &mut self.0[index];
        let mut out =
            pieces.pop_if(|last| last.len() < PIECE / 16 * 15).unwrap_or_else(|| String::with_capacity(PIECE));
        out.extend([metric.name, suffix]);
        for (index, (name, value)) in metric.labels.iter().chain(&["le"]).zip(labels).enumerate() {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            out.extend([if index == 0 { "{" } else { "," }, name, "=\"", &value, "\""]);
        }
        _ = writeln!(out, "{} {value}", if labels.is_empty() { "" } else { "}" });
        pieces.push(out);
    }

    pub fn pieces(self) -> impl Iterator<Item = String> {
        self.0.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text() {
        let mut scrape = Scrape::default();
        scrape.add(&SAVED, &["/a\"} 1\n\\"], 7);
        assert!(
            scrape
                .pieces()
                .collect::<String>()
                .contains("\nseawall_upstream_calls_saved_total{route=\"/a\\\"} 1\\n\\\\\"} 7\n")
        );
    }

    #[test]
    fn a_long_scrape_stays_grouped_and_in_order() {
        let mut scrape = Scrape::default();
        for number in 0..2000 {
            scrape.add(&GATE_IDS, &["/"], number);
            scrape.add(&SAVED, &["/"], number);
        }
        let text: String = scrape.pieces().collect();
        let values = text.lines().filter_map(|line| line.split_once("} ")?.1.parse::<u32>().ok());
        assert!(values.eq((0..2000).chain(0..2000)));
    }

    #[test]
    fn the_manual_lists_every_metric() {
        let row = |Metric { name, kind, labels, help }: &Metric| {
            format!("| `{name}` | {kind} | {} | {help} |\n", labels.join(", "))
        };
        let table: String = ALL.iter().map(row).collect();
        assert!(include_str!("../../docs/monitoring.md").contains(&table), "docs/monitoring.md needs:\n{table}");
    }
}
