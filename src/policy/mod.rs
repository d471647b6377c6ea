//! The caching rules. No I/O happens here, and the time is an argument.

pub mod breaker;
pub mod budget;
pub mod conditional;
pub mod cors;
pub mod directives;
pub mod personal;
pub mod roles;
pub mod storing;
