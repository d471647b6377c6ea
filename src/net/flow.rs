//! Keeps the buffers of an HTTP/1 connection small. Left to itself, hyper grows each to 400 KB.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt as _, ReadBuf};

use super::charge::{Charge, Need, is_memory_short};

/// hyper doubles a buffer that a read has filled, and begins with 8 KiB. So it stays at that.
const NARROW_READ: usize = 8 * 1024 - 1;
/// Large bodies pass no faster in larger pieces, which would leave the processor's cache before they are sent.
const WIDE_READ: usize = 32 * 1024 - 1;
/// The buffer, and the pieces that are on their way from it to the other side.
const WIDE_COST: usize = 160 * 1024;
const NARROW_QUEUE: usize = 4 * 1024;
const WIDE_QUEUE: usize = 48 * 1024;

/// Reads in small pieces, and in larger ones once there is both a use and room for them.
#[derive(Default)]
pub struct ReadLimit(Charge);

impl ReadLimit {
    pub fn poll_read(
        &mut self,
        source: &mut (impl AsyncRead + Unpin),
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let limit = if self.0.bytes() == 0 { NARROW_READ } else { WIDE_READ };
        let before = buffer.filled().len();
        ready!(Pin::new(&mut source.take(limit as u64)).poll_read(cx, buffer))?;
        if buffer.filled().len() - before == NARROW_READ {
            self.0.try_set(WIDE_COST, Need::Speed);
        }
        Poll::Ready(Ok(()))
    }
}

/// Holds a body back until hyper has written what it was given. The body and the socket are polled by one task.
#[derive(Default)]
pub struct Pace {
    queued: AtomicUsize,
    is_awaited: AtomicBool,
}

impl Pace {
    /// If it is pending, `note_flushed` will wake the task.
    pub fn poll_room(&self) -> Poll<()> {
        let limit = if is_memory_short() { NARROW_QUEUE } else { WIDE_QUEUE };
        if self.queued.load(Relaxed) < limit {
            return Poll::Ready(());
        }
        self.is_awaited.store(true, Relaxed);
        Poll::Pending
    }

    pub fn note_queued(&self, bytes: usize) {
        self.queued.store(self.queued.load(Relaxed) + bytes, Relaxed);
    }

    /// Even tiny pieces wait then, since each keeps a whole read buffer alive.
    pub fn note_blocked(&self) {
        self.queued.store(WIDE_QUEUE, Relaxed);
    }

    /// hyper flushes a socket only when its own queue is empty.
    pub fn note_flushed(&self, cx: &Context) {
        self.queued.store(0, Relaxed);
        if self.is_awaited.load(Relaxed) {
            self.is_awaited.store(false, Relaxed);
            cx.waker().wake_by_ref();
        }
    }
}
