//! What seawall tells its operator: counters, metrics, the access log, advice and suggestions.

pub mod advice;
pub mod counters;
pub mod graphql;
pub mod metrics;
pub mod request_log;
pub mod shadow_report;
pub mod suggest;
