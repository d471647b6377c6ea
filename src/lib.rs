//! A sidecar caching reverse proxy for JSON APIs. docs/architecture.md is the map.

pub mod admin;
pub mod app;
pub mod cli;
pub mod config;
pub mod coordination;
pub mod gate;
pub mod invalidation;
pub mod memory;
pub mod metrics;
pub mod model;
pub mod net;
pub mod policy;
pub mod proxy;
pub mod redis_tier;
pub mod reload;
pub mod routing;
pub mod server;
pub mod store;
pub mod sync;
pub mod upstream;
pub mod warm;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}

#[cfg(test)]
fn headers(fields: &[(&str, &str)]) -> http::HeaderMap {
    fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}
