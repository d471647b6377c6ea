//! A client that sends only what it is told to, and never takes a cut-off body for a whole one.

use std::io::Result;
use std::net::SocketAddr;

use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpStream;

use super::wire::{self, Framing, Socket, Stream};
use super::{Headers, within};

/// Await it for the response, over a connection of its own.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    address: SocketAddr,
    method: String,
    target: String,
    headers: Headers,
    body: Option<Vec<u8>>,
}

impl Request {
    /// `Host` is `api.test` unless it is set, so that instances on different ports agree on keys.
    pub fn new(address: SocketAddr, method: &str, target: &str) -> Request {
        Request { address, method: method.into(), target: target.into(), headers: Headers::default(), body: None }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Request {
        self.headers.add(name, value);
        self
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Request {
        Request { body: Some(body.into()), ..self }
    }

    pub fn json(self, body: impl ToString) -> Request {
        self.header("content-type", "application/json").body(body.to_string())
    }

    /// Sends it without reading. Dropping the connection hangs up.
    pub async fn begin(self) -> Connection {
        let mut connection = Connection::open(self.address).await;
        connection.write(self).await;
        connection
    }
}

impl IntoFuture for Request {
    type Output = Response;
    type IntoFuture = BoxFuture<'static, Response>;

    fn into_future(self) -> Self::IntoFuture {
        async { self.begin().await.response().await }.boxed()
    }
}

pub struct Connection {
    stream: Stream,
    asked_head: bool,
    framing: Framing,
    trailers: Headers,
}

impl Connection {
    pub async fn open(address: SocketAddr) -> Connection {
        let socket = within("a connection", TcpStream::connect(address)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Connection::over(socket)
    }

    pub fn over(socket: impl Socket + 'static) -> Connection {
        let stream = Stream::new(Box::new(socket));
        Connection { stream, asked_head: false, framing: Framing::Length(0), trailers: Headers::default() }
    }

    /// One exchange. The connection stays open for the next.
    pub async fn send(&mut self, request: Request) -> Response {
        self.write(request).await;
        self.read().await.expect("no whole response")
    }

    pub async fn write(&mut self, mut request: Request) {
        self.asked_head = request.method == "HEAD";
        request.headers.add_if_absent("host", "api.test");
        if let (Some(body), None) = (&request.body, request.headers.get("transfer-encoding")) {
            request.headers.add_if_absent("content-length", body.len());
        }
        let head = request.headers.head(&format!("{} {} HTTP/1.1", request.method, request.target));
        self.write_raw([head, request.body.unwrap_or_default()].concat()).await;
    }

    /// A peer may answer and close before it has read everything, so a failure shows in the next read.
    pub async fn write_raw(&mut self, bytes: impl AsRef<[u8]>) {
        within("the peer to take a request", self.stream.write_all(bytes.as_ref())).await.ok();
    }

    /// The whole response to what was begun.
    pub async fn response(mut self) -> Response {
        self.read().await.expect("no whole response")
    }

    /// An error if the response is missing, malformed or cut off.
    pub async fn read(&mut self) -> Result<Response> {
        let mut response = self.read_head().await?;
        while let Some(piece) = self.read_piece().await? {
            response.body.extend(piece);
        }
        response.trailers = std::mem::take(&mut self.trailers);
        Ok(response)
    }

    /// The next head, interim ones included. Its body is left for `read_piece`.
    pub async fn read_head(&mut self) -> Result<Response> {
        let line = within("a response", wire::line(&mut self.stream)).await?;
        let status = line.strip_prefix("HTTP/1.").and_then(|rest| rest.get(2..5)?.parse().ok());
        let status = status.ok_or_else(|| wire::malformed(&line))?;
        let headers = within("response headers", wire::headers(&mut self.stream)).await?;
        let bodiless = self.asked_head || matches!(status, 100..200 | 204 | 304);
        self.framing = if bodiless { Framing::Length(0) } else { Framing::of(&headers, Framing::UntilClose)? };
        Ok(Response { status, headers, body: Vec::new(), trailers: Headers::default() })
    }

    /// The next piece of the body as it arrives, or `None` at its proper end.
    pub async fn read_piece(&mut self) -> Result<Option<Vec<u8>>> {
        within("more of a body", self.framing.next(&mut self.stream, &mut self.trailers)).await
    }

    /// Every byte until the peer closes the connection.
    pub async fn read_until_closed(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        within("the peer to close", self.stream.read_to_end(&mut bytes)).await.ok();
        bytes
    }
}

#[derive(Clone)]
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
    pub trailers: Headers,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// seawall's member of `Cache-Status`, such as `seawall; fwd=uri-miss; stored`. Empty if there is none.
    pub fn cache_status(&self) -> &str {
        let members = self.headers.all("cache-status").into_iter().flat_map(|line| line.split(','));
        members.map(str::trim).rfind(|member| member.starts_with("seawall")).unwrap_or_default()
    }

    /// One parameter of `Cache-Status`, such as `fwd` or `ttl`. A flag's value is empty.
    pub fn cache(&self, parameter: &str) -> Option<&str> {
        let mut pairs = self.cache_status().split("; ").map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(name, _)| *name == parameter).map(|(_, value)| value)
    }

    pub fn is_hit(&self) -> bool {
        self.cache("hit").is_some()
    }

    pub fn was_stored(&self) -> bool {
        self.cache("stored").is_some()
    }

    pub fn was_collapsed(&self) -> bool {
        self.cache("collapsed").is_some()
    }

    pub fn detail(&self) -> Option<&str> {
        self.cache("detail")
    }
}

impl std::fmt::Debug for Response {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {:?} {:.300}", self.status, self.headers.0, String::from_utf8_lossy(&self.body))
    }
}
