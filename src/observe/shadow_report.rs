//! What shadow mode has found, as lines in the log.

use super::counters::{RouteCounters, hit_ratio};
use super::suggest::Suggestion;

pub fn log(mut routes: Vec<&RouteCounters>, suggestions: &[Suggestion]) {
    routes.sort_by_key(|counters| counters.route);
    routes.dedup_by_key(|counters| counters.route);
    for counters in routes {
        let counts = counters.sum();
        let Some(ratio) = hit_ratio(&counts.shadow) else { continue };
        tracing::info!(
            route = counters.route,
            requests = counts.shadow.iter().sum::<u64>(),
            hit_ratio = (ratio * 1000.0).round() / 1000.0,
            compared = counts.compared.iter().sum::<u64>(),
            differed = counts.differed.iter().sum::<u64>(),
            differed_for_another_caller = counts.differed[1],
            "shadow report"
        );
    }
    for suggestion in suggestions {
        tracing::info!(requests = suggestion.requests, toml = suggestion.toml, "shadow suggests a route");
    }
}
