//! All that instances share through Redis.

pub mod leases;
pub mod log;
pub mod redis;
pub mod shared_cache;
