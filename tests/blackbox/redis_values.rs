//! Large values stay out of scripts, and the largest stay out of Redis.

use crate::fleet::{ROUTES, instances, values_in};
use crate::harness::*;

fn body(call: &Call, length: usize) -> Reply {
    Reply::ok(call.nth.to_string().repeat(length))
}

#[tokio::test]
async fn a_large_entry_is_shared_beside_the_scripts_and_is_a_miss_once_it_is_evicted() {
    let (redis, upstream) =
        (Redis::start(Deployment::Single).await, Upstream::answering(|call| body(&call, 1 << 20)).await);
    let [a, b, c] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let first = a.get("/rows/1").await;
    values_in(&redis, 1).await;
    let second = b.get("/rows/1").await;
    assert!(second.detail() == Some("redis") && second.text() == first.text());
    let (value, large) = (redis.keys("*:value:*").await.remove(0), redis.keys("*:large:*").await.remove(0));
    assert!(redis.servers[0].call::<usize>(&format!("STRLEN {value}")).await < 100);
    assert!(redis.servers[0].call::<i64>(&format!("PTTL {large}")).await > 0);

    redis.servers[0].call::<()>(&format!("DEL {large}")).await;
    assert!(c.get("/rows/1").await.text().starts_with('2'));
    eventually("the entry to be shared again", async || redis.keys("*:large:*").await.len() == 1).await;
}

#[tokio::test]
async fn those_who_wait_for_an_entry_that_is_too_large_are_released_together() {
    let (redis, first, rest) = (Redis::start(Deployment::Single).await, Barrier::new(), Barrier::new());
    let barriers = [first.clone(), rest.clone()];
    let upstream = Upstream::answering(move |call| body(&call, 3 << 20).after(&barriers[1.min(call.nth - 1)])).await;
    let fleet: [_; 3] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    let waiting = begin_all(fleet.iter().map(|seawall| seawall.get("/rows/1"))).await;
    upstream.wait_for_calls(1).await;
    let released = std::time::Instant::now();
    first.open();
    upstream.wait_for_calls(3).await;
    assert!(released.elapsed().as_secs() < 8, "the last one waited on the second one's fetch");
    rest.open();
    assert!(responses(waiting).await.iter().all(|response| response.text().len() == 3 << 20));
    assert!(redis.keys("*:value:*").await.is_empty() && redis.keys("*:large:*").await.is_empty());
}
