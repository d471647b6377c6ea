//! A small shop API whose database is slow and has few connections.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub const ROWS: u64 = 10_000;
pub const CONNECTIONS: usize = 16;
pub const ROW_QUERY: Duration = Duration::from_millis(10);
pub const RANKING_QUERY: Duration = Duration::from_millis(100);

pub struct Shop {
    pub address: SocketAddr,
    connections: Semaphore,
    queries: Mutex<Vec<Instant>>,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    left: u32,
    sold: u32,
}

impl Shop {
    pub async fn start() -> std::io::Result<Arc<Shop>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let connections = Semaphore::new(CONNECTIONS);
        let shop = Arc::new(Shop {
            address: listener.local_addr()?,
            connections,
            queries: Mutex::default(),
            stock: Mutex::default(),
        });
        tokio::spawn(shop.clone().accept(listener));
        Ok(shop)
    }

    /// When each query arrived, since this was last called.
    pub fn take_queries(&self) -> Vec<Instant> {
        std::mem::take(&mut self.queries.lock())
    }

    pub fn restock(&self, items: u32) {
        *self.stock.lock() = Stock { left: items, sold: 0 };
    }

    pub fn sold(&self) -> u32 {
        self.stock.lock().sold
    }

    async fn accept(self: Arc<Shop>, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            let shop = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| shop.answer(request));
                http1::Builder::new().serve_connection(TokioIo::new(socket), service).await.ok();
            });
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let segments: Vec<_> = request.uri().path().split('/').skip(1).collect();
        let found = match (request.method(), &segments[..]) {
            (&Method::GET, ["shop-ids"]) => Some(self.query(RANKING_QUERY, (1..=ROWS).collect()).await),
            (&Method::GET, ["ranking"]) => Some(self.query(RANKING_QUERY, json!({ "best": [7, 42, 3] })).await),
            (&Method::GET | &Method::PUT, [table @ ("shops" | "products"), id]) => {
                let row = self.query(ROW_QUERY, json!({ "table": table, "id": id })).await;
                id.parse().is_ok_and(|id| (1..=ROWS).contains(&id)).then_some(row)
            }
            (&Method::POST, ["products", _, "orders"]) => return Ok(self.order().await),
            _ => None,
        };
        let status = if found.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
        Ok(respond(status, found.unwrap_or(json!({ "detail": "not found" }))))
    }

    /// Reads, then writes, with no transaction around the two.
    async fn order(&self) -> Response<String> {
        let Some(left) = self.stock.lock().left.checked_sub(1) else {
            return respond(StatusCode::CONFLICT, json!({ "detail": "sold out" }));
        };
        let order = self.query(ROW_QUERY, json!({ "left": left })).await;
        let mut stock = self.stock.lock();
        *stock = Stock { left, sold: stock.sold + 1 };
        respond(StatusCode::CREATED, order)
    }

    async fn query(&self, takes: Duration, result: Value) -> Value {
        self.queries.lock().push(Instant::now());
        let _connection = self.connections.acquire().await;
        tokio::time::sleep(takes).await;
        result
    }
}

fn respond(status: StatusCode, body: Value) -> Response<String> {
    let mut response = Response::new(format!("{body}\n"));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
    response
}
