//! One HTTP/1.1 connection to the upstream, driven by the task that uses it.
//!
//! hyper expects each connection to have its own task, which costs every request several trips through the scheduler.
//! Here the request's task polls the connection instead, and is woken by it only while it waits for it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt as _;
use futures_util::task::AtomicWaker;
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1};
use hyper_util::rt::TokioIo;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::task::unconstrained;
use tokio::time::Instant;

use super::connect::{Connector, Protocol};
use super::failure::Failure;
use super::stream::UpstreamStream;
use super::timer::ResponseTimer;
use crate::message::body::Body;
use crate::net::{Alarm, Charge, Pace};

const MAX_HEAD: usize = 256 * 1024;
/// hyper's two buffers and its state.
const CONNECTION_COST: usize = 20 * 1024;
/// rustls's buffers and keys.
const TLS_COST: usize = 40 * 1024;
/// How often to poll the connection before yielding to other tasks.
const ROUNDS: usize = 4;

type SendResult = Result<Response<Incoming>, TrySendError<Request<Body>>>;
type ConnectionFuture = Pin<Box<dyn Future<Output = hyper::Result<()>> + Send + Sync>>;

pub struct Http1Connection {
    sender: http1::SendRequest<Body>,
    /// hyper's future for the connection. `None` once the connection has ended or is detached.
    driver: Option<ConnectionFuture>,
    /// Dropping this tells a detached connection's task that nobody reads the response any more.
    detached: Option<oneshot::Sender<()>>,
    charge: Charge,
    pace: Arc<Pace>,
    relay: Arc<WakeRelay>,
    waker: Waker,
    /// Reused by later requests, whose deadlines are later still, and reset only when it fires.
    alarm: Alarm,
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
        if connection.is_attached() {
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

struct WakeRelay {
    woken: AtomicBool,
    user: AtomicWaker,
}

impl Wake for WakeRelay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.user.wake();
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
        let relay = Arc::new(WakeRelay { woken: AtomicBool::new(true), user: AtomicWaker::new() });
        let waker = Waker::from(relay.clone());
        Ok(Box::new(Http1Connection {
            sender,
            detached: None,
            charge,
            pace,
            driver: Some(Box::pin(connection.with_upgrades())),
            alarm: Alarm::new(until, &waker),
            relay,
            waker,
            opened: Instant::now(),
            keep_alive: None,
            checkout: None,
        }))
    }

    /// Drives the connection until the response's head arrives or the timer expires.
    pub fn send(
        &mut self,
        mut request: Request<Body>,
        timer: &mut ResponseTimer,
    ) -> impl Future<Output = Result<SendResult, Failure>> {
        *request.version_mut() = Version::HTTP_11;
        if let Some(upload) = &timer.upload {
            upload.keep_pace_with(&self.pace);
        }
        // Without `unconstrained`, tokio would return `Pending` to a task that is over its budget, and wake only a
        // no-op waker.
        let mut response = Box::pin(unconstrained(self.sender.try_send_request(request)));
        poll_fn(move |cx| {
            if let Poll::Ready(response) = self.drive(cx, |cx| response.as_mut().poll(cx)) {
                return Poll::Ready(Ok(response));
            }
            while self.alarm.has_rung() {
                let until = if Instant::now() < timer.until { timer.until } else { timer.extend()? };
                self.alarm = Alarm::new(until, &self.waker);
            }
            Poll::Pending
        })
    }

    /// Polls something that only this connection can make ready.
    pub fn drive<T>(&mut self, cx: &mut Context, mut poll: impl FnMut(&mut Context) -> Poll<T>) -> Poll<T> {
        self.relay.user.take();
        for _ in 0..ROUNDS {
            self.poll_driver();
            // `poll` runs after each step of the driver, so it needs a real waker only if the driver has its own task.
            let waker = if self.driver.is_some() { Waker::noop() } else { cx.waker() };
            if let Poll::Ready(value) = poll(&mut Context::from_waker(waker)) {
                return Poll::Ready(value);
            }
            if !self.relay.woken.load(Ordering::Acquire) {
                break;
            }
        }
        self.relay.user.register(cx.waker());
        if self.relay.woken.load(Ordering::Acquire) {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn poll_driver(&mut self) {
        if self.relay.woken.swap(false, Ordering::AcqRel)
            && let Some(driver) = &mut self.driver
            && driver.as_mut().poll(&mut Context::from_waker(&self.waker)).is_ready()
        {
            // hyper has already given any error to the request or body that it concerns.
            self.driver = None;
        }
    }

    /// Whether the connection was ready for a request when last polled. If it has closed since, hyper gives the request
    /// back.
    pub fn is_ready(&mut self) -> bool {
        if !self.sender.is_ready() {
            self.poll_driver();
        }
        self.driver.is_some() && self.sender.is_ready()
    }

    /// Polls an idle connection, to learn whether the upstream has closed it.
    pub fn is_open(&mut self) -> bool {
        self.poll_driver();
        self.is_ready()
    }

    /// False once the connection has ended or is detached.
    pub fn is_attached(&self) -> bool {
        self.driver.is_some()
    }

    /// Drives the connection until it has ended or `is_done`.
    pub async fn drive_until(&mut self, is_done: impl Fn() -> bool) {
        poll_fn(|cx| if self.poll_closed(cx).is_ready() || is_done() { Poll::Ready(()) } else { Poll::Pending }).await
    }

    /// Waits until the previous exchange is complete. Returns false if the connection ends instead.
    pub async fn becomes_ready(&mut self) -> bool {
        poll_fn(|cx| match self.poll_closed(cx) {
            Poll::Ready(()) => Poll::Ready(false),
            Poll::Pending if self.sender.is_ready() => Poll::Ready(true),
            Poll::Pending => Poll::Pending,
        })
        .await
    }

    pub fn poll_closed(&mut self, cx: &mut Context) -> Poll<()> {
        _ = self.drive(cx, |_| Poll::<()>::Pending);
        if self.is_attached() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Moves the connection to its own task, never to be reused. Once `self` is dropped, that task ends at `given_up`.
    pub fn detach(&mut self, given_up: impl Future<Output = ()> + Send + 'static) {
        let Some(driver) = self.driver.take() else { return };
        let (detached, dropped) = oneshot::channel();
        self.detached = Some(detached);
        let charge = std::mem::take(&mut self.charge);
        tokio::spawn(async {
            let _charge = charge;
            tokio::select! {
                _ = driver => {}
                () = dropped.then(|_| given_up) => {}
            }
        });
    }
}
