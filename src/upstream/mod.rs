//! The client side: sends a request to the upstream and hands back its response as it arrives.

mod connect;
mod download;
mod early;
mod failure;
mod grpc;
mod hop;
mod link;
mod pool;
mod stall;
mod tunnel;
mod upload;

use std::time::Duration;

use http::{Request, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

use self::connect::{Connector, Protocol};
use self::failure::Kind;
use self::link::Link;
use self::pool::Pool;
use self::upload::Upload;
use crate::config;
use crate::model::body::Body;

pub use self::failure::Failure;
pub use self::hop::prepare;
pub use self::stall::{STALL_LIMIT, Stall};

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
}

impl Upstream {
    /// Connects to nothing yet, so an upstream that is down is no error.
    pub fn new(settings: &config::Upstream) -> Result<Upstream, String> {
        Ok(Upstream {
            connector: Connector::new(settings)?,
            // Deadlines are added to the clock, which "forever" would overflow.
            timeout: settings.timeout.min(Duration::from_hours(24 * 365)),
            pool: Pool::unique(),
        })
    }

    /// Resolves at the response's head. Dropping the future, or the response's body, abandons the request.
    pub async fn send(&self, mut request: Request<Body>, retry: Retry) -> Result<Response<Body>, Failure> {
        hop::complete(&mut request, self.connector.host());
        let upload = Upload::watch(&mut request);
        let mut patience = Patience { until: Instant::now() + self.timeout, timeout: self.timeout, upload };
        let result = if grpc::is_call(&request) {
            Box::pin(grpc::send(self, request, &mut patience)).await
        } else {
            self.send_http1(request, retry, &mut patience).await
        };
        result.map_err(|failure| {
            let failure = patience.upload.and_then(|upload| upload.failure()).unwrap_or(failure);
            match failure.is_clients_fault() {
                true => tracing::debug!("{failure}"),
                false => tracing::warn!("{failure}"),
            }
            failure
        })
    }

    async fn send_http1(
        &self,
        mut request: Request<Body>,
        retry: Retry,
        patience: &mut Patience,
    ) -> Result<Response<Body>, Failure> {
        *request.version_mut() = http::Version::HTTP_11;
        let client = tunnel::offer(&mut request);
        let repeatable = retry == Retry::Allowed && patience.upload.is_none();
        let mut reused = self.pool.take(repeatable, patience.until - self.timeout);
        let mut delivered = false;
        loop {
            let spare = if repeatable && reused.is_some() { copy(&request) } else { None };
            let (is_reused, mut link) = match reused.take() {
                Some(link) => (true, link),
                None => (false, Box::pin(self.open(patience)).await.map_err(|failure| failure.after(delivered))?),
            };
            let answer = link.send(request);
            request = match link.head(answer, patience).await? {
                Ok(response) => return self.receive(response, link, client, patience),
                Err(mut error) => match (error.take_message(), spare) {
                    (Some(unsent), _) if is_reused => unsent,
                    (None, Some(spare)) if !error.error().is_parse() => {
                        delivered = true;
                        spare
                    }
                    (unsent, _) => return Err(Failure::of_exchange(error.error(), delivered || unsent.is_none())),
                },
            };
        }
    }

    async fn open(&self, patience: &Patience) -> Result<Box<Link>, Failure> {
        Link::over(self.connector.connect(Protocol::Http1, patience.until).await?).await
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
            link.detach();
            return tunnel::open(client, head);
        }
        link.keep_alive = hop::strip_response(&mut head, &body)?.or(link.keep_alive);
        if patience.upload.as_ref().is_some_and(|upload| !upload.is_finished()) {
            // The upload must go on whether or not anybody reads the response.
            link.detach();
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
}

impl Patience {
    /// Call when `until` has come. Moves it on if an upload has progressed, and fails otherwise.
    fn extend(&mut self) -> Result<Instant, Failure> {
        let later = self.upload.as_ref().map(|upload| upload.upstreams_turn_since() + self.timeout);
        self.until = later.filter(|&later| later > self.until).ok_or_else(|| {
            Failure::new(Kind::ResponseTimeout, format_args!("waited {}", humantime::format_duration(self.timeout)))
        })?;
        Ok(self.until)
    }
}

fn copy(request: &Request<Body>) -> Option<Request<Body>> {
    let Body::Whole(bytes) = request.body() else { return None };
    let mut copy = Request::new(Body::Whole(bytes.clone()));
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    Some(copy)
}
