//! Looks into a body on its way through: gathers it, and reads it as JSON, away from the workers when it is large.

use bytes::Bytes;
use http::{HeaderMap, header};
use tokio::sync::Semaphore;

use super::read::fill::BODY_PATIENCE;
use crate::model::body::{Body, Gatherer};
use crate::model::coding::{decode, is_encoded};
use crate::model::json::Document;
use crate::model::problem::Problem;
use crate::upstream::Failure;

/// Parsing this much takes about as long as ten hits.
const INLINE_LIMIT: usize = 16 << 10;
/// A parsed body takes many times its size, so few are parsed at once.
static PARSERS: Semaphore = Semaphore::const_new(4);

/// A client's body, which comes back whole unless it is too large or has trailers.
pub async fn gather_upload(body: Body, limit: usize) -> Result<Body, Problem> {
    let mut gatherer = Gatherer::new(body);
    gatherer.gather(limit).await.map_err(|error| Failure::from_upload_error(&error).problem())?;
    Ok(gatherer.into_body(0))
}

/// A response's body, which comes back whole unless it is too large or too slow.
pub async fn gather_briefly(body: Body, limit: usize) -> Result<Body, Failure> {
    let mut gatherer = Gatherer::new(body);
    match tokio::time::timeout(BODY_PATIENCE, gatherer.gather(limit)).await {
        Ok(Err(error)) => Err(Failure::from_body_error(error)),
        _ => Ok(gatherer.into_body(0)),
    }
}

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
