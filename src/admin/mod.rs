//! The admin listener: health, readiness, metrics, the dashboard, explanations and purges.

mod dashboard;
mod explain;
pub mod explanation;
mod graphql;
mod guard;
mod metrics;
mod purge;
pub mod sharing;
mod state;
mod stats;

use std::sync::atomic::{AtomicBool, Ordering};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};

use self::guard::AccessPolicy;
use crate::config;
use crate::message::body::Body;
use crate::message::problem::Problem;
use crate::proxy::Proxy;
use crate::server::{Peer, Reply, Service};

/// Whether this instance should be sent traffic.
#[derive(Default)]
pub struct Readiness {
    pub started: AtomicBool,
    pub draining: AtomicBool,
    /// Tells of a `POST /drain`.
    pub leaving: tokio::sync::Notify,
}

pub struct Admin {
    proxy: &'static Proxy,
    readiness: &'static Readiness,
    guard: AccessPolicy,
    /// Where clients connect.
    listen: config::Address,
}

impl Service for Admin {
    fn call(&'static self, request: Request<Body>, _: &Peer) -> Reply {
        Reply::Later(Box::pin(async { self.answer(request).await.unwrap_or_else(|problem| problem.response()) }))
    }

    fn methods(&self) -> &'static str {
        "GET, HEAD, POST"
    }

    /// A failed health check would have the process killed.
    fn is_essential(&self) -> bool {
        true
    }
}

impl Admin {
    pub fn new(
        settings: &config::Admin,
        listen: config::Address,
        proxy: &'static Proxy,
        readiness: &'static Readiness,
    ) -> Admin {
        Admin { proxy, readiness, guard: AccessPolicy::new(settings), listen }
    }

    async fn answer(&self, request: Request<Body>) -> Result<Response<Body>, Problem> {
        let (head, body) = request.into_parts();
        if head.method == "PURGE" {
            return match self.guard.admit_purge(&head.headers) {
                Ok(()) => purge::purge_by_method(self.proxy, &head).await,
                Err(refusal) => Ok(*refusal),
            };
        }
        let path = head.uri.path();
        if !matches!(path, "/healthz" | "/readyz" | "/metrics")
            && let Err(refusal) = self.guard.admit(&head.headers)
        {
            return Ok(if path == "/" { dashboard::for_browser(*refusal, &head.headers) } else { *refusal });
        }
        match (if head.method == Method::HEAD { &Method::GET } else { &head.method }, path) {
            (&Method::GET, "/healthz") => Ok(json(&serde_json::json!({"status": "up"}))),
            (&Method::GET, "/readyz") => self.ready(),
            (&Method::GET, "/metrics") => self.aside(|proxy| typed(metrics::MEDIA_TYPE, metrics::scrape(proxy))).await,
            (&Method::GET, "/stats") => self.aside(|proxy| json(&stats::overview(proxy))).await,
            (&Method::GET, "/explain") => {
                self.proxy.catch_up().await;
                explain::explain(self.proxy, &self.listen, head.uri.query().unwrap_or(""))
            }
            (&Method::GET, "/") => Ok(dashboard::page()),
            (&Method::POST, "/purge") => purge::purge(self.proxy, body).await,
            (&Method::POST, "/created") => purge::created(self.proxy, body).await,
            (&Method::POST, "/drain") => Ok(self.drain()),
            (_, "/healthz" | "/readyz" | "/metrics" | "/stats" | "/explain" | "/") => Err(only("GET, HEAD")),
            (_, "/purge" | "/created" | "/drain") => Err(only("POST")),
            _ => Err(Problem::refusal(StatusCode::NOT_FOUND, "The admin listener has no such path.")),
        }
    }

    /// With many routes a report takes milliseconds, for which this runtime's other work must not wait.
    async fn aside(&self, report: fn(&Proxy) -> Response<Body>) -> Result<Response<Body>, Problem> {
        let proxy = self.proxy;
        let failed = |_| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "proxy_internal_error", "The report failed.");
        tokio::task::spawn_blocking(move || report(proxy)).await.map_err(failed)
    }

    fn drain(&self) -> Response<Body> {
        self.readiness.draining.store(true, Ordering::Relaxed);
        self.readiness.leaving.notify_one();
        json(&serde_json::json!({"status": "draining"}))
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

fn json(value: &impl serde::Serialize) -> Response<Body> {
    typed("application/json", serde_json::to_string(value).unwrap_or_default().into())
}

fn typed(media_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn only(methods: &'static str) -> Problem {
    Problem::method_not_allowed(methods, format!("This path takes {methods}."))
}
