//! The Bloom gate answers floods of ids that do not exist, and never a real id with 404. docs/gate.md has the rules.

mod bloom_gate;
mod check;
pub mod creates;
pub mod gated_route;
mod id;
mod known;
mod readings;
mod refusals;
mod reload;
mod reply;
pub mod screen;
mod sharing;
mod source;
#[cfg(test)]
mod tests;
mod trust;
mod verify_budget;

pub use self::bloom_gate::{Gate, Health, Verdict, feed_for};
pub use self::check::Check;
pub use self::id::is_text;
pub use self::readings::splits;
pub use self::trust::DistrustReason;
