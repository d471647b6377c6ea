//! `Max-Forwards` (RFC 9110 7.6.2), by which an OPTIONS or TRACE request addresses one proxy of a chain.

use http::{HeaderValue, Method, Request, Response, header};

use crate::message::body::Body;
use crate::message::fields::PROXY_STATUS;

/// Counts this hop. Returns the answer if the request may go no further.
pub fn count_hop<B>(request: &mut Request<B>, methods: &'static str) -> Option<Response<Body>> {
    if !matches!(*request.method(), Method::OPTIONS | Method::TRACE) {
        return None;
    }
    let digits = request.headers().get(header::MAX_FORWARDS)?.to_str().ok()?;
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let Some(left) = digits.parse().unwrap_or(u64::MAX).checked_sub(1) else {
        return Some(final_answer(request, methods));
    };
    request.headers_mut().insert(header::MAX_FORWARDS, left.into());
    None
}

fn final_answer<B>(request: &Request<B>, methods: &'static str) -> Response<Body> {
    let mut response = Response::new(Body::empty());
    if request.method() == Method::TRACE {
        *response.body_mut() = reflection(request).into();
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("message/http"));
    } else {
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(methods));
    }
    response.headers_mut().insert(PROXY_STATUS, HeaderValue::from_static("seawall; error=proxy_internal_response"));
    response
}

/// Only the fields that describe the request's way, since any other may hold a secret (RFC 9110 9.3.8).
fn reflection<B>(request: &Request<B>) -> Vec<u8> {
    let mut message = format!("TRACE {} {:?}\r\n", request.uri(), request.version()).into_bytes();
    for name in [header::HOST, header::MAX_FORWARDS, header::VIA] {
        for value in request.headers().get_all(&name) {
            message.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
    }
    message.extend(b"\r\n");
    message
}
