//! What begins a new epoch of the log and what does not, and scripts on servers that restrict them.

use rustix::process::Signal;

use crate::fleet::{ROUTES, instances, values_in};
use crate::fleet_outages::until_shared;
use crate::harness::*;

const WITH_AND_WITHOUT_INFO: [&str; 2] = ["", "user default on nopass ~* &* +@all -info -time"];
const HEAD: &str = "test:head:{log}";
const LOG: &str = "test:log:{log}";

async fn pair(deployment: Deployment, settings: &str) -> (Redis, Upstream, [Seawall; 2]) {
    let (redis, upstream) = (Redis::start_with(deployment, settings, "").await, Upstream::answering(obliging).await);
    let fleet = instances(&upstream, &(redis.config("") + ROUTES)).await;
    until_shared(&fleet[0], &fleet[1]).await;
    (redis, upstream, fleet)
}

async fn epoch(server: &RedisServer) -> u64 {
    server.call(&format!("HGET {HEAD} epoch")).await
}

#[tokio::test]
async fn a_new_replica_a_new_connection_or_a_new_instance_keeps_the_epoch() {
    for settings in WITH_AND_WITHOUT_INFO {
        let (redis, upstream, [a, b]) = pair(Deployment::Single, settings).await;
        let (server, before) = (&redis.servers[0], epoch(&redis.servers[0]).await);
        let replica = RedisServer::start(&format!("replicaof 127.0.0.1 {}", server.port)).await;
        eventually("the first sync", async || replica.says("INFO replication", "master_link_status:up").await).await;
        server.call::<()>("CLIENT KILL TYPE normal").await;
        let [newcomer] = instances(&upstream, &(redis.config("") + ROUTES)).await;
        until_shared(&a, &newcomer).await;
        until_shared(&b, &newcomer).await;
        assert_eq!(epoch(server).await, before, "{settings}");
    }
}

#[tokio::test]
async fn a_flush_of_the_scripts_keeps_the_epoch_where_info_shows_the_same_server() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "").await;
    let flush_and_write = async {
        redis.servers[0].call::<()>("SCRIPT FLUSH").await;
        a.request("PUT", "/rows/1").await;
    };
    b.assert_ends(flush_and_write, &["/rows/1"], &["/rows/2"]).await;
}

#[tokio::test]
async fn a_restored_snapshot_is_caught_when_no_instance_remembers_the_write() {
    for settings in WITH_AND_WITHOUT_INFO {
        let (mut redis, upstream) =
            (Redis::start_with(Deployment::Single, settings, "").await, Upstream::answering(obliging).await);
        let [writer] = instances(&upstream, &(redis.config("") + ROUTES)).await;
        writer.get("/rows/1").await;
        values_in(&redis, 1).await;
        redis.servers[0].call::<()>("SAVE").await;
        writer.request("PUT", "/rows/1").await;
        drop(writer);
        redis.servers[0].restart().await;
        let [newcomer] = instances(&upstream, &(redis.config("") + ROUTES)).await;
        assert_eq!(newcomer.get("/rows/1").await.text(), "v2", "{settings}");
    }
}

#[tokio::test]
async fn a_log_that_went_back_and_grew_again_is_caught_on_the_same_server() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "enable-debug-command yes").await;
    let server = &redis.servers[0];
    server.call::<()>("SAVE").await;
    a.request("PUT", "/rows/2").await;
    b.prime(&["/rows/1"]).await;
    b.signal(Signal::STOP);
    drop(a);
    server.call::<()>("DEBUG RELOAD NOSAVE").await;
    // Another record takes the number of the one that the reader has seen.
    server.call::<()>(&format!("XADD {LOG} 1 5 other")).await;
    server.call::<()>(&format!("HSET {HEAD} last 1")).await;
    outlive(10).await;
    b.signal(Signal::CONT);
    assert_eq!(b.get("/rows/1").await.text(), "v2");
}

#[tokio::test]
async fn another_run_id_begins_an_epoch_though_the_scripts_are_still_there() {
    let (redis, upstream, [a, _]) = pair(Deployment::Single, "").await;
    a.prime(&["/rows/1"]).await;
    redis.servers[0].call::<()>(&format!("HSET {HEAD} run_id {}", "f".repeat(40))).await;
    let [newcomer] = instances(&upstream, &(redis.config("") + ROUTES)).await;
    assert_eq!(newcomer.get("/rows/1").await.text(), "v2");
}

/// It can fail only on Redis 7.2.0 to 7.2.4, which `REDIS_SERVER` can name.
#[tokio::test]
async fn the_log_passes_a_round_number() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "").await;
    redis.servers[0].call::<()>(&format!("HSET {HEAD} last 99999998")).await;
    a.request("PUT", "/rows/0").await;
    for _ in 0..2 {
        b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &["/rows/2"]).await;
    }
    assert_eq!(redis.servers[0].call::<String>(&format!("HGET {HEAD} last")).await, "100000001");
}

#[tokio::test]
async fn a_record_that_cannot_be_appended_ends_everything() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Single, "").await;
    redis.servers[0].call::<()>("ACL SETUSER default -xadd").await;
    for _ in 0..2 {
        b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1", "/rows/2"], &[]).await;
    }
}

#[tokio::test]
async fn a_write_waits_while_the_slot_of_the_log_moves() {
    let (redis, _upstream, [a, b]) = pair(Deployment::Cluster, "").await;
    let slot: u16 = redis.servers[0].call(&format!("CLUSTER KEYSLOT {HEAD}")).await;
    let holder = usize::from(slot > 5460) + usize::from(slot > 10922);
    let (from, to) = (&redis.servers[holder], &redis.servers[(holder + 1) % 3]);
    let (to_id, from_id): (String, String) = (to.call("CLUSTER MYID").await, from.call("CLUSTER MYID").await);
    to.call::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")).await;
    from.call::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")).await;
    b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &["/rows/2"]).await;

    let write_while_the_keys_are_apart = async {
        from.call::<()>(&format!("MIGRATE 127.0.0.1 {} {HEAD} 0 5000", to.port)).await;
        let write = a.request("PUT", "/rows/1").begin().await;
        eventually("a refusal", async || from.says("INFO errorstats", "TRYAGAIN").await).await;
        from.call::<()>(&format!("MIGRATE 127.0.0.1 {} {LOG} 0 5000", to.port)).await;
        from.call::<()>(&format!("MIGRATE 127.0.0.1 {} test:clock:{{log}} 0 5000", to.port)).await;
        write.response().await;
    };
    b.assert_ends(write_while_the_keys_are_apart, &["/rows/1"], &[]).await;
    for node in [to, from] {
        node.call::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")).await;
    }
    b.assert_ends(a.request("PUT", "/rows/1"), &["/rows/1"], &["/rows/2"]).await;
    assert!(!(a.log() + &b.log()).contains("out of reach"));
}

#[tokio::test]
async fn locks_and_limits_need_no_time_command_and_tokens_rise_across_a_flush() {
    let redis = Redis::start_with(Deployment::Single, WITH_AND_WITHOUT_INFO[1], "").await;
    let upstream =
        Upstream::answering(|call| Reply::ok(call.header("seawall-fencing-token").unwrap().to_owned())).await;
    let rule = "write = [{ path = '/orders', lock = 'all', limit = { rate = '1/d', fleet = true } }]";
    let [a, b] = instances(&upstream, &(redis.config("") + rule)).await;
    let first: u64 = a.request("POST", "/orders").await.text().parse().unwrap();
    assert_eq!(a.request("POST", "/orders").await.status, 429);
    redis.servers[0].call::<()>("FLUSHALL").await;
    let second: u64 = b.request("POST", "/orders").await.text().parse().unwrap();
    assert!(second > first, "{second} after {first}");
    eventually("a census", async || a.admin("GET", "/stats").await.json()["instances"] == 2).await;
    assert!(!a.log().contains("a call to Redis failed"), "{}", a.log());
}
