//! The connections to Redis, on each kind of deployment.

use seawall::fleet::redis::{Error, Redis as Client, Script};

use crate::harness::{Deployment, Redis, eventually};

static COUNT: Script = Script::new("return redis.call('INCRBY', KEYS[1], ARGV[1])");

fn client(redis: &Redis, more: &str) -> Client {
    let config = seawall::config::parse(&format!("upstream.url = 'http://127.0.0.1:1'\n{}", redis.config(more)));
    Client::new(&config.unwrap().redis.unwrap()).unwrap()
}

async fn count(client: &Client, group: u32) -> Result<u32, Error> {
    client.run(&COUNT, &[&client.key("count", group)], 1).await
}

#[tokio::test]
async fn a_hung_server_costs_one_deadline_and_is_used_again_when_it_wakes() {
    let redis = Redis::start(Deployment::Single).await;
    let client = client(&redis, "timeout = '300ms'");
    eventually("a first answer", async || count(&client, 0).await.is_ok()).await;
    redis.servers[0].pause();
    assert!(matches!(count(&client, 0).await, Err(Error::Unanswered)));
    assert!(matches!(count(&client, 0).await, Err(Error::Unreachable)));
    redis.servers[0].resume();
    eventually("an answer", async || count(&client, 0).await.is_ok()).await;
}

#[tokio::test]
async fn calls_follow_a_slot_that_moves() {
    // These nodes name no host, in their redirects or in their list of slots.
    let redis = Redis::start_with(Deployment::Cluster, "cluster-preferred-endpoint-type unknown-endpoint", "").await;
    let client = client(&redis, "");
    for group in 1..30 {
        assert_eq!(count(&client, group).await.unwrap(), 1);
    }
    // The slot of the group `0` is 13907, on the last node.
    let (to, from) = (&redis.servers[0], &redis.servers[2]);
    let (to_id, from_id): (String, String) = (to.call("CLUSTER MYID").await, from.call("CLUSTER MYID").await);
    to.call::<()>(&format!("CLUSTER SETSLOT 13907 IMPORTING {from_id}")).await;
    from.call::<()>(&format!("CLUSTER SETSLOT 13907 MIGRATING {to_id}")).await;
    assert_eq!(count(&client, 0).await.unwrap(), 1);
    for node in [to, from] {
        node.call::<()>(&format!("CLUSTER SETSLOT 13907 NODE {to_id}")).await;
    }
    assert_eq!(count(&client, 0).await.unwrap(), 2);
    assert_eq!(to.call::<u32>("GET test:count:{0}").await, 2);
}
