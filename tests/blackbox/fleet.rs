//! Instances that share a Redis: one fetch for all, and no old read after a write, on each kind of deployment.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

pub const ROUTES: &str = r#"
workers = 1
route = [
    { path = "/rows/{*rest}", ttl = "5m" },
    { path = "/brief/{id}", ttl = "300ms", jitter = 0, stale_while_revalidate = "0s", stale_if_error = "0s" },
    { path = "/stale/{id}", ttl = "100ms", stale_while_revalidate = "5m" },
]
write = [{ path = "/rows/{id}", settle = "0s" }, { path = "/rows/lagging", settle = "1h" }]
"#;

pub async fn instances<const N: usize>(upstream: &Upstream, config: &str) -> [Seawall; N] {
    join_all([config; N].map(|config| Seawall::start(upstream, config))).await.try_into().ok().unwrap()
}

/// Writes to Redis are off the request's path, so a test has to wait for them.
pub async fn values_in(redis: &Redis, count: usize) {
    eventually(&format!("{count} values in Redis"), async || redis.keys("*:value:*").await.len() == count).await;
}

/// Returns once the instances have asked Redis for a lease this many more times.
async fn claims(redis: &Redis, more: u64) {
    let count = async || -> u64 {
        let stats = redis.on_masters::<String>("INFO commandstats").await.concat();
        let calls = stats.lines().filter_map(|line| line.strip_prefix("cmdstat_getrange:calls=")?.split(',').next());
        calls.map(|calls| calls.parse::<u64>().unwrap()).sum()
    };
    let wanted = count().await + more;
    eventually("looks at a lease", async || count().await >= wanted).await;
}

async fn every_behaviour(deployment: Deployment) {
    let redis = Redis::start(deployment).await;
    let behaviours = [
        Box::pin(one_instance_fetches_for_all(&redis)) as std::pin::Pin<Box<dyn Future<Output = ()>>>,
        Box::pin(a_write_or_purge_reaches_all_before_its_answer(&redis)),
        Box::pin(a_fill_that_raced_a_write_elsewhere_is_not_served(&redis)),
        Box::pin(each_variant_and_caller_gets_its_own(&redis)),
        Box::pin(what_cannot_be_stored_releases_all_waiters_together(&redis)),
        Box::pin(an_entry_that_a_refresh_ended_does_not_come_back(&redis)),
        Box::pin(an_entry_keeps_its_age(&redis)),
        Box::pin(a_flush_loses_no_write(&redis)),
        Box::pin(every_key_but_the_log_expires(&redis)),
    ];
    for behaviour in behaviours {
        redis.on_masters::<()>("FLUSHALL").await;
        behaviour.await;
    }
}

#[tokio::test]
async fn on_one_server() {
    every_behaviour(Deployment::Single).await;
}

#[tokio::test]
async fn on_sentinel() {
    every_behaviour(Deployment::Sentinel).await;
}

#[tokio::test]
async fn on_cluster() {
    every_behaviour(Deployment::Cluster).await;
}

async fn one_instance_fetches_for_all(redis: &Redis) {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let fleet: [_; 3] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let waiting = begin_all(fleet.iter().cycle().take(30).map(|seawall| seawall.get("/rows/1"))).await;
    claims(redis, 6).await;
    held.open();
    assert!(responses(waiting).await.iter().all(|response| response.text() == "v1"));

    let newcomer = Seawall::start(&upstream, &(redis.config("") + ROUTES)).await;
    assert_eq!(newcomer.get("/rows/1").await.detail(), Some("redis"));
    let again = newcomer.get("/rows/1").await;
    assert_eq!((again.is_hit(), again.detail(), upstream.count()), (true, None, 1));
}

async fn a_write_or_purge_reaches_all_before_its_answer(redis: &Redis) {
    let upstream = Upstream::answering(obliging).await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    for _ in 0..10 {
        b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &["/rows/2"]).await;
    }
    b.assert_ends(a.admin("POST", "/purge").json(json!({"paths": ["/rows/2"]})), &["/rows/2"], &["/rows/1"]).await;

    // A newcomer learns from the log which entries in Redis are dead.
    values_in(redis, 2).await;
    a.request("PUT", "/rows/1").await;
    let newcomer = Seawall::start(&upstream, &(redis.config("") + ROUTES)).await;
    assert_eq!(newcomer.hits_among(&["/rows/1", "/rows/2"]).await, ["/rows/2"]);
}

async fn a_fill_that_raced_a_write_elsewhere_is_not_served(redis: &Redis) {
    let held = Barrier::new();
    let barrier = held.clone();
    let slow_first = move |call: Call| match (&*call.method, call.nth) {
        ("GET", 1) => obliging(call).after(&barrier),
        _ => obliging(call),
    };
    let upstream = Upstream::answering(slow_first).await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let early = a.get("/rows/1").begin().await;
    upstream.wait_for_calls(1).await;
    b.request("PUT", "/rows/1").await;
    let began = Instant::now();
    assert_eq!(b.get("/rows/1").await.text(), "v2");
    assert!(began.elapsed() < Duration::from_secs(8), "it waited for a fetch that the write had outdated");
    values_in(redis, 1).await;
    held.open();
    assert_eq!(early.response().await.text(), "v1");
    assert_eq!(a.get("/rows/1").await.text(), "v2");
}

async fn each_variant_and_caller_gets_its_own(redis: &Redis) {
    let upstream = Upstream::answering(|call| {
        let [language, key] = ["accept-language", "x-api-key"].map(|name| call.header(name).unwrap_or_default());
        Reply::ok(format!("{language}{}", key.len())).max_age(300).header("vary", "accept-language")
    })
    .await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let callers = [("de", "secret-1"), ("de", "secret-22"), ("fr", "secret-1")];
    for (seawall, detail) in [(&a, None), (&b, Some("redis"))] {
        for (language, key) in callers {
            let response = seawall.get("/me").header("accept-language", language).header("x-api-key", key).await;
            assert_eq!((response.text(), response.detail()), (&*format!("{language}{}", key.len()), detail));
        }
        values_in(redis, 3).await;
    }
    assert_eq!(b.get("/me").header("accept-language", "de").await.text(), "de0");

    a.request("POST", "/logout").header("x-api-key", "secret-1").await;
    for server in redis.masters().await {
        server.call::<()>("CONFIG SET rdbcompression no").await;
        server.call::<()>("SAVE").await;
        let dump = std::fs::read(server.directory.path().join("dump.rdb")).unwrap();
        assert!(!String::from_utf8_lossy(&dump).contains("secret"));
    }
}

async fn what_cannot_be_stored_releases_all_waiters_together(redis: &Redis) {
    let (first, rest) = (Barrier::new(), Barrier::new());
    let barriers = [first.clone(), rest.clone()];
    let upstream =
        Upstream::answering(move |call| Reply::ok("").cache_control("no-store").after(&barriers[1.min(call.nth - 1)]))
            .await;
    let fleet: [_; 3] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let waiting = begin_all(fleet.iter().map(|seawall| seawall.get("/rows/1"))).await;
    claims(redis, 6).await;
    let released = Instant::now();
    first.open();
    upstream.wait_for_calls(3).await;
    assert!(released.elapsed() < Duration::from_secs(8), "the last one waited on the second one's fetch");
    rest.open();
    assert!(responses(waiting).await.iter().all(|response| response.status == 200));
}

async fn an_entry_that_a_refresh_ended_does_not_come_back(redis: &Redis) {
    let upstream = Upstream::answering(|call| match call.nth {
        1 => Reply::ok("old"),
        _ => Reply::ok("new").cache_control("no-store"),
    })
    .await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    a.get("/stale/1").await;
    values_in(redis, 1).await;
    repeat_until(a.get("/stale/1"), |response| response.text() == "new").await;
    values_in(redis, 0).await;
    assert_eq!(b.get("/stale/1").await.text(), "new");
}

async fn an_entry_keeps_its_age(redis: &Redis) {
    let upstream = Upstream::answering(|call| obliging(call).max_age(1000).header("age", 500)).await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let numbers = |response: Response| {
        [response.header("age"), response.cache("ttl")].map(|number| number.unwrap().parse::<i64>().unwrap())
    };
    a.get("/aged").await;
    values_in(redis, 1).await;
    let ([age_before, ttl_before], ()) = (numbers(a.get("/aged").await), outlive(1100).await);
    let ([age, ttl], [_, ttl_after]) = (numbers(b.get("/aged").await), numbers(a.get("/aged").await));
    assert!(age > age_before && ttl < ttl_before && ttl >= ttl_after - 1, "age {age}, ttl {ttl} of {ttl_before}");
}

async fn a_flush_loses_no_write(redis: &Redis) {
    let upstream = Upstream::answering(obliging).await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let write_and_flush = async {
        b.signal(Signal::STOP);
        a.request("PUT", "/rows/1").await;
        redis.on_masters::<()>("FLUSHALL").await;
        b.signal(Signal::CONT);
    };
    b.assert_ends(write_and_flush, &["/rows/1"], &[]).await;
}

async fn every_key_but_the_log_expires(redis: &Redis) {
    let upstream = Upstream::answering(|call| obliging(call).header("vary", "user-agent")).await;
    let [seawall] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let baseline = redis.keys("*").await;
    for id in 0..20 {
        seawall.get(&format!("/brief/{id}")).await;
    }
    eventually("the keys to expire", async || redis.keys("*").await == baseline).await;
}

#[tokio::test]
async fn a_lease_outlasts_a_slow_fetch_and_not_its_holder() {
    let (redis, held) = (Redis::start(Deployment::Single).await, Barrier::new());
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let _first = a.get("/rows/1").begin().await;
    upstream.wait_for_calls(1).await;
    let second = b.get("/rows/1").begin().await;
    outlive(2500).await;
    assert_eq!(upstream.count(), 1);
    a.signal(Signal::STOP);
    let lease = redis.keys("*:lease:*").await.remove(0);
    assert!(redis.servers[0].call::<i64>(&format!("PTTL {lease}")).await <= 2000);
    held.open();
    assert_eq!(second.response().await.text(), "v2");

    // The old holder wakes with an answer, and may not put it in the place of its successor's.
    values_in(&redis, 1).await;
    a.signal(Signal::CONT);
    a.prime(&["/rows/1"]).await;
    let [newcomer] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    assert_eq!(newcomer.get("/rows/1").await.text(), "v2");
}

#[tokio::test]
async fn one_instance_refreshes_for_all() {
    let (redis, held) = (Redis::start(Deployment::Single).await, Barrier::new());
    let barrier = held.clone();
    let upstream = Upstream::answering(move |call| match call.nth {
        1 => obliging(call).cache_control("max-age=100, stale-while-revalidate=300").header("age", 150),
        _ => obliging(call).max_age(300).after(&barrier),
    })
    .await;
    let fleet: [_; 3] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    for seawall in &fleet {
        assert_eq!(seawall.get("/a").await.text(), "v1");
        values_in(&redis, 1).await;
        assert!(seawall.get("/a").await.is_hit());
    }
    held.open();
    for seawall in &fleet {
        repeat_until(seawall.get("/a"), |response| response.text() == "v2").await;
    }
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn an_expired_entry_in_redis_covers_for_errors() {
    let redis = Redis::start(Deployment::Single).await;
    let upstream = Upstream::answering(|call| match call.nth {
        1 => Reply::ok("old").cache_control("max-age=100, stale-if-error=300").header("age", 150),
        _ => Reply::status(503),
    })
    .await;
    let [a, b] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    a.get("/a").await;
    values_in(&redis, 1).await;
    assert_eq!((b.get("/a").await.text(), upstream.count()), ("old", 2));
}

#[tokio::test]
async fn a_long_poll_waits_on_no_other_instance_for_long() {
    let (redis, held) = (Redis::start(Deployment::Single).await, Barrier::new());
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let fleet: [_; 2] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let began = Instant::now();
    let _polls = begin_all(fleet.iter().map(|seawall| seawall.get("/poll"))).await;
    upstream.wait_for_calls(2).await;
    assert!(began.elapsed() < Duration::from_secs(8), "it waited as for a routed key");
}

#[tokio::test]
async fn versions_share_only_invalidations_and_namespaces_nothing() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
    let start = async |more, cache| Seawall::start(&upstream, &(redis.config(more) + cache + ROUTES)).await;
    let (old, new) = (start("", "").await, start("", "cache.version = '2'").await);
    let stranger = start("namespace = 'other'", "").await;
    for (count, seawall) in (1..).zip([&old, &new, &stranger]) {
        assert!(seawall.get("/rows/1").await.was_stored());
        values_in(&redis, count).await;
    }
    new.assert_ends(old.request("PUT", "/rows/1"), &["/rows/1"], &[]).await;
    stranger.assert_ends(old.request("PUT", "/rows/1"), &[], &["/rows/1"]).await;
}

#[tokio::test]
async fn a_write_waits_for_the_largest_window_and_its_settle_reaches_all() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
    let quick = Seawall::start(&upstream, &(redis.config("sync_window = '0s'") + ROUTES)).await;
    let slow = Seawall::start(&upstream, &(redis.config("sync_window = '400ms'") + ROUTES)).await;
    slow.assert_ends(quick.request("PUT", "/rows/1"), &["/rows/1"], &[]).await;

    let lasting = Upstream::answering(|call| obliging(call).max_age(100_000)).await;
    quick.request("PUT", "/rows/lagging").await;
    let [late] = instances(&lasting, &(redis.config("") + ROUTES)).await;
    late.get("/rows/lagging").await;
    assert!(late.get("/rows/lagging").await.cache("ttl").unwrap().parse::<u32>().unwrap() < 3600);
}

#[tokio::test]
async fn junk_in_redis_is_a_miss() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
    let server = &redis.servers[0];
    for (round, damage) in (1..).zip(["SETRANGE KEY 20 junk", "SET KEY junk", "PERSIST KEY", "LPUSH KEY junk"]) {
        let [a, b] = instances(&upstream, &(redis.config(&format!("namespace = 'n{round}'")) + ROUTES)).await;
        a.get(&format!("/rows/{round}")).await;
        let values = format!("n{round}:value:*");
        eventually("a value", async || !redis.keys(&values).await.is_empty()).await;
        let key = redis.keys(&values).await.remove(0);
        if damage.starts_with("LPUSH") {
            server.call::<()>(&format!("DEL {key}")).await;
        }
        server.call::<()>(&damage.replace("KEY", &key)).await;
        assert_eq!(b.get(&format!("/rows/{round}")).await.text(), "v2", "{damage}");
        for log in ["head", "log"] {
            server.call::<()>(&format!("SET n{round}:{log}:{{log}} junk")).await;
            b.assert_ends(a.request("PUT", "/rows/0"), &["/rows/0"], &[]).await;
        }
    }
}
