//! What a response shows about whether it would be safe to cache. Only names are judged, and no value is kept.

use std::io::Read as _;
use std::ops::{BitOr, BitOrAssign};
use std::sync::LazyLock;

use http::response::Parts;
use http::{HeaderMap, header};
use regex::bytes::Regex;

use crate::base::memory::BUDGET;
use crate::cache::outcome::Reason;
use crate::cache::personal::token_header;
use crate::message::coding::{Allowance, decoder};
use crate::message::fields::{lines, media_type, split_pair};

/// How much of a body is searched for a CSRF token.
const SEARCHED_BYTES: u64 = 256 << 10;
const CSRF_WORDS: [&str; 4] = ["csrf", "xsrf", "antiforgery", "verificationtoken"];
const SESSION_WORDS: [&str; 6] = ["sess", "sid", "token", "auth", "jwt", "cart"];
#[rustfmt::skip]
const LOGIN_WORDS: [&str; 18] = [
    "login", "logout", "signin", "signout", "signup", "sign", "register", "session", "sessions", "auth", "authorize",
    "oauth", "oauth2", "sso", "csrf", "token", "password", "nonce",
];

/// A set of the constants below.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signs(pub u8);

impl Signs {
    /// `Cache-Control` forbids caching.
    pub const FORBIDS: Signs = Signs(1);
    /// It sets a cookie, or has a token in a header.
    pub const COOKIE: Signs = Signs(2);
    /// That cookie or header looks like a session.
    pub const SESSION: Signs = Signs(4);
    pub const HTML: Signs = Signs(8);
    pub const CSRF: Signs = Signs(16);
    /// It has a CSRF token, and nothing that would keep a route with a `ttl` from storing it.
    pub const UNGUARDED_FORM: Signs = Signs(32);
    /// It is no HTML, and has no CSRF token.
    pub const NO_FORM: Signs = Signs(64);
    /// In shadow mode, a route with a `ttl` has stored it.
    pub const TRIED: Signs = Signs(128);

    /// An error page says nothing about the answers that would be cached.
    pub fn of(response: &Parts, reason: Option<Reason>) -> Signs {
        let mut signs = Signs::default();
        if !response.status.is_success() {
            return signs;
        }
        if matches!(reason, Some(Reason::NoStore | Reason::NoCache | Reason::Private | Reason::Expired)) {
            signs |= Signs::FORBIDS;
        }
        if media_type(&response.headers).eq_ignore_ascii_case(b"text/html") {
            signs |= Signs::HTML;
        }
        for cookie in lines(&response.headers, header::SET_COOKIE) {
            signs |= Signs::of_name(split_pair(cookie.as_bytes(), b'=').0);
        }
        if reason == Some(Reason::Token)
            && let Some(name) = token_header(&response.headers)
        {
            signs |= Signs::of_name(name.as_ref()) | Signs::SESSION;
        }
        if signs.has(Signs::CSRF | Signs::HTML) { signs } else { signs | Signs::NO_FORM }
    }

    /// The same response, whose body has turned out to hold a CSRF token.
    pub fn with_form(self) -> Signs {
        let signs = Signs(self.0 & !Signs::NO_FORM.0) | Signs::CSRF;
        if self.needs_override() { signs } else { signs | Signs::UNGUARDED_FORM }
    }

    /// Whether it holds any of these.
    pub fn has(self, signs: Signs) -> bool {
        self.0 & signs.0 != 0
    }

    pub fn needs_override(self) -> bool {
        self.has(Signs::FORBIDS | Signs::COOKIE)
    }

    /// A route with a `ttl` would store a form, or has nothing else to store.
    pub fn is_only_forms(self) -> bool {
        self.has(Signs::UNGUARDED_FORM) || (self.has(Signs::CSRF) && !self.has(Signs::NO_FORM))
    }

    /// Overriding the upstream could break a form or a session.
    pub fn is_delicate(self) -> bool {
        self.has(Signs::CSRF | Signs::HTML | Signs::SESSION)
    }

    fn of_name(name: &[u8]) -> Signs {
        let has = |word: &&str| name.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
        if CSRF_WORDS.iter().any(has) {
            Signs::COOKIE | Signs::CSRF
        } else if SESSION_WORDS.iter().any(has) {
            Signs::COOKIE | Signs::SESSION
        } else {
            Signs::COOKIE
        }
    }
}

impl BitOr for Signs {
    type Output = Signs;

    fn bitor(self, other: Signs) -> Signs {
        Signs(self.0 | other.0)
    }
}

impl BitOrAssign for Signs {
    fn bitor_assign(&mut self, other: Signs) {
        self.0 |= other.0;
    }
}

/// Whether the start of a body names a CSRF token as the common frameworks do.
pub fn has_csrf_token(headers: &HeaderMap, body: &[u8]) -> bool {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        let names =
            r#"(?i-u)[cx]srf[-_a-z]*["'=]|authenticity_token|RequestVerificationToken|name=["']_(token|wpnonce)"#;
        Regex::new(names).expect("a valid expression")
    });
    let Ok(decoded) = decoder(headers, body, &mut Allowance::new(BUDGET.empty(), 0)) else { return false };
    let mut start = Vec::new();
    _ = decoded.take(SEARCHED_BYTES).read_to_end(&mut start);
    FIELD.is_match(&start)
}

pub fn is_login_path(path: &str) -> bool {
    path.split(['/', '-', '_', '.']).any(|word| LOGIN_WORDS.iter().any(|login| word.eq_ignore_ascii_case(login)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tokens_of_common_frameworks_are_found() {
        let has_token = |body: &str| has_csrf_token(&HeaderMap::new(), body.as_bytes());
        for name in ["csrfmiddlewaretoken", "_csrf", "authenticity_token", "_token", "__RequestVerificationToken"] {
            assert!(has_token(&format!("<input type=\"hidden\" name=\"{name}\" value=\"a\">")), "{name}");
        }
        assert!(has_token(r#"{"csrfToken":"a"}"#));
        assert!(!has_token(r#"{"title":"What CSRF is","next_token":"a"}"#));
    }
}
