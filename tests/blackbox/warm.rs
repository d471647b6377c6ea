//! Hot keys and `[[warm]]` entries.

use crate::harness::*;

const WARM: &str = "warm = [{ url = 'http://api.test/a?page=1', headers = { accept = 'application/json' } }]";

fn read(seawall: &Seawall) -> Request {
    seawall.get("/a?page=1").header("accept", "application/json")
}

#[tokio::test]
async fn a_warm_entry_is_fetched_before_readiness() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok("warm"))).await;
    let config = format!("{WARM}\nroute = [{{ path = '/a', ttl = '1m', limit = {{ rate = '0/s' }} }}]");
    let seawall = Launch::config(&upstream.url(), &config).listening().await;
    upstream.wait_for_calls(1).await;
    assert_eq!(seawall.admin("GET", "/readyz").await.status, 503);
    held.open();
    repeat_until(seawall.admin("GET", "/readyz"), |response| response.status == 200).await;
    assert!(read(&seawall).await.is_hit());
    assert_eq!((upstream.count(), upstream.last_call().header("host")), (1, Some("api.test")));
}

#[tokio::test]
async fn a_warm_entry_is_kept_fresh_unasked() {
    let reply = |call: Call| Reply::ok(call.nth.to_string()).max_age(if call.nth == 1 { 1 } else { 600 });
    let upstream = Upstream::answering(reply).await;
    let seawall = Seawall::start(&upstream, WARM).await;
    upstream.wait_for_calls(2).await;
    seawall.admin("POST", "/purge").json(r#"{"all": true}"#).await;
    upstream.wait_for_calls(3).await;
    assert_eq!(read(&seawall).await.text(), "3");
}

#[tokio::test]
async fn a_warm_entry_that_fails_is_reported_and_tried_again() {
    let upstream = Upstream::answering(|call| Reply::status(if call.nth == 1 { 500 } else { 200 }).max_age(0)).await;
    let seawall = Seawall::start(&upstream, WARM).await;
    assert!(!seawall.wait_for_log("a warm entry was not stored").await.contains("page"));
    upstream.wait_for_calls(2).await;
}

#[tokio::test]
async fn warming_never_sends_a_write() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let seawall = Seawall::start(&upstream, &format!("{WARM}\nwrite = [{{ path = '/a', methods = ['GET'] }}]")).await;
    seawall.wait_for_log("never answered from the cache").await;
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_hot_key_is_listed_without_its_secrets_and_refreshed_before_it_expires() {
    let upstream = Upstream::answering(|call| Reply::ok(call.nth.to_string())).await;
    let config = "admin.token = 'admin'\nroute = [{ path = '/{name}', ttl = '2s', stale_while_revalidate = '0s' }]";
    let seawall = Seawall::start(&upstream, config).await;
    seawall.get("/cold").await;
    let hot = seawall.get("/hot?key=secret").header("authorization", "Bearer secret");
    // With no stale window, only a refresh ahead makes a new version's first appearance a hit.
    let mut last = hot.clone().await.body;
    eventually("a refresh ahead", async || {
        let response = hot.clone().await;
        std::mem::replace(&mut last, response.body.clone()) != response.body && response.is_hit()
    })
    .await;
    assert_eq!(upstream.count_of("/cold"), 1);

    assert_eq!(seawall.admin("GET", "/stats").await.status, 401);
    let stats = seawall.admin("GET", "/stats").header("authorization", "Bearer admin").await;
    assert!(!stats.text().contains("secret") && !stats.text().contains("/cold"), "{stats:?}");
    assert_eq!(stats.json()["hot_keys"][0]["path"], "/hot");
}
