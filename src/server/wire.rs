//! The socket as hyper sees it. It notes what passes, for the watchdog.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::activity::Activity;
use super::head::HeadScanner;
use super::target;
use crate::net::Socket;

/// A client that stops sending has usually left, but `nc` and the like still wait for their answer.
const HALF_CLOSE_GRACE: Duration = Duration::from_secs(1);

pub struct Wire {
    pub socket: Socket,
    pub activity: Arc<Activity>,
    /// hyper tried to refuse a head by itself. That answer gives no reason, so it is held back for a better one.
    pub owes_refusal: bool,
    /// Closing is a reset for now, so that a body does not look complete if the process ends under it.
    pub is_guarded: bool,
    /// Read again before the socket is.
    replay: Bytes,
    scanner: HeadScanner,
    grace: Option<Pin<Box<Sleep>>>,
}

impl Wire {
    pub fn new(socket: Socket, activity: Arc<Activity>) -> Wire {
        let (replay, scanner) = Default::default();
        Wire { socket, activity, owes_refusal: false, is_guarded: false, replay, scanner, grace: None }
    }

    /// Takes back what hyper read but did not use.
    pub fn unread(&mut self, bytes: &[u8]) {
        self.replay = [bytes, &self.replay].concat().into();
        self.scanner = HeadScanner::default();
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.replay.is_empty() { self.socket.poll_readable(cx) } else { Poll::Ready(Ok(())) }
    }

    /// From here on its bytes are not HTTP/1.
    pub fn switch(&self) {
        self.activity.flags.switched.set(true);
        self.activity.flags.in_head.set(false);
    }

    /// Never true while a body is due, whose length must not change.
    fn expects_a_head(&self) -> bool {
        !(self.activity.is_body_due() || self.scanner.is_in_head())
    }

    fn note_read(&mut self, cx: &mut Context, bytes: &[u8]) -> Poll<()> {
        let flags = &self.activity.flags;
        if bytes.is_empty() && self.activity.has_open() {
            return self.grace.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSE_GRACE))).as_mut().poll(cx);
        } else if self.activity.is_body_due() {
            self.scanner = HeadScanner::default();
        } else if self.scanner.scan(bytes) {
            flags.ambiguous.set(true);
        }
        flags.in_head.set(self.scanner.is_in_head());
        Poll::Ready(())
    }
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        if self.replay.is_empty() {
            ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        } else {
            let length = self.replay.len().min(buffer.remaining());
            buffer.put_slice(&self.replay.split_to(length));
        }
        if self.activity.flags.switched.get() {
            return Poll::Ready(Ok(()));
        }
        if let Some(escaped) = self.expects_a_head().then(|| target::escaped(&buffer.filled()[before..])).flatten() {
            buffer.set_filled(before);
            self.unread(&escaped);
            return self.poll_read(cx, buffer);
        }
        self.note_read(cx, &buffer.filled()[before..]).map(Ok)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, pieces: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Wire { socket, activity, owes_refusal, is_guarded, .. } = self.get_mut();
        let flags = &activity.flags;
        if !(flags.unflushed.get() || activity.has_open() || flags.switched.get()) {
            *owes_refusal = true;
            return Poll::Ready(Ok(pieces.iter().map(|piece| piece.len()).sum()));
        }
        if flags.ends_by_close.get() && activity.has_open() && !std::mem::replace(is_guarded, true) {
            socket.reset_on_close(true);
        }
        let written = Pin::new(socket).poll_write_vectored(cx, pieces);
        flags.blocked.set(written.is_pending());
        if written.is_ready() {
            flags.wrote.set(true);
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.activity.flags.unflushed.set(false);
        if self.grace.is_some() && !self.activity.has_open() {
            self.grace = None;
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    /// An HTTP/1 connection is closed by its owner, who may have a refusal to send first.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.activity.flags.switched.get() {
            Pin::new(&mut self.socket).poll_shutdown(cx)
        } else {
            Poll::Ready(Ok(()))
        }
    }
}
