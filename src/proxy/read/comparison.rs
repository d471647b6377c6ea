//! Compares a stored body with one that has just arrived, whatever their codings.

use bytes::Bytes;
use http::{HeaderMap, header};

use crate::cache::entry::Entry;
use crate::message::coding::{Unreadable, decode_alike, is_encoded};
use crate::upstream::inspect::PARSERS;

/// `None` if there is no room to decode them.
pub async fn is_same_content(copy: &Entry, headers: &HeaderMap, body: Bytes) -> Option<bool> {
    let held = copy.content.body();
    if held == body || (!is_encoded(headers) && copy.content.header(&header::CONTENT_ENCODING).is_none()) {
        return Some(held == body);
    }
    let (held_headers, headers) = (copy.content.headers().collect(), headers.clone());
    let turn = PARSERS.acquire().await;
    let compare = move || {
        let _turn = turn;
        decode_alike((&held_headers, &held), (&headers, &body))
    };
    match tokio::task::spawn_blocking(compare).await.ok()? {
        Err(Unreadable::NoRoom(_)) => None,
        compared => Some(compared == Ok(true)),
    }
}
