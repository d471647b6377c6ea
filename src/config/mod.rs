//! The configuration, as plain data.

mod settings;

pub use settings::*;
