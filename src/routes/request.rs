//! What a request's path and headers say about how it may be routed.

use http::{HeaderMap, HeaderName, header};

use super::tree::segments;
use crate::message::fields::{has_any, lines, members, split_pair};

/// A catch-all spares a path with one of these as a segment.
const HEALTH_CHECKS: &[&str] = &["health", "healthz", "healthcheck", "health-check", "health_check", "_health"];
/// It spares a path that begins or ends with one of these.
const PROBES: &[&str] = &["readyz", "readiness", "livez", "liveness", "startupz", "metrics", "prometheus", "actuator"];
/// Everyday words, which are probes only at the end of a short path.
const PLAIN_PROBES: &[&str] = &["ready", "live", "ping", "up", "status"];

pub fn needs_the_upstream(request: &HeaderMap) -> bool {
    has_any(request, &[header::IF_MATCH, header::IF_UNMODIFIED_SINCE])
        // A range of rows, as PostgREST takes, can come back as a 200, and cannot be cut from the whole.
        || lines(request, header::RANGE).any(|range| !split_pair(range.as_bytes(), b'=').0.eq_ignore_ascii_case(b"bytes"))
        // Java's client offers h2c with every first request; an offer may be declined.
        || members(request, header::UPGRADE).any(|protocol| protocol != b"h2c")
}

pub fn is_probe(path: &str) -> bool {
    let is_among = |names: &[&str], segment: &str| names.iter().any(|name| segment.eq_ignore_ascii_case(name));
    let (first, last) = (segments(path).next().unwrap_or_default(), segments(path).next_back().unwrap_or_default());
    segments(path).any(|segment| is_among(HEALTH_CHECKS, segment))
        || is_among(PROBES, first)
        || is_among(PROBES, last)
        || (is_among(PLAIN_PROBES, last) && segments(path).count() <= 2)
}

/// A header that `Connection` names never reaches the upstream, so it must not reach a key either:
/// `Connection: Accept-Language` would store the default language under another's name.
pub fn drop_connection_options(request: &mut HeaderMap) {
    if lines(request, header::CONNECTION).all(|value| value == "keep-alive" || value == "close") {
        return;
    }
    let named: Vec<HeaderName> = members(request, header::CONNECTION).flat_map(HeaderName::from_bytes).collect();
    let needed = [header::HOST, header::UPGRADE, header::TE, header::CONTENT_LENGTH, header::TRANSFER_ENCODING];
    for name in named.iter().filter(|name| !needed.contains(name) && *name != header::CONNECTION) {
        request.remove(name);
    }
}
