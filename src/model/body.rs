//! The one body type, for requests and responses alike.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt as _;

pub type BodyError = Box<dyn std::error::Error + Send + Sync>;

pub enum Body {
    /// All of it is at hand; empty once it has been read.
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

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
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

/// Reads a body into memory without losing the means to send it on whole.
pub struct Gatherer {
    read: BytesMut,
    trailers: Option<Frame<Bytes>>,
    rest: Option<Body>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Gathered {
    Complete,
    TooLarge,
    /// All the data was read, and trailers follow it.
    Trailers,
}

impl Gatherer {
    pub fn new(body: Body) -> Gatherer {
        Gatherer { read: BytesMut::new(), trailers: None, rest: Some(body) }
    }

    /// Reads to the end, or until more than `limit` bytes are known to come. Cancelling it loses nothing.
    pub async fn gather(&mut self, limit: usize) -> Result<Gathered, BodyError> {
        loop {
            if let Some(end) = self.step(limit).await? {
                return Ok(end);
            }
        }
    }

    /// Reads one more frame; `None` while there is more to read.
    pub async fn step(&mut self, limit: usize) -> Result<Option<Gathered>, BodyError> {
        let announced = self.rest.as_ref().map_or(0, |rest| rest.size_hint().lower());
        if announced.saturating_add(self.read.len() as u64) > limit as u64 {
            return Ok(Some(Gathered::TooLarge));
        }
        let Some(rest) = &mut self.rest else {
            return Ok(Some(if self.trailers.is_some() { Gathered::Trailers } else { Gathered::Complete }));
        };
        match rest.frame().await.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => {
                if rest.is_end_stream() {
                    self.rest = None;
                }
                self.read.extend_from_slice(&data);
            }
            Some(Err(trailers)) => (self.trailers, self.rest) = (Some(trailers), None),
            None => self.rest = None,
        }
        Ok(None)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.read
    }

    /// The body as it came, less the first `sent` bytes.
    pub fn into_body(self, sent: usize) -> Body {
        let first = self.read.freeze().slice(sent..);
        match (self.trailers, self.rest) {
            (None, None) => Body::Whole(first),
            (trailers, rest) => Body::stream(Resumed { first, trailers, rest: rest.unwrap_or_default() }),
        }
    }
}

struct Resumed {
    first: Bytes,
    trailers: Option<Frame<Bytes>>,
    rest: Body,
}

impl http_body::Body for Resumed {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if !self.first.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.first)))));
        }
        match self.trailers.take() {
            Some(trailers) => Poll::Ready(Some(Ok(trailers))),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest.size_hint().exact() {
            // HTTP/1.1 carries trailers only on a body of unannounced length.
            Some(rest) if self.trailers.is_none() => SizeHint::with_exact(rest + self.first.len() as u64),
            _ => SizeHint::new(),
        }
    }
}
