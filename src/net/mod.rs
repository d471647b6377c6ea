//! Sockets, for clients and the upstream alike.

mod socket;
mod stream;

pub use self::socket::Socket;
pub use self::stream::Stream;
