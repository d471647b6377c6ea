//! Reads a body as JSON, away from the workers when it is large.

use bytes::Bytes;
use http::{HeaderMap, header};
use tokio::sync::Semaphore;

use crate::model::coding::{decode, is_encoded};
use crate::model::json::Document;

/// Parsing this much takes about as long as ten hits.
const INLINE_LIMIT: usize = 16 << 10;
/// A parsed body takes many times its size, so few are parsed at once.
static PARSERS: Semaphore = Semaphore::const_new(4);

/// Gives `reader` the decoded body, or `None` if that is not JSON. The result is `None` if it cannot be decoded.
pub async fn inspect<T: Send + 'static>(
    headers: &HeaderMap,
    body: &Bytes,
    reader: impl FnOnce(Option<&Document>) -> T + Send + 'static,
) -> Option<T> {
    if body.len() <= INLINE_LIMIT && !is_encoded(headers) {
        return Some(reader(Document::parse(body).as_ref()));
    }
    let codings =
        headers.get_all(header::CONTENT_ENCODING).iter().map(|value| (header::CONTENT_ENCODING, value.clone()));
    let (codings, body) = (codings.collect(), body.clone());
    let turn = PARSERS.acquire().await;
    let work = move || {
        let _turn = turn;
        decode(&codings, &body).map(|decoded| reader(Document::parse(&decoded).as_ref()))
    };
    tokio::task::spawn_blocking(work).await.ok()?
}
