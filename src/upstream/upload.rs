//! Watches a request's body on its way up, so that a slow or broken client is not blamed on the upstream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body::SizeHint;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::failure::Failure;
use crate::message::body::{Body, BodyError, PollFrame};
use crate::net::{Pace, timeout};

/// How long to wait for `100 Continue`, which some upstreams never send.
const CONTINUE_WAIT: Duration = Duration::from_millis(500);

type ContinueWait = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

#[derive(Clone, Default)]
pub struct UploadProgress {
    state: Arc<Mutex<UploadState>>,
    finished: Arc<SetOnce<()>>,
}

#[derive(Default)]
struct UploadState {
    /// When the upstream was last given a chunk; `None` while waiting for the client.
    given: Option<Instant>,
    failure: Option<Failure>,
    /// The backpressure of the HTTP/1.1 connection that carries the upload.
    pace: Option<Arc<Pace>>,
}

impl UploadProgress {
    /// Starts tracking a streamed body. Returns `None` for a body that is already in memory.
    pub fn watch(request: &mut Request<Body>) -> Option<UploadProgress> {
        let Body::Stream(_) = request.body() else { return None };
        let upload = UploadProgress::default();
        let continue_wait = continue_wait(request);
        let body = std::mem::take(request.body_mut());
        upload.state.lock().given = Some(Instant::now());
        *request.body_mut() = Body::stream(TrackedBody { body, continue_wait, upload: upload.clone() });
        Some(upload)
    }

    pub fn keep_pace_with(&self, pace: &Arc<Pace>) {
        self.state.lock().pace = Some(pace.clone());
    }

    pub fn awaits_upstream_since(&self) -> Instant {
        self.state.lock().given.unwrap_or_else(Instant::now)
    }

    pub fn is_finished(&self) -> bool {
        self.finished.initialized()
    }

    /// Resolves when hyper has sent all of the body, or has given it up.
    pub async fn finished(&self) {
        self.finished.wait().await;
    }

    pub fn failure(&self) -> Option<Failure> {
        self.state.lock().failure.take()
    }
}

/// hyper sends the client `100 Continue` at the body's first read, so that read waits for the upstream's own 100.
fn continue_wait(request: &mut Request<Body>) -> Option<ContinueWait> {
    request.headers().get(header::EXPECT).filter(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"))?;
    let granted = Arc::new(Notify::new());
    let grant = granted.clone();
    hyper::ext::on_informational(request, move |response| {
        if response.status() == StatusCode::CONTINUE {
            grant.notify_one();
        }
    });
    Some(Box::pin(async move { timeout(CONTINUE_WAIT, granted.notified()).await.unwrap_or_default() }))
}

struct TrackedBody {
    body: Body,
    continue_wait: Option<ContinueWait>,
    upload: UploadProgress,
}

impl http_body::Body for TrackedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        if let Some(continue_wait) = &mut self.continue_wait {
            ready!(continue_wait.as_mut().poll(cx));
            self.continue_wait = None;
        }
        if let Some(pace) = &self.upload.state.lock().pace {
            ready!(pace.poll_room());
        }
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        let mut progress = self.upload.state.lock();
        progress.given = polled.is_ready().then(Instant::now);
        if let (Poll::Ready(Some(Ok(frame))), Some(pace)) = (&polled, &progress.pace) {
            pace.note_queued(frame.data_ref().map_or(0, Bytes::len));
        }
        if let Poll::Ready(Some(Err(error))) = &polled {
            progress.failure = Some(Failure::from_upload_error(error));
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        self.upload.state.lock().given = Some(Instant::now());
        _ = self.upload.finished.set(());
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream::{StreamExt as _, repeat};
    use http_body::Frame;
    use http_body_util::StreamBody;
    use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
    use tokio::net::UnixListener;
    use tokio::sync::oneshot;
    use tokio::time::sleep;

    use super::*;
    use crate::config::{self, Origin};
    use crate::upstream::{Retry, Upstream};

    #[tokio::test(start_paused = true)]
    async fn an_upload_that_is_answered_and_then_ignored_is_given_up_after_a_minute() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let timeout = Duration::from_secs(5);
        let upstream =
            Upstream::new(&config::UpstreamSettings { url: Origin::Unix(path), timeout, ca: None, max_fills: 1 });
        let (held, mut given_up) = oneshot::channel::<()>();
        let endless = repeat(Bytes::from(vec![0; 1 << 16])).map(move |block| {
            let _until_dropped = &held;
            Ok(Frame::data(block))
        });
        let (head, ()) = Request::post("/").body(()).unwrap().into_parts();
        let (upstream, body) = (upstream.unwrap(), Body::stream(StreamBody::new(endless)));
        let app = tokio::spawn(async move {
            let mut app = listener.accept().await.unwrap().0;
            app.read_u8().await.unwrap();
            app.write_all(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n").await.unwrap();
            app
        });
        let sending = tokio::spawn(async move { upstream.send(&head, &|_| (), body, Retry::Never).await.is_ok() });
        // In short steps, since a paused clock jumps to the next timer even while bytes are in a socket.
        let began = Instant::now();
        while given_up.try_recv() == Err(oneshot::error::TryRecvError::Empty) && began.elapsed().as_secs() < 100 {
            sleep(Duration::from_millis(100)).await;
        }
        assert!(sending.await.unwrap() && app.await.is_ok());
        assert!((60..63).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    }
}
