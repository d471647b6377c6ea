//! The body of an HTTP/2 request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::{FlowControl, RecvStream};
use http::{Request, header};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt as _;
use tokio::sync::{oneshot, watch};

use super::frames::FrameTracker;
use crate::message::fields;
use crate::net::timeout;

/// A client that sends nothing for this long may be waiting for the end of its answer.
const SILENCE: Duration = Duration::from_secs(1);
/// How long the rest of an upload that nobody wants is read and dropped.
const DISCARD_LIMIT: Duration = Duration::from_secs(30);

type UploadStream = (RecvStream, Arc<FrameTracker>);

pub struct RequestBody {
    /// `None` if the request ended with its head.
    upload: Option<UploadStream>,
    /// What remains of `Content-Length`. h2 checks the body against it.
    length_left: Option<u64>,
    /// Signals each chunk that is read. Dropped at the end of the body.
    progress: Option<watch::Sender<()>>,
    /// Passes the rest of an abandoned body to its `UploadWatcher`.
    remainder: Option<oneshot::Sender<RequestBody>>,
}

/// Lets the code that sends a response follow the request's upload.
pub struct UploadWatcher {
    progress: watch::Receiver<()>,
    window: FlowControl,
    rest: oneshot::Receiver<RequestBody>,
}

impl UploadWatcher {
    pub fn is_in_progress(&self) -> bool {
        self.progress.has_changed().is_ok() || !self.rest.is_empty()
    }

    /// Resolves when the upload has ended or its client has gone silent.
    pub async fn finished(mut self) {
        loop {
            match timeout(SILENCE, self.progress.changed()).await {
                Some(Ok(())) => {}
                // What the client has sent is unread, so it is the upstream that is slow.
                None if self.window.used_capacity() > 0 => {}
                _ => break,
            }
        }
        // A reset would stop the upload sooner, but curl reports that as a failure even after a complete response.
        if let Ok(mut rest) = self.rest.try_recv() {
            let discard = async { while let Some(Some(Ok(_))) = timeout(SILENCE, rest.frame()).await {} };
            timeout(DISCARD_LIMIT, discard).await;
        }
    }
}

impl RequestBody {
    fn new(upload: Option<UploadStream>, length_left: Option<u64>, progress: Option<watch::Sender<()>>) -> RequestBody {
        RequestBody { upload, length_left, progress, remainder: None }
    }

    pub fn wrap(request: Request<RecvStream>, frames: &Arc<FrameTracker>) -> Request<RequestBody> {
        if request.body().is_end_stream() {
            return request.map(|_| RequestBody::new(None, Some(0), None));
        }
        frames.counts().uploads += 1;
        let length_left = request.headers().get(header::CONTENT_LENGTH).and_then(|n| n.to_str().ok()?.parse().ok());
        // A gRPC call is over when its answer is.
        let progress = (!fields::is_event_stream(request.headers())).then(|| watch::Sender::new(()));
        request.map(|stream| RequestBody::new(Some((stream, frames.clone())), length_left, progress))
    }

    pub fn watch(&mut self) -> Option<UploadWatcher> {
        let progress = self.progress.as_ref()?.subscribe();
        let window = self.upload.as_mut()?.0.flow_control().clone();
        let (remainder, rest) = oneshot::channel();
        self.remainder = Some(remainder);
        Some(UploadWatcher { progress, window, rest })
    }

    fn poll_data(&mut self, cx: &mut Context) -> Poll<Option<Result<Bytes, h2::Error>>> {
        let Some((stream, frames)) = &mut self.upload else { return Poll::Ready(None) };
        let polled = stream.poll_data(cx);
        self.progress.take_if(|_| stream.is_end_stream() || matches!(polled, Poll::Ready(Some(Err(_)))));
        if let (Poll::Ready(_), Some(progress)) = (&polled, &self.progress) {
            progress.send_replace(());
        }
        let data = ready!(polled);
        if let Some(Ok(data)) = &data {
            stream.flow_control().release_capacity(data.len())?;
            self.length_left = self.length_left.map(|left| left.saturating_sub(data.len() as u64));
            let mut counts = frames.counts();
            counts.data_frames = counts.data_frames.saturating_sub(1);
        }
        Poll::Ready(data)
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(remainder) = self.remainder.take().filter(|_| self.progress.is_some()) {
            _ = remainder.send(RequestBody::new(self.upload.take(), None, None));
        }
        // Discarded frames must be subtracted from the count too.
        while let Poll::Ready(Some(Ok(_))) = self.poll_data(&mut Context::from_waker(Waker::noop())) {}
        if let Some((_, frames)) = &self.upload {
            frames.counts().uploads -= 1;
        }
    }
}

impl http_body::Body for RequestBody {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        if let Some(data) = ready!(self.poll_data(cx)) {
            return Poll::Ready(Some(data.map(Frame::data)));
        }
        let Some((stream, _)) = &mut self.upload else { return Poll::Ready(None) };
        stream.poll_trailers(cx).map(|trailers| trailers.map(|found| found.map(Frame::trailers)).transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.upload.as_ref().is_none_or(|(stream, _)| stream.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.length_left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
