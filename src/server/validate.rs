//! Refuses ambiguous requests, and normalises the rest so that HTTP/1 and HTTP/2 requests look alike.

use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri, Version, header};
use http_body::Body;
use hyper::upgrade::OnUpgrade;

use super::activity::Activity;
use crate::message::fields::{lists, members};
use crate::message::problem::Problem;
use crate::upstream::DedicatedConnection;

pub const MAX_HEAD: usize = 64 * 1024;
/// hyper's own limit for HTTP/1, which it keeps on the stack.
const MAX_HEADER_LINES: usize = 100;

pub fn validate(request: &mut Request<impl Body>, activity: &Activity) -> Result<(), Problem> {
    if activity.slot.over_limit {
        let detail = format!("The limit of {} connections is reached.", activity.listener().max_connections);
        let problem = Problem::new(StatusCode::SERVICE_UNAVAILABLE, "connection_limit_reached", detail);
        return Err(problem.retry_after(std::time::Duration::from_secs(1)));
    }
    if request.method() == Method::CONNECT {
        let methods = activity.listener().service.methods();
        return Err(Problem::method_not_allowed(methods, "CONNECT is not served by a reverse proxy."));
    }
    if request.version() == Version::HTTP_2 {
        join_cookies(request.headers_mut());
        if request.headers().len() > MAX_HEADER_LINES {
            return Err(head_too_large());
        }
    } else if !request.body().is_end_stream() {
        check_framing(request.headers(), activity.saw_ambiguous_head.load())?;
    }
    if !request.extensions().is_empty() {
        decline_h2c(request);
    }
    settle_host(request, &activity.listener().host)?;
    dedicate_after_login(request, activity);
    Ok(())
}

fn dedicate_after_login(request: &mut Request<impl Body>, activity: &Activity) {
    if activity.dedicated.get().is_some() || DedicatedConnection::is_needed_by(request.headers()) {
        request.extensions_mut().insert(activity.dedicated.get_or_init(DedicatedConnection::default).clone());
    }
}

pub fn head_too_large() -> Problem {
    let detail = format!("A request's head may have {} KiB and {MAX_HEADER_LINES} header lines.", MAX_HEAD / 1024);
    Problem::refusal(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, detail)
}

fn bad_request(detail: &str) -> Problem {
    Problem::refusal(StatusCode::BAD_REQUEST, detail)
}

fn check_framing(headers: &HeaderMap, has_both: bool) -> Result<(), Problem> {
    match members(headers, header::TRANSFER_ENCODING).count() {
        1 if has_both => Err(bad_request("A request may have Content-Length or Transfer-Encoding, not both.")),
        0 | 1 => Ok(()),
        _ => Err(bad_request("The only Transfer-Encoding that a request may have is chunked.")),
    }
}

/// RFC 9113 8.2.3.
fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(header::COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(header::COOKIE, joined);
        }
    }
}

/// Java's client and `curl --http2` offer this upgrade. In a tunnel, their requests would pass the service unseen.
fn decline_h2c(request: &mut Request<impl Body>) {
    if lists(request.headers(), header::UPGRADE, b"h2c") {
        request.extensions_mut().remove::<OnUpgrade>();
        request.headers_mut().remove(header::UPGRADE);
        request.headers_mut().remove("http2-settings");
    }
}

/// RFC 9112 3.2: there is one `Host`, and an authority in the target overrides it.
fn settle_host(request: &mut Request<impl Body>, default: &HeaderValue) -> Result<(), Problem> {
    let mut hosts = request.headers().get_all(header::HOST).iter();
    let host = match (hosts.next(), hosts.next(), request.uri().authority()) {
        (_, Some(_), _) => return Err(bad_request("A request may have only one Host.")),
        (Some(host), _, None) => return check_host(host),
        (None, _, None) if request.version() == Version::HTTP_10 => default.clone(),
        (None, _, None) => return Err(bad_request("A request must have a Host.")),
        (_, _, Some(authority)) => {
            let host = HeaderValue::from_str(authority.as_str()).map_err(|_| invalid_host())?;
            check_host(&host)?;
            *request.uri_mut() = origin_form(request.uri()).ok_or_else(|| bad_request("The target has no path."))?;
            host
        }
    };
    request.headers_mut().insert(header::HOST, host);
    Ok(())
}

fn origin_form(target: &Uri) -> Option<Uri> {
    match target.scheme().and(target.path_and_query())? {
        path if path.as_str().starts_with('?') => Uri::try_from(format!("/{}", path.as_str())).ok(),
        path => Some(path.clone().into()),
    }
}

fn check_host(host: &HeaderValue) -> Result<(), Problem> {
    let ends_a_host = |byte: &u8| matches!(byte, b'/' | b'\\' | b'?' | b'#' | b'@' | b' ' | b'\t');
    if host.as_bytes().iter().any(ends_a_host) { Err(invalid_host()) } else { Ok(()) }
}

fn invalid_host() -> Problem {
    bad_request("The Host is not a host name or address.")
}
