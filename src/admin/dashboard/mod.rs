//! `GET /`: one page that holds its own style and script, and no data.

use std::sync::LazyLock;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderValue, Response, header};
use sha2::{Digest as _, Sha256};

use crate::message::body::Body;
use crate::message::fields::members;

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = concat!(
    include_str!("format.js"),
    include_str!("dom.js"),
    include_str!("chart.js"),
    include_str!("panels.js"),
    include_str!("forms.js"),
    include_str!("page.js"),
);

/// The page, and a policy under which nothing but that style and script can run, and only this listener be called.
static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
    // A browser hashes the text with its line ends made plain.
    let [style, script] = [STYLE, SCRIPT].map(|text| STANDARD.encode(Sha256::digest(text.replace("\r\n", "\n"))));
    let policy = format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    (include_str!("page.html").replace("/* style */", STYLE).replace("/* script */", SCRIPT), policy)
});

pub fn page() -> Response<Body> {
    as_page(Response::default())
}

/// A browser cannot send the token when it opens an address, so the refusal carries the page, which asks for it.
pub fn for_browser(refusal: Response<Body>, request: &HeaderMap) -> Response<Body> {
    let is_browser = members(request, header::ACCEPT).any(|accepted| accepted.starts_with(b"text/html"));
    if is_browser && refusal.headers().contains_key(header::WWW_AUTHENTICATE) { as_page(refusal) } else { refusal }
}

fn as_page(mut response: Response<Body>) -> Response<Body> {
    let (html, policy) = &*PAGE;
    for (name, value) in [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response.map(|_| html.as_str().into())
}
