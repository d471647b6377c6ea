//! A fixed number of clients that send a storm's requests and time the answers.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::try_join_all;
use http::{Method, Request, header};
use http_body_util::BodyExt as _;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::Instant;

use crate::Result;

/// Few enough to fit, with both ends of every connection in this process, in a limit of 256 open files.
pub const CLIENTS: usize = 40;

/// One request, and the statuses that are right for it.
pub struct Ask {
    method: Method,
    target: String,
    statuses: Vec<u16>,
}

impl Ask {
    pub fn get(target: String, status: u16) -> Ask {
        Ask { method: Method::GET, target, statuses: vec![status] }
    }

    pub fn get_any(target: String, statuses: &[u16]) -> Ask {
        Ask { method: Method::GET, target, statuses: statuses.into() }
    }

    pub fn post(target: String, statuses: &[u16]) -> Ask {
        Ask { method: Method::POST, target, statuses: statuses.into() }
    }
}

/// Sends `count` requests, one every `gap` while a client is free, and returns each answer's status and latency.
/// What is unsent when `limit` has passed stays unsent. A wrong status is an error.
pub async fn send(
    address: SocketAddr,
    ask: fn(u64) -> Ask,
    count: u64,
    gap: Duration,
    limit: Duration,
) -> Result<Vec<(u16, Duration)>> {
    let (next, start) = (Cell::new(0), Instant::now());
    let client = async |_| -> Result<Vec<(u16, Duration)>> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        let mut answers = Vec::new();
        while next.get() < count && start.elapsed() < limit {
            let number = next.replace(next.get() + 1);
            let Ask { method, target, statuses } = ask(number);
            let request = Request::builder().method(method).uri(&target).header(header::HOST, "shop.test");
            tokio::time::sleep_until(start + gap * number as u32).await;
            sender.ready().await?;
            let sent = Instant::now();
            let response = sender.send_request(request.body(String::new())?).await?;
            let status = response.status().as_u16();
            if !statuses.contains(&status) {
                return Err(format!("{target} got {}, not one of {statuses:?}", response.status()).into());
            }
            response.collect().await?;
            answers.push((status, sent.elapsed()));
        }
        Ok(answers)
    };
    Ok(try_join_all((0..CLIENTS).map(client)).await?.concat())
}
