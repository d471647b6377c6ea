//! `POST /purge`, `PURGE /path` and `POST /created`. A request with any fault changes nothing.

use http::request::Parts;
use http::{Response, StatusCode, Uri};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::json;
use crate::cache::tagging::named_by;
use crate::fleet::log::Delivery;
use crate::message::body::{Body, BodyCollector, CollectEnd};
use crate::message::problem::Problem;
use crate::proxy::Proxy;
use crate::proxy::purge::{self, Purge};

const MAX_BODY: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CreatedRequest {
    paths: Vec<String>,
}

pub async fn purge(proxy: &Proxy, body: Body) -> Result<Response<Body>, Problem> {
    let purge = checked(read(body).await?)?;
    Ok(done("purged", purge::purge(proxy, &purge).await))
}

/// `PURGE /path`, as the Varnish plug-ins of web frameworks send it.
pub async fn purge_by_method(proxy: &Proxy, request: &Parts) -> Result<Response<Body>, Problem> {
    let mut purge = Purge { tags: named_by(&request.headers), ..Purge::default() };
    let path = request.uri.path().to_owned();
    if path.ends_with("/*") {
        purge.prefixes.push(path);
    } else {
        purge.paths.push(path);
    }
    Ok(done("purged", purge::purge(proxy, &checked(purge)?).await))
}

pub async fn created(proxy: &Proxy, body: Body) -> Result<Response<Body>, Problem> {
    let CreatedRequest { paths } = read(body).await?;
    if paths.is_empty() {
        return Err(bad("There is nothing to announce: give the new rows in paths."));
    }
    Ok(done("announced", purge::created(proxy, &paths_of("paths", &paths)?).await))
}

/// `fleet` says whether every instance knows. Without Redis there is no fleet to speak of.
fn done(status: &str, delivery: Option<Delivery>) -> Response<Body> {
    match delivery {
        Some(delivery) => json(&serde_json::json!({"status": status, "fleet": delivery == Delivery::Complete})),
        None => json(&serde_json::json!({"status": status})),
    }
}

fn checked(mut purge: Purge) -> Result<Purge, Problem> {
    if purge.paths.is_empty() && purge.prefixes.is_empty() && purge.tags.is_empty() && !purge.all {
        return Err(bad("There is nothing to purge: give paths, prefixes or tags, or set all to true."));
    }
    purge.paths = paths_of("paths", &purge.paths)?;
    purge.prefixes = paths_of("prefixes", &purge.prefixes)?;
    if let Some(path) = purge.paths.iter().find(|path| path.ends_with('*')) {
        return Err(bad(format!("A path takes no wildcard: put `{path}` in prefixes.")));
    }
    let is_partial = |prefix: &&String| prefix.strip_suffix("/*").unwrap_or(prefix).contains('*');
    if let Some(prefix) = purge.prefixes.iter().find(is_partial) {
        return Err(bad(format!("A prefix is made of whole segments, which `{prefix}` is not.")));
    }
    if purge.tags.iter().any(String::is_empty) {
        return Err(bad("One of the tags is empty."));
    }
    Ok(purge)
}

async fn read<T: DeserializeOwned>(body: Body) -> Result<T, Problem> {
    let mut collector = BodyCollector::new(body);
    if collector.gather(MAX_BODY).await.map_err(|_| bad("The body was cut off."))? == CollectEnd::TooLarge {
        return Err(Problem::refusal(StatusCode::PAYLOAD_TOO_LARGE, "The body is over 4 MiB: send it in parts."));
    }
    let text = collector.bytes().strip_prefix("\u{feff}".as_bytes()).unwrap_or(collector.bytes());
    // serde would take a list too, by the order of the fields.
    let object: serde_json::Map<_, _> =
        serde_json::from_slice(text).map_err(|error| bad(format!("The body is not a JSON object: {error}.")))?;
    serde_json::from_value(object.into()).map_err(|error| bad(format!("The body has a mistake: {error}.")))
}

fn paths_of(field: &str, targets: &[String]) -> Result<Vec<String>, Problem> {
    targets.iter().map(|target| path_of(field, target)).collect()
}

/// The path of a target or a full URL. A route's pattern would match no entry, so it is refused.
fn path_of(field: &str, target: &str) -> Result<String, Problem> {
    let target = target.trim();
    let path = match target.parse::<Uri>() {
        Ok(url) if url.scheme().is_some() => url.path().to_owned(),
        _ if target.starts_with('/') => target.split(['?', '#']).next().unwrap_or(target).to_owned(),
        _ => return Err(bad(format!("Each of {field} must be a URL or start with `/`, and `{target}` does not."))),
    };
    if let Some((before, _)) = path.split_once("/{") {
        return Err(bad(format!(
            "`{path}` is a route's pattern, not a path: write the value in its place, or purge the prefix `{before}/`."
        )));
    }
    Ok(path)
}

fn bad(detail: impl Into<String>) -> Problem {
    Problem::refusal(StatusCode::BAD_REQUEST, detail)
}
