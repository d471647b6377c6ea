//! Sockets with their timers and their memory, for clients and the upstream alike.

mod alarm;
mod charge;
mod deadline;
mod flow;
mod socket;
pub mod tls;

pub use self::alarm::Alarm;
pub use self::charge::{Charge, Need, Pauses, is_memory_short};
pub use self::deadline::{Deadline, Grace, timeout, timeout_at};
pub use self::flow::{Pace, ReadLimit};
pub use self::socket::Socket;
