//! Steps that many tests take.

use super::{Barrier, Call, Connection, Reply, Request, Response, Seawall, Upstream, eventually};

/// Every path is cached for five minutes.
pub const CATCH_ALL: &str = "[[route]]\npath = '/{*rest}'\nttl = '5m'\n";

/// A read gets `v1`, then `v2`, counted for each target; it is a 404 where the path holds `absent`.
/// A write gets the status in `reply-status` (or `hang-up`), the body in `reply-body` and each `reply-with` header.
pub fn obliging(call: Call) -> Reply {
    if call.method == "GET" || call.method == "HEAD" {
        return Reply::status(if call.path().contains("absent") { 404 } else { 200 }).body(format!("v{}", call.nth));
    }
    let Ok(status) = call.header("reply-status").unwrap_or("200").parse() else { return Reply::hang_up() };
    let reply = Reply::status(status).header("content-type", "application/json");
    let headers = call.headers.all("reply-with").into_iter().filter_map(|line| line.split_once(": "));
    headers.fold(reply, |reply, (name, value)| reply.header(name, value)).body(call.header("reply-body").unwrap_or(""))
}

pub async fn begin_all(requests: impl IntoIterator<Item = Request>) -> Vec<Connection> {
    let mut connections = Vec::new();
    for request in requests {
        connections.push(request.begin().await);
    }
    connections
}

pub async fn responses(connections: Vec<Connection>) -> Vec<Response> {
    futures_util::future::join_all(connections.into_iter().map(Connection::response)).await
}

/// Repeats a request until its response is as wanted.
pub async fn repeat_until(request: Request, wanted: impl Fn(&Response) -> bool) -> Response {
    let mut last = None;
    eventually(&format!("a change in {request:?}"), async || wanted(last.insert(request.clone().await))).await;
    last.unwrap()
}

impl Seawall {
    /// Sends the rest while the first one's fetch is held at the barrier, then opens it.
    pub async fn together(
        &self,
        upstream: &Upstream,
        held: &Barrier,
        requests: impl IntoIterator<Item = Request>,
    ) -> Vec<Response> {
        held.shut();
        let (mut requests, before) = (requests.into_iter(), upstream.count());
        let mut connections = begin_all(requests.next()).await;
        upstream.wait_for_calls(before + 1).await;
        connections.extend(begin_all(requests).await);
        self.catch_up().await;
        held.open();
        responses(connections).await
    }

    /// Reads each target until it is a hit.
    pub async fn prime(&self, targets: &[&str]) {
        for target in targets {
            repeat_until(self.get(target), Response::is_hit).await;
        }
    }

    /// Reads each target once, and returns those that were hits.
    pub async fn hits_among<'a>(&self, targets: &[&'a str]) -> Vec<&'a str> {
        let mut hits = Vec::new();
        for target in targets {
            if self.get(target).await.is_hit() {
                hits.push(*target);
            }
        }
        hits
    }

    /// Asserts that `action` ends the entries in `ended` and leaves those in `spared`.
    pub async fn assert_ends<T>(&self, action: impl IntoFuture<Output = T>, ended: &[&str], spared: &[&str]) -> T {
        let all = [ended, spared].concat();
        self.prime(&all).await;
        let result = action.await;
        assert_eq!(self.hits_among(&all).await, spared, "still cached, where {ended:?} should have ended");
        result
    }
}
