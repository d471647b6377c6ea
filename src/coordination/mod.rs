//! Who may go to the upstream, and when.

pub mod flights;
