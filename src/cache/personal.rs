//! Data that belongs to one caller, and must not be stored: tokens, rate-limit headers and expired logins.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use aho_corasick::AhoCorasick;
use http::{HeaderMap, HeaderName, header};
use regex::Regex;

use super::content::is_common;
use crate::message::fields::has_any;
use crate::patterns::template::jwt_claim;

/// A header whose name has one of these anywhere carries a token. A wrong guess costs a hit, and a missed one a login.
#[rustfmt::skip]
const TOKEN_PARTS: &[&str] = &[
    "token", "session", "sessid", "auth", "jwt", "bearer", "csrf", "xsrf", "nonce", "secret", "apikey", "api-key", "api_key",
    "accesskey", "access-key", "access_key", "-set-cookie", "set-cookie2", "guest-id", "cart-id", "cart-key",
];
/// The phrases in which such a part means something else: a place in a list, an author or a challenge.
const HARMLESS_PHRASES: &str = "(next|prev|previous|page|paging|pagination|cursor|continu[a-z]*)[-_]?token\
    |author($|[^i]|it)|(www|proxy)-authenticate";
const QUOTA_PARTS: &[&str] = &["ratelimit", "rate-limit", "rate_limit", "call-limit"];

static TOKEN: LazyLock<AhoCorasick> = LazyLock::new(|| AhoCorasick::new(TOKEN_PARTS).expect("a few short words"));
static QUOTA: LazyLock<AhoCorasick> = LazyLock::new(|| AhoCorasick::new(QUOTA_PARTS).expect("a few short words"));
static HARMLESS: LazyLock<Regex> = LazyLock::new(|| Regex::new(HARMLESS_PHRASES).expect("a valid pattern"));

/// The first header that carries a token, a session or a login. It is judged by its name.
pub fn token_header(response: &HeaderMap) -> Option<&HeaderName> {
    response.keys().find(|name| !is_common(name) && is_token(name))
}

fn is_token(name: &HeaderName) -> bool {
    let text = name.as_str();
    let has_token_part = TOKEN.is_match(text) && TOKEN.is_match(&*HARMLESS.replace_all(text, "-"));
    (has_token_part || has_word(name, "sid")) && !is_quota(name)
}

fn is_quota(name: &HeaderName) -> bool {
    QUOTA.is_match(name.as_str()) || has_word(name, "quota")
}

fn has_word(name: &HeaderName, word: &str) -> bool {
    name.as_str().split(['-', '_']).any(|part| part == word)
}

/// Takes out of a response what only the caller who fetched it may have: cookies, rate limits and, if asked, tokens.
pub fn take_personal(response: &mut HeaderMap, with_tokens: bool) -> HeaderMap {
    let is_personal = |name: &&HeaderName| !is_common(name) && (is_quota(name) || (with_tokens && is_token(name)));
    let mut names: Vec<HeaderName> = response.keys().filter(is_personal).cloned().collect();
    if has_any(response, &[header::SET_COOKIE]) {
        names.push(header::SET_COOKIE);
    }
    let mut personal = HeaderMap::new();
    for name in names {
        for value in response.get_all(&name) {
            personal.append(&name, value.clone());
        }
        response.remove(name);
    }
    personal
}

/// How long until the `exp` of a bearer JWT. Nothing verifies it, but a forged one shortens only its own entries.
pub fn time_left_of_login(request: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds: f64 = jwt_claim(request, "exp")?.parse().ok()?;
    let expiry = Duration::try_from_secs_f64(seconds.max(0.0)).ok()?;
    Some(expiry.saturating_sub(now.duration_since(SystemTime::UNIX_EPOCH).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_known_by_their_names() {
        let tokens = "cart-token authorization x-csrftoken x-session-id x_auth_token nonce x-api-key x-jwt phpsessid \
                      x-preview-token x-nextauth-token x-nextcloud-session x-page-session-id x-authentication \
                      authentication-info x-authkey x-tokenid x-access-key x-set-cookie x-sid x-author-token";
        for name in tokens.split(' ') {
            assert!(is_token(&name.parse().unwrap()), "{name}");
        }
        let others = "x-next-page-token x-ms-continuation-token x-pagination-token surrogate-key xkey cache-tag \
                      www-authenticate x-author access-control-allow-credentials x-ratelimit-remaining-token etag \
                      x-processing-time x-accessed-at x-next-token nextpagetoken x-authored-by x-quota-tokens x-side";
        for name in others.split(' ') {
            assert!(!is_token(&name.parse().unwrap()), "{name}");
        }
    }

    #[test]
    fn quotas_are_known_by_their_names() {
        let names =
            ["ratelimit", "x-rate-limit-reset", "x-quota-remaining", "x-api-call-limit", "x-quotation", "x-limit"];
        assert_eq!(names.map(|name| is_quota(&name.parse().unwrap())), [true, true, true, true, false, false]);
    }
}
