//! The admin listener: health, readiness, metrics, the dashboard, explanations and purges.

mod dashboard;
mod explain;
pub mod explanation;
mod graphql;
mod guard;
mod health;
mod metrics;
mod obstacle;
mod purge;
pub mod sharing;
mod state;
mod stats;
mod suggested_file;
mod whereabouts;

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
    listeners: Listeners,
}

struct Listeners {
    clients: config::Address,
    /// This listener, unless it has a token.
    open_admin: Option<config::Address>,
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
        settings: &config::AdminSettings,
        listen: config::Address,
        proxy: &'static Proxy,
        readiness: &'static Readiness,
    ) -> Admin {
        let open_admin = settings.token.is_none().then(|| settings.listen.clone());
        let listeners = Listeners { clients: listen, open_admin };
        Admin { proxy, readiness, guard: AccessPolicy::new(settings), listeners }
    }

    async fn answer(&'static self, request: Request<Body>) -> Result<Response<Body>, Problem> {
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
            (&Method::GET, "/metrics") => aside(|| typed(metrics::MEDIA_TYPE, metrics::scrape(self.proxy))).await,
            (&Method::GET, "/stats") => aside(|| json(&self.overview())).await,
            (&Method::GET, "/suggestions") => aside(|| self.suggestions()).await,
            (&Method::GET, "/explain") => {
                self.proxy.catch_up().await;
                explain::explain(self.proxy, &self.listeners.clients, head.uri.query().unwrap_or("")).await
            }
            (&Method::GET, "/") => Ok(dashboard::page()),
            (&Method::POST, "/purge") => purge::purge(self.proxy, body).await,
            (&Method::POST, "/created") => purge::created(self.proxy, body).await,
            (&Method::POST, "/drain") => Ok(self.drain()),
            (_, "/healthz" | "/readyz" | "/metrics" | "/stats" | "/suggestions" | "/explain" | "/") => {
                Err(only("GET, HEAD"))
            }
            (_, "/purge" | "/created" | "/drain") => Err(only("POST")),
            _ => Err(Problem::refusal(
                StatusCode::NOT_FOUND,
                "The admin listener has no such path. Try /, /stats, /suggestions or /metrics.",
            )),
        }
    }

    fn overview(&self) -> stats::Overview {
        stats::overview(self.proxy, &self.listeners, self.readiness.draining.load(Ordering::Relaxed))
    }

    fn suggestions(&self) -> Response<Body> {
        match self.overview().suggested_file {
            Some(file) => typed("text/plain; charset=utf-8", file.into()),
            None => {
                let detail = "There are no suggestions yet. They need --shadow, and three reads of a path.";
                Problem::refusal(StatusCode::NOT_FOUND, detail).response()
            }
        }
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

/// With many routes a report takes milliseconds, for which this runtime's other work must not wait.
async fn aside(report: impl FnOnce() -> Response<Body> + Send + 'static) -> Result<Response<Body>, Problem> {
    let failed = |_| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "proxy_internal_error", "The report failed.");
    tokio::task::spawn_blocking(report).await.map_err(failed)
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
