//! Whether a request may go to the upstream now: the cap on fills, the breaker, backoff and rate limits.

pub mod abandoned;
pub mod backoff;
pub mod breaker;
pub mod buckets;
pub mod permit;
pub mod rate_limit;
pub mod refusal;
pub mod slots;
pub mod token_bucket;
