//! What the proxy tells its operator: counts, the access log, advice, explanations and shadow mode.

pub mod advice;
pub mod explain;
pub mod shadow;
pub mod stats;
pub mod suggest;
pub mod visit;
