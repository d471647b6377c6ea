//! A client's socket as hyper sees it. It records reads and writes in the connection's `Activity`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::activity::{Activity, InputState, LastResponse, OutputState, RecentEvent};
use super::head_scanner::HeadScanner;
use super::target;
use crate::net::{Deadline, ReadLimit, Socket};

/// A client that stops sending has usually left, but `nc` and the like still wait for their answer.
const HALF_CLOSE_GRACE: Duration = Duration::from_secs(1);

/// The stages of a client's connection. Each stage ends by naming the next.
pub enum Stage {
    Wait(ClientStream),
    Http2(ClientStream),
    Close(ClientStream),
    /// Sends these last bytes, and closes a connection whose client may still be sending.
    Linger(ClientStream, Vec<u8>),
    /// The connection has become a tunnel, or the client has gone.
    Nothing,
}

pub struct ClientStream {
    pub socket: Socket,
    pub activity: Arc<Activity>,
    /// hyper wrote its own refusal of a malformed head. That response gives no reason, so it was dropped and a better
    /// one is owed.
    pub owes_refusal: bool,
    /// Set during a close-delimited body, so that the body does not look complete if the process dies.
    pub resets_on_close: bool,
    /// Bytes that were put back, and are read before the socket.
    replay: Bytes,
    scanner: HeadScanner,
    read_limit: ReadLimit,
    grace: Option<Deadline>,
}

impl ClientStream {
    pub fn new(socket: Socket, activity: Arc<Activity>) -> ClientStream {
        let (replay, scanner, read_limit) = Default::default();
        ClientStream {
            socket,
            activity,
            owes_refusal: false,
            resets_on_close: false,
            replay,
            scanner,
            read_limit,
            grace: None,
        }
    }

    /// Puts back bytes that hyper read but did not use.
    pub fn unread(&mut self, bytes: &[u8]) {
        self.replay = [bytes, &self.replay].concat().into();
        self.scanner = HeadScanner::default();
    }

    /// Call when hyper has let go of its buffers.
    pub fn release_buffers(&mut self, unused: &[u8]) {
        // A blank line after a request is no start of another (RFC 9112 2.2).
        let blank = unused.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.unread(&unused[blank..]);
        self.read_limit = ReadLimit::default();
        self.activity.input.store(InputState::OutsideHead);
        self.activity.head_bytes.store(0, Relaxed);
    }

    pub fn has_unread(&self) -> bool {
        !self.replay.is_empty()
    }

    pub fn take_unread(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.replay).into()
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.replay.is_empty() { self.socket.poll_readable(cx) } else { Poll::Ready(Ok(())) }
    }

    /// Marks all further bytes as not HTTP/1.
    pub fn switch(&self) {
        self.activity.input.store(InputState::Switched);
    }

    /// Whether the next bytes start a head. Never true during a body, whose bytes must not be escaped.
    fn expects_a_head(&self) -> bool {
        !(self.activity.is_body_due() || self.scanner.is_in_head())
    }

    fn note_read(&mut self, cx: &mut Context, bytes: &[u8]) -> Poll<()> {
        if bytes.is_empty() && self.activity.has_open() {
            return self.grace.get_or_insert_with(|| Deadline::after(HALF_CLOSE_GRACE)).poll(cx);
        } else if self.activity.is_body_due() {
            self.scanner = HeadScanner::default();
        } else {
            self.activity.head_bytes.store(self.activity.head_bytes.load(Relaxed) + bytes.len(), Relaxed);
            if self.scanner.scan(bytes) {
                self.activity.saw_ambiguous_head.store(true);
            }
        }
        self.activity.input.store(if self.scanner.is_in_head() { InputState::InHead } else { InputState::OutsideHead });
        Poll::Ready(())
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let ClientStream { socket, activity, replay, read_limit, .. } = &mut *self;
        if !replay.is_empty() {
            let length = replay.len().min(buffer.remaining());
            buffer.put_slice(&replay.split_to(length));
            if replay.is_empty() {
                // An empty slice would keep its allocation.
                *replay = Bytes::new();
            }
        } else if activity.is_switched() {
            ready!(Pin::new(socket).poll_read(cx, buffer))?;
        } else {
            ready!(read_limit.poll_read(socket, cx, buffer))?;
        }
        if self.activity.is_switched() {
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

impl AsyncWrite for ClientStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, pieces: &[IoSlice]) -> Poll<io::Result<usize>> {
        let ClientStream { socket, activity, owes_refusal, resets_on_close, .. } = self.get_mut();
        if activity.output.load() == OutputState::Flushed && !activity.has_open() && !activity.is_switched() {
            *owes_refusal = true;
            return Poll::Ready(Ok(pieces.iter().map(|piece| piece.len()).sum()));
        }
        if activity.last_response.load() == LastResponse::CloseDelimited && activity.has_open() && !*resets_on_close {
            *resets_on_close = true;
            socket.reset_on_close(true);
        }
        let written = Pin::new(socket).poll_write_vectored(cx, pieces);
        if written.is_ready() {
            activity.output.store(OutputState::Buffered);
            if activity.recent.load() == RecentEvent::Nothing {
                activity.recent.store(RecentEvent::Write);
            }
        } else {
            activity.output.store(OutputState::Blocked);
            activity.pace.note_blocked();
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.activity.output.store(OutputState::Flushed);
        self.activity.pace.note_flushed(cx);
        if self.grace.is_some() && !self.activity.has_open() {
            self.grace = None;
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    /// Ignored for HTTP/1, where the connection's main loop closes the socket and may send a refusal first.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.activity.is_switched() { Pin::new(&mut self.socket).poll_shutdown(cx) } else { Poll::Ready(Ok(())) }
    }
}
