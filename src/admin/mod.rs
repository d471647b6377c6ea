//! The admin listener: health, readiness, statistics and purges.

mod guard;
mod purge;

use std::sync::atomic::{AtomicBool, Ordering};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};

use self::guard::Guard;
use crate::config;
use crate::model::body::Body;
use crate::model::problem::Problem;
use crate::proxy::Proxy;
use crate::server::{Peer, Reply, Service};

/// Whether this instance should be sent traffic.
#[derive(Default)]
pub struct Readiness {
    pub started: AtomicBool,
    pub draining: AtomicBool,
}

pub struct Admin {
    proxy: &'static Proxy,
    readiness: &'static Readiness,
    guard: Guard,
}

impl Service for Admin {
    fn call(&'static self, request: Request<Body>, _: &Peer) -> Reply {
        Reply::Later(Box::pin(async { self.answer(request).await.unwrap_or_else(|problem| problem.response()) }))
    }
}

impl Admin {
    pub fn new(settings: &config::Admin, proxy: &'static Proxy, readiness: &'static Readiness) -> Admin {
        Admin { proxy, readiness, guard: Guard::new(settings) }
    }

    async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, Problem> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        if !matches!(path, "/healthz" | "/readyz")
            && let Err(refusal) = self.guard.admit(&head.headers)
        {
            return Ok(*refusal);
        }
        match (if head.method == Method::HEAD { &Method::GET } else { &head.method }, path) {
            (&Method::GET, "/healthz") => Ok(json(&serde_json::json!({"status": "up"}))),
            (&Method::GET, "/readyz") => self.ready(),
            (&Method::GET, "/stats") => Ok(json(&serde_json::json!(self.proxy.stats()))),
            (&Method::POST, "/purge") => purge::purge(self.proxy, body).await,
            (&Method::POST, "/created") => purge::created(self.proxy, body).await,
            (_, "/healthz" | "/readyz" | "/stats") => Ok(only("GET, HEAD")),
            (_, "/purge" | "/created") => Ok(only("POST")),
            _ => Err(Problem::refusal(StatusCode::NOT_FOUND, "The admin listener has no such path.")),
        }
    }

    fn ready(&self) -> Result<Response<Body>, Problem> {
        let not_ready = |why| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "proxy_internal_response", why));
        if self.readiness.draining.load(Ordering::Relaxed) {
            not_ready("seawall is draining.")
        } else if !self.readiness.started.load(Ordering::Relaxed) {
            not_ready("seawall is still starting.")
        } else {
            Ok(json(&serde_json::json!({"status": "ready"})))
        }
    }
}

fn json(value: &serde_json::Value) -> Response<Body> {
    let mut response = Response::new(Body::from(value.to_string()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn only(methods: &'static str) -> Response<Body> {
    let mut response =
        Problem::refusal(StatusCode::METHOD_NOT_ALLOWED, format!("This path takes {methods}.")).response();
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(methods));
    response
}
