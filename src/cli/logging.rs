//! Logs go to standard error: readable on a terminal, one JSON object a line otherwise.

use std::io::{IsTerminal as _, stderr};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

pub fn start() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).with_env_var("SEAWALL_LOG");
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy()).with_writer(stderr).with_target(false);
    if stderr().is_terminal() { logs.init() } else { logs.json().flatten_event(true).init() }
}
