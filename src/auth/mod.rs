//! Sharing among logged-in callers. docs/logins.md has the rules.
//!
//! A `check` asks the app who is calling. Its answer is reduced to a `login`, which names the caller's `group`.
//! A route's `claim` that a group's answers are the same is tested with `sample`s before anything is shared.

pub mod check;
pub mod claim;
pub mod group;
pub mod login;
pub mod sample;
