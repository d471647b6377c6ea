//! What came of a fetch. The request that made it and those that waited all go by this.

use std::sync::Arc;

use http::{Response, StatusCode};

use crate::admission::permit::UpstreamResult;
use crate::admission::refusal::Refusal;
use crate::base::digest::Key;
use crate::cache::entry::Entry;
use crate::cache::outcome::Reason;
use crate::cache::storing::is_trouble;
use crate::message::body::Body;
use crate::proxy::answer::Existence;
use crate::upstream::Failure;

#[derive(Clone)]
pub enum FetchResult {
    /// The upstream's answer became an entry. `not_stored` says why the store did not keep it, if it did not.
    Fetched {
        entry: Arc<Entry>,
        not_stored: Option<Reason>,
        is_revalidated: bool,
    },
    /// Another instance made the fetch.
    FromRedis {
        entry: Arc<Entry>,
        has_waited: bool,
    },
    /// The answer is for its own caller alone, unless it is a server error with an `error_copy`.
    Unstorable {
        status: StatusCode,
        reason: Reason,
        existence: Existence,
        error_copy: Option<Arc<Entry>>,
    },
    /// `credentials` are those of the request, where the key lacks them.
    Failed {
        failure: Failure,
        credentials: Option<Key>,
    },
    Refused(Refusal),
}

/// A result, with the response that only the request that made the fetch gets. With an entry, that has no body.
pub struct Committed {
    pub result: FetchResult,
    pub response: Response<Body>,
}

impl FetchResult {
    /// Whether a stale copy should answer in its place.
    pub fn is_error(&self) -> bool {
        match self {
            FetchResult::Unstorable { status, reason, .. } => is_trouble(*status) || *reason == Reason::ErrorWhen,
            FetchResult::Failed { .. } => true,
            _ => false,
        }
    }

    pub fn not_stored(&self) -> Option<Reason> {
        match self {
            FetchResult::Fetched { not_stored, .. } => *not_stored,
            FetchResult::Unstorable { reason, .. } => Some(*reason),
            _ => None,
        }
    }

    pub fn upstream_result(&self) -> UpstreamResult {
        match self {
            FetchResult::Fetched { .. } | FetchResult::FromRedis { .. } => UpstreamResult::GaveAnEntry,
            FetchResult::Unstorable { reason: Reason::ErrorWhen, .. } => UpstreamResult::AnsweredWithError,
            FetchResult::Unstorable { status, .. } => UpstreamResult::Answered(*status),
            FetchResult::Failed { failure, .. } if !failure.is_clients_fault() => UpstreamResult::Failed,
            FetchResult::Failed { .. } | FetchResult::Refused(_) => UpstreamResult::WasCutOff,
        }
    }
}

impl From<FetchResult> for Committed {
    fn from(result: FetchResult) -> Committed {
        Committed { result, response: Response::default() }
    }
}
