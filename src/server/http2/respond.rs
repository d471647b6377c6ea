//! Answers one stream, at the pace at which its client reads.

use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body::{Body as _, Frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::request_body::{RequestBody, UploadWatcher};
use crate::message::body::Body;
use crate::message::fields::has_any;
use crate::net::{Need, timeout};
use crate::server::activity::Activity;
use crate::server::bodies::OutgoingBody;
use crate::server::exchange::Exchange;
use crate::server::memory;
use crate::upstream::STALL_LIMIT;

/// The memory of the task of a stream that waits for its client.
const SENDING_COST: usize = 3 * 1024;
/// RFC 9113 8.2.2.
static FORBIDDEN: [HeaderName; 6] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

/// A chunk of a body. h2 drops it once it is written, which releases the permit for the next chunk.
pub struct DataChunk {
    bytes: Bytes,
    _permit: Option<OwnedSemaphorePermit>,
}

impl From<Bytes> for DataChunk {
    fn from(bytes: Bytes) -> DataChunk {
        DataChunk { bytes, _permit: None }
    }
}

impl Buf for DataChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// Answers a stream. No task is spawned if the response is ready and fits in the client's window.
pub fn begin(mut request: Request<RequestBody>, responder: SendResponse<DataChunk>, activity: &Arc<Activity>) {
    let mut request_stream =
        RequestStream { responder, is_head: request.method() == Method::HEAD, upload: request.body_mut().watch() };
    let mut exchange = Exchange::begin(request, activity);
    let cx = &mut Context::from_waker(Waker::noop());
    if !exchange.is_ready() && request_stream.responder.poll_reset(cx).is_ready() {
        return;
    }
    // No wake-up is lost: a new task is polled once more, with its own waker.
    if let Poll::Ready(Ok(response)) = Pin::new(&mut exchange).poll(cx) {
        if let Some(rest) = answer(request_stream, response) {
            tokio::spawn(rest.send());
        }
        return;
    }
    tokio::spawn(async move {
        let response = poll_fn(|cx| match Pin::new(&mut exchange).poll(cx) {
            Poll::Ready(response) => Poll::Ready(response.ok()),
            Poll::Pending => request_stream.responder.poll_reset(cx).map(|_| None),
        });
        let Some(response) = response.await else { return };
        if response.status() == StatusCode::NO_CONTENT
            && let Some(upload) = request_stream.upload.take()
        {
            // A 204's head ends the stream, so it must wait for the upload.
            upload.finished().await;
        }
        if let Some(rest) = answer(request_stream, response) {
            rest.send().await;
        }
    });
}

struct RequestStream {
    responder: SendResponse<DataChunk>,
    is_head: bool,
    upload: Option<UploadWatcher>,
}

/// Sends what can go at once, and returns the rest.
fn answer(mut request_stream: RequestStream, response: Response<OutgoingBody>) -> Option<PendingBody> {
    let (mut head, mut body) = response.into_parts();
    complete(&mut head.headers, body.size_hint().exact());
    // Once curl has the whole of a success it stops reading, and so never learns that it may send the rest of its
    // upload. Such an answer therefore names no length, and ends only when the upload does.
    let upload = request_stream
        .upload
        .filter(|upload| head.status.is_success() && !request_stream.is_head && upload.is_in_progress());
    if upload.is_some() {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let is_bodiless = request_stream.is_head || (body.is_end_stream() && upload.is_none());
    let mut stream = request_stream.responder.send_response(Response::from_parts(head, ()), is_bodiless).ok()?;
    if is_bodiless {
        return None;
    }
    if let (Body::Whole(bytes), None) = (&mut body.body, &upload) {
        stream.reserve_capacity(bytes.len());
        if stream.capacity() >= bytes.len() {
            _ = stream.send_data(std::mem::take(bytes).into(), true);
            return None;
        }
    }
    // No memory has been charged yet for a response that was ready at once.
    let need = if memory::is_greedy(body.activity()) { Need::Ordinary } else { Need::Urgent };
    if !body.charge.try_set(body.charge.bytes().max(SENDING_COST), need) {
        stream.send_reset(Reason::ENHANCE_YOUR_CALM);
        return None;
    }
    Some(PendingBody { stream, body, upload })
}

fn complete(headers: &mut HeaderMap, length: Option<u64>) {
    if has_any(headers, &FORBIDDEN) {
        FORBIDDEN.iter().for_each(|name| drop(headers.remove(name)));
    }
    if !has_any(headers, &[header::DATE])
        && let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(SystemTime::now()))
    {
        headers.insert(header::DATE, now);
    }
    if let Some(length @ 1..) = length {
        headers.entry(header::CONTENT_LENGTH).or_insert_with(|| length.into());
    }
}

struct PendingBody {
    stream: SendStream<DataChunk>,
    body: OutgoingBody,
    /// The upload that must finish before the stream ends.
    upload: Option<UploadWatcher>,
}

impl PendingBody {
    async fn send(mut self) {
        if let Err(reason) = self.send_body().await {
            self.stream.send_reset(reason);
        }
    }

    async fn send_body(&mut self) -> Result<(), Reason> {
        // With one piece in h2 at a time, a stream holds little however large the client's window is.
        let permits = Arc::new(Semaphore::new(1));
        while let Some(frame) = self.next_frame().await? {
            match frame.into_data() {
                Ok(bytes) => self.send_data(bytes, &permits).await?,
                Err(frame) => {
                    let trailers = frame.into_trailers().unwrap_or_default();
                    return self.stream.send_trailers(trailers).map_err(|error| reason_of(&error));
                }
            }
            if self.has_ended() {
                return Ok(());
            }
        }
        if let Some(upload) = self.upload.take() {
            upload.finished().await;
        }
        self.stream.send_data(Bytes::new().into(), true).map_err(|error| reason_of(&error))
    }

    fn has_ended(&self) -> bool {
        self.body.is_end_stream() && self.upload.is_none()
    }

    async fn next_frame(&mut self) -> Result<Option<Frame<Bytes>>, Reason> {
        poll_fn(|cx| {
            if self.stream.poll_reset(cx).is_ready() {
                return Poll::Ready(Err(Reason::CANCEL));
            }
            Pin::new(&mut self.body).poll_frame(cx).map(|frame| frame.transpose().map_err(|error| reason_of(&*error)))
        })
        .await
    }

    async fn send_data(&mut self, mut bytes: Bytes, permits: &Arc<Semaphore>) -> Result<(), Reason> {
        let is_last = self.has_ended();
        loop {
            let room =
                async { Some((permits.clone().acquire_owned().await.ok()?, self.wait_for_window(bytes.len()).await?)) };
            let (permit, size) = timeout(STALL_LIMIT, room).await.flatten().ok_or(Reason::CANCEL)?;
            let piece = DataChunk { bytes: bytes.split_to(size), _permit: Some(permit) };
            self.stream.send_data(piece, is_last && bytes.is_empty()).map_err(|error| reason_of(&error))?;
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    /// Returns how much of `wanted` fits in the client's window; `None` if the stream has ended.
    async fn wait_for_window(&mut self, wanted: usize) -> Option<usize> {
        self.stream.reserve_capacity(wanted);
        while wanted > 0 && self.stream.capacity() == 0 {
            poll_fn(|cx| self.stream.poll_capacity(cx)).await?.ok()?;
        }
        Some(self.stream.capacity().min(wanted))
    }
}

/// A gRPC upstream's own reason is passed on.
fn reason_of(error: &(dyn Error + 'static)) -> Reason {
    match error.downcast_ref::<h2::Error>() {
        Some(error) => error.reason().unwrap_or(Reason::INTERNAL_ERROR),
        None => error.source().map_or(Reason::INTERNAL_ERROR, reason_of),
    }
}
