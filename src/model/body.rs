//! The one body type, for requests and responses alike.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use bytes::Bytes;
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
    read: Held,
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
        Gatherer { read: Held::default(), trailers: None, rest: Some(body) }
    }

    /// Reads to the end, or until the body is known to pass `limit` or the budget of all bodies. Cancelling it loses nothing.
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
        if announced.saturating_add(self.bytes().len() as u64) > limit as u64 || self.read.is_past_budget(limit) {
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
                self.read.push(&data, announced as usize);
            }
            Some(Err(trailers)) => (self.trailers, self.rest) = (Some(trailers), None),
            None => self.rest = None,
        }
        Ok(None)
    }

    pub fn bytes(&self) -> &[u8] {
        self.read.as_ref()
    }

    /// The body as it came, less the first `sent` bytes.
    pub fn into_body(self, sent: usize) -> Body {
        let first = Bytes::from_owner(self.read).slice(sent..);
        match (self.trailers, self.rest) {
            (None, None) => Body::Whole(first),
            (trailers, rest) => Body::stream(Resumed { first, trailers, rest: rest.unwrap_or_default() }),
        }
    }
}

/// Bytes in memory. Those past `SMALL` count towards one budget for the process, until they are dropped.
#[derive(Default)]
struct Held(Vec<u8>);

const SMALL: usize = 64 << 10;
const LEAST_BUDGET: usize = 128 << 20;
static HELD: AtomicUsize = AtomicUsize::new(0);

impl Held {
    /// `announced` counts `data` too. It is trusted with a small allocation only.
    fn push(&mut self, data: &[u8], announced: usize) {
        let before = self.counted();
        self.0.reserve(announced.min(2 * SMALL));
        self.0.extend_from_slice(data);
        if self.counted() > before {
            HELD.fetch_add(self.counted() - before, Ordering::Relaxed);
        }
    }

    fn counted(&self) -> usize {
        self.0.len().saturating_sub(SMALL)
    }

    fn is_past_budget(&self, limit: usize) -> bool {
        self.counted() > 0 && HELD.load(Ordering::Relaxed) > LEAST_BUDGET.max(limit.saturating_mul(4))
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.counted() > 0 {
            HELD.fetch_sub(self.counted(), Ordering::Relaxed);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bodies_share_one_budget_and_lose_nothing_past_it() {
        const SIZE: usize = 20 << 20;
        let source = Bytes::from(vec![7; SIZE]);
        let gather = async || {
            let mut gatherer = Gatherer::new(source.clone().into());
            (gatherer.gather(SIZE).await.unwrap(), gatherer.into_body(0))
        };
        let mut held = Vec::new();
        for _ in 0..LEAST_BUDGET / SIZE {
            held.push(gather().await);
        }
        assert!(held.iter().all(|(end, _)| *end == Gathered::Complete));
        let (end, body) = gather().await;
        assert_eq!((end, body.size_hint().exact()), (Gathered::TooLarge, Some(SIZE as u64)));
        drop((held, body));
        assert_eq!(gather().await.0, Gathered::Complete);
    }
}
