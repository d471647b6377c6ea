//! An upstream connection that belongs to one client connection.
//!
//! NTLM and Negotiate log in a connection, not a request: whatever is sent on it afterwards runs as that user.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use http::{HeaderMap, Request, Response, StatusCode, Version, header};
use hyper::body::Incoming;
use tokio::sync::Mutex;

use super::channel::Channel;
use super::connect::Connector;
use super::failure::{Failure, FailureKind};
use super::http1::{Checkout, Http1Connection};
use super::timer::ResponseTimer;
use crate::message::body::Body;
use crate::message::fields::{lines, lists, split_pair};
use crate::net::timeout_at;

const SCHEMES: [&[u8]; 3] = [b"ntlm", b"negotiate", b"kerberos"];

/// A request extension. Every request that carries a clone of it goes to the upstream on the same connection, which no
/// other request uses. Its answer may depend on who logged in there, so it must not be cached.
#[derive(Clone, Default)]
pub struct DedicatedConnection(Arc<DedicatedState>);

#[derive(Default)]
struct DedicatedState {
    /// Locked for the length of an exchange, so the streams of an HTTP/2 client take turns.
    idle: Arc<Mutex<Option<Box<Http1Connection>>>>,
    /// The connection has ended, or will with its current answer.
    is_lost: Arc<AtomicBool>,
    /// gRPC calls need a connection of another kind.
    channel: parking_lot::Mutex<Option<Channel>>,
}

impl DedicatedConnection {
    /// Whether a request has credentials of a scheme that logs in its connection.
    pub fn is_needed_by(headers: &HeaderMap) -> bool {
        lines(headers, header::AUTHORIZATION).any(|line| {
            let (scheme, _) = split_pair(line.as_bytes(), b' ');
            SCHEMES.iter().any(|known| scheme.eq_ignore_ascii_case(known))
        })
    }

    /// The login has ended with the connection. Closing the client's connection is the only way to tell it so.
    pub fn is_lost(&self) -> bool {
        self.0.is_lost.load(Relaxed)
    }

    /// As `is_lost`, but also watches a connection that is not in use.
    pub fn poll_lost(&self, cx: &mut Context) -> Poll<()> {
        if let Ok(mut idle) = self.0.idle.try_lock()
            && idle.as_mut().is_some_and(|connection| connection.poll_closed(cx).is_ready())
        {
            *idle = None;
            self.0.is_lost.store(true, Relaxed);
        }
        if self.is_lost() { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) fn channel(&self) -> &parking_lot::Mutex<Option<Channel>> {
        &self.0.channel
    }

    /// Nothing is sent twice, since another connection would not be logged in.
    pub(super) async fn send(
        &self,
        connector: &Connector,
        request: Request<Body>,
        timer: &mut ResponseTimer,
    ) -> Result<(Response<Incoming>, Box<Http1Connection>), Failure> {
        let mut connection = self.check_out(connector, request.headers(), timer).await?;
        let response = connection.send(request, timer).await??;
        if announces_close(&response) {
            self.0.is_lost.store(true, Relaxed);
        } else if let (StatusCode::UNAUTHORIZED, Some(upload)) = (response.status(), timer.upload.clone()) {
            // A challenge is answered on the same connection, which an unfinished upload would cost.
            timer.wait_for(upload.finished()).await?;
        }
        Ok((response, connection))
    }

    async fn check_out(
        &self,
        connector: &Connector,
        request: &HeaderMap,
        timer: &ResponseTimer,
    ) -> Result<Box<Http1Connection>, Failure> {
        let turn = async {
            let mut slot = self.0.idle.clone().lock_owned().await;
            if let Some(connection) = slot.as_mut()
                && (self.is_lost() || !connection.becomes_ready().await)
            {
                *slot = None;
                self.0.is_lost.store(true, Relaxed);
            }
            slot
        };
        let turn = timeout_at(timer.until, turn).await;
        let mut slot =
            turn.ok_or_else(|| Failure::new(FailureKind::ConnectTimeout, "the logged-in connection is in use"))?;
        let mut connection = match slot.take() {
            Some(connection) => connection,
            None if self.is_lost() && !DedicatedConnection::is_needed_by(request) => {
                return Err(Failure::new(FailureKind::LoginLost, "the request has no credentials of its own"));
            }
            None => {
                let connection = Http1Connection::open(connector, timer.until).await?;
                self.0.is_lost.store(false, Relaxed);
                connection
            }
        };
        connection.checkout = Some(Checkout { slot, is_lost: self.0.is_lost.clone() });
        Ok(connection)
    }
}

fn announces_close(response: &Response<Incoming>) -> bool {
    match response.version() {
        Version::HTTP_10 => !lists(response.headers(), header::CONNECTION, b"keep-alive"),
        _ => lists(response.headers(), header::CONNECTION, b"close"),
    }
}
