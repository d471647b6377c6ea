//! An HTTP/1.1 server that answers as its test says and records what it was asked.

use std::collections::HashMap;
use std::io::Result;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};

use super::wire::{self, Framing, Stream};
use super::{Headers, Reply, eventually};

/// Answered at once, and not recorded.
pub(super) const PING: &str = "/-/harness/ping";

#[derive(Clone, Debug)]
pub struct Call {
    pub method: String,
    /// The path and query, as sent.
    pub target: String,
    pub headers: Headers,
    pub body: Vec<u8>,
    /// Counts the calls with this method and target, from 1.
    pub nth: usize,
    /// Counts the upstream's connections, from 1.
    pub connection: usize,
}

impl Call {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

struct Script {
    handler: Box<dyn Fn(Call) -> BoxFuture<'static, Reply> + Send + Sync>,
    calls: Mutex<Vec<Call>>,
    counts: Mutex<HashMap<(String, String), usize>>,
}

/// Dropping it closes the port and every connection.
pub struct Upstream {
    pub address: SocketAddr,
    script: Arc<Script>,
    server: JoinHandle<()>,
}

impl Upstream {
    pub async fn answering(handler: impl Fn(Call) -> Reply + Send + Sync + 'static) -> Upstream {
        Upstream::start(move |call| std::future::ready(handler(call))).await
    }

    pub async fn start<F>(handler: impl Fn(Call) -> F + Send + Sync + 'static) -> Upstream
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        Upstream::on(TcpListener::bind("127.0.0.1:0").await.unwrap(), handler)
    }

    pub fn on<F>(listener: TcpListener, handler: impl Fn(Call) -> F + Send + Sync + 'static) -> Upstream
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let handler = Box::new(move |call| handler(call).boxed());
        let script = Arc::new(Script { handler, calls: Mutex::default(), counts: Mutex::default() });
        let address = listener.local_addr().unwrap();
        Upstream { address, script: script.clone(), server: tokio::spawn(accept(listener, script)) }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn calls(&self) -> Vec<Call> {
        self.script.calls.lock().clone()
    }

    pub fn last_call(&self) -> Call {
        self.script.calls.lock().last().cloned().expect("the upstream was never called")
    }

    pub fn count(&self) -> usize {
        self.script.calls.lock().len()
    }

    /// The calls for one target, with any method.
    pub fn count_of(&self, target: &str) -> usize {
        self.script.calls.lock().iter().filter(|call| call.target == target).count()
    }

    /// Returns once that many have arrived in all, answered or not.
    pub async fn wait_for_calls(&self, count: usize) {
        eventually(&format!("{count} calls to the upstream"), async || self.count() >= count).await
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn accept(listener: TcpListener, script: Arc<Script>) {
    let mut connections = JoinSet::new();
    for connection in 1.. {
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).ok();
        connections.spawn(serve(Stream::new(Box::new(socket)), connection, script.clone()));
    }
}

async fn serve(mut stream: Stream, connection: usize, script: Arc<Script>) -> Result<()> {
    loop {
        let line = wire::line(&mut stream).await?;
        let [method, target, _] = line.split(' ').collect::<Vec<_>>()[..] else { return Err(wire::malformed(line)) };
        let headers = wire::headers(&mut stream).await?;
        let mut framing = Framing::of(&headers, Framing::Length(0))?;
        let mut body = Vec::new();
        while let Some(piece) = framing.next(&mut stream, &mut Headers::default()).await? {
            body.extend(piece);
        }
        let reply = if target == PING {
            Reply::status(204).cache_control("no-store")
        } else {
            let nth = *script.counts.lock().entry((method.into(), target.into())).and_modify(|n| *n += 1).or_insert(1);
            let call = Call { method: method.into(), target: target.into(), headers, body, nth, connection };
            script.calls.lock().push(call.clone());
            (script.handler)(call).await
        };
        if !reply.send(&mut stream, method).await? {
            return Ok(());
        }
    }
}
