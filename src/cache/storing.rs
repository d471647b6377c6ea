//! Whether a response may be stored, for whom, and for how long.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode, header};

use super::directives::{Directives, initial_age};
use super::entry::Lifetime;
use super::outcome::Reason;
use super::personal::token_header;
use crate::base::time::Moment;
use crate::config::RouteSettings;
use crate::message::fields::{has_any, is_event_stream, members};

const MAX_DEFAULT_NULL_TTL: Duration = Duration::from_secs(30);
const MAX_ERROR_LIFETIME: Duration = Duration::from_secs(5);
const DEFAULT_STALE_IF_ERROR: Duration = Duration::from_secs(300);
/// How long an expired entry is kept for its validators alone.
const VALIDATOR_GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    pub has_credentials: bool,
    pub has_authorization: bool,
    /// Some of the caller's credentials are in the base key.
    pub is_in_key: bool,
}

/// A response head as it arrived.
#[derive(Clone, Copy)]
pub struct ResponseHead<'a> {
    pub status: StatusCode,
    pub headers: &'a HeaderMap,
    /// The response says that the row does not exist.
    pub is_null: bool,
    pub now: Moment,
    pub wall_clock: SystemTime,
    /// How long the fetch took.
    pub delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storable {
    pub lifetime: Lifetime,
    /// The base key lacks the caller's credentials, and this answer depends on them.
    pub by_credential: bool,
    /// The lifetime is the route's. The upstream has not said that the response may be reused.
    pub is_own_lifetime: bool,
}

/// `chance` is a random number from 0 to 1, for the jitter.
pub fn judge(route: &RouteSettings, caller: Caller, head: &ResponseHead, chance: f64) -> Result<Storable, Reason> {
    let ResponseHead { status, headers, now, .. } = *head;
    if route.ttl == Some(Duration::ZERO) {
        return Err(Reason::Disabled);
    }
    check_status(route, status)?;
    let own_ttl = route_lifetime(route, head);
    let forced = route.force_ttl && own_ttl.is_some();
    let mut directives = if forced { Directives::default() } else { Directives::of(headers) };
    check_permission(&directives, status)?;

    let age = initial_age(headers, head.wall_clock, head.delay);
    let stated = if forced { None } else { directives.lifetime(headers, head.wall_clock) };
    // RFC 9111 5.2.2.4: a `no-cache` response with a lifetime and an ETag is kept, to be validated on every use.
    if directives.no_cache && !(stated > Some(age) && status == StatusCode::OK && headers.contains_key(header::ETAG)) {
        return Err(Reason::NoCache);
    }
    // The upstream may have read its data at any time since the request was sent.
    let sent = now - head.delay;
    let mut expires = match (stated, own_ttl) {
        (Some(stated), _) => now - age + stated,
        (None, Some(Duration::ZERO)) => return Err(Reason::Disabled),
        (None, Some(ttl)) => sent + ttl,
        (None, None) if takes_ttl(status) || head.is_null => return Err(Reason::NoLifetime),
        (None, None) => return Err(Reason::Status),
    };
    if let Some(ttl) = route.ttl.filter(|_| route.force_ttl && !forced) {
        expires = expires.min(sent + ttl);
        (directives.stale_while_revalidate, directives.stale_if_error) = (None, None);
    }
    let is_own_lifetime = stated.is_none();
    check_sharing(route, headers, is_own_lifetime)?;

    let public = directives.public || directives.s_maxage.is_some();
    let by_credential = route.ttl.is_none() && !route.shared && route.shared_by.is_empty() && !public;
    // RFC 9111 3.5 would let `must-revalidate` share the answer too; frameworks send it on personal pages.
    if by_credential && caller.has_authorization && !directives.must_revalidate {
        return Err(Reason::Authorization);
    }
    if directives.no_cache {
        let lifetime = Lifetime { keep_until: expires, ..Lifetime::spent(now - age) };
        return Ok(Storable { lifetime, by_credential, is_own_lifetime });
    }
    let personal = caller.is_in_key || (by_credential && caller.has_credentials);
    let (stale_while_revalidate, stale_if_error) = stale_windows(route, &directives, personal, head.is_null);
    // Compare with `sent`: a response that expired during its fetch is still needed by the requests that wait for it.
    if expires + stale_while_revalidate.max(directives.stale_if_error.unwrap_or_default()) <= sent {
        return Err(Reason::Expired);
    }
    let has_validator = has_any(headers, &[header::ETAG, header::LAST_MODIFIED]);
    let grace = if has_validator { VALIDATOR_GRACE } else { Duration::ZERO };
    let mut lifetime = Lifetime {
        born: now - age,
        fresh_until: expires - expires.since(now).mul_f64(route.jitter * chance),
        serve_stale_until: expires + stale_while_revalidate,
        stale_if_error_until: expires + stale_if_error,
        keep_until: expires + stale_while_revalidate.max(stale_if_error).max(grace),
        unsettled: false,
    };
    if status.is_server_error() {
        lifetime = ended_at(lifetime, now + MAX_ERROR_LIFETIME);
    }
    Ok(Storable { lifetime, by_credential, is_own_lifetime })
}

/// The same lifetime, with every period cut off at `end`.
pub fn ended_at(lifetime: Lifetime, end: Moment) -> Lifetime {
    Lifetime { unsettled: lifetime.unsettled, ..lifetime.unsettled(end) }
}

/// The statuses that stale-if-error replaces with a stale copy.
pub fn is_trouble(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 500 | 502 | 503 | 504)
}

/// The status of the whole answer that a 206 or a 304 stands for.
pub fn whole_status(status: StatusCode) -> StatusCode {
    if matches!(status.as_u16(), 206 | 304) { StatusCode::OK } else { status }
}

pub fn is_null(status: StatusCode) -> bool {
    matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE)
}

/// Whether a server error, which is not stored, may be given to the requests that wait for its fetch.
pub fn may_share_error(route: &RouteSettings, status: StatusCode, headers: &HeaderMap) -> bool {
    status.is_server_error() && !Directives::of(headers).private && check_sharing(route, headers, true).is_ok()
}

fn takes_ttl(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200 | 203 | 204 | 301 | 308)
}

fn route_lifetime(route: &RouteSettings, head: &ResponseHead) -> Option<Duration> {
    if head.is_null {
        route.null_ttl.or(route.ttl.map(|ttl| ttl.min(MAX_DEFAULT_NULL_TTL)))
    } else {
        route.ttl.filter(|_| takes_ttl(head.status))
    }
}

fn check_status(route: &RouteSettings, status: StatusCode) -> Result<(), Reason> {
    match status.as_u16() {
        206 | 304 => Err(Reason::Partial),
        302 | 303 | 307 | 401 | 403 if route.shared => Err(Reason::LoginRequired),
        500.. if route.ttl.is_some() => Err(Reason::Status),
        // These depend on something that no key holds; RFC 6585 forbids storing the last four.
        100..=199 | 407 | 408 | 412 | 416 | 428 | 429 | 431 | 511 => Err(Reason::Status),
        _ => Ok(()),
    }
}

fn check_permission(directives: &Directives, status: StatusCode) -> Result<(), Reason> {
    match directives {
        // RFC 9111 5.2.2.3: its `no-store` is meant for caches that do not know the status.
        Directives { must_understand: true, .. } if status.canonical_reason().is_none() => Err(Reason::Status),
        Directives { no_store: true, must_understand: false, .. } => Err(Reason::NoStore),
        Directives { private: true, .. } => Err(Reason::Private),
        _ => Ok(()),
    }
}

/// The reasons against storing that not even `force_ttl` overrides.
fn check_sharing(route: &RouteSettings, headers: &HeaderMap, is_own_lifetime: bool) -> Result<(), Reason> {
    if is_event_stream(headers) || has_any(headers, &[header::TRAILER]) {
        Err(Reason::Stream)
    } else if !route.drop_set_cookie && has_any(headers, &[header::SET_COOKIE]) {
        Err(Reason::SetCookie)
    } else if !route.drop_set_cookie && is_own_lifetime && token_header(headers).is_some() {
        Err(Reason::Token)
    } else if members(headers, header::VARY).any(|name| name == b"*") {
        Err(Reason::VaryStar)
    } else {
        Ok(())
    }
}

/// The stale-while-revalidate and stale-if-error windows.
fn stale_windows(
    route: &RouteSettings,
    directives: &Directives,
    personal: bool,
    is_null: bool,
) -> (Duration, Duration) {
    if directives.must_revalidate {
        return (Duration::ZERO, Duration::ZERO);
    }
    // A null's short lifetime is the point of `null_ttl`, so only "forever" stretches it.
    let stale_while_revalidate = route.stale_while_revalidate.filter(|window| !is_null || *window == Duration::MAX);
    let stale_if_error = route.stale_if_error.or(Some(DEFAULT_STALE_IF_ERROR).filter(|_| !personal));
    // RFC 9111 5.2.2.10: `s-maxage` forbids serving stale, unless the response itself allows it.
    let window = |stated: Option<Duration>, own: Option<Duration>| {
        stated.or(own.filter(|_| directives.s_maxage.is_none())).unwrap_or_default()
    };
    (
        window(directives.stale_while_revalidate, stale_while_revalidate),
        window(directives.stale_if_error, stale_if_error),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{headers, seeded};

    const ANONYMOUS: Caller = Caller { has_credentials: false, has_authorization: false, is_in_key: false };
    const COOKIE: Caller = Caller { has_credentials: true, ..ANONYMOUS };
    const BEARER: Caller = Caller { has_authorization: true, ..COOKIE };

    fn route(ttl: Option<u64>) -> RouteSettings {
        RouteSettings { ttl: ttl.map(Duration::from_secs), ..RouteSettings::new("/".parse().unwrap()) }
    }

    fn judged(
        route: &RouteSettings,
        caller: Caller,
        status: u16,
        control: &str,
        chance: f64,
    ) -> Result<Storable, Reason> {
        let status = StatusCode::from_u16(status).unwrap();
        let headers = &headers(&[("cache-control", control)]);
        let (now, wall_clock) = (Moment(0), SystemTime::UNIX_EPOCH);
        let head = ResponseHead { status, headers, is_null: is_null(status), now, wall_clock, delay: Duration::ZERO };
        judge(route, caller, &head, chance)
    }

    /// The seconds until an entry stops being fresh, being served and covering.
    fn windows(route: &RouteSettings, caller: Caller, status: u16, control: &str) -> Result<[i64; 3], Reason> {
        let lifetime = judged(route, caller, status, control, 0.0)?.lifetime;
        Ok([lifetime.fresh_until, lifetime.serve_stale_until, lifetime.stale_if_error_until]
            .map(|moment| moment.0 / 1_000_000))
    }

    #[test]
    fn the_upstream_wins_unless_the_route_forces() {
        let (plain, forced) = (route(Some(100)), RouteSettings { force_ttl: true, ..route(Some(100)) });
        assert_eq!(windows(&plain, ANONYMOUS, 200, ""), Ok([100, 100, 400]));
        assert_eq!(windows(&plain, ANONYMOUS, 404, ""), Ok([30, 30, 330]));
        assert_eq!(windows(&plain, ANONYMOUS, 200, "max-age=5, must-revalidate"), Ok([5, 5, 5]));
        assert_eq!(windows(&plain, ANONYMOUS, 200, "s-maxage=5, stale-while-revalidate=2"), Ok([5, 7, 5]));
        assert_eq!(windows(&plain, ANONYMOUS, 200, "no-cache"), Err(Reason::NoCache));
        assert_eq!(windows(&plain, ANONYMOUS, 200, "public, max-age=0"), Err(Reason::Expired));
        assert_eq!(windows(&plain, ANONYMOUS, 200, "max-age=0, stale-while-revalidate=9"), Ok([0, 9, 300]));
        assert_eq!(windows(&forced, ANONYMOUS, 200, "no-store, max-age=0, must-revalidate"), Ok([100, 100, 400]));
        assert_eq!(windows(&forced, ANONYMOUS, 500, ""), Err(Reason::Status));
    }

    #[test]
    fn no_status_outlives_what_the_route_allows() {
        let forced = RouteSettings { force_ttl: true, ..route(Some(100)) };
        let blanket = "max-age=86400, stale-while-revalidate=86400";
        assert_eq!(windows(&route(Some(100)), ANONYMOUS, 500, blanket), Err(Reason::Status));
        assert_eq!(windows(&route(None), ANONYMOUS, 503, blanket), Ok([5, 5, 5]));
        assert_eq!(windows(&forced, ANONYMOUS, 302, blanket), Ok([100, 100, 400]));
    }

    #[test]
    fn must_understand_lifts_no_store_for_a_known_status() {
        let control = "max-age=9, no-store, must-understand";
        assert_eq!(windows(&route(None), ANONYMOUS, 200, control), Ok([9, 9, 309]));
        assert_eq!(windows(&route(None), ANONYMOUS, 299, control), Err(Reason::Status));
    }

    #[test]
    fn the_time_of_the_fetch_counts_towards_age() {
        for (route, control) in [(route(Some(9)), ""), (route(None), "max-age=9")] {
            let headers = &headers(&[("cache-control", control)]);
            let (now, wall_clock, delay) = (Moment(0), SystemTime::UNIX_EPOCH, Duration::from_secs(4));
            let head = ResponseHead { status: StatusCode::OK, headers, is_null: false, now, wall_clock, delay };
            let lifetime = judge(&route, ANONYMOUS, &head, 0.0).unwrap().lifetime;
            assert_eq!((lifetime.born, lifetime.serve_stale_until), (now - delay, Moment(5_000_000)));
        }
    }

    #[test]
    fn credentials_keep_an_answer_private() {
        let by_credential = |caller, control| judged(&route(None), caller, 200, control, 0.0).map(|t| t.by_credential);
        assert_eq!(by_credential(COOKIE, "max-age=9"), Ok(true));
        assert_eq!(by_credential(BEARER, "max-age=9"), Err(Reason::Authorization));
        assert_eq!(by_credential(BEARER, "max-age=9, must-revalidate"), Ok(true));
        assert_eq!(by_credential(BEARER, "max-age=9, public"), Ok(false));
        assert_eq!(windows(&route(Some(100)), Caller { is_in_key: true, ..BEARER }, 200, ""), Ok([100, 100, 100]));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn jitter_only_shortens(seconds in 1..1_000_000_000u32, chance in 0.0..1.0) {
            let lifetime = judged(&route(None), ANONYMOUS, 200, &format!("max-age={seconds}"), chance).unwrap().lifetime;
            let stated = i64::from(seconds) * 1_000_000;
            prop_assert!((stated * 4 / 5..=stated).contains(&lifetime.fresh_until.0));
            prop_assert_eq!(lifetime.serve_stale_until.0, stated);
        }
    }
}
