//! What every other folder may use: the clock, digests and the memory budget.

pub mod allocator;
pub mod charge;
pub mod detach;
pub mod digest;
pub mod memory;
pub mod time;
