//! A response, with its body read as far as is worth it.

use bytes::Bytes;
use http::response::Parts;

use crate::cache::outcome::Reason;
use crate::cache::storing::Storable;
use crate::message::body::{Body, CollectEnd};
use crate::upstream::Failure;

pub enum Download {
    Complete(CompleteResponse),
    /// It cannot be stored, and streams to its caller.
    Unread {
        head: Parts,
        body: Body,
        reason: Reason,
    },
    /// It answers a HEAD, a conditional or a range, and lacks some or all of the body.
    Partial {
        head: Parts,
        body: Body,
    },
    /// It streams to its caller, while another task reads on and stores it.
    Slow {
        head: Parts,
        body: Body,
    },
    Failed(Failure),
}

pub struct CompleteResponse {
    pub head: Parts,
    pub body: Bytes,
    /// What its head allows.
    pub storable: Result<Storable, Reason>,
    /// A 304 has confirmed the previous entry, and the body is that entry's.
    pub is_revalidated: bool,
}

impl Download {
    /// For a body that has been read until `end`.
    pub fn gathered(head: Parts, body: Body, end: CollectEnd, storable: Result<Storable, Reason>) -> Download {
        let (body, reason) = match (end, body) {
            (CollectEnd::Complete, Body::Whole(body)) => {
                return Download::Complete(CompleteResponse { head, body, storable, is_revalidated: false });
            }
            (CollectEnd::NoRoom, body) => (body, Reason::NoRoom),
            (CollectEnd::Trailers, body) => (body, Reason::Stream),
            (_, body) => (body, Reason::TooLarge),
        };
        Download::Unread { head, body, reason: storable.err().unwrap_or(reason) }
    }
}
