//! A slow body: it streams to its caller as it comes, and is still stored if it ends in time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;
use http::header;
use http::response::Parts;
use http_body::Frame;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::fill::{Fetched, Fill};
use crate::base::memory::{BUDGET, Reservation};
use crate::base::time::Moment;
use crate::cache::outcome::Reason;
use crate::cache::respond::Row;
use crate::cache::storing::Terms;
use crate::message::body::{Body, BodyError, Gathered, Gatherer};
use crate::upstream::Failure;

/// A piece's place in the channel.
const PIECE_OVERHEAD: usize = 128;

/// The channel holds all that has been gathered, so a caller that does not read delays nobody.
enum Piece {
    Data(Bytes, Reservation),
    /// All that remains. A channel that closes without it means a cut-off body.
    Rest(Body),
}

impl Fill {
    pub fn trickle(self, head: Parts, gatherer: Gatherer, terms: Terms) -> Fetched {
        let is_finite = head.headers.contains_key(header::CONTENT_LENGTH);
        let (sender, pieces) = unbounded_channel();
        let row = Row::unread(&self.read.route.rules, head.status);
        let fetched = self.own(head.clone(), Body::stream(Trickle { pieces, rest: None }), Reason::Slow, row);
        tokio::spawn(self.relay(head, gatherer, terms, sender, is_finite));
        fetched
    }

    async fn relay(
        mut self,
        head: Parts,
        mut gatherer: Gatherer,
        terms: Terms,
        caller: UnboundedSender<Piece>,
        is_finite: bool,
    ) {
        // Once nobody waits for it, a body is read on only for its caller, or for as long as a refresh may take.
        let orphaned = async {
            caller.closed().await;
            tokio::time::sleep(self.previous.as_ref().map_or_else(Default::default, |_| crate::upstream::STALL_LIMIT))
                .await;
        };
        // One without a length may never end, so nobody waits for it. A refresh keeps others from starting while
        // nobody has to wait.
        let release = async {
            let mut wait = Duration::ZERO;
            if is_finite {
                wait = self.read.proxy.timeout.saturating_sub(Moment::now().since(self.began));
            }
            if let Some(stale) = self.previous.as_ref().filter(|_| self.is_refresh) {
                wait = wait.max(stale.life.serve_until.since(Moment::now()));
            }
            tokio::time::sleep(wait).await;
            (self.permit, self.lease) = (None, None);
        };
        let mut sent = 0;
        let reading = async {
            loop {
                let new = &gatherer.bytes()[sent..];
                let Some(room) = BUDGET.try_reserve_spare(new.len() + PIECE_OVERHEAD) else {
                    return Ok(Gathered::NoRoom);
                };
                _ = caller.send(Piece::Data(Bytes::copy_from_slice(new), room));
                sent = gatherer.bytes().len();
                if let Some(end) = gatherer.step(self.read.proxy.max_body).await? {
                    return Ok(end);
                }
            }
        };
        let end = tokio::select! {
            end = reading => end,
            _ = join(orphaned, release) => return,
        };
        match end {
            Ok(Gathered::Complete) => {
                // Stored first, so that the caller's next request finds it.
                self.finish(head, gatherer.into_body(0), Gathered::Complete, Ok(terms)).await;
                _ = caller.send(Piece::Rest(Body::empty()));
            }
            Ok(end) => {
                _ = caller.send(Piece::Rest(gatherer.into_body(sent)));
                self.finish(head, Body::empty(), end, Ok(terms)).await;
            }
            Err(error) => drop(self.fail(Failure::from_body_error(error))),
        }
    }
}

struct Trickle {
    pieces: UnboundedReceiver<Piece>,
    rest: Option<Body>,
}

impl http_body::Body for Trickle {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        loop {
            if let Some(rest) = &mut self.rest {
                return Pin::new(rest).poll_frame(cx);
            }
            match ready!(self.pieces.poll_recv(cx)) {
                Some(Piece::Data(data, _)) if data.is_empty() => {}
                Some(Piece::Data(data, _room)) => return Poll::Ready(Some(Ok(Frame::data(data)))),
                Some(Piece::Rest(rest)) => self.rest = Some(rest),
                None => return Poll::Ready(Some(Err("the upstream's body was cut off".into()))),
            }
        }
    }
}
