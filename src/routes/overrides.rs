//! The methods that a POST asks to be taken for. An upstream may honour any of these requests, or none.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use http::request::Parts;
use http::{Method, header};
use http_body_util::BodyExt as _;
use parking_lot::Mutex;
use percent_encoding::percent_decode;
use regex::bytes::Regex;

use crate::message::body::Body;
use crate::message::fields::is_json;
use crate::message::method::is_safe;

const HEADERS: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// `_method` and its value in a query, a form, a JSON object or a multipart form. PHP reads `.method` as `_method`.
const FIELD: &str = r#"(?i-u)(?:^|[&;"=])[_.]method(?:=|"\s*:\s*"|"?(?:\r?\n[^\r\n]+){0,4}\r?\n\r?\n)([a-z]{1,24})"#;
/// How much of a body that streams through is searched.
const SEARCHED_START: usize = 16 << 10;

static FIELDS: LazyLock<Regex> = LazyLock::new(|| Regex::new(FIELD).expect("a valid pattern"));

/// The methods in a POST's headers and query.
pub fn in_head(request: &Parts) -> Vec<Method> {
    if request.method != Method::POST {
        return Vec::new();
    }
    let lines = HEADERS.iter().flat_map(|name| request.headers.get_all(*name));
    let names = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    let mut methods: Vec<Method> = names.filter_map(method_named).collect();
    if let Some(query) = request.uri.query() {
        for_each_in_fields(query.as_bytes(), |method| methods.push(method));
    }
    methods
}

/// Whether the request is a POST whose body may have a `_method` field. Rack takes a body without a type for a form.
pub fn may_be_in_body(request: &Parts) -> bool {
    let is_form = |kind: &[u8]| memchr::memmem::find(&kind.to_ascii_lowercase(), b"form-").is_some();
    let kind = request.headers.get(header::CONTENT_TYPE);
    request.method == Method::POST && (is_json(&request.headers) || kind.is_none_or(|kind| is_form(kind.as_bytes())))
}

/// Whether the body of a POST that passes for a read asks for it to be taken for a write.
pub fn body_names_a_write(request: &Parts, body: &[u8]) -> bool {
    let mut is_write = false;
    if may_be_in_body(request) {
        for_each_in_fields(body, |method| is_write |= !is_safe(&method) && method != Method::POST);
    }
    is_write
}

/// Lets a body stream through, and keeps a copy of its start if that may have a `_method` field.
pub fn keep_start(request: &Parts, body: Body) -> (Body, Option<Arc<Mutex<Vec<u8>>>>) {
    if !matches!(body, Body::Stream(_)) || !may_be_in_body(request) {
        return (body, None);
    }
    let start = Arc::new(Mutex::new(Vec::new()));
    let kept = start.clone();
    let body = body.inspect_frame(move |frame| {
        if let Some(data) = frame.data_ref() {
            let mut kept = kept.lock();
            let length = data.len().min(SEARCHED_START - kept.len());
            kept.extend_from_slice(&data[..length]);
        }
    });
    (Body::stream(body), Some(start))
}

/// Visits the methods in the `_method` fields of a query or a body.
pub fn for_each_in_fields(text: &[u8], visit: impl FnMut(Method)) {
    let decoded: Cow<[u8]> = percent_decode(text).into();
    FIELDS.captures_iter(&decoded).filter_map(|field| method_named(&field[1])).for_each(visit);
}

fn method_named(name: &[u8]) -> Option<Method> {
    Method::from_bytes(&name.trim_ascii().to_ascii_uppercase()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_fields(text: &str) -> Vec<Method> {
        let mut methods = Vec::new();
        for_each_in_fields(text.as_bytes(), |method| methods.push(method));
        methods
    }

    #[test]
    fn a_method_field_is_found_in_any_encoding() {
        let multipart =
            "--a\r\nContent-Disposition: form-data; name=\"_method\"\r\nContent-Type: text/plain\r\n\r\nput\r\n";
        for text in ["_method=PUT", "a=1&%5Fmethod=p%75t", ".method=put", r#"{"a":1,"_method" : "PUT"}"#, multipart] {
            assert_eq!(in_fields(text), [Method::PUT], "{text}");
        }
        assert_eq!(in_fields("_method=put&_method=delete"), [Method::PUT, Method::DELETE]);
        assert!(in_fields("payment_method=put&_methods=put&_method=").is_empty());
    }
}
