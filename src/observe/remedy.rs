//! What to do about an endpoint whose answers are not stored. A setting is proposed for that endpoint alone.

use super::shapes::names_an_endpoint;
use super::signs::{Signs, is_login_path};
use crate::cache::outcome::Reason;

/// The lifetime that advice and suggestions propose where the user has chosen none.
pub const PROPOSED_TTL_SECONDS: u64 = 30;
const SEE_SUGGESTIONS: &str =
    "once shadow mode has seen your usual traffic, get /suggestions from the admin listener (--admin)";

/// A route that names one endpoint, or one shape of the paths of a wider route.
pub struct AdvisedEndpoint<'a> {
    pub pattern: &'a str,
    pub has_own_route: bool,
    /// Shadow mode is finding out whether a route for it would give right answers.
    pub is_rehearsed: bool,
    /// The `ttl` of the route that serves it, in seconds.
    pub ttl: Option<f64>,
    pub signs: Signs,
}

impl AdvisedEndpoint<'_> {
    pub fn remedy(&self, reason: Reason) -> Option<String> {
        let cause = match reason {
            Reason::NoLifetime => "the upstream states no lifetime",
            Reason::Authorization => "requests carry Authorization, and only a ttl caches for each caller",
            Reason::NoStore | Reason::NoCache | Reason::Private | Reason::Expired => {
                "the upstream's Cache-Control forbids caching"
            }
            Reason::SetCookie => "responses set a cookie",
            Reason::Token => "a response header carries a token",
            _ => return reason.fix().map(str::to_owned),
        };
        let needs_only_ttl = matches!(reason, Reason::NoLifetime | Reason::Authorization)
            && !self.signs.is_only_forms()
            && (self.signs.has(Signs::NO_FORM) || !self.signs.needs_override());
        let step = match self.why_to_leave(needs_only_ttl) {
            Some(why) => why.to_owned(),
            None if self.is_rehearsed => SEE_SUGGESTIONS.to_owned(),
            None => self.change(self.signs.needs_override() && !self.signs.has(Signs::CSRF | Signs::HTML)),
        };
        Some(format!("{cause}; {step}"))
    }

    fn why_to_leave(&self, needs_only_ttl: bool) -> Option<&'static str> {
        if self.signs.has(Signs::CSRF) && !needs_only_ttl {
            Some("leave it uncached, since it hands out a CSRF token")
        } else if self.signs.has(Signs::HTML) && !needs_only_ttl {
            Some("leave it uncached, since an HTML page may hold a form's token")
        } else if !is_login_path(self.pattern) {
            None
        } else if self.signs.has(Signs::COOKIE) && !self.signs.has(Signs::HTML) {
            Some("leave it uncached if it is part of a login, which drop_set_cookie would break")
        } else {
            Some("leave it uncached, since it looks like part of a login")
        }
    }

    fn change(&self, overrides: bool) -> String {
        let (mut conditions, mut settings) = (Vec::new(), Vec::new());
        if !self.has_own_route || self.ttl.is_none() {
            settings.push(ttl_setting(self.ttl));
        }
        if self.signs.has(Signs::HTML) {
            conditions.push("the page holds no form with a token");
        }
        if overrides && self.signs.has(Signs::FORBIDS) {
            conditions.push("that header is only the framework's default");
            settings.push("force_ttl = true".to_owned());
        }
        if overrides && self.signs.has(Signs::COOKIE) {
            conditions.push(match self.signs.has(Signs::SESSION) {
                true => "no caller gets its session from this path",
                false => "callers can do without the cookie",
            });
            settings.push("drop_set_cookie = true".to_owned());
        }
        let settings = settings.join(", ");
        let step = if self.has_own_route {
            format!("set {settings} on this route")
        } else if names_an_endpoint(self.pattern) {
            format!("add a [[route]] with path = \"{}\", {settings}", self.pattern)
        } else {
            format!("add a [[route]] for that path alone, with {settings}")
        };
        if conditions.is_empty() { step } else { format!("if {}, {step}", conditions.join(" and ")) }
    }
}

/// Repeats the user's own lifetime, if there is one.
pub fn ttl_setting(seconds: Option<f64>) -> String {
    match seconds {
        Some(seconds) if seconds.fract() == 0.0 => format!("ttl = \"{seconds}s\""),
        Some(seconds) => format!("ttl = \"{:.0}ms\"", seconds * 1000.0),
        None => format!("ttl = \"{PROPOSED_TTL_SECONDS}s\""),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_setting_is_ever_proposed_for_a_form_and_none_for_every_path() {
        for (bits, reason) in (0..=u8::MAX).flat_map(|bits| Reason::ALL.map(|reason| (bits, reason))) {
            let endpoint = AdvisedEndpoint {
                pattern: "/contact",
                has_own_route: false,
                is_rehearsed: false,
                ttl: None,
                signs: Signs(bits),
            };
            let remedy = endpoint.remedy(reason).unwrap_or_default();
            assert!(!remedy.contains("--"), "{remedy}");
            if endpoint.signs.has(Signs::CSRF) {
                assert!(!remedy.contains("force_ttl") && !remedy.contains("drop_set_cookie"), "{remedy}");
                assert!(!endpoint.signs.is_only_forms() || !remedy.contains("[[route]]"), "{remedy}");
            }
        }
    }
}
