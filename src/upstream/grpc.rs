//! gRPC, the one thing that needs HTTP/2 all the way to the upstream.

use std::error::Error as _;
use std::sync::Arc;

use h2::Reason;
use http::uri::{Authority, Uri};
use http::{Request, Response, Version, header};
use http_body_util::BodyExt as _;
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Instant;

use super::connect::Protocol;
use super::failure::{Failure, Kind};
use super::pool::MAX_AGE;
use super::replay::Replay;
use super::{DedicatedConnection, Patience, Upstream};
use crate::message::body::Body;
use crate::message::fields;
use crate::net::{Charge, timeout_at};

/// The least that RFC 9113 6.5.2 advises a server to allow. Further calls get another connection.
const MAX_CALLS: u32 = 100;
const STREAM_WINDOW: u32 = 32 * 1024;
const SEND_BUFFER: usize = 8 * 1024;
const CALL_COST: usize = STREAM_WINDOW as usize + SEND_BUFFER;
const CHANNEL_COST: usize = 96 * 1024;
const MAX_TRIES: usize = 4;

/// A connection that calls share. It closes when it has left the pool and its last call has ended.
#[derive(Clone)]
pub struct Channel {
    sender: http2::SendRequest<Body>,
    /// The pool holds one clone, and each call another.
    opened: Arc<Instant>,
}

impl Channel {
    async fn open(upstream: &Upstream, deadline: Instant) -> Result<Channel, Failure> {
        let charge = Charge::of(CHANNEL_COST);
        let stream = upstream.connector.connect(Protocol::Http2, deadline).await?;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // Every call has a window's worth to itself, so one that is not read holds up no other.
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(STREAM_WINDOW * MAX_CALLS);
        builder.max_send_buf_size(SEND_BUFFER);
        let handshake = builder.max_header_list_size(64 * 1024).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(|error| Failure::of_exchange(&error, false))?;
        tokio::spawn(async move {
            let _charge = charge;
            connection.await
        });
        Ok(Channel { sender, opened: Arc::new(Instant::now()) })
    }

    /// One with room for a call: the client's own if it has a dedicated connection, and otherwise the pool's.
    async fn find(
        upstream: &Upstream,
        dedicated: Option<&DedicatedConnection>,
        deadline: Instant,
    ) -> Result<Channel, Failure> {
        let existing = || match dedicated {
            Some(dedicated) => dedicated.channel().lock().clone().filter(|channel| !channel.sender.is_closed()),
            None => upstream.pool.with(|connections| connections.channels.iter().find(|c| c.has_room()).cloned()),
        };
        if let Some(channel) = existing() {
            return Ok(channel);
        }
        // Otherwise each call of a burst would open one.
        let turn = timeout_at(deadline, upstream.opening_channel.lock()).await;
        let _turn = turn.ok_or_else(|| Failure::new(Kind::ConnectTimeout, "another call is still connecting"))?;
        if let Some(channel) = existing() {
            return Ok(channel);
        }
        let channel = Channel::open(upstream, deadline).await?;
        match dedicated {
            Some(dedicated) => *dedicated.channel().lock() = Some(channel.clone()),
            None => upstream.pool.with(|connections| connections.channels.push(channel.clone())),
        }
        Ok(channel)
    }

    /// Gives it no more calls.
    fn retire(&self, upstream: &Upstream, dedicated: Option<&DedicatedConnection>) {
        let is_this = |other: &Channel| Arc::ptr_eq(&other.opened, &self.opened);
        match dedicated {
            Some(dedicated) => drop(dedicated.channel().lock().take_if(|channel| is_this(channel))),
            None => upstream.pool.with(|connections| connections.channels.retain(|channel| !is_this(channel))),
        }
    }

    pub fn is_current(&self) -> bool {
        !self.sender.is_closed() && self.opened.elapsed() < MAX_AGE
    }

    fn has_room(&self) -> bool {
        self.is_current() && Arc::strong_count(&self.opened) <= MAX_CALLS as usize
    }
}

/// gRPC-Web is not one: it is made for HTTP/1.1.
pub fn is_call(request: &Request<Body>) -> bool {
    request.version() == Version::HTTP_2
        && fields::split_pair(fields::media_type(request.headers()), b'+').0.eq_ignore_ascii_case(b"application/grpc")
}

pub async fn send(
    upstream: &Upstream,
    mut request: Request<Body>,
    dedicated: Option<&DedicatedConnection>,
    patience: &mut Patience,
) -> Result<Response<Body>, Failure> {
    move_host_to_target(&mut request, upstream);
    // It names `TE`, which hyper would then remove, and gRPC needs.
    request.headers_mut().remove(header::CONNECTION);
    let charge = Charge::of(CALL_COST);
    let (head, body) = request.into_parts();
    let replay = Replay::new(body);
    let mut failure = Failure::new(Kind::Closed, "no connection took the call");
    for body in std::iter::from_fn(|| replay.next_try()).take(MAX_TRIES) {
        let mut channel = Channel::find(upstream, dedicated, patience.until).await?;
        let request = Request::from_parts(head.clone(), body);
        let error = match patience.wait_for(channel.sender.try_send_request(request)).await? {
            Ok(response) => return receive(response, channel, charge),
            Err(error) => error,
        };
        channel.retire(upstream, dedicated);
        let is_untouched = error.message().is_some() || was_turned_away(error.error());
        failure = Failure::of_exchange(error.error(), !is_untouched);
        if !is_untouched {
            break;
        }
    }
    Err(failure)
}

/// Whether the upstream said that it has not acted on the call (RFC 9113 8.7). h2 reports a graceful GOAWAY only to
/// the streams that came after the last one that it names.
fn was_turned_away(error: &hyper::Error) -> bool {
    let Some(error) = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()) else { return false };
    let turning_away = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(turning_away)
}

fn receive(response: Response<Incoming>, channel: Channel, charge: Charge) -> Result<Response<Body>, Failure> {
    if response.status().is_informational() {
        return Err(Failure::new(Kind::Malformed, response.status()));
    }
    Ok(response.map(|body| {
        Body::stream(body.map_err(move |error| {
            let _held_by_the_call = (&channel, &charge);
            error.into()
        }))
    }))
}

fn move_host_to_target(request: &mut Request<Body>, upstream: &Upstream) {
    let host = request.headers_mut().remove(header::HOST);
    let mut target = request.uri().clone().into_parts();
    target.scheme = Some(upstream.connector.scheme());
    target.authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if let Ok(target) = Uri::from_parts(target) {
        *request.uri_mut() = target;
    }
}
