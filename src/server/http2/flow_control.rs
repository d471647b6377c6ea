//! HTTP/2 flow control: charges the memory that a client can make its connection hold, and slows it when memory is
//! short.

use std::task::Context;

use super::frames::{FrameTracker, READ_AT_ONCE};
use crate::net::{Charge, Need};

pub const STREAM_WINDOW: usize = 256 * 1024;
/// The initial window of every connection (RFC 9113 6.9.2).
const LEAST_WINDOW: usize = 65_535;
/// Room for many streams, so that a few uploads that nobody reads do not hold up the others.
const MOST_WINDOW: usize = 16 * STREAM_WINDOW;
/// The memory of a frame in h2's queue, however few bytes it carries.
const FRAME_COST: usize = 256;
pub const MAX_FRAME_OVERHEAD: usize = 8192 * FRAME_COST;
/// The memory of a stream in h2's tables.
const STREAM_SLOT_COST: usize = 1024;
/// A backlog of heads and frames up to this size needs no room.
const SMALL_BACKLOG: usize = 16 * 1024;

#[derive(Default)]
pub struct ReceiveWindow {
    /// The size that the connection's window is kept at.
    window: usize,
    /// The most that the client may have sent unread. A window cannot be taken back, only used up.
    credit: usize,
    /// Bytes of DATA since the window last changed.
    received: usize,
    /// h2's tables never shrink, so these are the greatest numbers so far.
    most_streams: usize,
    most_frames: usize,
    charge: Charge,
}

impl ReceiveWindow {
    pub fn new() -> ReceiveWindow {
        ReceiveWindow { window: LEAST_WINDOW, credit: LEAST_WINDOW, ..ReceiveWindow::default() }
    }

    /// Call when every stream that was read has begun. Returns the window's new size, if it changes.
    pub fn adjust(&mut self, frames: &FrameTracker, streams: usize, cx: &Context) -> Option<usize> {
        let mut counts = frames.counts();
        let (uploads, received) = (counts.uploads, std::mem::take(&mut counts.data_bytes));
        if uploads == 0 {
            counts.data_frames = 0;
        }
        self.most_frames = self.most_frames.max(counts.data_frames).min(MAX_FRAME_OVERHEAD / FRAME_COST);
        // A head is held both as it came and decoded.
        let head = 2 * counts.head_bytes;
        // Without room nothing more is read, and the watchdog's next tick brings another try.
        let waiting = head + counts.data_frames * FRAME_COST;
        if waiting <= SMALL_BACKLOG || Need::Bulk.has_room(0) {
            if counts.allowance == 0 {
                cx.waker().wake_by_ref();
            }
            counts.allowance = READ_AT_ONCE;
        } else {
            counts.allowance = 0;
        }
        drop(counts);

        let before = self.window;
        self.resize_window(uploads, received);
        self.most_streams = self.most_streams.max(streams);
        // The least window can be filled only while there is an upload to fill it.
        let unusable = if uploads == 0 { LEAST_WINDOW } else { 0 };
        let tables = self.most_streams * STREAM_SLOT_COST + self.most_frames * FRAME_COST;
        self.charge.set(self.credit - unusable + head + tables);
        (self.window != before).then_some(self.window)
    }

    fn resize_window(&mut self, uploads: usize, received: usize) {
        self.received += received;
        if uploads == 0 {
            if self.window == LEAST_WINDOW {
                self.credit = self.credit.saturating_sub(self.received).max(LEAST_WINDOW);
            }
            (self.window, self.received) = (LEAST_WINDOW, 0);
        } else if self.received >= self.window / 2 {
            let wanted = (2 * self.window).min(uploads * STREAM_WINDOW + LEAST_WINDOW).min(MOST_WINDOW);
            if wanted > self.window && (wanted <= self.credit || Need::Speed.has_room(wanted - self.credit)) {
                (self.window, self.credit, self.received) = (wanted, self.credit.max(wanted), 0);
            }
        }
    }
}
