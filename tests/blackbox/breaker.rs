//! Each route's breaker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::harness::*;

fn is_cut_off(response: &Response) -> bool {
    response.header("proxy-status").is_some_and(|status| status.ends_with("details=\"breaker\""))
}

/// Asks for a hundred URLs in turn, and returns how many the breaker answered.
async fn cut_off_of_100(seawall: &Seawall, target: impl Fn(usize) -> String) -> usize {
    let (mut connection, mut count) = (seawall.connect().await, 0);
    for number in 0..100 {
        count += usize::from(is_cut_off(&connection.send(seawall.get(&target(number))).await));
    }
    count
}

#[tokio::test]
async fn it_opens_on_an_outage_and_closes_by_itself() {
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    let upstream = Upstream::answering(move |call| match is_down.load(Ordering::SeqCst) {
        true if call.target.ends_with('0') => Reply::hang_up(),
        true if call.target != "/other" => Reply::status(503),
        _ => Reply::ok("good"),
    })
    .await;
    let routes = "route = [{ path = '/a/{id}', ttl = '1m' }, { path = '/other', ttl = '1m' }]";
    let seawall = Seawall::start(&upstream, routes).await;
    seawall.get("/a/known").await;
    seawall.admin("POST", "/purge").json(r#"{"all": true, "soft": true}"#).await;
    down.store(true, Ordering::SeqCst);

    assert!(cut_off_of_100(&seawall, |id| format!("/a/{id}")).await >= 50);
    let refused = repeat_until(seawall.get("/a/new"), is_cut_off).await;
    assert_eq!((refused.status, refused.header("retry-after")), (503, Some("1")));
    assert_eq!(seawall.get("/a/known").await.text(), "good");
    assert!(seawall.get("/other").await.was_stored());
    assert!(!is_cut_off(&seawall.request("PUT", "/a/1").await));
    assert_eq!(seawall.admin("GET", "/stats").await.json()["open_breakers"][0], "/a/{id}");

    down.store(false, Ordering::SeqCst);
    repeat_until(seawall.get("/a/back"), Response::was_stored).await;
    assert_eq!(cut_off_of_100(&seawall, |id| format!("/a/{id}")).await, 0);
}

#[tokio::test]
async fn the_fallback_answers_while_it_is_open() {
    let upstream = Upstream::answering(|_| Reply::status(502)).await;
    let route = "route = [{ path = '/a', ttl = '1m', fallback = { body = [], headers = { x-degraded = 'yes' } } }]";
    let seawall = Seawall::start(&upstream, route).await;
    assert_eq!(seawall.get("/a").await.status, 502);
    cut_off_of_100(&seawall, |id| format!("/a?q={id}")).await;
    let fallback = repeat_until(seawall.get("/a"), is_cut_off).await;
    assert_eq!((fallback.status, fallback.text(), fallback.header("x-degraded")), (200, "[]", Some("yes")));
    assert_eq!(fallback.header("content-type"), Some("application/json"));
}

#[tokio::test]
async fn a_few_broken_urls_and_the_clients_own_faults_leave_it_closed() {
    let upstream = Upstream::answering(|call| match call.target[3..6].parse().unwrap() {
        200 => Reply::json(r#"{"code": 401}"#),
        status => Reply::status(status),
    })
    .await;
    let route = "route = [{ path = '/a/{id}', ttl = '1m', error_when = '@.code != 200' }]";
    let seawall = Seawall::start(&upstream, route).await;
    assert_eq!(cut_off_of_100(&seawall, |number| format!("/a/503-{}", number % 5)).await, 0);
    for status in [200, 401, 429] {
        assert_eq!(cut_off_of_100(&seawall, |id| format!("/a/{status}-{id}")).await, 0);
    }
}

#[tokio::test]
async fn a_500_counts_only_for_a_url_that_has_worked() {
    for ttl in ["1m", "0s"] {
        let works = |call: &Call| call.nth == 1 && !call.target.contains("junk");
        let upstream = Upstream::answering(move |call| Reply::status(if works(&call) { 200 } else { 500 })).await;
        let seawall = Seawall::start(&upstream, &format!("route = [{{ path = '/a/{{id}}', ttl = '{ttl}' }}]")).await;
        assert_eq!(cut_off_of_100(&seawall, |id| format!("/a/junk{id}")).await, 0);
        assert_eq!(cut_off_of_100(&seawall, |id| format!("/a/{id}")).await, 0);
        seawall.admin("POST", "/purge").json(r#"{"all": true}"#).await;
        let target = |id| if id < 10 { format!("/a/{id}") } else { format!("/a/junk{id}") };
        assert!(cut_off_of_100(&seawall, target).await >= 50, "with a ttl of {ttl}");
    }
}

#[tokio::test]
async fn requests_without_a_route_are_never_refused() {
    let upstream = Upstream::answering(|_| Reply::status(503)).await;
    let plain = Seawall::with_flags(&upstream, &[]).await;
    assert_eq!(cut_off_of_100(&plain, |id| format!("/dead/{id}")).await, 0);
    let with_ttl = Seawall::with_flags(&upstream, &["--ttl", "1m"]).await;
    assert!(cut_off_of_100(&with_ttl, |id| format!("/dead/{id}")).await >= 50);
    assert_eq!(cut_off_of_100(&with_ttl, |id| format!("/healthz?{id}")).await, 0);
}

#[tokio::test]
async fn one_broken_row_does_not_open_it_under_many_ignored_queries() {
    let upstream = Upstream::answering(|call| Reply::status(if call.path() == "/broken" { 503 } else { 200 })).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/{id}', ttl = '1m', ignore_query = ['_'] }]").await;
    for number in 0..100 {
        seawall.get(&format!("/broken?_={number}")).await;
    }
    assert_eq!(seawall.get("/sound").await.status, 200);
}
