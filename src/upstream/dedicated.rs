//! An upstream connection that belongs to one client connection.
//!
//! NTLM and Negotiate log in a connection, not a request: whatever is sent on it afterwards runs as that user.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use http::{HeaderMap, Request, Response, StatusCode, Version, header};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::failure::{Failure, Kind};
use super::grpc::Channel;
use super::link::Link;
use super::{Patience, Upstream};
use crate::message::body::Body;
use crate::message::fields::{lines, lists, split_pair};
use crate::net::timeout_at;

const SCHEMES: [&[u8]; 3] = [b"ntlm", b"negotiate", b"kerberos"];

/// A request extension. Every request that carries a clone of it goes to the upstream on the same connection, which no
/// other request uses. Its answer may depend on who logged in there, so it must not be cached.
#[derive(Clone, Default)]
pub struct DedicatedConnection(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Locked for the length of an exchange, so the streams of an HTTP/2 client take turns.
    resting: Arc<Mutex<Option<Box<Link>>>>,
    /// The connection has ended, or will with its current answer.
    is_lost: AtomicBool,
    /// gRPC calls need a connection of another kind.
    channel: parking_lot::Mutex<Option<Channel>>,
}

/// Travels with the link while it is in use. Dropping it, other than by `give_back`, means that the link is lost.
pub struct Loan {
    place: OwnedMutexGuard<Option<Box<Link>>>,
    owner: DedicatedConnection,
}

impl Loan {
    pub fn give_back(mut self, link: Box<Link>) {
        if link.is_attached() {
            *self.place = Some(link);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.place.is_none() {
            self.owner.0.is_lost.store(true, Relaxed);
        }
    }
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
        if let Ok(mut resting) = self.0.resting.try_lock()
            && resting.as_mut().is_some_and(|link| link.poll_closed(cx).is_ready())
        {
            *resting = None;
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
        upstream: &Upstream,
        request: Request<Body>,
        client: Option<OnUpgrade>,
        patience: &mut Patience,
    ) -> Result<Response<Body>, Failure> {
        let mut link = self.borrow(upstream, request.headers(), patience).await?;
        let answer = link.send(request, patience).await?;
        let response = answer.map_err(|error| Failure::of_exchange(error.error(), error.message().is_none()))?;
        if announces_close(&response) {
            self.0.is_lost.store(true, Relaxed);
        } else if let (StatusCode::UNAUTHORIZED, Some(upload)) = (response.status(), patience.upload.clone()) {
            // A challenge is answered on the same connection, which an unfinished upload would cost.
            patience.wait_for(link.drive_until(|| upload.is_finished())).await?;
        }
        upstream.receive(response, link, client, patience)
    }

    async fn borrow(
        &self,
        upstream: &Upstream,
        request: &HeaderMap,
        patience: &Patience,
    ) -> Result<Box<Link>, Failure> {
        let turn = async {
            let mut place = self.0.resting.clone().lock_owned().await;
            if let Some(link) = place.as_mut()
                && (self.is_lost() || !link.becomes_ready().await)
            {
                *place = None;
                self.0.is_lost.store(true, Relaxed);
            }
            place
        };
        let turn = timeout_at(patience.until, turn).await;
        let mut place = turn.ok_or_else(|| Failure::new(Kind::ConnectTimeout, "the logged-in connection is in use"))?;
        let mut link = match place.take() {
            Some(link) => link,
            None if self.is_lost() && !DedicatedConnection::is_needed_by(request) => {
                return Err(Failure::new(Kind::LoginLost, "the request has no credentials of its own"));
            }
            None => {
                let link = Link::open(&upstream.connector, patience.until).await?;
                self.0.is_lost.store(false, Relaxed);
                link
            }
        };
        link.loan = Some(Loan { place, owner: self.clone() });
        Ok(link)
    }
}

fn announces_close(response: &Response<Incoming>) -> bool {
    match response.version() {
        Version::HTTP_10 => !lists(response.headers(), header::CONNECTION, b"keep-alive"),
        _ => lists(response.headers(), header::CONNECTION, b"close"),
    }
}
