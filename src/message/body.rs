//! The one body type, for requests and responses alike.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt as _;

use crate::base::memory::{BUDGET, Reservation, SMALL};

pub type BodyError = Box<dyn std::error::Error + Send + Sync>;
/// The result of `poll_frame`.
pub type PollFrame<E = BodyError> = Poll<Option<Result<Frame<Bytes>, E>>>;

pub enum Body {
    /// The whole body is in memory. It is empty once it has been read.
    Whole(Bytes),
    Stream(Pin<Box<dyn http_body::Body<Data = Bytes, Error = BodyError> + Send + Sync>>),
}

impl Body {
    pub const fn empty() -> Body {
        Body::Whole(Bytes::new())
    }

    pub fn stream(body: impl http_body::Body<Data = Bytes, Error = BodyError> + Send + Sync + 'static) -> Body {
        Body::Stream(Box::pin(body))
    }

    pub fn whole(&self) -> Option<Bytes> {
        if let Body::Whole(bytes) = self { Some(bytes.clone()) } else { None }
    }
}

impl Default for Body {
    fn default() -> Body {
        Body::empty()
    }
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(bytes: T) -> Body {
        Body::Whole(bytes.into())
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        match self.get_mut() {
            Body::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Body::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Body::Stream(stream) => stream.as_mut().poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Body::Whole(bytes) => bytes.is_empty(),
            Body::Stream(stream) => stream.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Body::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Body::Stream(stream) => stream.size_hint(),
        }
    }
}

/// Reads a body into memory, in such a way that it can still be forwarded whole if reading stops early.
pub struct BodyCollector {
    read: ReservedBuffer,
    /// Data that has been read, and that `read` has no room for yet.
    next: Bytes,
    trailers: Option<Frame<Bytes>>,
    rest: Option<Body>,
    may_overdraw: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CollectEnd {
    Complete,
    TooLarge,
    /// All the data was read, and trailers follow it.
    Trailers,
    /// The memory budget is used up for now. Gathering can go on after `wait_for_room`.
    NoRoom,
}

impl BodyCollector {
    /// For the operator's own requests, whose memory is counted but never refused.
    pub fn new(body: Body) -> BodyCollector {
        BodyCollector { may_overdraw: true, ..BodyCollector::within_budget(body) }
    }

    pub fn within_budget(body: Body) -> BodyCollector {
        let read = ReservedBuffer { bytes: Vec::new(), room: BUDGET.empty() };
        BodyCollector { read, next: Bytes::new(), trailers: None, rest: Some(body), may_overdraw: false }
    }

    /// Reads to the end, or until the body is known to pass `limit` or the budget. Cancelling it loses nothing.
    pub async fn gather(&mut self, limit: usize) -> Result<CollectEnd, BodyError> {
        loop {
            if let Some(end) = self.step(limit).await? {
                return Ok(end);
            }
        }
    }

    /// Takes in one more frame; `None` while there is more to read.
    pub async fn step(&mut self, limit: usize) -> Result<Option<CollectEnd>, BodyError> {
        let limit = if self.may_overdraw { limit } else { limit.min(BUDGET.body_limit()) };
        if self.next.is_empty() && self.known_length() <= limit {
            let Some(rest) = &mut self.rest else {
                return Ok(Some(if self.trailers.is_some() { CollectEnd::Trailers } else { CollectEnd::Complete }));
            };
            match rest.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => {
                    if rest.is_end_stream() {
                        self.rest = None;
                    }
                    self.next = data;
                }
                Some(Err(trailers)) => (self.trailers, self.rest) = (Some(trailers), None),
                None => self.rest = None,
            }
        }
        if self.known_length() > limit {
            return Ok(Some(CollectEnd::TooLarge));
        }
        if let Some(capacity) = self.wanted_capacity(limit) {
            let mut room = BUDGET.empty();
            if self.may_overdraw {
                room.resize(capacity);
            } else if !room.try_grow(capacity) {
                return Ok(Some(CollectEnd::NoRoom));
            }
            self.read.move_into(room);
        }
        self.read.bytes.extend_from_slice(&std::mem::take(&mut self.next));
        Ok(None)
    }

    /// The caller sets the deadline. Cancelling it loses nothing.
    pub async fn wait_for_room(&mut self, limit: usize) {
        if let Some(capacity) = self.wanted_capacity(limit.min(BUDGET.body_limit())) {
            self.read.move_into(BUDGET.reserve(capacity).await);
        }
    }

    /// What has been read, and what is announced to follow.
    fn known_length(&self) -> usize {
        let announced = self.rest.as_ref().map_or(0, |rest| rest.size_hint().lower());
        usize::try_from(announced).unwrap_or(usize::MAX).saturating_add(self.read.bytes.len() + self.next.len())
    }

    /// `None` if `next` fits as it is.
    fn wanted_capacity(&self, limit: usize) -> Option<usize> {
        let needed = self.read.bytes.len() + self.next.len();
        if needed <= self.read.bytes.capacity() {
            return None;
        }
        let is_announced = self.rest.as_ref().is_none_or(|rest| rest.size_hint().exact().is_some());
        // An announced length is trusted once part of the body has arrived. All of it is then reserved at once, so that
        // half-read bodies cannot deadlock, each waiting for memory that the others hold.
        if is_announced && (needed > SMALL || self.known_length() <= 2 * SMALL) {
            Some(self.known_length())
        } else {
            Some(needed.next_power_of_two().min(limit).max(needed))
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.read.as_ref()
    }

    /// The body as it came, less the first `sent` bytes.
    pub fn into_body(self, sent: usize) -> Body {
        let first = Bytes::from_owner(self.read).slice(sent..);
        match (self.trailers, self.rest) {
            (None, None) if self.next.is_empty() => Body::Whole(first),
            (trailers, rest) => {
                Body::stream(PartlyRead { read: [first, self.next], trailers, rest: rest.unwrap_or_default() })
            }
        }
    }
}

/// Bytes that count towards the budget until they are dropped.
struct ReservedBuffer {
    bytes: Vec<u8>,
    room: Reservation,
}

impl ReservedBuffer {
    /// The old reservation is released last, since growing the buffer may copy it.
    fn move_into(&mut self, room: Reservation) {
        self.bytes.reserve_exact(room.bytes() - self.bytes.len());
        self.room = room;
    }
}

impl AsRef<[u8]> for ReservedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct PartlyRead {
    read: [Bytes; 2],
    trailers: Option<Frame<Bytes>>,
    rest: Body,
}

impl http_body::Body for PartlyRead {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        if let Some(data) = self.read.iter_mut().find(|data| !data.is_empty()) {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))));
        }
        match self.trailers.take() {
            Some(trailers) => Poll::Ready(Some(Ok(trailers))),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest.size_hint().exact() {
            // HTTP/1.1 carries trailers only on a body of unannounced length.
            Some(rest) if self.trailers.is_none() => {
                SizeHint::with_exact(rest + self.read.iter().map(Bytes::len).sum::<usize>() as u64)
            }
            _ => SizeHint::new(),
        }
    }
}
