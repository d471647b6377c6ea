//! Keeps the buffers of an HTTP/1 connection small. Left to itself, hyper grows each to 400 KB.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt as _, ReadBuf};

use super::charge::{Charge, Need, is_memory_short};

/// hyper starts with an 8 KiB buffer and doubles it whenever a read fills it. Reading one byte less prevents that.
const NARROW_READ: usize = 8 * 1024 - 1;
/// Larger reads are no faster, because the data would leave the CPU's cache before it is sent on.
const WIDE_READ: usize = 32 * 1024 - 1;
/// The memory of the wide buffer, and of the chunks in transit from it.
const WIDE_COST: usize = 160 * 1024;
const NARROW_QUEUE: usize = 4 * 1024;
const WIDE_QUEUE: usize = 48 * 1024;

/// Limits the size of reads. The limit widens once a read reaches it and the memory budget has room.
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

/// Backpressure: pauses a body until hyper has written its earlier chunks. One task polls both the body and the socket.
#[derive(Default)]
pub struct Pace {
    queued: AtomicUsize,
    is_awaited: AtomicBool,
}

impl Pace {
    /// After `Pending`, `note_flushed` wakes the task.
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

    /// While the socket is blocked, even tiny chunks must wait, since each keeps a whole read buffer alive.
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
