//! The headers, cookies and parameters that a route removes from both its fills and its keys.

use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, header};

use super::credentials::Credentials;
use crate::config;
use crate::message::fields::{cookies, has_any, split_pair};
use crate::patterns::wildcard::is_like;

pub struct Omissions {
    headers: Vec<HeaderName>,
    query: Vec<String>,
    cookies: Vec<String>,
    credentials: Credentials,
    /// A route that stores nothing sends its requests as they came.
    has_fills: bool,
}

impl Omissions {
    pub fn new(route: &config::RouteSettings, cache: &config::CacheSettings) -> Omissions {
        let credentials = Credentials::new(cache);
        let mut headers = Vec::new();
        if route.shared {
            headers.push(header::REFERER);
            if !route.forward_credentials {
                headers.extend_from_slice(credentials.headers());
            }
            headers.retain(|name| !route.vary.contains(name));
        }
        let cookies = if route.ttl.is_some() { cache.ignore_cookies.clone() } else { Vec::new() };
        let has_fills = route.ttl != Some(Duration::ZERO);
        Omissions { headers, query: route.ignore_query.clone(), cookies, credentials, has_fills }
    }

    pub fn has_header(&self, name: &HeaderName) -> bool {
        self.headers.contains(name)
    }

    pub fn has_cookie(&self, name: &[u8], value: &[u8]) -> bool {
        self.cookies.iter().any(|pattern| is_like(pattern.as_bytes(), name, <[u8]>::eq))
            && !self.credentials.is_listed_session(name, value)
            && super::credentials::hidden_cookies(value).next().is_none()
    }

    fn has_parameter(&self, pair: &str) -> bool {
        let name = split_pair(pair.as_bytes(), b'=').0;
        // Some servers split at `;`, so an ignored value could hide a parameter that counts.
        !pair.contains(';') && self.query.iter().any(|pattern| is_like(pattern.as_bytes(), name, <[u8]>::eq))
    }

    pub fn has_any_parameter(&self) -> bool {
        !self.query.is_empty()
    }

    pub fn kept_query(&self, query: &str) -> String {
        query.split('&').filter(|pair| !self.has_parameter(pair)).collect::<Vec<_>>().join("&")
    }

    /// Whether the fill of this request goes without something that identifies its caller.
    pub fn drops_credentials(&self, request: &HeaderMap) -> bool {
        request.keys().any(|name| name != header::REFERER && self.has_header(name))
    }

    /// Whether the fill lacks something that the upstream may need to grant access, such as a signed parameter.
    pub fn may_drop_access(&self, request: &Parts) -> bool {
        request.headers.keys().any(|name| self.has_header(name))
            || request.uri.query().is_some_and(|query| query.split('&').any(|pair| self.has_parameter(pair)))
    }

    /// Whether a fill's status is a refusal or a detour, which an ignored parameter might have avoided. Such an answer
    /// is never stored, since a request that has the parameter would get it too.
    pub fn may_have_caused(&self, status: StatusCode) -> bool {
        matches!(status.as_u16(), 302 | 303 | 307 | 401 | 403) && self.has_fills && self.has_any_parameter()
    }

    /// Removes the omitted headers, cookies and parameters from a request.
    pub fn apply(&self, request: &mut Parts) {
        for name in &self.headers {
            request.headers.remove(name);
        }
        if !self.cookies.is_empty() {
            self.drop_cookies(&mut request.headers);
        }
        if self.has_any_parameter()
            && let Some(query) = request.uri.query()
        {
            let (path, kept) = (request.uri.path(), self.kept_query(query));
            let target = if kept.is_empty() { path.to_owned() } else { format!("{path}?{kept}") };
            // Parts of a valid target are valid.
            if let Ok(target) = Uri::try_from(target) {
                request.uri = target;
            }
        }
    }

    /// A fill goes without its caller's ignored cookies, so the upstream may well set new ones, which would replace them.
    pub fn drop_set_cookies(&self, response: &mut HeaderMap) {
        if self.cookies.is_empty() || !has_any(response, &[header::SET_COOKIE]) {
            return;
        }
        let is_kept = |line: &&HeaderValue| !self.has_cookie(split_pair(line.as_bytes(), b'=').0, b"");
        let kept: Vec<HeaderValue> = response.get_all(header::SET_COOKIE).iter().filter(is_kept).cloned().collect();
        response.remove(header::SET_COOKIE);
        for line in kept {
            response.append(header::SET_COOKIE, line);
        }
    }

    fn drop_cookies(&self, request: &mut HeaderMap) {
        if !cookies(request).any(|(name, value)| self.has_cookie(name, value)) {
            return;
        }
        let is_kept = |pair: &&[u8]| {
            let (name, value) = split_pair(pair, b'=');
            !pair.is_empty() && !self.has_cookie(name, value)
        };
        let pairs = request.get_all(header::COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let kept: Vec<&[u8]> = pairs.map(<[u8]>::trim_ascii).filter(is_kept).collect();
        match HeaderValue::from_bytes(&kept.join(&b"; "[..])) {
            Ok(line) if !line.is_empty() => request.insert(header::COOKIE, line),
            _ => request.remove(header::COOKIE),
        };
    }
}
