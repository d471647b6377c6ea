//! How methods count in routes and write rules.

use http::Method;

/// Whether a method only reads. A write rule without `methods` applies to all other methods.
pub fn is_safe(method: &Method) -> bool {
    method.is_safe() || matches!(method.as_str(), "QUERY" | "PROPFIND" | "REPORT" | "SEARCH")
}

/// Whether a method is listed. GET and HEAD count as the same.
pub fn is_among(methods: &[Method], method: &Method) -> bool {
    let is_get = |method: &Method| matches!(*method, Method::GET | Method::HEAD);
    methods.iter().any(|listed| listed == method || (is_get(listed) && is_get(method)))
}
