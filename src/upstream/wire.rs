//! The upstream's connection as hyper sees it.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, ReadBuf};

use super::connect::Stream;

/// hyper doubles a buffer that a read has filled, up to 400 KB a connection. Just short of 32 KiB it stops there, and
/// large bodies pass no slower, since what is read is still in the processor's cache when it is sent.
const MAX_READ: u64 = 32 * 1024 - 1;

pub struct Wire(pub Box<dyn Stream>);

/// When an upstream refuses an upload and closes, the next write fails, and hyper would give up although the answer is
/// waiting in the socket. So that write is dropped, and the reading side finds the answer or the connection's end.
fn unless_closed<T>(polled: Poll<io::Result<T>>, done: T) -> Poll<io::Result<T>> {
    polled.map(|result| match result {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(done),
        result => result,
    })
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut (&mut self.0).take(MAX_READ)).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write(cx, bytes), bytes.len())
    }

    fn poll_write_vectored(mut self: Pin<&mut Self>, cx: &mut Context, pieces: &[IoSlice]) -> Poll<io::Result<usize>> {
        let size = pieces.iter().map(|piece| piece.len()).sum();
        unless_closed(Pin::new(&mut self.0).poll_write_vectored(cx, pieces), size)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.0).poll_flush(cx), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
