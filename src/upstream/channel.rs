//! An HTTP/2 connection to the upstream, which gRPC calls share.

use std::sync::Arc;

use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Instant;

use super::connect::{Connector, MAX_AGE, Protocol};
use super::failure::Failure;
use crate::message::body::Body;
use crate::net::Charge;

/// The fewest concurrent streams that RFC 9113 6.5.2 advises a server to allow. Further calls get another connection.
const MAX_CALLS: u32 = 100;
const STREAM_WINDOW: u32 = 32 * 1024;
const SEND_BUFFER: usize = 8 * 1024;
pub const CALL_COST: usize = STREAM_WINDOW as usize + SEND_BUFFER;
const CHANNEL_COST: usize = 96 * 1024;

/// A channel closes once it has left the pool and its last call has ended.
#[derive(Clone)]
pub struct Channel {
    pub sender: http2::SendRequest<Body>,
    /// The pool holds one clone, and each call another.
    opened: Arc<Instant>,
}

impl Channel {
    pub async fn open(connector: &Connector, deadline: Instant) -> Result<Channel, Failure> {
        let charge = Charge::of(CHANNEL_COST);
        let stream = connector.connect(Protocol::Http2, deadline).await?;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // Every call has a window's worth to itself, so one that is not read holds up no other.
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(STREAM_WINDOW * MAX_CALLS);
        builder.max_send_buf_size(SEND_BUFFER);
        let handshake = builder.max_header_list_size(64 * 1024).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(|error| Failure::of_exchange(&error, false))?;
        tokio::spawn(async move {
            let _charge = charge;
            connection.await
        });
        Ok(Channel { sender, opened: Arc::new(Instant::now()) })
    }

    pub fn is_same(&self, other: &Channel) -> bool {
        Arc::ptr_eq(&self.opened, &other.opened)
    }

    pub fn is_current(&self) -> bool {
        !self.sender.is_closed() && self.opened.elapsed() < MAX_AGE
    }

    pub fn has_room(&self) -> bool {
        self.is_current() && Arc::strong_count(&self.opened) <= MAX_CALLS as usize
    }
}
