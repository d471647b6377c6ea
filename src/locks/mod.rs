//! Write locks, within the process and across a fleet.

pub mod distributed;
pub mod local;
pub mod write_locks;
