//! The upstream's socket as hyper sees it, with limits on reads and backpressure on writes.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connect::UpstreamIo;
use crate::net::{Charge, Pace, ReadLimit};

pub struct UpstreamStream {
    stream: Box<dyn UpstreamIo>,
    read_limit: ReadLimit,
    pace: Arc<Pace>,
    /// The memory of the TLS state. Unlike hyper's buffers, it is still in use after an upgrade to a tunnel.
    _charge: Charge,
}

impl UpstreamStream {
    pub fn new(stream: Box<dyn UpstreamIo>, pace: Arc<Pace>, charge: Charge) -> UpstreamStream {
        UpstreamStream { stream, read_limit: ReadLimit::default(), pace, _charge: charge }
    }
}

/// When an upstream refuses an upload and closes, the next write fails, and hyper would give up although the answer is
/// waiting in the socket. So that write is dropped, and the reading side finds the answer or the connection's end.
fn unless_closed<T>(polled: Poll<io::Result<T>>, done: T) -> Poll<io::Result<T>> {
    polled.map(|result| match result {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(done),
        result => result,
    })
}

impl AsyncRead for UpstreamStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let UpstreamStream { stream, read_limit, .. } = self.get_mut();
        read_limit.poll_read(stream, cx, buffer)
    }
}

impl AsyncWrite for UpstreamStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, cx: &mut Context, pieces: &[IoSlice]) -> Poll<io::Result<usize>> {
        let size = pieces.iter().map(|piece| piece.len()).sum();
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, pieces);
        if written.is_pending() {
            self.pace.note_blocked();
        }
        unless_closed(written, size)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.pace.note_flushed(cx);
        unless_closed(Pin::new(&mut self.stream).poll_flush(cx), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
