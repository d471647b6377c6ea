//! The outcome of a request. One value feeds `Cache-Status` (RFC 9211), logs and metrics.

use bytes::{BufMut as _, BytesMut};
use http::StatusCode;

use super::entry::Entry;
use crate::base::time::Moment;
use crate::message::coding::Unreadable;
use crate::message::problem::Refuser;

/// Declares an enum with the name that users see for each variant, and `ALL`, its variants in order.
macro_rules! named_enum {
    ($(#[$doc:meta])* pub enum $type:ident { $($(#[$variant_doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type { $($(#[$variant_doc])* $variant,)* }

        impl $type {
            pub const ALL: [$type; [$($name),*].len()] = [$($type::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $($type::$variant => $name,)* }
            }
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Answered without the upstream. `ttl` is in seconds, and negative once the entry is stale.
    Hit {
        ttl: i64,
        detail: Option<Detail>,
    },
    Forwarded {
        cause: Cause,
        status: Option<StatusCode>,
        fate: Fate,
        detail: Option<Detail>,
    },
    /// A write was forwarded.
    Written,
    /// seawall refused the request. `None` means that the request itself was invalid.
    Refused(Option<Refuser>),
}

named_enum! {
    /// Why a request went to the upstream.
    pub enum Cause {
        UriMiss = "uri-miss",
        VaryMiss = "vary-miss",
        Stale = "stale",
        Method = "method",
        Bypass = "bypass",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Passed,
    Stored,
    /// The request was answered from another request's fetch.
    Collapsed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Null,
    Stale,
    Redis,
    GateVerify,
    Shadow,
    NotStored(Reason),
}

named_enum! {
    /// Why a response was not stored.
    pub enum Reason {
        NoLifetime = "no-lifetime",
        NoStore = "no-store",
        NoCache = "no-cache",
        Private = "private",
        Expired = "expired",
        Authorization = "authorization",
        SetCookie = "set-cookie",
        /// A header of the response carries a token or a session.
        Token = "token",
        /// The bearer token has expired.
        LoginExpired = "login-expired",
        VaryStar = "vary-star",
        Status = "status",
        LoginRequired = "login-required",
        ErrorWhen = "error-when",
        /// A GraphQL result has `errors`, or no `data`.
        GraphqlErrors = "graphql-errors",
        TooLarge = "too-large",
        /// The memory budget is used up for now.
        NoRoom = "no-room",
        Stream = "stream",
        /// The body was relayed as it arrived. It is stored later if it completes.
        Slow = "slow-body",
        Unreadable = "unreadable",
        TooManyTags = "too-many-tags",
        Invalidated = "invalidated",
        /// The request was a HEAD, a conditional or a range, so the answer lacks the whole body.
        Partial = "partial",
        /// The answer depends on what no key holds: a body, an upgrade, a precondition, the peer's address or how
        /// the upstream reads its path.
        Request = "request",
        Disabled = "ttl-zero",
        /// A fresh check did not confirm the group that the answer was fetched for.
        Unconfirmed = "group-unconfirmed",
    }
}

named_enum! {
    /// What a request is counted and logged as. docs/monitoring.md describes each.
    pub enum Class {
        Hit = "hit",
        Stale = "stale",
        Redis = "redis",
        Collapsed = "collapsed",
        Miss = "miss",
        Uncached = "uncached",
        Covered = "covered",
        Pass = "pass",
        Write = "write",
        Shadow = "shadow",
        Gate = "gate",
        Limit = "limit",
        Breaker = "breaker",
        Overload = "overload",
        Lock = "lock",
        Refused = "refused",
        Abandoned = "abandoned",
    }
}

impl Class {
    pub fn is_hit(self) -> bool {
        matches!(self, Class::Hit | Class::Stale | Class::Redis)
    }

    pub fn is_lookup(self) -> bool {
        self.is_hit() || matches!(self, Class::Collapsed | Class::Miss | Class::Uncached | Class::Covered)
    }

    pub fn saves_a_call(self) -> bool {
        self.is_hit() || matches!(self, Class::Collapsed | Class::Gate)
    }
}

impl Reason {
    /// What would get such a response stored, where that is the same for every endpoint.
    pub fn fix(self) -> Option<&'static str> {
        Some(match self {
            Reason::VaryStar => "the upstream sends Vary: *; make it name the headers that matter",
            Reason::LoginRequired => {
                "the upstream refuses a fetch that goes without credentials or ignored parameters; \
                 remove shared or ignore_query, or set forward_credentials = true"
            }
            Reason::ErrorWhen => "bodies match error_when; check that rule against a good response",
            Reason::TooLarge => "bodies are larger than cache.max_body or than the memory allows; raise it",
            Reason::Unreadable => "the route's JSON rules or tags cannot read the body; remove them from this route",
            Reason::TooManyTags => "responses carry too many tags, or too long a tag; tag the list as a whole",
            Reason::Disabled => "the route's ttl or null_ttl is 0s; give it a lifetime",
            _ => return None,
        })
    }
}

impl From<Unreadable> for Reason {
    fn from(why: Unreadable) -> Reason {
        if matches!(why, Unreadable::NoRoom(_)) { Reason::NoRoom } else { Reason::Unreadable }
    }
}

impl Detail {
    pub fn name(self) -> &'static str {
        match self {
            Detail::Null => "null",
            Detail::Stale => "stale",
            Detail::Redis => "redis",
            Detail::GateVerify => "gate-verify",
            Detail::Shadow => "shadow",
            Detail::NotStored(reason) => reason.name(),
        }
    }
}

impl Outcome {
    pub fn hit(entry: &Entry, now: Moment) -> Outcome {
        let ttl = entry.lifetime.ttl(now);
        let detail =
            if now >= entry.lifetime.fresh_until { Some(Detail::Stale) } else { entry.is_null.then_some(Detail::Null) };
        Outcome::Hit { ttl, detail }
    }

    pub fn passed(cause: Cause, reason: Option<Reason>) -> Outcome {
        Outcome::Forwarded { cause, status: None, fate: Fate::Passed, detail: reason.map(Detail::NotStored) }
    }

    pub fn collapsed(cause: Cause) -> Outcome {
        Outcome::Forwarded { cause, status: None, fate: Fate::Collapsed, detail: None }
    }

    pub fn detail(self) -> Option<Detail> {
        match self {
            Outcome::Hit { detail, .. } | Outcome::Forwarded { detail, .. } => detail,
            Outcome::Written | Outcome::Refused(_) => None,
        }
    }

    pub fn with_detail(mut self, new: Detail) -> Outcome {
        if let Outcome::Hit { detail, .. } | Outcome::Forwarded { detail, .. } = &mut self {
            *detail = Some(new);
        }
        self
    }

    pub fn stale_if(self, is_stale: bool) -> Outcome {
        if is_stale { self.with_detail(Detail::Stale) } else { self }
    }

    pub fn reason(self) -> Option<Reason> {
        if let Some(Detail::NotStored(reason)) = self.detail() { Some(reason) } else { None }
    }

    pub fn class(self) -> Class {
        match (self, self.detail()) {
            (Outcome::Written, _) => Class::Write,
            (Outcome::Refused(refuser), _) => match refuser {
                Some(Refuser::Gate) => Class::Gate,
                Some(Refuser::Limit) => Class::Limit,
                Some(Refuser::Breaker) => Class::Breaker,
                Some(Refuser::Overload) => Class::Overload,
                Some(Refuser::Lock) => Class::Lock,
                None => Class::Refused,
            },
            (_, Some(Detail::Redis)) => Class::Redis,
            (Outcome::Hit { .. }, Some(Detail::Stale)) => Class::Stale,
            (Outcome::Hit { .. }, _) => Class::Hit,
            (Outcome::Forwarded { fate: Fate::Collapsed, .. }, _) => Class::Collapsed,
            (Outcome::Forwarded { fate: Fate::Stored, .. }, _) => Class::Miss,
            (_, Some(Detail::Stale)) => Class::Covered,
            (_, Some(Detail::Shadow)) => Class::Shadow,
            (Outcome::Forwarded { cause: Cause::Method | Cause::Bypass, .. }, _) => Class::Pass,
            _ => Class::Uncached,
        }
    }

    /// Writes seawall's member of `Cache-Status`.
    pub fn write(self, out: &mut BytesMut) {
        let detail = match self {
            Outcome::Refused(_) => return,
            Outcome::Written => return Outcome::passed(Cause::Method, None).write(out),
            Outcome::Hit { ttl, detail } => {
                out.put_slice(b"seawall; hit; ttl=");
                out.put_slice(itoa::Buffer::new().format(ttl).as_bytes());
                detail
            }
            Outcome::Forwarded { cause, status, fate, detail } => {
                out.put_slice(b"seawall; fwd=");
                out.put_slice(cause.name().as_bytes());
                if let Some(status) = status {
                    out.put_slice(b"; fwd-status=");
                    out.put_slice(status.as_str().as_bytes());
                }
                out.put_slice(match fate {
                    Fate::Passed => b"",
                    Fate::Stored => b"; stored",
                    Fate::Collapsed => b"; collapsed",
                });
                detail
            }
        };
        if let Some(detail) = detail {
            out.put_slice(b"; detail=");
            out.put_slice(detail.name().as_bytes());
        }
    }
}
