//! A sidecar caching reverse proxy for JSON APIs. docs/architecture.md is the map.

pub mod admin;
pub mod admission;
pub mod app;
pub mod auth;
pub mod base;
pub mod cache;
pub mod cli;
pub mod config;
pub mod database;
pub mod fleet;
pub mod gate;
pub mod json;
pub mod locks;
pub mod message;
pub mod net;
pub mod observe;
pub mod patterns;
pub mod proxy;
pub mod routes;
pub mod server;
pub mod upstream;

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
