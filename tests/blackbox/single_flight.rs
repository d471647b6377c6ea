//! One fetch a key, owned by no client, and nobody kept waiting for what they cannot have.

use crate::harness::*;

#[tokio::test]
async fn a_crowd_costs_one_fetch_and_cache_status_says_who_made_it() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, &format!("workers = 2\n{CATCH_ALL}")).await;
    let responses = seawall.together(&upstream, &held, vec![seawall.get("/a"); 50]).await;
    assert_eq!(upstream.count(), 1);
    assert!(responses.iter().all(|response| response.text() == "v1"));
    assert_eq!(responses[0].cache_status(), "seawall; fwd=uri-miss; stored");
    assert_eq!(responses[1].cache_status(), "seawall; fwd=uri-miss; collapsed");
    assert!(seawall.get("/a").await.cache_status().starts_with("seawall; hit; ttl="));
}

#[tokio::test]
async fn leader_leaves() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let leader = seawall.get("/a").begin().await;
    upstream.wait_for_calls(1).await;
    let waiters = begin_all(vec![seawall.get("/a"); 20]).await;
    seawall.catch_up().await;
    drop(leader);
    seawall.catch_up().await;
    held.open();
    assert!(responses(waiters).await.iter().all(|response| response.text() == "v1"));
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_leader_that_does_not_read_delays_nobody() {
    let upstream = Upstream::answering(|_| Reply::ok(vec![b'x'; 6 << 20])).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let _leader = seawall.get("/a").begin().await;
    upstream.wait_for_calls(1).await;
    assert_eq!(seawall.get("/a").await.body.len(), 6 << 20);
}

#[tokio::test]
async fn waiters_in_single_file() {
    for config in ["", CATCH_ALL] {
        let (first, rest) = (Barrier::new(), Barrier::new());
        let barriers = [first.clone(), rest.clone()];
        let upstream = Upstream::answering(move |call| {
            let barrier = &barriers[usize::from(call.nth > 1)];
            obliging(call).cache_control("no-store").after(barrier)
        })
        .await;
        let seawall = Seawall::start(&upstream, config).await;
        let clients = begin_all(vec![seawall.get("/a"); 50]).await;
        seawall.catch_up().await;
        first.open();
        // The other forty-nine are all with the upstream before any of them is answered.
        upstream.wait_for_calls(50).await;
        rest.open();
        let bodies: std::collections::HashSet<_> = responses(clients).await.into_iter().map(|r| r.body).collect();
        assert_eq!(bodies.len(), 50);
    }
}

#[tokio::test]
async fn a_key_that_skips_the_cache_keeps_its_reason_and_comes_back_when_it_may_be_stored() {
    let upstream = Upstream::answering(|call| {
        let control = call.header("x-request-id").unwrap_or_default().to_owned();
        obliging(call).cache_control(&control)
    })
    .await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let read = |control| seawall.get("/a").header("x-request-id", control);
    // The sign that the cache was skipped: a response with another reason is given the remembered one.
    eventually("the key to skip the cache", async || {
        let began = std::time::Instant::now();
        while began.elapsed().as_millis() < 400 {
            assert!(read("no-store").await.header("cache-status").unwrap().contains("no-store"));
        }
        read("private").await.header("cache-status").unwrap().contains("no-store")
    })
    .await;
    repeat_until(read("max-age=60"), Response::is_hit).await;
}

#[tokio::test]
async fn what_may_not_be_stored_is_not_shared_with_waiters() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|call| {
        let own = format!(r#"{{"failed":{},"call":{}}}"#, call.target == "/envelope", call.nth);
        match call.path() {
            "/private" => Reply::json(own).cache_control("private, max-age=60"),
            "/forbidden" => Reply::status(403).body(own),
            "/error-with-cookie" => Reply::status(500).body(own).header("set-cookie", "sid=1"),
            _ => Reply::json(own),
        }
    }))
    .await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}error_when = '@.failed == true'")).await;
    for target in ["/private", "/forbidden", "/error-with-cookie", "/envelope"] {
        let responses = seawall.together(&upstream, &held, vec![seawall.get(target); 5]).await;
        let bodies: std::collections::HashSet<_> = responses.iter().map(Response::text).collect();
        assert_eq!(bodies.len(), 5, "{target}");
    }
}

#[tokio::test]
async fn a_server_error_reaches_every_waiter_and_is_not_stored() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::status(500).body("broken"))).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let responses = seawall.together(&upstream, &held, vec![seawall.get("/a"); 10]).await;
    assert!(responses.iter().all(|response| (response.status, response.text()) == (500, "broken")));
    assert!(!seawall.get("/a").await.is_hit());
}

#[tokio::test]
async fn cut_off_body() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|call| match call.path() {
        "/sized" => Reply::ok("half").cut_off(),
        "/chunked" => Reply::status(200).chunk("half").cut_off(),
        _ => Reply::status(200).chunk(vec![b'x'; 100_000]).cut_off(),
    }))
    .await;
    let seawall = Seawall::start(&upstream, &format!("cache.max_body = '10KiB'\n{CATCH_ALL}")).await;
    for target in ["/sized", "/chunked", "/too-large"] {
        held.shut();
        let mut clients = begin_all(vec![seawall.get(target); 3]).await;
        seawall.catch_up().await;
        held.open();
        clients.push(seawall.get(target).begin().await);
        for mut client in clients {
            if let Ok(response) = client.read().await {
                assert_eq!(response.status, 502, "{target} looks complete");
            }
        }
    }
}

#[tokio::test]
async fn cut_off_body_on_the_side_of_the_client() {
    let rest = Barrier::new();
    let reply = Reply::status(200).chunk("first ").pause(&rest).chunk("second");
    let upstream = Upstream::answering(move |_| reply.clone()).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let mut leaver = seawall.get("/a").begin().await;
    leaver.read_head().await.unwrap();
    // A body that is still arriving after a second streams as it comes.
    assert_eq!(leaver.read_piece().await.unwrap().unwrap(), b"first ");
    drop(leaver);
    seawall.catch_up().await;
    rest.open();
    for _ in 0..2 {
        assert_eq!(seawall.get("/a").await.text(), "first second");
    }
}

#[tokio::test]
async fn a_long_poll_does_not_wait_out_another() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let polls = begin_all(vec![seawall.get("/poll"); 3]).await;
    upstream.wait_for_calls(3).await;
    held.open();
    assert!(responses(polls).await.iter().all(|response| response.status == 200));
}

#[tokio::test]
async fn an_event_stream_is_never_stored_or_waited_on() {
    let end = Barrier::new();
    let events = Reply::status(200).header("content-type", "text/event-stream").chunk("data: 1\n\n").pause(&end);
    let upstream = Upstream::answering(move |_| events.clone()).await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}force_ttl = true")).await;
    let mut listeners = begin_all(vec![seawall.get("/events"); 2]).await;
    for listener in &mut listeners {
        listener.read_head().await.unwrap();
        assert_eq!(listener.read_piece().await.unwrap().unwrap(), b"data: 1\n\n");
    }
    end.open();
    for listener in &mut listeners {
        assert_eq!(listener.read_piece().await.unwrap(), None);
    }
    assert!(!seawall.get("/events").await.is_hit());
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_key_is_remembered_as_cacheable_after_its_entry_is_gone() {
    let upstream = Upstream::answering(|_| Reply::ok(vec![b'x'; 100_000]).max_age(300)).await;
    let seawall = Seawall::start(&upstream, "cache = { memory = '4MiB', max_body = '256KiB' }").await;
    let targets: Vec<String> = (0..100).map(|n| format!("/{n}")).collect();
    for target in &targets {
        seawall.get(target).await;
    }
    // Most have been evicted. For an unknown key, a HEAD would be forwarded as it came and shared with nobody.
    for target in &targets {
        seawall.request("HEAD", target).await;
    }
    assert!(upstream.count() > targets.len() && upstream.calls().iter().all(|call| call.method == "GET"));
}

#[tokio::test]
async fn a_stalled_body_holds_no_later_reader_past_the_timeout() {
    let rest = Barrier::new();
    let stalled = Reply::ok("first ").pause(&rest).body("half");
    let upstream = Upstream::answering(move |call| if call.nth == 1 { stalled.clone() } else { obliging(call) }).await;
    let seawall = Seawall::start(&upstream, &format!("upstream.timeout = '2s'\n{CATCH_ALL}")).await;
    let first = seawall.get("/a").begin().await;
    upstream.wait_for_calls(1).await;
    assert_eq!(seawall.get("/a").await.text(), "v2");
    rest.open();
    assert_eq!(first.response().await.text(), "first half");
}
