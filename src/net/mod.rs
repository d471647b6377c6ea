//! Sockets and their timers, for clients and the upstream alike.

mod alarm;
mod socket;
mod stream;

pub use self::alarm::Alarm;
pub use self::socket::Socket;
pub use self::stream::Stream;
