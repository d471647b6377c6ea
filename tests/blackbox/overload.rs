//! The cap on fills, and the budget and backoff of refreshes.

use futures_util::future::join_all;

use crate::harness::*;

const ONE_SLOT: &str = "upstream.max_fills = 1\nroute = [{ path = '/a/{id}', ttl = '1m' }]";

async fn wait_for_fills(seawall: &Seawall, field: &str, count: usize) {
    let reads = async || seawall.admin("GET", "/stats").await.json()["fills"][field] == count;
    eventually(&format!("{count} fills {field}"), reads).await;
}

#[tokio::test]
async fn a_burst_queues_behind_the_cap_and_hits_do_not() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|call| Reply::ok(call.target))).await;
    let seawall = Seawall::start(&upstream, "upstream.max_fills = 4\nroute = [{ path = '/a/{id}', ttl = '1m' }]").await;
    held.open();
    seawall.get("/a/hit").await;
    held.shut();
    let burst = begin_all((0..100).map(|id| seawall.get(&format!("/a/{id}")))).await;
    wait_for_fills(&seawall, "queued", 96).await;
    upstream.wait_for_calls(5).await;
    assert!(seawall.get("/a/hit").await.is_hit());
    assert_eq!(upstream.count(), 5);
    held.open();
    for (id, response) in responses(burst).await.iter().enumerate() {
        assert_eq!(response.text(), format!("/a/{id}"));
    }
}

#[tokio::test]
async fn a_slow_route_leaves_room_for_another() {
    let held = Barrier::new();
    let slow = held.holding(|_| Reply::ok("slow"));
    let upstream =
        Upstream::answering(move |call| if call.path() == "/quick" { Reply::ok("quick") } else { slow(call) }).await;
    let routes = "route = [{ path = '/slow/{id}', ttl = '1m' }, { path = '/quick', ttl = '1m' }]";
    let seawall = Seawall::start(&upstream, &format!("upstream.max_fills = 4\n{routes}")).await;
    let _slow = begin_all((0..10).map(|id| seawall.get(&format!("/slow/{id}")))).await;
    wait_for_fills(&seawall, "queued", 7).await;
    assert!(seawall.get("/quick").await.was_stored());
}

#[tokio::test]
async fn those_who_wait_too_long_get_a_stale_copy_the_fallback_or_503() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok("old"))).await;
    let config = "upstream.max_fills = 1
        route = [{ path = '/a/{id}', ttl = '1m' }, { path = '/list', ttl = '1m', fallback = { body = '[]' } }]";
    let seawall = Seawall::start(&upstream, config).await;
    held.open();
    seawall.get("/a/known").await;
    seawall.admin("POST", "/purge").json(r#"{"all": true, "soft": true}"#).await;
    held.shut();
    let _blocker = seawall.get("/a/blocker").begin().await;
    upstream.wait_for_calls(2).await;
    let targets = ["/a/known", "/a/new", "/list"].repeat(3);
    for answers in join_all(targets.iter().map(|target| seawall.get(target).into_future())).await.chunks(3) {
        let [stale, refused, fallback] = answers else { unreachable!() };
        assert_eq!((stale.text(), stale.detail()), ("old", Some("stale")));
        assert_eq!((refused.status, refused.header("retry-after")), (503, Some("1")));
        assert!(refused.header("proxy-status").unwrap().ends_with("details=\"overload\""));
        assert_eq!((fallback.status, fallback.text(), fallback.header("cache-control")), (200, "[]", Some("no-store")));
    }
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_queued_fill_is_sent_only_if_somebody_still_wants_it() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|call| Reply::ok(call.target))).await;
    let seawall = Seawall::start(&upstream, ONE_SLOT).await;
    let _blocker = seawall.get("/a/blocker").begin().await;
    upstream.wait_for_calls(1).await;
    let leavers = begin_all(["/a/deserted", "/a/wanted"].map(|target| seawall.get(target))).await;
    wait_for_fills(&seawall, "queued", 2).await;
    let stayer = seawall.get("/a/wanted").begin().await;
    seawall.catch_up().await;
    drop(leavers);
    wait_for_fills(&seawall, "queued", 1).await;
    held.open();
    assert_eq!(stayer.response().await.text(), "/a/wanted");
    assert_eq!((upstream.count_of("/a/deserted"), upstream.count_of("/a/wanted")), (0, 1));
}

#[tokio::test]
async fn a_write_during_the_wait_does_not_spoil_the_fill() {
    let held = Barrier::new();
    let read = held.holding(|_| Reply::ok("new"));
    let upstream = Upstream::answering(move |call| if call.method == "PUT" { Reply::ok("") } else { read(call) }).await;
    let seawall = Seawall::start(&upstream, &format!("{ONE_SLOT}\nwrite = [{{ path = '/a/1', settle = '0s' }}]")).await;
    let _blocker = seawall.get("/a/blocker").begin().await;
    upstream.wait_for_calls(1).await;
    let queued = seawall.get("/a/1").begin().await;
    wait_for_fills(&seawall, "queued", 1).await;
    seawall.request("PUT", "/a/1").await;
    held.open();
    assert!(queued.response().await.was_stored());
}

#[tokio::test]
async fn long_polls_and_streams_hold_no_slot() {
    let never = Barrier::new();
    let upstream = Upstream::answering(move |call| match call.path() {
        "/poll" => Reply::ok("").after(&never),
        "/a/events" => Reply::status(200).header("content-type", "text/event-stream").chunk("data\n\n").pause(&never),
        "/a/slow" => Reply::status(200).chunk("[").pause(&never),
        _ => Reply::ok("done"),
    })
    .await;
    let seawall = Seawall::start(&upstream, ONE_SLOT).await;
    let _polls = begin_all((0..3).map(|id| seawall.get(&format!("/poll?{id}")))).await;
    upstream.wait_for_calls(3).await;
    let mut streams = begin_all(["/a/events", "/a/slow"].map(|target| seawall.get(target))).await;
    for stream in &mut streams {
        assert_eq!(stream.read_head().await.unwrap().status, 200);
    }
    assert!(seawall.get("/a/1").await.was_stored());
}

#[tokio::test]
async fn refreshes_use_a_quarter_of_the_slots_and_all_run_in_the_end() {
    let held = Barrier::new();
    let refresh = held.holding(|_| Reply::ok("new"));
    let upstream = Upstream::answering(move |call| if call.nth == 1 { Reply::ok("old") } else { refresh(call) }).await;
    let config = "upstream.max_fills = 8\nroute = [{ path = '/a/{id}', ttl = '1ms', stale_while_revalidate = '1m' }]";
    let seawall = Seawall::start(&upstream, config).await;
    for _ in 0..2 {
        join_all((0..10).map(|id| seawall.get(&format!("/a/{id}")).into_future())).await;
        outlive(1).await;
    }
    upstream.wait_for_calls(12).await;
    assert!(seawall.get("/a/client").await.was_stored());
    assert_eq!(upstream.count(), 13);
    held.open();
    upstream.wait_for_calls(21).await;
}

#[tokio::test]
async fn a_failing_key_is_not_refetched_by_every_request() {
    for (window, prompt_tries) in [("1m", 1), ("0s", 10)] {
        let upstream =
            Upstream::answering(|call| if call.nth == 1 { Reply::ok("old") } else { Reply::status(500) }).await;
        let route = format!("route = [{{ path = '/a', ttl = '1ms', stale_while_revalidate = '{window}' }}]");
        let (seawall, began) = (Seawall::start(&upstream, &route).await, std::time::Instant::now());
        for _ in 0..60 {
            assert_eq!(seawall.get("/a").await.text(), "old");
            outlive(1).await;
        }
        let tries = upstream.count() - 1;
        assert!(tries <= prompt_tries + began.elapsed().as_millis() as usize / 500, "{tries}");
        eventually("another try", async || seawall.get("/a").await.status == 200 && upstream.count() > tries + 1).await;
    }
}
