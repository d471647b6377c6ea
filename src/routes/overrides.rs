//! The methods that a POST asks to be taken for. An upstream may honour any of these requests, or none.

use std::borrow::Cow;
use std::sync::LazyLock;

use http::request::Parts;
use http::{Method, header};
use percent_encoding::percent_decode;
use regex::bytes::Regex;

use crate::message::fields::is_json;

const HEADERS: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// `_method` and its value in a query, a form, a JSON object or a multipart form. PHP reads `.method` as `_method`.
const FIELD: &str = r#"(?i-u)(?:^|[&;"=])[_.]method(?:=|"\s*:\s*"|"?(?:\r?\n[^\r\n]+){0,4}\r?\n\r?\n)([a-z]{1,24})"#;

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
