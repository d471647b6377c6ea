//! Who may go to the upstream, and when.

pub mod backoff;
pub mod fleet_locks;
pub mod flights;
pub mod hot;
pub mod leases;
pub mod limits;
pub mod locks;
pub mod refreshes;
pub mod slots;
