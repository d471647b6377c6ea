//! What seawall answers by itself: an RFC 9457 problem document, with `Proxy-Status` (RFC 9209).

use std::time::Duration;

use http::{HeaderValue, Response, StatusCode, header};

use super::body::Body;
use super::fields::PROXY_STATUS;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub status: StatusCode,
    /// An error type from RFC 9209 2.3.
    pub error: &'static str,
    pub refuser: Option<Refuser>,
    /// One sentence for the person who reads the body.
    pub detail: String,
    pub retry_after: Option<Duration>,
    /// The methods that a 405 must list.
    pub allow: Option<&'static str>,
}

/// The part of seawall that answered in the upstream's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refuser {
    Gate,
    Limit,
    Breaker,
    Overload,
    Lock,
}

impl Refuser {
    pub fn name(self) -> &'static str {
        match self {
            Refuser::Gate => "gate",
            Refuser::Limit => "limit",
            Refuser::Breaker => "breaker",
            Refuser::Overload => "overload",
            Refuser::Lock => "lock",
        }
    }
}

impl Problem {
    pub fn new(status: StatusCode, error: &'static str, detail: impl Into<String>) -> Problem {
        Problem { status, error, refuser: None, detail: detail.into(), retry_after: None, allow: None }
    }

    /// A 4xx: the request is at fault.
    pub fn refusal(status: StatusCode, detail: impl Into<String>) -> Problem {
        Problem::new(status, "http_request_error", detail)
    }

    pub fn method_not_allowed(allowed: &'static str, detail: impl Into<String>) -> Problem {
        Problem { allow: Some(allowed), ..Problem::refusal(StatusCode::METHOD_NOT_ALLOWED, detail) }
    }

    pub fn own(status: StatusCode, refuser: Refuser, detail: &str) -> Problem {
        Problem::new(status, "proxy_internal_response", detail).by(refuser)
    }

    /// A 503 that may be tried again in a second.
    pub fn unavailable(refuser: Refuser, detail: &str) -> Problem {
        Problem::own(StatusCode::SERVICE_UNAVAILABLE, refuser, detail).retry_after(Duration::from_secs(1))
    }

    pub fn by(self, refuser: Refuser) -> Problem {
        Problem { refuser: Some(refuser), ..self }
    }

    pub fn retry_after(self, wait: Duration) -> Problem {
        Problem { retry_after: Some(wait), ..self }
    }

    pub fn response(&self) -> Response<Body> {
        let document = serde_json::json!({
            "type": "about:blank",
            "title": self.status.canonical_reason(),
            "status": self.status.as_u16(),
            "detail": self.detail,
        });
        let mut response = Response::new(Body::from(document.to_string()));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        let details = self.refuser.map(|refuser| format!("; details=\"{}\"", refuser.name())).unwrap_or_default();
        if let Ok(status) = HeaderValue::try_from(format!("seawall; error={}{details}", self.error)) {
            headers.insert(PROXY_STATUS, status);
        }
        if let Some(wait) = self.retry_after {
            headers.insert(header::RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into());
        }
        if let Some(methods) = self.allow {
            headers.insert(header::ALLOW, HeaderValue::from_static(methods));
        }
        response
    }
}
