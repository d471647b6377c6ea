//! What became of a request. One value feeds `Cache-Status` (RFC 9211), logs and metrics.

use bytes::{BufMut as _, BytesMut};
use http::StatusCode;

use super::entry::Entry;
use crate::base::time::Moment;
use crate::message::coding::Unreadable;
use crate::message::problem::Refuser;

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
    /// seawall answered by itself. Without a refuser, the request was at fault.
    Refused(Option<Refuser>),
}

/// Why a request went to the upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    UriMiss,
    VaryMiss,
    Stale,
    Method,
    Bypass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Passed,
    Stored,
    /// It took the answer to another request's fetch.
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

/// Why a response was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoLifetime,
    NoStore,
    NoCache,
    Private,
    Expired,
    Authorization,
    SetCookie,
    /// A header of the response carries a token or a session.
    Token,
    /// The bearer token has expired.
    LoginExpired,
    VaryStar,
    Status,
    LoginRequired,
    ErrorWhen,
    /// A GraphQL result has `errors`, or no `data`.
    GraphqlErrors,
    TooLarge,
    /// The memory budget is used up for now.
    NoRoom,
    Stream,
    /// The body went to its caller as it came. It is stored if it ends well.
    Slow,
    Unreadable,
    TooManyTags,
    Invalidated,
    /// The request was a HEAD, a conditional or a range, so the answer lacks the whole body.
    Partial,
    /// The answer depends on what no key holds: a body, an upgrade, a precondition, the peer's address or how
    /// the upstream reads its path.
    Request,
    Disabled,
    /// A fresh check did not confirm the group that the answer was fetched for.
    Unconfirmed,
}

/// What a request is counted and logged as. docs/monitoring.md describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Hit,
    Stale,
    Redis,
    Collapsed,
    Miss,
    Uncached,
    Covered,
    Pass,
    Write,
    Shadow,
    Gate,
    Limit,
    Breaker,
    Overload,
    Lock,
    Refused,
    Abandoned,
}

impl Class {
    #[rustfmt::skip]
    pub const ALL: [Class; 17] = { use Class::*; [
        Hit, Stale, Redis, Collapsed, Miss, Uncached, Covered, Pass, Write, Shadow,
        Gate, Limit, Breaker, Overload, Lock, Refused, Abandoned,
    ] };

    pub fn name(self) -> &'static str {
        match self {
            Class::Hit => "hit",
            Class::Stale => "stale",
            Class::Redis => "redis",
            Class::Collapsed => "collapsed",
            Class::Miss => "miss",
            Class::Uncached => "uncached",
            Class::Covered => "covered",
            Class::Pass => "pass",
            Class::Write => "write",
            Class::Shadow => "shadow",
            Class::Gate => "gate",
            Class::Limit => "limit",
            Class::Breaker => "breaker",
            Class::Overload => "overload",
            Class::Lock => "lock",
            Class::Refused => "refused",
            Class::Abandoned => "abandoned",
        }
    }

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
    #[rustfmt::skip]
    pub const ALL: [Reason; 25] = { use Reason::*; [
        NoLifetime, NoStore, NoCache, Private, Expired, Authorization, SetCookie, Token, LoginExpired, VaryStar, Status,
        LoginRequired, ErrorWhen, GraphqlErrors, TooLarge, NoRoom, Stream, Slow, Unreadable, TooManyTags, Invalidated, Partial,
        Request, Disabled, Unconfirmed,
    ] };

    pub fn name(self) -> &'static str {
        match self {
            Reason::NoLifetime => "no-lifetime",
            Reason::NoStore => "no-store",
            Reason::NoCache => "no-cache",
            Reason::Private => "private",
            Reason::Expired => "expired",
            Reason::Authorization => "authorization",
            Reason::SetCookie => "set-cookie",
            Reason::Token => "token",
            Reason::LoginExpired => "login-expired",
            Reason::VaryStar => "vary-star",
            Reason::Status => "status",
            Reason::LoginRequired => "login-required",
            Reason::ErrorWhen => "error-when",
            Reason::GraphqlErrors => "graphql-errors",
            Reason::TooLarge => "too-large",
            Reason::NoRoom => "no-room",
            Reason::Stream => "stream",
            Reason::Slow => "slow-body",
            Reason::Unreadable => "unreadable",
            Reason::TooManyTags => "too-many-tags",
            Reason::Invalidated => "invalidated",
            Reason::Partial => "partial",
            Reason::Request => "request",
            Reason::Disabled => "ttl-zero",
            Reason::Unconfirmed => "group-unconfirmed",
        }
    }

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

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Cause::UriMiss => "uri-miss",
            Cause::VaryMiss => "vary-miss",
            Cause::Stale => "stale",
            Cause::Method => "method",
            Cause::Bypass => "bypass",
        }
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
