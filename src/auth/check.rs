//! The request that asks the app who is calling, and the key that its answer is remembered under.
//!
//! A check carries the headers that the caller's own fill would, apart from those that describe the read. So a header
//! that picks a tenant reaches the check too, and whatever can sway a check is a credential or is in the entry's key.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, header};

use crate::base::digest::{Digest, Key};
use crate::cache::conditional::PARTIAL_HEADERS;
use crate::cache::key::KeyRules;
use crate::cache::tag::{PathNode, Tags};
use crate::config;
use crate::patterns::fold::fold_path;

const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// One route's way to check its callers. Routes that send the same headers share the answers.
pub struct AuthCheck {
    pub settings: Arc<config::AuthSettings>,
    fingerprint: Key,
    /// The route's keys for entries that a group shares. They leave out the credentials.
    pub key_rules: KeyRules,
    ignore_headers: Vec<HeaderName>,
}

impl AuthCheck {
    pub fn new(
        settings: &Arc<config::AuthSettings>,
        route: &config::RouteSettings,
        cache: &config::CacheSettings,
    ) -> AuthCheck {
        AuthCheck {
            settings: settings.clone(),
            fingerprint: settings.fingerprint_of_logins(cache),
            key_rules: KeyRules::for_groups(route, cache),
            ignore_headers: route.ignore_headers.iter().filter(|name| **name != header::COOKIE).cloned().collect(),
        }
    }

    /// The key of the request's login, and whether it has any credentials to be checked.
    #[inline]
    pub fn key(&self, request: &HeaderMap) -> (Key, bool) {
        let (mut digest, mut has_credentials) = (Digest::default(), false);
        digest.part(self.fingerprint.0);
        for field in self.key_rules.fields(request).iter().filter(|field| !describes_the_read(field.header)) {
            has_credentials |= !field.in_base;
            digest.part(field.header).part(field.part).recurring_part(field.value);
        }
        (digest.finish(), has_credentials)
    }

    /// The check for the caller who sent these headers.
    pub fn request(&self, read: &HeaderMap) -> (Parts, Bytes) {
        let (mut head, ()) = Request::new(()).into_parts();
        for (name, value) in read {
            if !describes_the_read(name) && !self.ignore_headers.contains(name) {
                head.headers.append(name, value.clone());
            }
        }
        self.key_rules.omissions.apply(&mut head);
        head.uri = self.settings.check.clone().into();
        head.headers.insert(header::ACCEPT, JSON);
        let Some(body) = &self.settings.body else { return (head, Bytes::new()) };
        head.method = Method::POST;
        head.headers.insert(header::CONTENT_TYPE, JSON);
        (head, body.clone().into())
    }

    pub fn without_credentials(&self, read: &HeaderMap) -> HeaderMap {
        let mut anonymous = read.clone();
        for name in self.key_rules.credentials.headers() {
            anonymous.remove(name);
        }
        anonymous
    }

    /// A caller's own writes end its login, and so does whatever would end a GET of the check's path.
    pub fn tags(&self, read: &HeaderMap) -> Tags {
        let mut tags: Tags = self.key_rules.credentials.entry_tags(&self.key_rules.fields(read)).into();
        if self.settings.body.is_none() {
            let path = fold_path(self.settings.check.path());
            tags.extend(PathNode::lineage(&path).skip(1).map(PathNode::subtree));
            tags.push(PathNode::of(&path).here());
        }
        tags
    }

    /// Whether a client asks for the check's own answer, which is personal whatever its route says.
    pub fn is_asked_by(&self, read: &Parts) -> bool {
        let own_path = self.settings.check.path().trim_end_matches('/');
        self.settings.body.is_none() && read.uri.path().trim_end_matches('/').eq_ignore_ascii_case(own_path)
    }
}

/// Whether a header speaks of the read's own target, method or body, or of the form of its answer.
fn describes_the_read(name: &HeaderName) -> bool {
    let text = name.as_str();
    text.starts_with("accept")
        || text.starts_with("content-")
        || PARTIAL_HEADERS.contains(name)
        || matches!(
            text,
            "referer"
                | "expect"
                | "transfer-encoding"
                | "x-http-method-override"
                | "x-http-method"
                | "x-method-override"
                | "x-forwarded-path"
                | "x-forwarded-uri"
                | "x-original-url"
                | "x-original-uri"
                | "x-rewrite-url"
                | "x-envoy-original-path"
        )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::headers;

    fn check(more: &str) -> AuthCheck {
        let route = "[[route]]\npath = '/a'\nttl = '1m'\nshared_by = '{auth:$.role}'\nignore_headers = ['x-build']";
        let config = config::parse(&format!("upstream.url = 'http://app'\n{route}\n[auth]\ncheck = '/me?a=1'\n{more}"));
        let config = config.unwrap();
        AuthCheck::new(config.routes[0].auth.as_ref().unwrap(), &config.routes[0], &config.cache)
    }

    #[test]
    fn a_login_is_all_that_can_sway_its_check() {
        let check = check("");
        let key = |more: &[(&str, &str)]| check.key(&headers(&[&[("authorization", "a")], more].concat()));
        assert_eq!(key(&[("accept", "*/*"), ("referer", "r"), ("cookie", "_ga=1"), ("x-build", "7")]), key(&[]));
        for field in [("host", "b"), ("cookie", "sid=1"), ("x-tenant", "b"), ("x-shop", "b"), ("x-api-key", "k")] {
            assert_ne!(key(&[field]), key(&[]), "{field:?}");
        }
        assert!(key(&[]).1);
        assert!(!check.key(&headers(&[("x-tenant", "b"), ("cookie", "_ga=1")])).1);
    }

    #[test]
    fn a_check_says_nothing_of_the_read() {
        let kept = [("host", "h"), ("user-agent", "u"), ("x-shop", "b"), ("cookie", "sid=1")];
        let dropped = [("if-none-match", "e"), ("x-original-url", "/b"), ("content-length", "9"), ("x-build", "7")];
        let (head, body) =
            check("body = '{}'").request(&headers(&[&kept[..], &dropped, &[("cookie", "_ga=1")]].concat()));
        assert_eq!((head.method, head.uri.to_string(), body), (Method::POST, "/me?a=1".to_owned(), "{}".into()));
        let json = [("accept", "application/json"), ("content-type", "application/json")];
        assert_eq!(head.headers, headers(&[&kept[..], &json].concat()));
    }
}
