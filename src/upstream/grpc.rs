//! Sends gRPC calls, the only requests that need HTTP/2 all the way to the upstream.

use std::error::Error as _;

use h2::Reason;
use http::uri::{Authority, Uri};
use http::{Request, Response, Version, header};
use http_body_util::BodyExt as _;
use hyper::body::Incoming;
use tokio::time::Instant;

use super::channel::{CALL_COST, Channel};
use super::connect::Connector;
use super::dedicated::DedicatedConnection;
use super::failure::{Failure, FailureKind};
use super::pool::Pool;
use super::replay::Replay;
use super::timer::ResponseTimer;
use crate::message::body::Body;
use crate::message::fields;
use crate::net::{Charge, timeout_at};

const MAX_TRIES: usize = 4;

pub struct GrpcClient<'a> {
    pub connector: &'a Connector,
    pub pool: Pool,
    /// Locked while a channel is being opened.
    pub opening: &'a tokio::sync::Mutex<()>,
    pub dedicated: Option<&'a DedicatedConnection>,
}

impl GrpcClient<'_> {
    pub async fn send(&self, mut request: Request<Body>, timer: &mut ResponseTimer) -> Result<Response<Body>, Failure> {
        self.move_host_to_target(&mut request);
        // `Connection` lists `TE`, so hyper would remove that header, which gRPC needs.
        request.headers_mut().remove(header::CONNECTION);
        let charge = Charge::of(CALL_COST);
        let (head, body) = request.into_parts();
        let replay = Replay::new(body);
        let mut failure = Failure::new(FailureKind::Closed, "no connection took the call");
        for body in std::iter::from_fn(|| replay.next_try()).take(MAX_TRIES) {
            let mut channel = self.find_channel(timer.until).await?;
            let request = Request::from_parts(head.clone(), body);
            let error = match timer.wait_for(channel.sender.try_send_request(request)).await? {
                Ok(response) => return receive(response, channel, charge),
                Err(error) => error,
            };
            self.retire(&channel);
            let is_untouched = error.message().is_some() || was_refused(error.error());
            failure = Failure::of_exchange(error.error(), !is_untouched);
            if !is_untouched {
                break;
            }
        }
        Err(failure)
    }

    /// Finds or opens a channel with room for a call: the client's dedicated one, or else one from the pool.
    async fn find_channel(&self, deadline: Instant) -> Result<Channel, Failure> {
        let existing = || match self.dedicated {
            Some(dedicated) => dedicated.channel().lock().clone().filter(|channel| !channel.sender.is_closed()),
            None => self.pool.with(|connections| connections.channels.iter().find(|c| c.has_room()).cloned()),
        };
        if let Some(channel) = existing() {
            return Ok(channel);
        }
        // Without this lock, each call of a burst would open its own channel.
        let turn = timeout_at(deadline, self.opening.lock()).await;
        let _turn =
            turn.ok_or_else(|| Failure::new(FailureKind::ConnectTimeout, "another call is still connecting"))?;
        if let Some(channel) = existing() {
            return Ok(channel);
        }
        let channel = Channel::open(self.connector, deadline).await?;
        match self.dedicated {
            Some(dedicated) => *dedicated.channel().lock() = Some(channel.clone()),
            None => self.pool.with(|connections| connections.channels.push(channel.clone())),
        }
        Ok(channel)
    }

    /// Stops giving calls to a channel.
    fn retire(&self, channel: &Channel) {
        match self.dedicated {
            Some(dedicated) => drop(dedicated.channel().lock().take_if(|other| channel.is_same(other))),
            None => self.pool.with(|connections| connections.channels.retain(|other| !channel.is_same(other))),
        }
    }

    fn move_host_to_target(&self, request: &mut Request<Body>) {
        let host = request.headers_mut().remove(header::HOST);
        let mut target = request.uri().clone().into_parts();
        target.scheme = Some(self.connector.scheme());
        target.authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        if let Ok(target) = Uri::from_parts(target) {
            *request.uri_mut() = target;
        }
    }
}

/// Whether a request is a gRPC call. gRPC-Web does not count, since it works over HTTP/1.1.
pub fn is_call(request: &Request<Body>) -> bool {
    request.version() == Version::HTTP_2
        && fields::split_pair(fields::media_type(request.headers()), b'+').0.eq_ignore_ascii_case(b"application/grpc")
}

/// Whether the upstream said that it has not acted on the call (RFC 9113 8.7). h2 reports a graceful GOAWAY only to
/// the streams that came after the last one that it names.
fn was_refused(error: &hyper::Error) -> bool {
    let Some(error) = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()) else { return false };
    let turning_away = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(turning_away)
}

fn receive(response: Response<Incoming>, channel: Channel, charge: Charge) -> Result<Response<Body>, Failure> {
    if response.status().is_informational() {
        return Err(Failure::new(FailureKind::Malformed, response.status()));
    }
    Ok(response.map(|body| {
        Body::stream(body.map_err(move |error| {
            let _held_by_the_call = (&channel, &charge);
            error.into()
        }))
    }))
}
