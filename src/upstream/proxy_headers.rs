//! Headers that concern one connection (RFC 9110 7.6.1), and those that a proxy adds.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Request, Version, header, request, response};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use smallvec::SmallVec;

use super::failure::{Failure, FailureKind};
use crate::message::body::Body;
use crate::message::fields::{append_member, has_any, lists, split_list, split_pair};

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// Prepares a client's request for forwarding. Call it once for each request.
pub fn prepare(parts: &mut request::Parts, client: Option<&HeaderValue>) {
    let headers = &mut parts.headers;
    if headers.keys().any(is_hop_by_hop) {
        let trailers = lists(headers, header::TE, b"trailers");
        let upgrades = parts.extensions.get::<OnUpgrade>().is_some() && lists(headers, header::CONNECTION, b"upgrade");
        let protocols: Vec<_> = headers.get_all(header::UPGRADE).iter().filter(|_| upgrades).cloned().collect();
        strip(headers);
        if upgrades {
            headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
            headers.extend(protocols.into_iter().map(|protocol| (header::UPGRADE, protocol)));
        }
        if trailers {
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
            // RFC 9110 10.1.4.
            append_member(headers, header::CONNECTION, HeaderValue::from_static("TE"));
        }
    }
    let via = match parts.version {
        Version::HTTP_10 => const { HeaderValue::from_static("1.0 seawall") },
        Version::HTTP_2 => const { HeaderValue::from_static("2 seawall") },
        _ => const { HeaderValue::from_static("1.1 seawall") },
    };
    append_member(headers, header::VIA, via);
    if let Some(client) = client {
        append_member(headers, X_FORWARDED_FOR, client.clone());
    }
}

/// Gives a request a `Host` if it has none, and framing that agrees with its body.
pub(super) fn complete(request: &mut Request<Body>, host: &HeaderValue) {
    let length = request.body().size_hint().exact();
    let headers = request.headers_mut();
    if !has_any(headers, &[header::HOST]) {
        headers.insert(header::HOST, host.clone());
    }
    match (length, headers.get_mut(header::CONTENT_LENGTH)) {
        (Some(length), Some(stated)) => *stated = length.into(),
        // Left to itself, hyper takes a GET of unknown length to have no body.
        (None, None) => drop(headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"))),
        _ => {}
    }
}

/// Checks a response's framing and removes what concerned only its connection. Returns its `Keep-Alive` timeout.
pub(super) fn strip_response(head: &mut response::Parts, body: &Incoming) -> Result<Option<Duration>, Failure> {
    let headers = &mut head.headers;
    let has_coding = |coding: &str| lists(headers, header::TRANSFER_ENCODING, coding.as_bytes());
    if body.size_hint().exact().is_none() && ["gzip", "deflate", "compress"].into_iter().any(has_coding) {
        return Err(Failure::new(FailureKind::Malformed, "it has a transfer coding that was not asked for"));
    }
    head.version = Version::HTTP_11;
    Ok(strip(headers).and_then(|keep_alive| {
        let mut parameters = split_list(keep_alive.as_bytes()).map(|parameter| split_pair(parameter, b'='));
        let (_, seconds) = parameters.find(|(name, _)| name.eq_ignore_ascii_case(b"timeout"))?;
        str::from_utf8(seconds).ok()?.parse().ok().map(Duration::from_secs)
    }))
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(name.as_str(), "connection" | "keep-alive" | "proxy-connection" | "te" | "transfer-encoding" | "upgrade")
        // These are between a client and a proxy (RFC 9110 11.7). No key holds them, so no answer may depend on them.
        || matches!(name.as_str(), "proxy-authorization" | "proxy-authenticate" | "proxy-authentication-info")
}

/// Returns the `Keep-Alive` that it removed.
fn strip(headers: &mut HeaderMap) -> Option<HeaderValue> {
    let mut names: SmallVec<[HeaderName; 4]> = SmallVec::new();
    for (name, value) in headers.iter().filter(|(name, _)| is_hop_by_hop(name)) {
        names.push(name.clone());
        if name == header::CONNECTION && value != "keep-alive" {
            let named = split_list(value.as_bytes()).filter_map(|name| HeaderName::from_bytes(name).ok());
            names.extend(named.filter(|name| name != header::HOST && name != header::CONTENT_LENGTH));
        }
    }
    let mut keep_alive = None;
    for name in names {
        keep_alive = headers.remove(&name).filter(|_| name.as_str() == "keep-alive").or(keep_alive);
    }
    keep_alive
}
