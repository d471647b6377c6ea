//! With no rules at all, no read after a write gets the old value.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::harness::*;

const ROW: [&str; 2] = ["/shops/7", "/shops/7?fields=name"];
const ANCESTORS: [&str; 3] = ["/", "/shops", "/shops?page=2"];
const BENEATH: [&str; 3] = ["/shops/7/items", "/shops/7/items/1", "/shops/7/absent"];
const OTHERS: [&str; 4] = ["/shops/8", "/shops/70", "/shops/absent", "/users/7"];

async fn start() -> (Upstream, Seawall) {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    (upstream, seawall)
}

/// One row, whose version a write raises. A read of the first version is held until `slow_read` opens.
async fn racing_row(slow_read: &Barrier) -> Upstream {
    let (version, slow_read) = (Arc::new(AtomicU32::new(1)), slow_read.clone());
    Upstream::answering(move |call| match version.fetch_add(u32::from(call.method != "GET"), Ordering::SeqCst) {
        1 if call.method == "GET" => Reply::ok("v1").after(&slow_read),
        version => Reply::ok(format!("v{version}")),
    })
    .await
}

#[tokio::test]
async fn a_success_ends_its_path_its_ancestors_and_what_is_beneath() {
    for (method, status) in [("PUT", 200), ("PATCH", 202), ("DELETE", 204), ("MERGE", 200)] {
        let (_upstream, seawall) = start().await;
        let write = seawall.request(method, "/shops/7").header("reply-status", status);
        let response = seawall.assert_ends(write, &[&ROW[..], &ANCESTORS, &BENEATH].concat(), &OTHERS).await;
        assert_eq!((response.status, response.cache("fwd")), (status, Some("method")));
    }
}

#[tokio::test]
async fn a_post_to_a_collection_ends_only_the_nulls_beneath_it() {
    let (_upstream, seawall) = start().await;
    let create = seawall.request("POST", "/shops").header("reply-status", 201);
    let ended = [&ANCESTORS[..], &["/shops/absent", "/shops/7/absent"]].concat();
    seawall.assert_ends(create, &ended, &["/shops/7", "/shops/7/items", "/users/absent"]).await;
}

#[tokio::test]
async fn a_post_that_stands_for_another_method_ends_what_is_beneath() {
    let (_upstream, seawall) = start().await;
    let delete = seawall.request("POST", "/shops/7").header("x-http-method-override", "DELETE");
    seawall.assert_ends(delete, &[&ROW[..], &BENEATH].concat(), &OTHERS).await;
}

#[tokio::test]
async fn a_redirect_ends_the_row_and_its_location() {
    let (_upstream, seawall) = start().await;
    let write = seawall.request("PUT", "/shops/7").header("reply-status", 303).header("reply-with", "location: /done");
    seawall.assert_ends(write, &[&ROW[..], &ANCESTORS, &BENEATH, &["/done"]].concat(), &OTHERS).await;
}

#[tokio::test]
async fn a_refusal_or_a_safe_method_ends_nothing() {
    let (_upstream, seawall) = start().await;
    for (method, status) in [("PUT", 400), ("DELETE", 401), ("DELETE", 404), ("POST", 422), ("OPTIONS", 200)] {
        let write = seawall.request(method, "/shops/7").header("reply-status", status);
        seawall.assert_ends(write, &[], &[&ROW[..], &ANCESTORS, &BENEATH].concat()).await;
    }
}

#[tokio::test]
async fn same_origin_locations_end_too() {
    for name in ["location", "content-location"] {
        let (_upstream, seawall) = start().await;
        let write =
            |location| seawall.request("POST", "/orders/new").header("reply-with", format!("{name}: {location}"));
        seawall.assert_ends(write("/users/1?x=1"), &["/users/1"], &["/users/2"]).await;
        seawall.assert_ends(write("http://api.test/users/2"), &["/users/2"], &["/users/3"]).await;
        seawall.assert_ends(write("3"), &["/orders/3"], &["/orders/4"]).await;
        seawall.assert_ends(write("http://elsewhere.test/users/3"), &[], &["/users/3"]).await;
    }
}

#[tokio::test]
async fn every_host_variant_and_caller_is_reached() {
    let (_upstream, seawall) = start().await;
    let readers = [("host", "other.test"), ("accept", "text/csv"), ("x-api-key", "a"), ("origin", "https://a.test")];
    let readers = readers.map(|(name, value)| seawall.get("/shops/7").header(name, value));
    for reader in &readers {
        repeat_until(reader.clone(), Response::is_hit).await;
    }
    seawall.request("PUT", "/shops/7").header("host", "admin.test").await;
    for reader in readers {
        assert!(!reader.clone().await.is_hit(), "{reader:?}");
    }
}

#[tokio::test]
async fn every_spelling_of_a_row_is_reached() {
    let number = ["/shops/7", "/shops/%37", "/SHOPS/7", "/shops//7", "/shops/7/", "/shops/7.json", "/shops/007"];
    let uuid = ["/shops/550E8400-E29B-41D4-A716-446655440000", "/shops/550e8400e29b41d4a716446655440000"];
    for spellings in [&number[..], &uuid] {
        for written in spellings {
            let (_upstream, seawall) = start().await;
            seawall.assert_ends(seawall.request("PUT", written), spellings, &OTHERS).await;
        }
    }
}

#[tokio::test]
async fn a_write_ends_what_is_stored_for_its_own_credentials() {
    for name in ["authorization", "cookie", "x-api-key"] {
        let (_upstream, seawall) = start().await;
        let cart = |caller| seawall.get("/cart").header(name, caller);
        assert!(cart("k=writer").await.was_stored() && cart("k=other").await.was_stored());
        seawall.request("POST", "/orders").header(name, "k=writer").await;
        assert_eq!((cart("k=writer").await.is_hit(), cart("k=other").await.is_hit()), (false, true), "{name}");
    }
}

#[tokio::test]
async fn fill_beats_write() {
    let slow_read = Barrier::new();
    let upstream = racing_row(&slow_read).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let early = seawall.get("/shops/7").begin().await;
    upstream.wait_for_calls(1).await;
    seawall.request("PUT", "/shops/7").await;
    let during = begin_all(vec![seawall.get("/shops/7"); 5]).await;
    seawall.catch_up().await;
    slow_read.open();
    assert_eq!(early.response().await.status, 200);
    assert!(responses(during).await.iter().all(|response| response.text() == "v2"));
    assert_eq!(repeat_until(seawall.get("/shops/7"), Response::is_hit).await.text(), "v2");
}

#[tokio::test]
async fn refresh_beats_write() {
    let slow_read = Barrier::new();
    let upstream = racing_row(&slow_read).await;
    let route = "route = [{ path = '/shops/{id}', ttl = '100ms', stale_while_revalidate = 'forever' }]";
    let seawall = Seawall::start(&upstream, route).await;
    slow_read.open();
    seawall.get("/shops/7").await;
    slow_read.shut();
    repeat_until(seawall.get("/shops/7"), |_| upstream.count() == 2).await;
    seawall.request("PUT", "/shops/7").await;
    let during = seawall.get("/shops/7").begin().await;
    seawall.catch_up().await;
    slow_read.open();
    assert_eq!(during.response().await.text(), "v2");
    seawall.catch_up().await;
    assert_eq!(seawall.get("/shops/7").await.text(), "v2");
}

#[tokio::test]
async fn an_invalidated_entry_lends_no_validators_and_covers_for_no_error() {
    let upstream = Upstream::answering(|call| match (&*call.method, call.nth) {
        ("GET", 2) => Reply::status(503),
        _ => obliging(call).header("etag", "\"same\"").header("last-modified", "Mon, 01 Jan 2024 00:00:00 GMT"),
    })
    .await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    seawall.get("/shops/7").await;
    seawall.request("PUT", "/shops/7").await;
    assert_eq!(seawall.get("/shops/7").await.status, 503);
    let refetch = upstream.last_call();
    assert_eq!((refetch.header("if-none-match"), refetch.header("if-modified-since")), (None, None));
}

#[tokio::test]
async fn an_unknown_outcome_leaves_a_copy_that_covers_only_for_errors() {
    for (outcome, status) in [("500", 500), ("hang-up", 502), ("timeout", 504)] {
        let upstream = Upstream::answering(|call| match (&*call.method, call.nth) {
            ("GET", 2) => Reply::status(503),
            _ if call.header("reply-status") == Some("timeout") => Reply::ok("").after(&Barrier::new()),
            _ => obliging(call),
        })
        .await;
        let seawall = Seawall::start(&upstream, &format!("upstream.timeout = '2s'\n{CATCH_ALL}")).await;
        seawall.get("/shops/7").await;
        assert_eq!(seawall.request("PUT", "/shops/7").header("reply-status", outcome).await.status, status);
        let covered = seawall.get("/shops/7").await;
        assert_eq!((covered.text(), covered.detail()), ("v1", Some("stale")), "{outcome}");
        assert_eq!(seawall.get("/shops/7").await.text(), "v3", "{outcome}");
        assert_eq!(upstream.calls().iter().filter(|call| call.method == "PUT").count(), 1, "{outcome}");
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_does_not_cancel_its_invalidation() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    held.open();
    seawall.get("/shops/7").await;
    held.shut();
    let writer = seawall.request("PUT", "/shops/7").json("{}").begin().await;
    upstream.wait_for_calls(2).await;
    drop(writer);
    seawall.catch_up().await;
    held.open();
    repeat_until(seawall.get("/shops/7"), |response| response.text() != "v1").await;
}

#[tokio::test]
async fn the_invalidation_comes_before_the_head_of_a_slow_response() {
    let upstream = Upstream::answering(|call| match &*call.method {
        "GET" => obliging(call),
        _ => Reply::status(200).chunk("saving").pause(&Barrier::new()),
    })
    .await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let mut writer = seawall.connect().await;
    let write = async {
        writer.write(seawall.request("PUT", "/shops/7")).await;
        writer.read_head().await.unwrap()
    };
    assert_eq!(seawall.assert_ends(write, &ROW, &OTHERS).await.status, 200);
}
