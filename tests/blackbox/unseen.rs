//! Changes that seawall did not see, and the advice that they lead to.

use crate::harness::*;

const ROUTE: &str = "route = [{ path = '/shops/{id}', ttl = '50ms' }]";

async fn start(body: fn(usize) -> String) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(move |call| Reply::json(body(call.nth))).await;
    let seawall = Seawall::start(&upstream, ROUTE).await;
    (upstream, seawall)
}

async fn refetch(seawall: &Seawall, target: &str) {
    outlive(50).await;
    assert_eq!(seawall.get(target).await.status, 200);
}

async fn advice_with(seawall: &Seawall, words: &str) -> String {
    eventually(words, async || seawall.admin("GET", "/stats").await.text().contains(words)).await;
    seawall.admin("GET", "/stats").await.text().replace("\\\"", "\"")
}

#[tokio::test]
async fn a_change_that_nothing_invalidated_is_counted_and_its_write_is_proposed() {
    let (_upstream, seawall) = start(|nth| format!(r#"{{"id":7,"owner":{{"name":"secret-{}"}}}}"#, nth.min(3))).await;
    seawall.get("/shops/7?key=secret").await;
    // This change is seen, and does not count.
    seawall.request("PUT", "/shops/7").await;
    refetch(&seawall, "/shops/7?key=secret").await;
    seawall.get("/shops/8?key=secret").await;
    seawall.request("POST", "/owners/3/rename").await;
    refetch(&seawall, "/shops/8?key=secret").await;

    let stats = advice_with(&seawall, "/shops/8 changed without seawall seeing it, first at $.owner.name").await;
    assert!(stats.contains(r#"path = "/owners/{id}/rename" and invalidates = ["/shops/*"]"#), "{stats}");
    let metrics = seawall.admin("GET", "/metrics").await;
    assert!(metrics.text().contains("seawall_unseen_changes_total{route=\"/shops/{id}\"} 1\n"), "{}", metrics.text());
    assert!(!stats.contains("secret-") && !seawall.log().contains("secret"));
}

#[tokio::test]
async fn an_answer_that_differs_every_time_should_not_be_cached() {
    let (_upstream, seawall) = start(|nth| format!(r#"{{"now":{nth}}}"#)).await;
    for _ in 0..10 {
        refetch(&seawall, "/shops/7").await;
    }
    advice_with(&seawall, "do not cache this").await;
}

#[tokio::test]
async fn a_purge_on_the_proxys_port_is_forwarded_and_the_advice_says_where_it_belongs() {
    let (upstream, seawall) = start(|_| "{}".to_owned()).await;
    seawall.request("PURGE", "/shops/7").await;
    assert_eq!(upstream.count_of("/shops/7"), 1);
    advice_with(&seawall, "send PURGE to the admin listener").await;
}
