//! What belongs to one caller or one moment, and so to no stored answer: tokens, quotas and expired logins.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, header};

use crate::message::fields::has_any;
use crate::patterns::template::jwt_claim;

const TOKEN_WORDS: [&str; 9] = ["authorization", "auth", "jwt", "csrf", "xsrf", "nonce", "sid", "apikey", "secret"];
/// A token with one of these in its name is a place in a list.
const PAGING_WORDS: [&str; 6] = ["next", "prev", "page", "pagin", "cursor", "continu"];

/// The first header that carries a token, a session or a login. It is judged by its name.
pub fn token_header(response: &HeaderMap) -> Option<&HeaderName> {
    response.keys().find(|name| is_token(name))
}

fn is_token(name: &HeaderName) -> bool {
    let is_token_word = |word: &str| {
        word.ends_with("token") || word.contains("session") || word.ends_with("sessid") || TOKEN_WORDS.contains(&word)
    };
    let text = name.as_str();
    (text.split(['-', '_']).any(is_token_word) || text.ends_with("api-key"))
        && !PAGING_WORDS.iter().any(|word| text.contains(word))
        && !is_quota(name)
}

fn is_quota(name: &HeaderName) -> bool {
    // Every fill asks this of every header, and few names are long enough.
    let text = name.as_str();
    text.len() >= "ratelimit".len() && text.contains("limit") && text.replace(['-', '_'], "").contains("ratelimit")
}

/// Takes out of a response what only the caller who fetched it may have: cookies, rate limits and, if asked, tokens.
pub fn take_personal(response: &mut HeaderMap, with_tokens: bool) -> HeaderMap {
    let is_personal = |name: &&HeaderName| is_quota(name) || (with_tokens && is_token(name));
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
        let tokens = "cart-token authorization x-csrftoken x-session-id x_auth_token nonce x-api-key x-jwt phpsessid";
        for name in tokens.split(' ') {
            assert!(is_token(&name.parse().unwrap()), "{name}");
        }
        let others = "x-next-page-token x-ms-continuation-token x-pagination-token surrogate-key xkey cache-tag \
                      www-authenticate x-author access-control-allow-credentials x-ratelimit-remaining-token etag \
                      x-processing-time x-accessed-at";
        for name in others.split(' ') {
            assert!(!is_token(&name.parse().unwrap()), "{name}");
        }
    }
}
