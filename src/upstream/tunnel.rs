//! WebSocket and other upgrades: after a 101, bytes are copied both ways until the two sides are done.

use http::{HeaderValue, Request, Response, header, response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::failure::{Failure, Kind};
use crate::model::body::Body;

const BUFFER: usize = 16 * 1024;

/// The client's side of the tunnel, if the request asks for one.
pub fn offer(request: &mut Request<Body>) -> Option<OnUpgrade> {
    request.extensions_mut().remove::<OnUpgrade>().filter(|_| request.headers().contains_key(header::UPGRADE))
}

pub fn open(client: Option<OnUpgrade>, mut head: response::Parts) -> Result<Response<Body>, Failure> {
    let (Some(client), Some(upstream)) = (client, head.extensions.remove::<OnUpgrade>()) else {
        return Err(Failure::new(Kind::Malformed, "it switched protocols unasked"));
    };
    tokio::spawn(async move {
        let Ok((client, upstream)) = tokio::try_join!(client, upstream) else { return };
        let (mut client, mut upstream) = (TokioIo::new(client), TokioIo::new(upstream));
        if let Err(error) = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, BUFFER, BUFFER).await {
            tracing::debug!(%error, "a tunnel broke");
        }
    });
    head.headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    Ok(Response::from_parts(head, Body::empty()))
}
