//! `GET /explain?url=URL&header=Name:+value&method=GET&body=TEXT`.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, Uri, header};
use percent_encoding::utf8_percent_encode;

use super::json;
use crate::config::Address;
use crate::message::body::Body;
use crate::message::problem::Problem;
use crate::message::target::UNSENDABLE;
use crate::proxy::Proxy;

const MAX_HEADERS: usize = 100;

pub async fn explain(proxy: &Proxy, listen: &Address, query: &str) -> Result<Response<Body>, Problem> {
    let (request, body) = described(query).map_err(|fault| Problem::refusal(StatusCode::BAD_REQUEST, fault))?;
    let hosts = match listen {
        Address::Tcp(address) => vec![address.to_string(), format!("localhost:{}", address.port())],
        Address::Unix(_) => vec!["localhost".to_owned()],
    };
    let hosts: Vec<_> = hosts.into_iter().flat_map(HeaderValue::try_from).collect();
    Ok(json(&super::explanation::explain(proxy, request, &body, &hosts).await))
}

/// No message repeats a value, which may be a credential.
fn described(query: &str) -> Result<(Parts, Bytes), &'static str> {
    let (mut request, ()) = Request::new(()).into_parts();
    let (mut url, mut body) = (None, Bytes::new());
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*name {
            "url" => url = Some(value),
            "body" => body = value.into_owned().into(),
            "method" => request.method = value.to_uppercase().parse().map_err(|_| "The method is not valid.")?,
            "header" if request.headers.len() >= MAX_HEADERS => return Err("A request may have 100 headers."),
            "header" => {
                let (name, value) = field(&value).ok_or("Write each header as `Name: value`.")?;
                request.headers.append(name, value);
            }
            _ => return Err("The parameters are url, header, method and body; percent-encode the url."),
        }
    }
    let url = url.ok_or("Name the request, as in /explain?url=/shops/7.")?;
    let url = utf8_percent_encode(url.trim(), UNSENDABLE).to_string();
    let has_scheme = url.split_once("://").is_some_and(|(scheme, _)| !scheme.contains('/'));
    let url = if has_scheme || url.starts_with('/') { url } else { format!("http://{url}") };
    let invalid = "The url must be a path such as /shops/7, or a URL such as http://api.example.com/shops/7.";
    let url: Uri = url.parse().map_err(|_| invalid)?;
    if let Some(host) = url.authority().and_then(|authority| authority.as_str().rsplit('@').next()) {
        request.headers.entry(header::HOST).or_insert(host.parse().map_err(|_| invalid)?);
    }
    request.uri = url.path_and_query().ok_or(invalid)?.clone().into();
    if !body.is_empty() {
        request.headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
    }
    Ok((request, body))
}

fn field(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
}
