//! The client side: sends a request to the upstream and hands back its response as it arrives.

mod connect;
mod dedicated;
mod download;
mod failure;
mod grpc;
mod hop;
pub mod inspect;
mod link;
mod pool;
mod replay;
mod stall;
mod tunnel;
mod upload;
mod wire;

use std::pin::pin;
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::client::conn::TrySendError;
use hyper::upgrade::OnUpgrade;
use tokio::time::{Instant, timeout_at};

use self::connect::Connector;
use self::failure::Kind;
use self::link::Link;
use self::pool::Pool;
use self::upload::Upload;
use crate::config;
use crate::message::body::Body;
use crate::net::Grace;

pub use self::dedicated::DedicatedConnection;
pub use self::failure::Failure;
pub use self::hop::prepare;
pub use self::stall::{STALL_LIMIT, Stall};

/// hyper uses up a request's head, so each try gets a copy. This makes the changes that the copy needs.
pub type Adapt<'a> = &'a (dyn Fn(&mut Parts) + Sync);

/// Whether a request may be sent again when a reused connection drops before it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// An idempotent read. It is sent again only if its body is whole.
    Allowed,
    Never,
}

/// Marks a response whose body ends where its connection does, so that a cut cannot be told from the end.
#[derive(Clone, Copy, Debug)]
pub struct CloseDelimited;

pub struct Upstream {
    connector: Connector,
    timeout: Duration,
    pool: Pool,
    opening_channel: tokio::sync::Mutex<()>,
}

impl Upstream {
    /// Connects to nothing yet, so an upstream that is down is no error.
    pub fn new(settings: &config::Upstream) -> Result<Upstream, String> {
        Ok(Upstream {
            connector: Connector::new(settings)?,
            // Deadlines are added to the clock, which "forever" would overflow.
            timeout: settings.timeout.min(Duration::from_hours(24 * 365)),
            pool: Pool::unique(),
            opening_channel: tokio::sync::Mutex::default(),
        })
    }

    /// Resolves at the response's head. Dropping the future, or the response's body, abandons the request.
    pub async fn send(
        &self,
        head: &Parts,
        adapt: Adapt<'_>,
        body: Body,
        retry: Retry,
    ) -> Result<Response<Body>, Failure> {
        let now = Instant::now();
        let spare = body.whole().filter(|_| retry == Retry::Allowed);
        let mut request = self.request(head, adapt, body);
        let (upload, client) = (Upload::watch(&mut request), tunnel::offer(&mut request));
        let mut patience =
            Patience { until: now + self.timeout, timeout: self.timeout, upload, grace: Grace::default() };
        // The rare ways are boxed, since each move of a future copies all of it.
        let dedicated = head.extensions.get::<DedicatedConnection>();
        let result = if grpc::is_call(&request) {
            Box::pin(grpc::send(self, request, dedicated, &mut patience)).await
        } else if let Some(dedicated) = dedicated {
            Box::pin(dedicated.send(self, request, client, &mut patience)).await
        } else if let Some(mut link) = self.pool.take(spare.is_some(), now) {
            match link.send(request, &mut patience).await {
                Ok(Ok(response)) => self.receive(response, link, client, &patience),
                Ok(Err(error)) => {
                    let again = spare.map(|body| self.request(head, adapt, body.into()));
                    Box::pin(self.send_again(error, again, client, &mut patience)).await
                }
                Err(failure) => Err(failure),
            }
        } else {
            Box::pin(self.send_on_new_link(request, client, &mut patience)).await
        };
        result.map_err(|failure| patience.blame(failure))
    }

    fn request(&self, head: &Parts, adapt: Adapt, body: Body) -> Request<Body> {
        let mut head = head.clone();
        adapt(&mut head);
        let mut request = Request::from_parts(head, body);
        hop::complete(&mut request, self.connector.host());
        request
    }

    /// A reused link has failed. A request that never left it is sent on a new one, and so is a `spare`.
    async fn send_again(
        &self,
        mut error: TrySendError<Request<Body>>,
        spare: Option<Request<Body>>,
        client: Option<OnUpgrade>,
        patience: &mut Patience,
    ) -> Result<Response<Body>, Failure> {
        match (error.take_message(), spare) {
            (Some(unsent), _) => self.send_on_new_link(unsent, client, patience).await,
            (None, Some(spare)) if !error.error().is_parse() => {
                self.send_on_new_link(spare, client, patience).await.map_err(Failure::after_delivery)
            }
            (None, _) => Err(Failure::of_exchange(error.error(), true)),
        }
    }

    async fn send_on_new_link(
        &self,
        request: Request<Body>,
        client: Option<OnUpgrade>,
        patience: &mut Patience,
    ) -> Result<Response<Body>, Failure> {
        let mut link = Link::open(&self.connector, patience.until).await?;
        match link.send(request, patience).await? {
            Ok(response) => self.receive(response, link, client, patience),
            Err(error) => Err(Failure::of_exchange(error.error(), error.message().is_none())),
        }
    }

    fn receive(
        &self,
        response: Response<hyper::body::Incoming>,
        mut link: Box<Link>,
        client: Option<OnUpgrade>,
        patience: &Patience,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = response.into_parts();
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            link.detach(std::future::pending());
            return tunnel::open(client, head);
        }
        link.keep_alive = hop::strip_response(&mut head, &body)?.or(link.keep_alive);
        if let Some(upload) = patience.upload.clone().filter(|upload| !upload.is_finished()) {
            // The upload must go on whether or not anybody reads the response.
            link.detach(upload.ignored_for(STALL_LIMIT.max(self.timeout)));
        }
        let body = download::body(&head.headers, body, link, self.pool, self.timeout);
        Ok(Response::from_parts(head, body))
    }
}

/// How long to wait for a response's head.
struct Patience {
    until: Instant,
    timeout: Duration,
    upload: Option<Upload>,
    grace: Grace,
}

impl Patience {
    /// An upload that broke is the cause of whatever followed.
    fn blame(&self, failure: Failure) -> Failure {
        let failure = self.upload.as_ref().and_then(Upload::failure).unwrap_or(failure);
        match failure.is_clients_fault() {
            true => tracing::debug!("{failure}"),
            false => tracing::warn!("{failure}"),
        }
        failure
    }

    async fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let mut work = pin!(work);
        loop {
            match timeout_at(self.until, &mut work).await {
                Ok(value) => return Ok(value),
                Err(_) => self.extend()?,
            };
        }
    }

    /// Call when `until` has come. Moves it on if an upload has progressed or grace is owed, and fails otherwise.
    fn extend(&mut self) -> Result<Instant, Failure> {
        let later = self.upload.as_ref().map(|upload| upload.upstreams_turn_since() + self.timeout);
        let later = later.filter(|&later| later > self.until);
        if later.is_some() {
            self.grace = Grace::default();
        }
        self.until = later.or_else(|| self.grace.extend(self.until)).ok_or_else(|| {
            Failure::new(Kind::ResponseTimeout, format_args!("waited {}", humantime::format_duration(self.timeout)))
        })?;
        Ok(self.until)
    }
}
