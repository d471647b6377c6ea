//! The interface between the server and whatever answers its requests.

use std::pin::Pin;

use http::request::Parts;
use http::{HeaderValue, Request, Response};

use crate::message::body::Body;
use crate::message::problem::Problem;

pub trait Service: Sync + 'static {
    /// Answers a request, which has exactly one `Host` and a target without scheme or authority.
    fn call(&'static self, request: Request<Body>, peer: &Peer) -> Reply;

    /// The `Allow` header of responses that the server makes itself.
    fn methods(&self) -> &'static str {
        "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS, TRACE, QUERY"
    }

    /// True if its requests must be served even when the memory budget has no room.
    fn is_essential(&self) -> bool {
        false
    }

    /// Adds the headers that let a browser app read one of the server's own responses.
    fn add_cors(&self, _request: &Parts, response: Response<Body>, _peer: &Peer) -> Response<Body> {
        response
    }

    /// Answers a request that failed validation.
    fn refuse(&self, _request: &Parts, problem: &Problem, _peer: &Peer) -> Reply {
        Reply::Now(problem.response())
    }
}

pub enum Reply<T = Response<Body>> {
    Now(T),
    /// Dropped if the client leaves.
    Later(Pin<Box<dyn Future<Output = T> + Send>>),
}

impl<T> Reply<T> {
    pub async fn response(self) -> T {
        match self {
            Reply::Now(response) => response,
            Reply::Later(response) => response.await,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Peer {
    /// Unique among the connections of this process.
    pub connection_id: u64,
    /// Its IP address, ready for `X-Forwarded-For`; `None` on a unix socket.
    pub address: Option<HeaderValue>,
}
