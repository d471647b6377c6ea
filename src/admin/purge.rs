//! `POST /purge` and `POST /created`. A request with any fault changes nothing.

use http::{Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::json;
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
    let purge: Purge = read(body).await?;
    if purge.paths.is_empty() && purge.prefixes.is_empty() && purge.tags.is_empty() && !purge.all {
        return Err(bad("There is nothing to purge: give paths, prefixes or tags, or set all to true."));
    }
    check_paths("paths", &purge.paths)?;
    check_paths("prefixes", &purge.prefixes)?;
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
    purge::purge(proxy, &purge).await;
    Ok(json(&serde_json::json!({"status": "purged"})))
}

pub async fn created(proxy: &Proxy, body: Body) -> Result<Response<Body>, Problem> {
    let CreatedRequest { paths } = read(body).await?;
    if paths.is_empty() {
        return Err(bad("There is nothing to announce: give the new rows in paths."));
    }
    check_paths("paths", &paths)?;
    purge::created(proxy, &paths).await;
    Ok(json(&serde_json::json!({"status": "announced"})))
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

fn check_paths(field: &str, paths: &[String]) -> Result<(), Problem> {
    match paths.iter().find(|path| !path.starts_with('/')) {
        Some(path) => Err(bad(format!("Each of {field} must start with `/`, and `{path}` does not."))),
        None => Ok(()),
    }
}

fn bad(detail: impl Into<String>) -> Problem {
    Problem::refusal(StatusCode::BAD_REQUEST, detail)
}
