//! What the response to a GraphQL write shows: whether it ran, and whether it is still running.

use futures_util::stream;
use http::Response;
use http_body::Body as _;
use http_body_util::{BodyExt as _, StreamBody};
use tokio::sync::mpsc;

use super::effects::WriteEffects;
use super::reach::WriteOutcome;
use crate::message::body::Body;
use crate::message::fields::is_in_parts;
use crate::proxy::parts::Proxy;
use crate::proxy::routes::GraphqlWrite;
use crate::routes::graphql::GraphqlVerdict;
use crate::routes::graphql::response::{WANTED, is_success, may_have_run};
use crate::upstream::Failure;
use crate::upstream::inspect::{gather_briefly, inspect};

/// Reads the start of the response. The flag is false if the write never ran.
pub async fn has_run(
    proxy: &Proxy,
    GraphqlWrite { route, request }: &GraphqlWrite,
    response: Response<Body>,
) -> Result<(Response<Body>, bool), Failure> {
    let (head, mut body) = response.into_parts();
    if !is_in_parts(&head.headers) {
        body = gather_briefly(body, proxy.cache.max_body()).await?;
    }
    let mut document = None;
    if let Body::Whole(bytes) = &body {
        document = inspect(&head.headers, bytes, &WANTED, |document| document).await.ok();
    }
    if is_success(head.status, document.as_ref(), request.batch) {
        route.graphql.note_success(request);
        if let GraphqlVerdict::Write(cause) = request.verdict {
            route.graphql_advice.wrote(cause);
        }
    }
    let has_run = may_have_run(head.status, document.as_ref());
    Ok((Response::from_parts(head, body), has_run))
}

/// A server may go on with a mutation while it answers, as it does for `@defer`. So a response that is still arriving
/// invalidates again before each part and before its end reach the client.
pub fn invalidate_as_it_arrives(proxy: &'static Proxy, effects: WriteEffects, response: &mut Response<Body>) {
    let (mut body, headers) = (std::mem::take(response.body_mut()), response.headers().clone());
    let (client, mut frames) = mpsc::channel(1);
    *response.body_mut() = Body::stream(StreamBody::new(stream::poll_fn(move |cx| frames.poll_recv(cx))));
    tokio::spawn(async move {
        let invalidate = async |outcome| {
            proxy.invalidator().publish_write(effects.record(outcome, &headers, effects.findings(None))).await;
        };
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                () = client.closed() => return invalidate(WriteOutcome::Unknown).await,
            };
            let is_last = !matches!(frame, Some(Ok(_))) || body.is_end_stream();
            if matches!(frame, Some(Err(_))) {
                invalidate(WriteOutcome::Unknown).await;
            } else if is_last || is_in_parts(&headers) {
                invalidate(WriteOutcome::Done { is_created: false }).await;
            }
            if let Some(frame) = frame {
                _ = client.send(frame).await;
            }
            if is_last {
                return;
            }
        }
    });
}
