//! The gates of a fleet share one load, and hear of each other's new rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::fleet::instances;
use crate::harness::*;

fn route(source: &str) -> String {
    format!(
        "[[route]]\npath = '/shops/{{id}}'\nttl = '5m'\nshared = true\n\
         gate = {{ {source}, verify = '0/s', false_positive_rate = 1e-9 }}"
    )
}

/// It lists the shops up to 100,000, which takes a filter of several pieces, and would serve any.
async fn shops() -> Upstream {
    Upstream::answering(|call| match (&*call.method, call.path()) {
        ("POST", _) => Reply::status(201).header("location", "/shops/200000"),
        (_, "/ids") => Reply::ok((1..=100_000).map(|id| format!("{id}\n")).collect::<String>()),
        _ => Reply::ok("{}"),
    })
    .await
}

async fn statuses<const N: usize>(seawall: &Seawall, ids: [u64; N]) -> Vec<u16> {
    let reads = ids.map(async |id| seawall.get(&format!("/shops/{id}")).await.status);
    futures_util::future::join_all(reads).await
}

#[tokio::test]
async fn one_instance_loads_and_every_gate_learns_of_a_create() {
    let (redis, upstream) = (Redis::start(Deployment::Cluster).await, shops().await);
    let config = redis.config("") + &route("source = '/ids'");
    let [a, b] = instances(&upstream, &config).await;
    assert_eq!(statuses(&b, [1, 200_000]).await, [200, 404]);
    a.request("POST", "/shops").await;
    a.admin("POST", "/created").json(json!({"paths": ["/shops/200001"]})).await;
    let [newcomer] = instances(&upstream, &config).await;
    for seawall in [&b, &newcomer] {
        assert_eq!(statuses(seawall, [100_000, 200_000, 200_001, 200_002]).await, [200, 200, 200, 404]);
    }
    assert_eq!(upstream.count_of("/ids"), 1);

    // The shared filter is older than what the log now holds, so ids created since could be missing.
    for server in &redis.servers {
        server.try_call::<()>("XTRIM test:log:{log} MAXLEN 0").await.ok();
    }
    let [_late] = instances(&upstream, &config).await;
    assert_eq!(upstream.count_of("/ids"), 2);
}

#[tokio::test]
async fn a_set_is_a_source_and_without_redis_the_gate_says_429() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, shops().await);
    let ids: Vec<u32> = (1..=5000).collect();
    redis.servers[0].query::<()>(redis::cmd("SADD").arg("shop-ids").arg(ids)).await.unwrap();
    let [seawall] = instances(&upstream, &(redis.config("timeout = '2s'") + &route("source = 'redis:shop-ids'"))).await;
    assert_eq!(statuses(&seawall, [1, 2500, 5000, 5001]).await, [200, 200, 200, 404]);
    redis.servers[0].call::<()>("SADD shop-ids 5001").await;
    redis.servers[0].pause();
    outlive(20).await;
    assert_eq!(statuses(&seawall, [2, 5001]).await, [200, 429]);
    redis.servers[0].resume();
    repeat_until(seawall.get("/shops/5001"), |response| response.status != 429).await;
    assert_eq!(statuses(&seawall, [5001, 5002]).await, [200, 404]);
}

#[tokio::test]
async fn a_read_that_passes_the_cache_and_explain_know_of_a_create_elsewhere() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, shops().await);
    let [a, b] = instances(&upstream, &(redis.config("") + &route("source = '/ids'"))).await;
    a.request("POST", "/shops").await;
    assert_eq!(b.get("/shops/200000").header("if-match", "*").await.status, 200);
    a.admin("POST", "/created").json(json!({"paths": ["/shops/200001"]})).await;
    let gate = async |id| b.admin("GET", &format!("/explain?url=/shops/{id}")).await.json()["gate"]["verdict"].clone();
    assert_eq!(gate(200_001).await, gate(1).await);
    assert_ne!(gate(200_002).await, gate(1).await);
}

#[tokio::test]
async fn an_id_that_is_a_credential_reaches_every_gate_and_not_redis() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, shops().await);
    let route = "[[route]]\npath = '/me'\nttl = '5m'\n[route.gate]\nsource = '/ids'\nid = '{header:x-api-key}'\n\
                 reveal_existence = true\nverify = '0/s'\nfalse_positive_rate = 1e-9";
    let [a, b] = instances(&upstream, &(redis.config("") + route)).await;
    let (key, status) = ("918273645", async |key| b.get("/me").header("x-api-key", key).await.status);
    assert_eq!(status(key).await, 404);
    a.request("PUT", "/me").header("x-api-key", key).await;
    assert_eq!(status(key).await, 200);
    let log: Vec<(String, (String, Vec<u8>))> = redis.servers[0].call("XRANGE test:log:{log} - +").await;
    assert!(matches!(&log[..], [(_, (_, line))] if !String::from_utf8_lossy(line).contains(key)));
}

/// It lists shops 1 and 2, and shop 3 once that has been posted. Loads wait for `loads`.
async fn growing(loads: &Barrier) -> Upstream {
    let has_grown = Arc::new(AtomicBool::new(false));
    let grown = has_grown.clone();
    let list = loads.holding(move |_| Reply::ok(if grown.load(Ordering::SeqCst) { "1\n2\n3\n" } else { "1\n2\n" }));
    Upstream::answering(move |call| match (&*call.method, call.path()) {
        ("POST", _) => {
            has_grown.store(true, Ordering::SeqCst);
            Reply::status(201).header("location", "/shops/3")
        }
        (_, "/ids") => list(call),
        _ => Reply::ok("{}"),
    })
    .await
}

#[tokio::test]
async fn a_write_through_an_instance_without_the_gate_costs_no_404() {
    let (redis, loads) = (Redis::start(Deployment::Single).await, Barrier::new());
    let upstream = growing(&loads).await;
    loads.open();
    let [gated] = instances(&upstream, &(redis.config("") + &route("source = '/ids'"))).await;
    let [plain] = instances(&upstream, &redis.config("")).await;
    loads.shut();
    // So many tags take several lines of the log, and each needs the seal.
    let tags: Vec<String> = (0..300).map(|tag| tag.to_string()).collect();
    gated.admin("POST", "/purge").json(json!({ "tags": tags })).await;
    assert_eq!(statuses(&gated, [3]).await, [404]);
    plain.request("POST", "/signup").await;
    assert_eq!(statuses(&gated, [1, 3]).await, [200, 429]);
    loads.open();
    repeat_until(gated.get("/shops/4"), |response| response.status == 404).await;
    assert_eq!(statuses(&gated, [3]).await, [200]);
}

#[tokio::test]
async fn a_write_that_invalidates_nothing_where_it_passes_costs_no_404_elsewhere() {
    let (redis, loads) = (Redis::start(Deployment::Single).await, Barrier::new());
    let list = loads.holding(|_| Reply::ok("1\n2\n"));
    let upstream =
        Upstream::answering(move |call| if call.target == "/ids" { list(call) } else { obliging(call) }).await;
    loads.open();
    let [gated] = instances(&upstream, &(redis.config("") + &route("source = '/ids'"))).await;
    let [plain] = instances(&upstream, &(redis.config("") + "[[write]]\npath = '/shops'\ndefaults = false")).await;
    loads.shut();
    plain.request("POST", "/shops").await;
    assert_eq!(statuses(&gated, [1, 3]).await, [200, 429]);
}

#[tokio::test]
async fn a_gate_that_a_restart_restores_does_not_take_its_old_filter() {
    let (redis, loads) = (Redis::start(Deployment::Single).await, Barrier::new());
    let upstream = growing(&loads).await;
    loads.open();
    let config = redis.config("") + &route("source = '/ids'");
    drop(instances::<1>(&upstream, &config).await);
    let [plain] = instances(&upstream, &redis.config("")).await;
    plain.request("POST", "/shops").await;
    drop(plain);
    let [restored] = instances(&upstream, &config).await;
    assert_eq!(statuses(&restored, [3]).await, [200]);
    repeat_until(restored.get("/shops/4"), |response| response.status == 404).await;
}
