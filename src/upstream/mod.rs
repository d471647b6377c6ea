//! The client side: sends a request to the upstream and hands back its response as it arrives.

mod channel;
mod connect;
mod dedicated;
mod failure;
mod grpc;
mod http1;
pub mod inspect;
mod pool;
mod proxy_headers;
mod replay;
mod response_body;
mod stall;
mod stream;
mod timer;
mod tunnel;
mod upload;

use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::client::conn::TrySendError;
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use self::connect::Connector;
use self::grpc::GrpcClient;
use self::http1::Http1Connection;
use self::pool::Pool;
use self::timer::{ResponseTimer, upload_stalled};
use self::upload::UploadProgress;
use crate::config;
use crate::message::body::Body;

pub use self::dedicated::DedicatedConnection;
pub use self::failure::Failure;
pub use self::proxy_headers::prepare;
pub use self::stall::{STALL_LIMIT, Stall};

/// Edits the copy of a request's head that is made for each attempt, since hyper consumes the head.
pub type Adapt<'a> = &'a (dyn Fn(&mut Parts) + Sync);

/// Whether a request may be sent again when a reused connection drops before it is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// An idempotent read. It is sent again only if its body is whole.
    Allowed,
    Never,
}

pub struct Upstream {
    connector: Connector,
    timeout: Duration,
    pool: Pool,
    opening_channel: tokio::sync::Mutex<()>,
}

impl Upstream {
    /// Connects to nothing yet, so an upstream that is down is no error.
    pub fn new(settings: &config::UpstreamSettings) -> Result<Upstream, String> {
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
        let retry_body = body.whole().filter(|_| retry == Retry::Allowed);
        let mut request = self.request(head, adapt, body);
        let (upload, client) = (UploadProgress::watch(&mut request), tunnel::offer(&mut request));
        let mut timer = ResponseTimer::start(now, self.timeout, upload);
        // The rare branches are boxed to keep this future small, since each move copies it.
        let dedicated = head.extensions.get::<DedicatedConnection>();
        let result = if grpc::is_call(&request) {
            let grpc =
                GrpcClient { connector: &self.connector, pool: self.pool, opening: &self.opening_channel, dedicated };
            Box::pin(grpc.send(request, &mut timer)).await
        } else if let Some(dedicated) = dedicated {
            let sent = Box::pin(dedicated.send(&self.connector, request, &mut timer)).await;
            sent.and_then(|(response, connection)| self.receive(response, connection, client, &timer))
        } else if let Some(mut connection) = self.pool.take(retry_body.is_some(), now) {
            match connection.send(request, &mut timer).await {
                Ok(Ok(response)) => self.receive(response, connection, client, &timer),
                Ok(Err(error)) => {
                    let again = retry_body.map(|body| self.request(head, adapt, body.into()));
                    Box::pin(self.send_again(error, again, client, &mut timer)).await
                }
                Err(failure) => Err(failure),
            }
        } else {
            Box::pin(self.send_on_new_connection(request, client, &mut timer)).await
        };
        result.map_err(|failure| {
            // A broken upload is the cause of whatever failed after it.
            let failure = timer.upload.as_ref().and_then(UploadProgress::failure).unwrap_or(failure);
            match failure.is_clients_fault() {
                true => tracing::debug!("{failure}"),
                false => tracing::warn!("{failure}"),
            }
            failure
        })
    }

    fn request(&self, head: &Parts, adapt: Adapt, body: Body) -> Request<Body> {
        let mut head = head.clone();
        adapt(&mut head);
        let mut request = Request::from_parts(head, body);
        proxy_headers::complete(&mut request, self.connector.host());
        request
    }

    /// Retries on a new connection after a reused one failed: a request that was never sent, or else `retry_body`.
    async fn send_again(
        &self,
        mut error: TrySendError<Request<Body>>,
        retry_body: Option<Request<Body>>,
        client: Option<OnUpgrade>,
        timer: &mut ResponseTimer,
    ) -> Result<Response<Body>, Failure> {
        match (error.take_message(), retry_body) {
            (Some(unsent), _) => self.send_on_new_connection(unsent, client, timer).await,
            (None, Some(retry_body)) if !error.error().is_parse() => {
                self.send_on_new_connection(retry_body, client, timer).await.map_err(Failure::after_delivery)
            }
            (None, _) => Err(error.into()),
        }
    }

    async fn send_on_new_connection(
        &self,
        request: Request<Body>,
        client: Option<OnUpgrade>,
        timer: &mut ResponseTimer,
    ) -> Result<Response<Body>, Failure> {
        let mut connection = Http1Connection::open(&self.connector, timer.until).await?;
        let response = connection.send(request, timer).await??;
        self.receive(response, connection, client, timer)
    }

    fn receive(
        &self,
        response: Response<hyper::body::Incoming>,
        mut connection: Box<Http1Connection>,
        client: Option<OnUpgrade>,
        timer: &ResponseTimer,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = response.into_parts();
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            connection.detach(std::future::pending());
            return tunnel::open(client, head);
        }
        connection.keep_alive = proxy_headers::strip_response(&mut head, &body)?.or(connection.keep_alive);
        if let Some(upload) = timer.upload.clone().filter(|upload| !upload.is_finished()) {
            // The upload must go on whether or not anybody reads the response.
            connection.detach(upload_stalled(upload, STALL_LIMIT.max(self.timeout)));
        }
        let body = response_body::wrap(&head.headers, body, connection, self.pool, self.timeout);
        Ok(Response::from_parts(head, body))
    }
}
