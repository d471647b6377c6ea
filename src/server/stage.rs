//! The stages of a client's connection. Each stage ends by naming the next.

use super::stream::ClientStream;

pub enum Stage {
    Wait(ClientStream),
    Http2(ClientStream),
    Close(ClientStream),
    /// Sends these last bytes, and closes a connection whose client may still be sending.
    Linger(ClientStream, Vec<u8>),
    /// The connection has become a tunnel, or the client has gone.
    Nothing,
}
