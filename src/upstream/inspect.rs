//! Collects a body in memory and parses it as JSON. A large body is parsed off the worker threads.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, header};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use super::failure::Failure;
use crate::base::memory::{BUDGET, Reservation};
use crate::json::{Document, Wanted};
use crate::message::body::{Body, BodyCollector, CollectEnd};
use crate::message::coding::{Unreadable, is_encoded};
use crate::message::problem::{Problem, Refuser};

/// A body that is still arriving after this long goes to its caller as it comes.
pub const SLOW_BODY_AFTER: Duration = Duration::from_secs(1);
/// How long a request waits for room in the memory budget.
pub const ROOM_WAIT: Duration = Duration::from_secs(5);
/// Parsing this much takes about as long as ten hits.
pub const INLINE_LIMIT: usize = 16 << 10;
/// Limits concurrent parses, since each takes a thread and keeps a core busy.
pub static PARSERS: Semaphore = Semaphore::const_new(4);

pub fn no_room() -> Problem {
    let detail = "There is no memory to read this request's body now. The request was not sent.";
    Problem::unavailable(Refuser::Overload, detail)
}

/// Collects a request's body, which is whole only if the result is `Complete`. Reading pauses while memory is short.
pub async fn gather_upload(body: Body, limit: usize) -> Result<(Body, CollectEnd), Problem> {
    let mut collector = BodyCollector::within_budget(body);
    let mut deadline = None;
    loop {
        let end = collector.gather(limit).await.map_err(|error| Failure::from_upload_error(&error).problem())?;
        if end == CollectEnd::NoRoom {
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + ROOM_WAIT);
            if timeout_at(deadline, collector.wait_for_room(limit)).await.is_ok() {
                continue;
            }
        }
        return Ok((collector.into_body(0), end));
    }
}

/// Collects a response's body. It is returned whole unless it is too large or too slow, or memory is short.
pub async fn gather_briefly(body: Body, limit: usize) -> Result<Body, Failure> {
    if body.whole().is_some_and(|bytes| bytes.len() <= limit) {
        return Ok(body);
    }
    let mut collector = BodyCollector::within_budget(body);
    match timeout(SLOW_BODY_AFTER, collector.gather(limit)).await {
        Ok(Err(error)) => Err(Failure::from_body_error(error)),
        _ => Ok(collector.into_body(0)),
    }
}

/// Gives `reader` the wanted parts of a body.
pub async fn inspect<T: Send + 'static>(
    headers: &HeaderMap,
    body: &Bytes,
    wanted: &Wanted,
    reader: impl FnOnce(Document) -> T + Send + 'static,
) -> Result<T, Unreadable> {
    inspect_in(BUDGET.empty(), headers, body, wanted, reader).await
}

/// Parses the wanted parts of a request's body, waiting for memory if need be.
pub async fn read_upload(headers: &HeaderMap, body: &Bytes, wanted: &Wanted) -> Result<Document, Unreadable> {
    let (mut room, mut deadline) = (BUDGET.empty(), None);
    loop {
        let needed = match inspect_in(room, headers, body, wanted, |document| document).await {
            Err(Unreadable::NoRoom(needed)) => needed,
            read => return read,
        };
        let deadline = *deadline.get_or_insert_with(|| Instant::now() + ROOM_WAIT);
        room = timeout_at(deadline, BUDGET.reserve(needed)).await.map_err(|_| Unreadable::NoRoom(needed))?;
    }
}

async fn inspect_in<T: Send + 'static>(
    room: Reservation,
    headers: &HeaderMap,
    body: &Bytes,
    wanted: &Wanted,
    reader: impl FnOnce(Document) -> T + Send + 'static,
) -> Result<T, Unreadable> {
    if body.len() <= INLINE_LIMIT && !is_encoded(headers) {
        return Document::read(headers, body, wanted, room).map(reader);
    }
    let codings =
        headers.get_all(header::CONTENT_ENCODING).iter().map(|value| (header::CONTENT_ENCODING, value.clone()));
    let (codings, body, wanted) = (codings.collect(), body.clone(), wanted.clone());
    let turn = PARSERS.acquire().await;
    let work = move || {
        let _turn = turn;
        Document::read(&codings, &body, &wanted, room).map(reader)
    };
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(Unreadable::Undecodable))
}
