//! One HTTP/1.1 connection to the upstream, and the task in which hyper drives it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt as _;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1};
use hyper_util::rt::TokioIo;
use tokio::runtime::Handle;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::connect::{Connector, Protocol};
use super::failure::Failure;
use super::stream::UpstreamStream;
use super::timer::ResponseTimer;
use crate::message::body::Body;
use crate::net::{Charge, Pace};

const MAX_HEAD: usize = 256 * 1024;
/// hyper's two buffers and its state.
const CONNECTION_COST: usize = 20 * 1024;
/// rustls's buffers and keys.
const TLS_COST: usize = 40 * 1024;

type SendResult = Result<Response<Incoming>, TrySendError<Request<Body>>>;

/// Dropping it closes the connection, unless it is detached.
pub struct Http1Connection {
    sender: http1::SendRequest<Body>,
    /// `None` once it is known to have ended.
    task: Option<JoinHandle<()>>,
    /// For a detached connection: resolves when its task is to be given up.
    given_up: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    pace: Arc<Pace>,
    pub opened: Instant,
    /// How long the upstream said that it keeps an idle connection.
    pub keep_alive: Option<Duration>,
    /// Set while a dedicated connection is in use.
    pub checkout: Option<Checkout>,
}

/// Travels with a dedicated connection while that is in use. Dropping it without `give_back` marks the connection lost.
pub struct Checkout {
    pub slot: OwnedMutexGuard<Option<Box<Http1Connection>>>,
    pub is_lost: Arc<AtomicBool>,
}

impl Checkout {
    pub fn give_back(mut self, connection: Box<Http1Connection>) {
        if connection.is_reusable() {
            *self.slot = Some(connection);
        }
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if self.slot.is_none() {
            self.is_lost.store(true, Ordering::Relaxed);
        }
    }
}

impl Http1Connection {
    pub async fn open(connector: &Connector, until: Instant) -> Result<Box<Http1Connection>, Failure> {
        // Before connecting, so that the next request of a burst finds it counted.
        let charge = Charge::of(CONNECTION_COST);
        let tls_charge = Charge::of(if connector.has_tls() { TLS_COST } else { 0 });
        let stream = connector.connect(Protocol::Http1, until).await?;
        let pace = Arc::new(Pace::default());
        let handshake = http1::Builder::new()
            .max_header_size(MAX_HEAD)
            // RFC 9112 5.1 and 5.2 ask a proxy to mend these two.
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(UpstreamStream::new(stream, pace.clone(), tls_charge)));
        let (sender, connection) = handshake.await.map_err(|error| Failure::of_exchange(&error, false))?;
        let task = Some(tokio::spawn(connection.with_upgrades().map(|_| drop(charge))));
        let opened = Instant::now();
        Ok(Box::new(Http1Connection { sender, task, given_up: None, pace, opened, keep_alive: None, checkout: None }))
    }

    /// Resolves when the response's head arrives or the timer expires.
    pub fn send(
        &mut self,
        mut request: Request<Body>,
        timer: &mut ResponseTimer,
    ) -> impl Future<Output = Result<SendResult, Failure>> {
        *request.version_mut() = Version::HTTP_11;
        if let Some(upload) = &timer.upload {
            upload.keep_pace_with(&self.pace);
        }
        timer.wait_for(self.sender.try_send_request(request))
    }

    /// If it closes before a request is written, hyper gives the request back.
    pub fn is_ready(&self) -> bool {
        self.is_reusable() && self.sender.is_ready()
    }

    fn is_reusable(&self) -> bool {
        self.given_up.is_none() && !self.sender.is_closed()
    }

    /// Waits until the previous exchange is complete. Returns false if the connection ends instead.
    pub async fn becomes_ready(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    pub fn poll_closed(&mut self, cx: &mut Context) -> Poll<()> {
        if let Some(task) = &mut self.task {
            _ = ready!(task.poll_unpin(cx));
            self.task = None;
        }
        Poll::Ready(())
    }

    /// It is never reused, and outlives `self` until `given_up`.
    pub fn detach(&mut self, given_up: impl Future<Output = ()> + Send + Sync + 'static) {
        self.given_up = Some(Box::pin(given_up));
    }
}

impl Drop for Http1Connection {
    fn drop(&mut self) {
        let Some(mut task) = self.task.take() else { return };
        let (Some(given_up), Ok(runtime)) = (self.given_up.take(), Handle::try_current()) else { return task.abort() };
        runtime.spawn(async move {
            tokio::select! {
                _ = &mut task => {}
                () = given_up => task.abort(),
            }
        });
    }
}
