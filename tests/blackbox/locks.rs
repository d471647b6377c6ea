//! Write locks: in one process, on one Redis, and on a majority of three.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt as _;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

const ORDERS: &str = "write = [{ path = '/orders/{id}', lock = 'item:{id}' }]";
const SHOP: &str = "write = [
    { path = '/stock/{item}', lock = 'item:{item}', lock_wait = '30s' },
    { path = '/orders/{buyer}', lock = 'buyer:{buyer}', lock_wait = '30s' },
    { path = '/move/{from}/{to}', lock = ['account:{from}', 'account:{to}'], lock_wait = '30s' },
]";

fn token(call: &Call) -> u64 {
    call.header("seawall-fencing-token").unwrap().parse().unwrap()
}

async fn wait_for_waiters(seawall: &Seawall, count: usize) {
    let reads = async || seawall.admin("GET", "/stats").await.json()["locks"]["waiting"] == count;
    eventually(&format!("{count} waiters"), reads).await;
}

/// An app that reads its rows, pauses, and writes them back. Each row counts from zero.
async fn naive_shop(pause: Barrier) -> (Upstream, Arc<Mutex<HashMap<String, i64>>>) {
    let table = Arc::new(Mutex::new(HashMap::new()));
    let rows = table.clone();
    let upstream = Upstream::start(move |call| {
        let (rows, pause) = (rows.clone(), pause.clone());
        let read = |row: String| (rows.lock().get(&row).copied().unwrap_or(0), row);
        let (is_allowed, changes) = match call.target.split('/').collect::<Vec<_>>()[1..] {
            ["move", from, to] => (true, vec![(read(from.into()), -1), (read(to.into()), 1)]),
            [kind, _] => {
                let row = read(call.target.clone());
                (row.0 < if kind == "stock" { 20 } else { 1 }, vec![(row, 1)])
            }
            _ => unreachable!(),
        };
        async move {
            pause.wait().await;
            tokio::time::sleep(Duration::from_millis(1)).await;
            if !is_allowed {
                return Reply::status(409);
            }
            rows.lock().extend(changes.into_iter().map(|((value, row), change)| (row, value + change)));
            Reply::status(201)
        }
    });
    (upstream.await, table)
}

/// Deals the writes to the instances, thirty at a time, and returns how many succeeded.
async fn successes(fleet: &[Seawall], targets: impl Iterator<Item = String>) -> usize {
    let writes = targets.zip(fleet.iter().cycle()).map(|(target, to)| to.request("POST", &target).into_future());
    let responses: Vec<Response> = futures_util::stream::iter(writes).buffer_unordered(30).collect().await;
    assert!(responses.iter().all(|response| matches!(response.status, 201 | 409)), "{responses:?}");
    responses.iter().filter(|response| response.status == 201).count()
}

async fn the_shop_stays_right(redis: &str, instances: usize, midway: impl FnOnce()) {
    let going = Barrier::new();
    going.open();
    let ((upstream, rows), config) = (naive_shop(going).await, format!("{redis}{SHOP}"));
    let fleet = join_all((0..instances).map(|_| Seawall::start(&upstream, &config))).await;
    let interference = async {
        upstream.wait_for_calls(10).await;
        midway();
    };
    let (sold, ()) = tokio::join!(successes(&fleet, (0..150).map(|_| "/stock/1".into())), interference);
    assert_eq!(sold, 20);
    assert!(upstream.calls().iter().map(token).is_sorted_by(|a, b| a < b));
    assert_eq!(successes(&fleet, (0..30).map(|click| format!("/orders/{}", click / 3))).await, 10);
    let transfers = (0..40).map(|number| ["/move/a/b", "/move/b/a"][number % 2].into());
    assert_eq!(successes(&fleet, transfers).await, 40);
    assert_eq!(["a", "b"].map(|account| rows.lock()[account]), [0, 0]);
}

#[tokio::test]
async fn without_a_lock_the_shop_oversells() {
    let pause = Barrier::new();
    let (upstream, _) = naive_shop(pause.clone()).await;
    let seawall = [Seawall::start(&upstream, "").await];
    let crowd = async {
        upstream.wait_for_calls(30).await;
        pause.open();
    };
    assert_eq!(tokio::join!(successes(&seawall, (0..30).map(|_| "/stock/1".into())), crowd).0, 30);
}

#[tokio::test]
async fn a_sale_in_one_process() {
    the_shop_stays_right("", 1, || ()).await;
}

#[tokio::test]
async fn a_sale_on_three_instances() {
    for deployment in [Deployment::Single, Deployment::Cluster] {
        the_shop_stays_right(&Redis::start(deployment).await.config(""), 3, || ()).await;
    }
}

#[tokio::test]
async fn a_sale_that_loses_one_of_three_lock_nodes() {
    let (redis, mut nodes) = (Redis::start(Deployment::Single).await, join_all([""; 3].map(RedisServer::start)).await);
    let config = redis.config(&format!("lock_nodes = {:?}", nodes.iter().map(RedisServer::url).collect::<Vec<_>>()));
    the_shop_stays_right(&config, 3, || nodes[0].kill()).await;

    nodes[1].kill();
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, &(config + ORDERS)).await;
    assert_eq!((seawall.request("POST", "/orders/1").await.status, upstream.count()), (503, 0));
}

#[tokio::test]
async fn waiters_go_in_order_and_one_that_hangs_up_sends_nothing() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok(""))).await;
    let seawall = Seawall::start(&upstream, ORDERS).await;
    let mut writes = Vec::new();
    for (waiters, target) in ["/orders/a7", "/orders/A7", "/ORDERS/a007", "/orders/a%37/"].into_iter().enumerate() {
        writes.push(seawall.request("POST", target).body("{}").begin().await);
        upstream.wait_for_calls(1).await;
        wait_for_waiters(&seawall, waiters).await;
    }
    let last = writes.pop().unwrap();
    // The holder's client leaves too, which releases nothing.
    drop(writes.drain(..2));
    wait_for_waiters(&seawall, 2).await;
    let _other = seawall.request("POST", "/orders/8").begin().await;
    upstream.wait_for_calls(2).await;
    held.open();
    last.response().await;
    let sent: Vec<_> = upstream.calls().into_iter().map(|call| call.target).collect();
    assert_eq!(sent, ["/orders/a7", "/orders/8", "/ORDERS/a007", "/orders/a%37/"]);
}

#[tokio::test]
async fn a_lock_is_kept_after_a_lost_connection_but_not_after_an_error() {
    let redis = Redis::start(Deployment::Single).await;
    let upstream =
        Upstream::answering(|call| if call.target == "/lost" { Reply::hang_up() } else { Reply::status(500) }).await;
    let rule = "write = [{ path = '/{id}', lock = '{id}', lock_wait = '1s', lock_hold = '1m' }]";
    let config = redis.config("") + rule;
    let (first, second) = tokio::join!(Seawall::start(&upstream, &config), Seawall::start(&upstream, &config));
    for (seawall, target, status) in [(&first, "/error", 500), (&second, "/error", 500), (&first, "/lost", 502)] {
        assert_eq!(seawall.request("POST", target).await.status, status);
    }
    for refused in join_all([&first, &second].map(|seawall| seawall.request("POST", "/lost").into_future())).await {
        assert_eq!((refused.status, refused.header("retry-after")), (503, Some("1")));
    }
    assert_eq!(upstream.count_of("/lost"), 1);
}

#[tokio::test]
async fn the_hold_ends() {
    let upstream = Upstream::answering(|call| if call.nth == 1 { Reply::hang_up() } else { Reply::ok("") }).await;
    let seawall = Seawall::start(&upstream, "write = [{ path = '/a', lock = 'a', lock_hold = '200ms' }]").await;
    let began = Instant::now();
    assert_eq!(seawall.request("POST", "/a").await.status, 502);
    assert_eq!(seawall.request("POST", "/a").await.status, 200);
    assert!(began.elapsed() >= Duration::from_millis(200));
}

#[tokio::test]
async fn a_lock_that_finds_nothing_is_named() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, "write = [{ path = '/cart', lock = 'item:{request:$.ids[*]}' }]").await;
    let order = |ids: Vec<u32>| seawall.request("POST", "/cart").json(serde_json::json!({ "ids": ids }));
    for refused in [order(vec![]).await, order((0..101).collect()).await] {
        assert!(refused.status == 400 && refused.text().contains("item:{request:$.ids[*]}"), "{refused:?}");
    }
    assert_eq!((order(vec![2, 1, 2]).await.status, upstream.count()), (200, 1));
}

#[tokio::test]
async fn a_clients_own_token_never_arrives() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, ORDERS).await;
    for (method, target, tokens) in [("GET", "/a", 0), ("OPTIONS", "/a", 0), ("PUT", "/a", 0), ("PUT", "/orders/1", 1)]
    {
        seawall.request(method, target).header("Seawall-Fencing-Token", "x").header("seawall_fencing_token", "x").await;
        let call = upstream.last_call();
        let sent = call.headers.all("seawall-fencing-token");
        assert!(sent.len() == tokens && !sent.contains(&"x") && call.header("seawall_fencing_token").is_none());
    }
    seawall.request("PUT", "/orders/1").header("connection", "seawall-fencing-token").await;
    assert!(token(&upstream.last_call()) > 0);
}

#[tokio::test]
async fn tokens_rise_across_a_restart_of_redis_and_writes_are_refused_meanwhile() {
    let (mut redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(|_| Reply::ok("")).await);
    let config = redis.config("") + ORDERS;
    let (first, second) = tokio::join!(Seawall::start(&upstream, &config), Seawall::start(&upstream, &config));
    first.request("POST", "/orders/1").await;
    redis.servers[0].kill();
    assert_eq!(first.request("POST", "/orders/1").await.status, 503);
    redis.servers[0].restart().await;
    repeat_until(second.request("POST", "/orders/1"), |response| response.status == 200).await;
    assert!(matches!(&upstream.calls()[..], [before, after] if token(before) < token(after)));
}

#[tokio::test]
async fn a_write_that_has_waited_long_sits_out_a_reconnection() {
    let (redis, held) = (Redis::start(Deployment::Single).await, Barrier::new());
    let upstream = Upstream::answering(held.holding(|_| Reply::ok(""))).await;
    let config = redis.config("") + ORDERS;
    let (first, second) = tokio::join!(Seawall::start(&upstream, &config), Seawall::start(&upstream, &config));
    let _holder = first.request("POST", "/orders/1").begin().await;
    upstream.wait_for_calls(1).await;
    let waiter = second.request("POST", "/orders/1").begin().await;
    outlive(500).await;
    // The pause makes the connection break under a question.
    let server = &redis.servers[0];
    server.call::<()>("CLIENT PAUSE 10000 WRITE").await;
    eventually("a question", async || server.says("CLIENT LIST", "flags=b").await).await;
    server.call::<()>("CLIENT KILL TYPE normal").await;
    server.call::<()>("CLIENT UNPAUSE").await;
    held.open();
    assert_eq!(waiter.response().await.status, 200);
}

#[tokio::test]
async fn a_lease_is_renewed_until_its_holder_is_paused_and_then_the_token_tells() {
    let (redis, held) = (Redis::start(Deployment::Single).await, Barrier::new());
    let (highest, pause) = (Arc::new(Mutex::new(0)), held.clone());
    let upstream = Upstream::start(move |call| {
        let (highest, pause) = (highest.clone(), pause.clone());
        async move {
            if call.nth == 1 {
                pause.wait().await;
            }
            let mut highest = highest.lock();
            *highest = token(&call).max(*highest);
            Reply::status(if *highest == token(&call) { 201 } else { 409 })
        }
    })
    .await;
    let config = redis.config("") + ORDERS;
    let (first, second) = tokio::join!(Seawall::start(&upstream, &config), Seawall::start(&upstream, &config));
    let slow = first.request("POST", "/orders/1").begin().await;
    upstream.wait_for_calls(1).await;
    let next = second.request("POST", "/orders/1").begin().await;
    outlive(3500).await;
    assert_eq!(upstream.count(), 1);
    let pid = Pid::from_raw(first.pid() as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    assert_eq!(next.response().await.status, 201);
    kill_process(pid, Signal::CONT).unwrap();
    held.open();
    assert_eq!(slow.response().await.status, 409);
}

#[tokio::test]
async fn the_next_holder_reads_nothing_old_through_any_instance() {
    let (redis, value) = (Redis::start(Deployment::Single).await, Arc::new(Mutex::new(0)));
    let (reader, stored) = (Arc::new(std::sync::OnceLock::<Request>::new()), value.clone());
    let read = reader.clone();
    // The app itself reads through the cache, adds one, and writes that.
    let upstream = Upstream::start(move |call| {
        let (read, stored) = (read.get().cloned(), stored.clone());
        async move {
            if call.method == "POST" {
                let seen: u32 = read.unwrap().await.text().parse().unwrap();
                *stored.lock() = seen + 1;
            }
            Reply::status(if call.method == "POST" { 201 } else { 200 }).body(stored.lock().to_string()).max_age(60)
        }
    })
    .await;
    let config = redis.config("") + "write = [{ path = '/count', lock = 'count', lock_wait = '30s', settle = '0s' }]";
    let fleet = join_all([0; 3].map(|_| Seawall::start(&upstream, &config))).await;
    reader.set(fleet[0].get("/count")).unwrap();
    successes(&fleet, (0..30).map(|_| "/count".into())).await;
    assert_eq!(*value.lock(), 30);
}

#[tokio::test]
async fn an_id_with_a_slash_names_one_lock_from_the_path_and_from_the_body() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok(""))).await;
    let rules = "write = [
        { path = '/items/{id}/buy', lock = 'item:{id}', lock_wait = '0s' },
        { path = '/cart', lock = 'item:{request:$.ids[*]}' },
    ]";
    let seawall = Seawall::start(&upstream, rules).await;
    let _holder = seawall.request("POST", "/cart").json(r#"{"ids": ["a/b", "c;d", "e"]}"#).begin().await;
    upstream.wait_for_calls(1).await;
    for id in ["a%2Fb", "A%2fB", "c%3Bd", "e;v=2"] {
        assert_eq!(seawall.request("POST", &format!("/items/{id}/buy")).await.status, 503, "{id}");
    }
    let _other = seawall.request("POST", "/items/e%2Ff/buy").begin().await;
    upstream.wait_for_calls(2).await;
}

#[tokio::test]
async fn junk_in_the_place_of_a_lock_blocks_nothing() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(|_| Reply::ok("")).await);
    let seawall = Seawall::start(&upstream, &(redis.config("") + ORDERS)).await;
    seawall.request("POST", "/orders/1").await;
    redis.servers[0].call::<()>(&format!("SET {} junk", redis.keys("*:lock:*").await[0])).await;
    assert_eq!(seawall.request("POST", "/orders/1").await.status, 200);
}
