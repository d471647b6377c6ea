//! Keeps the start of a streamed body, so that a request that the upstream did not take can be sent again.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;

use crate::message::body::{Body, BodyError, PollFrame};
use crate::net::{Charge, Need};

const ALWAYS_KEPT: usize = 16 * 1024;
const MOST_KEPT: usize = 4 << 20;
/// The memory overhead of each recorded chunk.
const PIECE_COST: usize = 64;

pub struct Replay(Arc<Mutex<Recording>>);

struct Recording {
    /// The chunks that the current attempt must resend before it continues with `rest`.
    again: VecDeque<Bytes>,
    rest: Body,
    /// The chunks that the current attempt has sent; `None` once the recording is given up.
    sent: Option<Vec<Bytes>>,
    charge: Charge,
    tries: usize,
}

impl Replay {
    pub fn new(rest: Body) -> Replay {
        let (again, charge) = Default::default();
        Replay(Arc::new(Mutex::new(Recording { again, rest, sent: Some(Vec::new()), charge, tries: 0 })))
    }

    /// The body from its start, or `None` if the recording was given up. The bodies of earlier attempts now fail.
    pub fn next_try(&self) -> Option<Body> {
        let recording = &mut *self.0.lock();
        for piece in recording.sent.as_mut()?.drain(..).rev() {
            recording.again.push_front(piece);
        }
        recording.tries += 1;
        Some(Body::stream(ReplayedBody { recording: self.0.clone(), number: recording.tries }))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        self.0.lock().forget();
    }
}

impl Recording {
    fn keep(&mut self, frame: &Result<Frame<Bytes>, BodyError>) {
        let (Some(sent), Some(piece)) = (&mut self.sent, frame.as_ref().ok().and_then(Frame::data_ref)) else {
            return self.forget();
        };
        let size = self.charge.bytes() + piece.len() + PIECE_COST;
        if size > ALWAYS_KEPT && (size > MOST_KEPT || !Need::Speed.has_room(piece.len())) {
            return self.forget();
        }
        self.charge.set(size);
        // A copy, since the piece may keep a much larger buffer alive.
        sent.push(Bytes::copy_from_slice(piece));
    }

    fn forget(&mut self) {
        self.sent = None;
        self.charge.set(0);
    }
}

struct ReplayedBody {
    recording: Arc<Mutex<Recording>>,
    number: usize,
}

impl http_body::Body for ReplayedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let recording = &mut *self.recording.lock();
        if recording.tries != self.number {
            return Poll::Ready(Some(Err("the request has moved to another connection".into())));
        }
        if let Some(piece) = recording.again.pop_front() {
            if let Some(sent) = &mut recording.sent {
                sent.push(piece.clone());
            }
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        let frame = ready!(Pin::new(&mut recording.rest).poll_frame(cx));
        if let Some(frame) = &frame {
            recording.keep(frame);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let recording = self.recording.lock();
        recording.tries == self.number && recording.again.is_empty() && recording.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let recording = self.recording.lock();
        let again: usize = recording.again.iter().map(Bytes::len).sum();
        recording.rest.size_hint().exact().map(|rest| SizeHint::with_exact(rest + again as u64)).unwrap_or_default()
    }
}
