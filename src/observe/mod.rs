//! What seawall tells its operator: counters, metrics, the access log, advice and suggestions.

pub mod advice;
pub mod counters;
pub mod evidence;
pub mod graphql;
pub mod history;
pub mod metrics;
pub mod pulse;
pub mod remedy;
pub mod request_log;
pub mod shadow_report;
pub mod shapes;
pub mod signs;
pub mod suggest;
pub mod unseen;
