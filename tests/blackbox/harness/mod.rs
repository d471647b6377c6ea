//! What the tests share: the real binary, a scripted upstream and a strict client, all on free loopback ports.
//!
//! ```ignore
//! let held = Barrier::new();
//! let upstream = Upstream::answering(held.holding(|call| Reply::ok(call.target).max_age(60))).await;
//! let seawall = Seawall::start(&upstream, "route = [{ path = '/shops/{id}', ttl = '5m' }]").await;
//! let first = seawall.get("/shops/1").header("accept", "*/*").begin().await;
//! upstream.wait_for_calls(1).await;
//! held.open();
//! assert!(first.response().await.was_stored());
//! assert!(seawall.get("/shops/1").header("accept", "*/*").await.is_hit());
//! ```

mod browser;
mod client;
mod crowd;
pub mod history;
mod mariadb;
mod postgres;
mod process;
mod redis;
mod reply;
mod upstream;
mod wait;
mod wire;

pub use browser::Browser;
pub use client::{Connection, Request, Response};
pub use crowd::{CATCH_ALL, begin_all, obliging, repeat_until, responses};
pub use mariadb::MariaDb;
pub use postgres::{Postgres, Psql};
pub use process::{Launch, Seawall, command, run};
pub use redis::{Deployment, Redis, RedisServer};
pub use reply::Reply;
pub use upstream::{Call, Upstream};
pub use wait::{Barrier, PATIENCE, eventually, outlive, within};
pub use wire::{Headers, gzip};
