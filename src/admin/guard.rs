//! Who may use the admin endpoints that show or change the cache.

use std::net::IpAddr;

use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};

use crate::base::digest::Key;
use crate::config::{self, Address};
use crate::message::body::Body;
use crate::message::fields::split_pair;
use crate::message::problem::Problem;

pub enum AccessPolicy {
    /// Digests are compared, so that timing says nothing about the token.
    Token(Key),
    /// Local programs only: a web page can reach loopback too, but not with a local `Host` and `Origin`.
    Local,
    Off,
}

impl AccessPolicy {
    pub fn new(settings: &config::AdminSettings) -> AccessPolicy {
        match (&settings.token, &settings.listen) {
            (Some(token), _) => AccessPolicy::Token(Key::of(&token.0)),
            (None, Address::Tcp(address)) if !address.ip().to_canonical().is_loopback() => AccessPolicy::Off,
            (None, _) => AccessPolicy::Local,
        }
    }

    /// A `PURGE` comes under the site's `Host`. A browser would add an `Origin` to it, and an app does not.
    pub fn admit_purge(&self, request: &HeaderMap) -> Result<(), Box<Response<Body>>> {
        if request.contains_key(header::ORIGIN) {
            return Err(refusal(StatusCode::FORBIDDEN, "A PURGE with an Origin comes from a web page."));
        }
        match self {
            AccessPolicy::Local => Ok(()),
            AccessPolicy::Token(_) | AccessPolicy::Off => self.admit(request),
        }
    }

    pub fn admit(&self, request: &HeaderMap) -> Result<(), Box<Response<Body>>> {
        match self {
            AccessPolicy::Token(token) if bearer(request).map(Key::of) != Some(*token) => {
                let mut response =
                    refusal(StatusCode::UNAUTHORIZED, "Send the admin token as Authorization: Bearer TOKEN.");
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
                Err(response)
            }
            AccessPolicy::Local if !is_local(request) => {
                Err(refusal(StatusCode::FORBIDDEN, "Without admin.token, Host and Origin must be local."))
            }
            AccessPolicy::Off => {
                Err(refusal(StatusCode::FORBIDDEN, "Set admin.token to use this on a listener beyond loopback."))
            }
            AccessPolicy::Token(_) | AccessPolicy::Local => Ok(()),
        }
    }
}

fn refusal(status: StatusCode, why: &'static str) -> Box<Response<Body>> {
    Box::new(Problem::new(status, "http_request_denied", why).response())
}

fn bearer(request: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = split_pair(request.get(header::AUTHORIZATION)?.as_bytes(), b' ');
    scheme.eq_ignore_ascii_case(b"bearer").then_some(token)
}

fn is_local(request: &HeaderMap) -> bool {
    let Some(authority) = request.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()) else {
        return false;
    };
    let host = authority.host().trim_matches(['[', ']']);
    (host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
        && request.get_all(header::ORIGIN).iter().all(|origin| *origin == format!("http://{authority}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::headers;

    fn refusal(admin: &str, request: &[(&str, &str)]) -> Option<u16> {
        let config = config::parse(&format!("[upstream]\nurl = 'http://app'\n[admin]\n{admin}")).unwrap();
        let guard = AccessPolicy::new(&config.admin.unwrap());
        guard.admit(&headers(request)).err().map(|response| response.status().as_u16())
    }

    #[test]
    fn beyond_loopback_only_a_token_admits() {
        let (local, bearer) = (("host", "localhost:9901"), ("authorization", "Bearer a-long-enough-secret"));
        for address in ["0.0.0.0", "[::]", "192.0.2.1", "[::ffff:192.0.2.1]"] {
            let open = format!("listen = '{address}:9901'");
            assert_eq!(refusal(&open, &[local, bearer]), Some(403), "{address}");
            let guarded = format!("{open}\ntoken = 'a-long-enough-secret'");
            assert_eq!([refusal(&guarded, &[local]), refusal(&guarded, &[bearer])], [Some(401), None], "{address}");
        }
        for address in ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"] {
            assert_eq!(refusal(&format!("listen = '{address}:9901'"), &[local]), None, "{address}");
        }
    }
}
