//! Redis is slow, dead, full, restored or replaced, and reads are still answered, and right.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::fleet::{ROUTES, instances, values_in};
use crate::harness::*;

const QUICK: &str = "timeout = '500ms'";
const LOST: &str = "Redis is out of reach";
const BACK: &str = "Redis is in reach again";

async fn pair(deployment: Deployment, more: &str) -> (Redis, Upstream, [Seawall; 2]) {
    let (redis, upstream) = (Redis::start(deployment).await, Upstream::answering(obliging).await);
    let fleet = instances(&upstream, &(redis.config(more) + ROUTES)).await;
    (redis, upstream, fleet)
}

pub async fn until_shared(from: &Seawall, to: &Seawall) {
    eventually("an entry from Redis", async || {
        let target = format!("/rows/new/{}", fastrand::u64(..));
        from.get(&target).await;
        to.get(&target).await.detail() == Some("redis")
    })
    .await;
}

#[tokio::test]
async fn a_silent_redis_slows_only_the_first_requests_and_gets_the_outbox_when_it_wakes() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, QUICK).await;
    b.prime(&["/rows/1"]).await;
    redis.servers[0].pause();
    // Light traffic asks the upstream during an outage, so no other entry is sure to be a hit.
    a.assert_ends(a.request("PUT", "/rows/2"), &["/rows/2"], &[]).await;
    a.request("PUT", "/rows/1").await;
    let began = Instant::now();
    for id in 10..50 {
        assert!(a.get(&format!("/rows/{id}")).await.was_stored());
    }
    assert!(began.elapsed() < Duration::from_millis(40 * 500 / 2), "each of them waited for Redis");
    redis.servers[0].resume();
    until_shared(&a, &b).await;
    assert_eq!(b.get("/rows/1").await.text(), "v2");
}

#[tokio::test]
async fn it_starts_without_redis_and_joins_when_it_can() {
    for silent in [true, false] {
        let (mut redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
        if silent {
            redis.servers[0].pause()
        } else {
            redis.servers[0].kill()
        }
        let [a, b] = instances(&upstream, &(redis.config(QUICK) + ROUTES)).await;
        assert!(a.get("/rows/1").await.was_stored());
        a.request("PUT", "/rows/1").await;
        assert_eq!(a.get("/rows/1").await.text(), "v2");
        if silent {
            redis.servers[0].resume()
        } else {
            redis.servers[0].restart().await
        }
        until_shared(&a, &b).await;
        b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &[]).await;
    }
}

#[tokio::test]
async fn an_outage_caps_lifetimes_and_its_end_restores_them() {
    let (redis, upstream, [a, _]) = pair(Deployment::Single, "timeout = '500ms', outage_ttl = '200ms'").await;
    a.prime(&["/rows/1", "/rows/2"]).await;
    redis.servers[0].pause();
    outlive(250).await;
    assert_eq!(a.get("/rows/1").await.text(), "v2");
    redis.servers[0].resume();
    a.wait_for_log(BACK).await;
    assert_eq!((a.get("/rows/2").await.text(), upstream.count_of("/rows/2")), ("v1", 1));
}

#[tokio::test]
async fn a_demoted_primary_fails_no_write_and_serves_no_old_entry() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "outage_ttl = '200ms'").await;
    let primary = RedisServer::start("").await;
    primary.pause();
    a.prime(&["/rows/1"]).await;
    values_in(&redis, 1).await;
    b.prime(&["/rows/1"]).await;
    redis.servers[0].call::<()>(&format!("REPLICAOF 127.0.0.1 {}", primary.port)).await;
    assert_eq!(a.request("PUT", "/rows/1").await.status, 200);
    assert_eq!(a.get("/rows/1").await.text(), "v2");
    outlive(250).await;
    assert_eq!(b.get("/rows/1").await.text(), "v3");
    redis.servers[0].call::<()>("REPLICAOF NO ONE").await;
    until_shared(&a, &b).await;
}

#[tokio::test]
async fn a_full_redis_still_carries_invalidations() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "").await;
    redis.servers[0].call::<()>("CONFIG SET maxmemory 1").await;
    b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &["/rows/2"]).await;
    b.wait_for_log("its memory is full").await;
    assert!(!b.log().contains(LOST));
}

#[tokio::test]
async fn a_trimmed_log_or_an_old_snapshot_ends_in_a_refetch() {
    for restores in [false, true] {
        let (mut redis, _upstream, [a, b]) = pair(Deployment::Single, "").await;
        b.prime(&["/rows/1"]).await;
        values_in(&redis, 1).await;
        redis.servers[0].call::<()>("SAVE").await;
        b.signal(Signal::STOP);
        a.request("PUT", "/rows/1").await;
        drop(a);
        match restores {
            true => redis.servers[0].restart().await,
            false => redis.servers[0].call("XTRIM test:log:{log} MAXLEN 0").await,
        }
        b.signal(Signal::CONT);
        b.get("/rows/2").await;
        b.wait_for_log("everything will be fetched again").await;
        assert_eq!(b.get("/rows/1").await.text(), "v2");
    }
}

#[tokio::test]
async fn a_write_that_a_deposed_master_acknowledged_is_published_again() {
    let (redis, upstream) = (Redis::start(Deployment::Sentinel).await, Upstream::answering(obliging).await);
    // Nothing tells the writer of the failover but the Sentinel that it asks, which is stopped.
    let behind = redis.config("").replacen(&redis.sentinels[0].url(), &redis.sentinels[2].url(), 1);
    let writer = Seawall::start(&upstream, &(behind + ROUTES)).await;
    let reader = Seawall::start(&upstream, &(redis.config("") + ROUTES)).await;
    until_shared(&writer, &reader).await;
    redis.sentinels[2].pause();
    redis.fail_over().await;
    reader.wait_for_log("failed over").await;
    reader.prime(&["/rows/1"]).await;
    writer.request("PUT", "/rows/1").await;
    redis.sentinels[2].resume();
    repeat_until(reader.get("/rows/1"), |response| response.text() == "v2").await;
}

#[tokio::test]
async fn the_documented_acl_is_enough_and_a_wrong_password_is_named() {
    let manual = include_str!("../../docs/fleet.md");
    let rules = manual.lines().find_map(|line| line.strip_prefix("ACL SETUSER ")).unwrap();
    let (mut redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
    redis.servers[0].call::<()>(&format!("ACL SETUSER {rules}")).await;
    redis.servers[0].call::<()>("CONFIG SET requirepass other").await;
    for (login, complaint) in [("seawall:mistaken@", "password or the user name is wrong"), ("", "wants a password")] {
        redis.servers[0].login = login.into();
        let [seawall] = instances(&upstream, &(redis.config("") + ROUTES)).await;
        seawall.wait_for_log(complaint).await;
        assert!(seawall.get("/rows/1").await.was_stored() && !seawall.log().contains("mistaken"));
    }
    redis.servers[0].login = "seawall:PASSWORD@".into();
    let rule = "write = [{ path = '/orders', lock = 'all', limit = { rate = '1/d', fleet = true } }, ";
    let config = redis.config("namespace = 'shop-api'") + &ROUTES.replace("write = [", rule);
    let [a, b] = instances(&upstream, &config).await;
    assert_eq!((a.request("POST", "/orders").await.status, b.request("POST", "/orders").await.status), (200, 429));
    eventually("a census", async || a.admin("GET", "/stats").await.json()["instances"] == 2).await;
    until_shared(&a, &b).await;
    b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &[]).await;
    redis.servers[0].login = ":other@".into();
    assert!(!redis.servers[0].says("ACL LOG", "\"command\"").await);
}

#[tokio::test]
async fn an_instance_that_is_far_behind_the_log_serves_nothing_old() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "timeout = '2s', outage_ttl = '1m'").await;
    b.prime(&["/rows/1"]).await;
    b.signal(Signal::STOP);
    let tags: Vec<String> = (0..128).map(|number| number.to_string()).collect();
    a.admin("POST", "/purge").json(serde_json::json!({ "tags": tags })).await;
    a.request("PUT", "/rows/1").await;
    // The purge, over and over, and only then the write.
    let repeat = "local lines = redis.call('XRANGE', KEYS[2], '-', '+')
        redis.call('DEL', KEYS[2])
        for n = 1, 20000 do redis.call('XADD', KEYS[2], tostring(n), unpack(lines[n < 20000 and 1 or 2][2])) end
        redis.call('HSET', KEYS[1], 'last', '20000')";
    let mut command = redis::cmd("EVAL");
    command.arg(repeat).arg(2).arg(&["test:head:{log}", "test:log:{log}"]);
    drop(a);
    redis.servers[0].query::<()>(&command).await.unwrap();
    b.signal(Signal::CONT);
    assert_eq!(b.get("/rows/1").await.text(), "v2");
}

#[tokio::test]
async fn a_refusal_is_explained_and_never_repeats_the_password() {
    let upstream = Upstream::answering(obliging).await;
    for (settings, cause) in [
        ("rename-command HELLO \"\"", "needs Redis 7 or later"),
        ("user default on >hush ~* +@all -@scripting", "docs/fleet.md has the ACL"),
    ] {
        let server = RedisServer::start(settings).await;
        let config = format!("[redis]\nurl = '{}'\npassword = 'hush'\nnamespace = 'a'\ntimeout = '5s'", server.url());
        let seawall = Seawall::start(&upstream, &config).await;
        seawall.wait_for_log(cause).await;
        assert!(!seawall.log().contains("hush"));
    }
}

#[tokio::test]
async fn the_first_write_after_redis_dies_is_not_read_old_on_another_instance() {
    let (mut redis, _upstream, [a, b]) = pair(Deployment::Single, "sync_window = '500ms'").await;
    b.prime(&["/rows/1"]).await;
    redis.servers[0].kill();
    a.request("PUT", "/rows/1").await;
    assert_eq!(b.get("/rows/1").await.text(), "v2");
}
