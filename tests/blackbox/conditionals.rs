//! HEAD, conditional requests and revalidation never spoil an entry.

use crate::harness::*;

const MODIFIED: &str = "Mon, 01 Jan 2024 00:00:00 GMT";

fn validating(call: Call) -> Reply {
    let reply = if call.header("if-none-match") == Some("\"v1\"") { Reply::status(304) } else { Reply::ok("whole") };
    reply.header("etag", "\"v1\"").header("last-modified", MODIFIED).max_age(60)
}

#[tokio::test]
async fn head_first() {
    for config in ["", CATCH_ALL] {
        let upstream = Upstream::answering(validating).await;
        let seawall = Seawall::start(&upstream, config).await;
        // On one connection, where a body after a HEAD would spoil the next response.
        let mut connection = seawall.connect().await;
        for second_round in [false, true] {
            let head = connection.send(seawall.request("HEAD", "/a")).await;
            assert_eq!((head.status, head.header("content-length"), head.is_hit()), (200, Some("5"), second_round));
            assert_eq!(connection.send(seawall.get("/a")).await.text(), "whole");
        }
    }
}

#[tokio::test]
async fn a_304_as_content() {
    for config in ["", CATCH_ALL] {
        let held = Barrier::new();
        let upstream = Upstream::answering(held.holding(validating)).await;
        let seawall = Seawall::start(&upstream, config).await;
        let crowd = [seawall.get("/a").header("if-none-match", "\"v1\""), seawall.get("/a")];
        let mut responses = seawall.together(&upstream, &held, crowd).await;
        responses.push(seawall.get("/a").await);
        let seen: Vec<_> = responses.iter().map(|response| (response.status, response.text())).collect();
        assert_eq!(seen, [(304, ""), (200, "whole"), (200, "whole")]);
    }
}

#[tokio::test]
async fn a_part_is_never_served_as_the_whole() {
    let upstream = Upstream::answering(|call| match call.header("range") {
        Some(_) => Reply::status(206).header("content-range", "bytes 0-1/5").body("wh").max_age(60),
        None => validating(call),
    })
    .await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    seawall.get("/a").header("range", "bytes=0-1").await;
    assert_eq!(seawall.get("/a").await.text(), "whole");
}

#[tokio::test]
async fn a_range_of_rows_is_the_upstreams_to_cut() {
    let upstream = Upstream::answering(|call| Reply::ok(call.header("range").unwrap_or("all").to_owned())).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    for range in ["0-9", "items=10-19"] {
        assert_eq!(seawall.get("/a").header("range", range).await.text(), range);
        assert_eq!(seawall.get("/a").await.text(), "all");
    }
}

#[tokio::test]
async fn framing_after_a_304() {
    let upstream = Upstream::answering(|call| match call.header("if-none-match") {
        Some("\"v1\"") => Reply::status(304).header("content-length", 0).header("x-round", 2).max_age(60),
        _ => Reply::status(200).chunk(gzip("whole")).header("content-encoding", "gzip").header("etag", "\"v1\""),
    })
    .await;
    let route = "route = [{ path = '/a', ttl = '100ms', stale_while_revalidate = '0s' }]";
    let seawall = Seawall::start(&upstream, route).await;
    let request = seawall.get("/a").header("accept-encoding", "gzip");
    request.clone().await;
    outlive(100).await;
    let revalidated = request.clone().await;
    assert_eq!((revalidated.cache("fwd"), revalidated.cache("fwd-status")), (Some("stale"), Some("304")));
    let mut connection = seawall.connect().await;
    for response in [revalidated, connection.send(request.clone()).await, connection.send(request).await] {
        assert_eq!((response.status, response.header("content-encoding")), (200, Some("gzip")));
        assert_eq!(response.body, gzip("whole"));
    }
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_background_refresh_sends_the_entrys_validators_and_not_the_clients() {
    let upstream = Upstream::answering(validating).await;
    let route = "route = [{ path = '/a', ttl = '100ms', force_ttl = true, stale_while_revalidate = '1m' }]";
    let seawall = Seawall::start(&upstream, route).await;
    seawall.get("/a").await;
    let request = seawall.get("/a").header("if-none-match", "\"mine\"");
    repeat_until(request, |_| upstream.count() > 1).await;
    assert_eq!(upstream.last_call().headers.all("if-none-match"), ["\"v1\""]);
    assert_eq!(seawall.get("/a").await.text(), "whole");
}

#[tokio::test]
async fn weak_etag() {
    let upstream = Upstream::answering(validating).await;
    let seawall = Seawall::start(&upstream, "").await;
    seawall.get("/a").await;
    for (name, value, status) in [
        ("if-none-match", "W/\"v1\"", 304),
        ("if-none-match", "\"v0\", \"v1\"", 304),
        ("if-none-match", "*", 304),
        ("if-none-match", "\"v0\"", 200),
        ("if-modified-since", MODIFIED, 304),
        ("if-modified-since", "Sun, 31 Dec 2023 00:00:00 GMT", 200),
    ] {
        let response = seawall.get("/a").header(name, value).await;
        assert_eq!((response.status, response.header("etag")), (status, Some("\"v1\"")), "{name}: {value}");
    }
    let both = seawall.get("/a").header("if-none-match", "\"v0\"").header("if-modified-since", MODIFIED);
    assert_eq!((both.await.status, upstream.count()), (200, 1));
}

#[tokio::test]
async fn a_date_vouches_for_no_copy_from_its_own_second() {
    let upstream = Upstream::answering(|call| obliging(call).header("date", MODIFIED)).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let since = |date| seawall.get("/a").header("if-modified-since", date);
    seawall.get("/a").await;
    seawall.request("PUT", "/a").await;
    let changed = since(MODIFIED).await;
    assert_eq!((changed.status, since("Tue, 01 Jan 2030 00:00:00 GMT").await.status), (200, 304));
    assert_ne!(changed.text(), "v1");
}

#[tokio::test]
async fn a_client_cannot_talk_its_way_past_the_cache() {
    let upstream = Upstream::answering(validating).await;
    let seawall = Seawall::start(&upstream, "").await;
    seawall.get("/a").await;
    for (name, value) in [("cache-control", "no-cache"), ("cache-control", "max-age=0"), ("pragma", "no-cache")] {
        assert!(seawall.get("/a").header(name, value).await.is_hit(), "{name}: {value}");
    }
}
