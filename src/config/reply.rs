//! A response that is written in the file.

use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use schemars::JsonSchema;
use serde::Deserialize;

use super::syntax::*;
use super::values;
use crate::json::Document;
use crate::message::body::Body;
use crate::message::problem::Problem;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { status = 404 }")]
pub struct ReplySettings {
    /// Default: 404 for a gate, and 200 for a fallback.
    #[serde(default, with = "Count")]
    pub status: Option<StatusCode>,
    /// Added to the response.
    #[serde(default, with = "HeaderTable")]
    pub headers: HeaderMap,
    /// A string is sent as it is, and anything else as JSON.
    #[serde(default, deserialize_with = "values::body")]
    #[schemars(with = "serde_json::Value")]
    pub body: Option<String>,
}

impl ReplySettings {
    /// Keeps the problem's `Proxy-Status` and `no-store`, and its document if this is an error with no body of its own.
    pub fn in_place_of(&self, problem: Problem, usual: StatusCode) -> Response<Body> {
        let status = self.status.unwrap_or(usual);
        let retry_after = problem.retry_after.filter(|_| !status.is_success());
        let mut response = Problem { status, retry_after, ..problem }.response();
        if let Some(body) = &self.body {
            let is_json = Document::parse(body.as_bytes()).is_some();
            let media_type = if is_json { "application/json" } else { "text/plain; charset=utf-8" };
            response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
            *response.body_mut() = body.clone().into();
        } else if status.as_u16() < 400 {
            response.headers_mut().remove(header::CONTENT_TYPE);
            *response.body_mut() = Body::empty();
        }
        response.headers_mut().extend(self.headers.clone());
        response
    }
}
