//! Stopping without failing a request.

use std::cell::Cell;

use rustix::process::Signal;
use tokio::net::TcpStream;

use crate::fleet::instances;
use crate::harness::*;

async fn until_unready(seawall: &Seawall) {
    repeat_until(seawall.admin("GET", "/readyz"), |response| response.status == 503).await;
}

async fn until_refusing(seawall: &Seawall) {
    eventually("the listener to close", async || TcpStream::connect(seawall.address).await.is_err()).await;
}

#[tokio::test]
async fn sigterm_fails_readiness_and_finishes_what_is_in_flight() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let mut seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let _idle = seawall.connect().await;
    let slow = begin_all([seawall.get("/a"), seawall.request("PUT", "/b")]).await;
    upstream.wait_for_calls(2).await;
    seawall.signal(Signal::TERM);
    until_unready(&seawall).await;
    until_refusing(&seawall).await;
    assert_eq!(seawall.admin("GET", "/healthz").await.status, 200);
    held.open();
    for response in responses(slow).await {
        assert_eq!((response.status, response.header("connection")), (200, Some("close")));
    }
    assert_eq!(seawall.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_write_whose_client_has_gone_still_reaches_the_fleet() {
    let held = Barrier::new();
    let writes = held.holding(obliging);
    let upstream =
        Upstream::answering(move |call| if call.method == "GET" { obliging(call) } else { writes(call) }).await;
    let redis = Redis::start(Deployment::Single).await;
    let [mut leaving, staying] = instances(&upstream, &format!("{}{CATCH_ALL}", redis.config(""))).await;
    let client = leaving.request("PUT", "/a").begin().await;
    upstream.wait_for_calls(1).await;
    drop(client);
    leaving.signal(Signal::TERM);
    until_refusing(&leaving).await;
    for _ in 0..200 {
        assert_eq!(leaving.admin("GET", "/healthz").await.status, 200);
    }
    let commit = async {
        held.open();
        leaving.exit_code().await
    };
    assert_eq!(staying.assert_ends(commit, &["/a"], &["/b"]).await, Some(0));
}

#[tokio::test]
async fn the_drain_command_sends_clients_away_and_keeps_serving() {
    let upstream = Upstream::answering(obliging).await;
    let mut seawall = Seawall::start(&upstream, "admin.token = 'secret'").await;
    let admin = seawall.admin_address.to_string();
    let mut kept = seawall.connect().await;
    assert_eq!(run(&["drain", "--admin", &admin]).await.0, 1);
    assert_eq!(kept.send(seawall.get("/a")).await.header("connection"), None);

    assert_eq!(run(&["drain", "--admin", &admin, "--token", "secret"]).await.0, 0);
    seawall.wait_for_log("sending clients elsewhere").await;
    assert_eq!(run(&["health", "--admin", &admin]).await.0, 1);
    assert_eq!(kept.send(seawall.get("/a")).await.header("connection"), Some("close"));
    assert_eq!(seawall.get("/a").await.status, 200);
    seawall.signal(Signal::TERM);
    assert_eq!(seawall.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_rolling_restart_under_load_fails_no_request() {
    let upstream = Upstream::answering(obliging).await;
    let start = async || Seawall::start(&upstream, CATCH_ALL).await;
    let mut instances = [start().await, start().await];
    // The balancer's list. Its clients keep a connection until they are told to close it.
    let listed = instances.each_ref().map(|instance| Cell::new(instance.address));
    let (answered, done) = (Cell::new(0), Cell::new(false));
    let client = async |number: usize| {
        while !done.get() {
            let address = listed[number % 2].get();
            let mut connection = Connection::open(address).await;
            while !done.get() {
                let method = if answered.get() % 10 == 0 { "PUT" } else { "GET" };
                let response = connection.send(Request::new(address, method, &format!("/shops/{number}"))).await;
                assert_eq!(response.status, 200, "{response:?}");
                answered.set(answered.get() + 1);
                if response.header("connection") == Some("close") {
                    break;
                }
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
        }
    };
    let more_traffic = async || {
        let before = answered.get();
        eventually("more traffic", async || answered.get() > before + 200).await;
    };
    let roll = async {
        for turn in 0..2 {
            more_traffic().await;
            instances[turn].signal(Signal::TERM);
            until_unready(&instances[turn]).await;
            // A balancer takes a while to notice.
            more_traffic().await;
            listed[turn].set(instances[1 - turn].address);
            assert_eq!(instances[turn].exit_code().await, Some(0));
            instances[turn] = start().await;
            listed[turn].set(instances[turn].address);
        }
        more_traffic().await;
        done.set(true);
    };
    tokio::join!(futures_util::future::join_all((0..8).map(client)), roll);
}
