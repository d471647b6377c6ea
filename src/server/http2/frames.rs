//! Scans incoming frames for two facts that h2 does not report: that a head is unfinished, and how much data has
//! arrived.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncReadExt as _, ReadBuf};

use crate::server::stream::ClientStream;

/// Limits each read, because h2 reads all it can before it yields a stream, and a few bytes can decode to a large head.
pub const READ_AT_ONCE: usize = 32 * 1024;
const PREFACE: usize = 24;
const FRAME_HEADER: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

/// Shared by the parts of one connection.
pub struct FrameTracker(Mutex<FrameCounts>);

#[derive(Default)]
pub struct FrameCounts {
    /// How much more may be read before the streams that have arrived are begun.
    pub allowance: usize,
    /// Bytes of DATA since they were last taken.
    pub data_bytes: usize,
    /// DATA frames that no stream has read yet.
    pub data_frames: usize,
    /// Request bodies that are still wanted.
    pub uploads: usize,
    /// What has arrived of an unfinished head. Any other frame but DATA counts as a head too.
    pub head_bytes: usize,
    heads_finished: usize,
    header: [u8; FRAME_HEADER],
    header_bytes: usize,
    payload_left: usize,
    /// More frames must follow for the head to end.
    is_continued: bool,
}

impl FrameTracker {
    pub fn new() -> FrameTracker {
        // The preface reads as the payload of a frame that SETTINGS must follow.
        let (allowance, header) = (READ_AT_ONCE, [0, 0, 0, HEADERS, 0, 0, 0, 0, 0]);
        let (header_bytes, payload_left) = (FRAME_HEADER, PREFACE);
        let counts =
            FrameCounts { allowance, header, header_bytes, payload_left, is_continued: true, ..FrameCounts::default() };
        FrameTracker(Mutex::new(counts))
    }

    pub fn counts(&self) -> MutexGuard<'_, FrameCounts> {
        self.0.lock()
    }

    /// The sequence number of the head that is being received, if any.
    pub fn unfinished_head(&self) -> Option<usize> {
        let counts = self.counts();
        (counts.head_bytes > 0).then_some(counts.heads_finished)
    }
}

impl FrameCounts {
    fn scan(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let taken =
                if self.header_bytes < FRAME_HEADER { self.scan_header(bytes) } else { self.scan_payload(bytes) };
            bytes = &bytes[taken..];
            if self.header_bytes < FRAME_HEADER {
                continue;
            }
            if self.header[3] == DATA || (self.payload_left == 0 && !self.is_continued) {
                self.head_bytes = 0;
                self.heads_finished += 1;
            }
            if self.payload_left == 0 {
                self.header_bytes = 0;
            }
        }
    }

    fn scan_header(&mut self, bytes: &[u8]) -> usize {
        let taken = bytes.len().min(FRAME_HEADER - self.header_bytes);
        self.header[self.header_bytes..][..taken].copy_from_slice(&bytes[..taken]);
        self.header_bytes += taken;
        self.head_bytes += taken;
        if self.header_bytes == FRAME_HEADER {
            let [high, middle, low, kind, flags, ..] = self.header;
            self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
            self.is_continued = matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS == 0;
            self.data_frames += usize::from(kind == DATA && self.payload_left > 0);
        }
        taken
    }

    fn scan_payload(&mut self, bytes: &[u8]) -> usize {
        let taken = bytes.len().min(self.payload_left);
        self.payload_left -= taken;
        if self.header[3] == DATA {
            self.data_bytes += taken;
        } else {
            self.head_bytes += taken;
        }
        taken
    }
}

/// The read half of the connection, which passes the bytes through the `FrameTracker`.
pub struct CountingReader {
    pub stream: ClientStream,
    pub frames: Arc<FrameTracker>,
}

impl AsyncRead for CountingReader {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let CountingReader { stream, frames } = self.get_mut();
        let mut counts = frames.counts();
        if counts.allowance == 0 {
            // `ReceiveWindow::adjust` renews the allowance and wakes the task.
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut stream.take(counts.allowance as u64)).poll_read(cx, buffer))?;
        let read = &buffer.filled()[before..];
        counts.allowance -= read.len();
        counts.scan(read);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SETTINGS: u8 = 4;

    fn frame(kind: u8, flags: u8, size: u8) -> Vec<u8> {
        [vec![0, 0, size, kind, flags, 0, 0, 0, 1], vec![HEADERS; size.into()]].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_counts_do_not_depend_on_how_frames_are_split(data: Vec<u8>, head: u8, size in 1..40usize) {
            let mut bytes = [vec![b'P'; PREFACE], frame(SETTINGS, 0, 0)].concat();
            bytes.extend(data.iter().flat_map(|&size| frame(DATA, 0, size)));
            bytes.extend(frame(HEADERS, 0, head));
            let frames = FrameTracker::new();
            bytes.chunks(size).for_each(|piece| frames.counts().scan(piece));
            prop_assert_eq!(frames.counts().data_bytes, data.iter().map(|&size| usize::from(size)).sum::<usize>());
            prop_assert_eq!(frames.counts().head_bytes, FRAME_HEADER + usize::from(head));
            frame(CONTINUATION, END_HEADERS, head).chunks(size).for_each(|piece| frames.counts().scan(piece));
            prop_assert_eq!(frames.unfinished_head(), None);
        }
    }
}
