//! Why a request was not sent to the upstream.

use std::time::Duration;

use http::StatusCode;

use crate::message::problem::{Problem, Refuser};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No slot came free.
    Busy,
    /// The fetch is no longer needed: its clients left while it waited for a slot, or its entry has turned up.
    Unwanted,
    /// The breaker is open, or this key keeps failing.
    Failing,
    /// Holds the time until the caller's bucket has a token.
    Limited(Duration),
    /// The limit's key has too many values, or too long a one.
    BadLimitKey,
}

impl Refusal {
    pub fn problem(self) -> Problem {
        match self {
            Refusal::Busy | Refusal::Unwanted => {
                Problem::unavailable(Refuser::Overload, "The upstream has as many requests as it can take.")
            }
            Refusal::Failing => {
                Problem::unavailable(Refuser::Breaker, "The upstream is failing, and is being given time to recover.")
            }
            Refusal::Limited(wait) => {
                Problem::own(StatusCode::TOO_MANY_REQUESTS, Refuser::Limit, "The rate limit is used up.")
                    .retry_after(wait)
            }
            Refusal::BadLimitKey => {
                let detail = "The rate limit's key is too long, or has too many values.";
                Problem::refusal(StatusCode::BAD_REQUEST, detail).by(Refuser::Limit)
            }
        }
    }
}
