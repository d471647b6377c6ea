//! Calls the admin listener of a running instance.

use std::time::Duration;

use http::{Method, Request, header};
use serde_json::Value;

use super::arguments::AdminTarget;
use super::output::Exit;
use crate::config::{self, Address, Origin};
use crate::message::body::{Body, BodyCollector};
use crate::upstream::{Retry, Upstream};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 16 << 20;

/// The JSON of a successful reply.
pub async fn call(target: &AdminTarget, method: Method, path: &str, body: Body) -> Result<Value, Exit> {
    let admin = target.resolve()?;
    let url = match &admin.listen {
        Address::Tcp(address) => {
            Origin::Tcp { tls: false, authority: address.to_string().parse().map_err(Exit::usage)? }
        }
        Address::Unix(path) => Origin::Unix(path.clone()),
    };
    let client = Upstream::new(&config::UpstreamSettings { url, timeout: TIMEOUT, ca: None, max_fills: 1 })
        .map_err(Exit::failure)?;
    let mut request = Request::builder().method(method).uri(path);
    if let Some(token) = &admin.token {
        request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.0));
    }
    let unreachable = |cause| {
        let listen = &admin.listen;
        Exit::failure(format!(
            "no answer from an admin listener at {listen} ({cause}); name it with --admin or --config"
        ))
    };
    let (head, body) = request.body(body).map_err(Exit::usage)?.into_parts();
    let response = client.send(&head, &|_| {}, body, Retry::Never).await.map_err(unreachable)?;
    let status = response.status();
    let mut reply = BodyCollector::new(response.into_body());
    reply.gather(MAX_REPLY).await.map_err(Exit::failure)?;
    match serde_json::from_slice::<Value>(reply.bytes()) {
        Ok(reply) if status.is_success() => Ok(reply),
        Ok(problem) => Err(Exit::failure(format!("{status}: {}", problem["detail"].as_str().unwrap_or_default()))),
        Err(_) => Err(Exit::failure(format!("{} answered {status}, and is no admin listener", admin.listen))),
    }
}
