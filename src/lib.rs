//! A sidecar caching reverse proxy for JSON APIs. docs/architecture.md is the map.

pub mod cli;
pub mod config;
pub mod gate;
pub mod model;
pub mod server;
pub mod upstream;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
