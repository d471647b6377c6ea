//! The memory budget: what counts towards it, and what happens at it. With these settings it is 32 MiB.

use futures_util::future::{join, join_all};

use crate::harness::*;
use crate::protocols::{ask, http2};

const MIB: usize = 1 << 20;
const RULES: &str = "
    workers = 2
    cache.memory = '32MiB'
    route = [
        { path = '/shops/{id}', ttl = '5m', tags = ['shop:{id}'] },
        { path = '/large/{id}', ttl = '5m' },
        { path = '/lists/{id}', ttl = '5m', error_when = '@..fault' },
    ]
    write = [
        { path = '/shop', invalidates = ['shop:{request:$.id}'] },
        { path = '/docs', lock = 'doc:{request:$.id}' },
        { path = '/bulk', lock = 'doc:{request:$..id}' },
    ]";

async fn start() -> (Upstream, Seawall) {
    let upstream = Upstream::answering(|call| match call.path() {
        path if path.starts_with("/large/") => Reply::ok(vec![b'x'; 6 * MIB]),
        path if path.starts_with("/lists/") => Reply::json(many_rows()),
        _ => obliging(call),
    })
    .await;
    let seawall = Seawall::start(&upstream, RULES).await;
    (upstream, seawall)
}

/// 1 MiB of text, and 100 MiB as a tree.
fn many_rows() -> String {
    format!(r#"{{"rows":[{}0],"id":7}}"#, r#"{"a":1},"#.repeat(MIB / 8))
}

fn document(size: usize) -> String {
    format!(r#"{{"text":"{}","id":7}}"#, "x".repeat(size))
}

/// Uploads that have begun and do not end. They leave no room for 6 MiB more.
async fn use_up_the_budget(seawall: &Seawall) -> Vec<Connection> {
    let upload = seawall.request("POST", "/docs").header("content-length", 7 * MIB).body(vec![b' '; MIB]);
    let uploads = begin_all(vec![upload; 3]).await;
    let mut number = 0;
    eventually("the budget to be used up", async || {
        number += 1;
        seawall.get(&format!("/large/probe-{number}")).await.detail() == Some("no-room")
    })
    .await;
    uploads
}

#[cfg(target_os = "linux")]
fn peak_mib(seawall: &Seawall) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", seawall.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    line.unwrap().trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_rule_reads_its_members_without_a_tree_of_the_rest() {
    let (_upstream, seawall) = start().await;
    let before = peak_mib(&seawall);
    let zstd = zstd::encode_all(many_rows().as_bytes(), 1).unwrap();
    for (coding, body) in [("identity", many_rows().into_bytes()), ("gzip", gzip(many_rows())), ("zstd", zstd)] {
        let write = seawall.request("POST", "/shop").header("content-encoding", coding).body(body);
        seawall.assert_ends(write, &["/shops/7"], &["/shops/8"]).await;
    }
    assert!(peak_mib(&seawall) - before < 16, "from {before} to {} MiB", peak_mib(&seawall));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_query_that_needs_the_whole_tree_stops_at_the_budget() {
    let (upstream, seawall) = start().await;
    let before = peak_mib(&seawall);
    let list = seawall.get("/lists/1").await;
    assert_eq!((list.text(), list.was_stored()), (&*many_rows(), false));
    assert_eq!(seawall.request("POST", "/bulk").json(many_rows()).await.status, 413);
    assert_eq!(upstream.count_of("/bulk"), 0);
    assert!(peak_mib(&seawall) - before < 48, "from {before} to {} MiB", peak_mib(&seawall));
}

#[tokio::test]
async fn entries_count_for_as_long_as_a_client_holds_them() {
    for is_purged in [false, true] {
        let (_upstream, seawall) = start().await;
        let mut readers = Vec::new();
        loop {
            let mut reader = seawall.get(&format!("/large/{}", readers.len())).begin().await;
            if reader.read_head().await.unwrap().detail() == Some("no-room") {
                assert!(reader.read_piece().await.unwrap().is_some());
                break;
            }
            readers.push(reader);
            assert!(readers.len() <= 8, "{} entries of 6 MiB are held beside a store of 32", readers.len());
            if is_purged {
                seawall.admin("POST", "/purge").json(r#"{"all": true}"#).await;
            }
        }
        seawall.prime(&["/shops/1"]).await;
        drop(readers);
        repeat_until(seawall.get("/large/again"), Response::was_stored).await;
    }
}

#[tokio::test]
async fn at_the_budget_reads_stream_and_only_a_write_that_must_be_read_is_refused() {
    let (upstream, seawall) = start().await;
    seawall.prime(&["/shops/7"]).await;
    let _uploads = use_up_the_budget(&seawall).await;

    let streamed = seawall.get("/large/1").await;
    assert_eq!((streamed.body.len(), streamed.detail()), (6 * MIB, Some("no-room")));
    assert!(seawall.get("/shops/8").await.was_stored());
    assert_eq!(seawall.request("POST", "/docs").json(document(100)).await.status, 200);

    let write = |target| seawall.request("POST", target).json(document(6 * MIB)).into_future();
    let (locked, unlocked) = join(write("/docs"), write("/shop")).await;
    assert_eq!((locked.status, locked.header("retry-after"), upstream.count_of("/docs")), (503, Some("1"), 1));
    assert_eq!((unlocked.status, upstream.last_call().text() == document(6 * MIB)), (200, true));
    assert_eq!(seawall.get("/shops/7").await.text(), "v2");
}

#[tokio::test]
async fn a_write_waits_for_room() {
    let (_upstream, seawall) = start().await;
    let uploads = use_up_the_budget(&seawall).await;
    let write = seawall.request("POST", "/docs").json(document(6 * MIB)).into_future();
    let make_room = async {
        seawall.catch_up().await;
        drop(uploads);
    };
    assert_eq!(join(write, make_room).await.0.status, 200);
}

#[tokio::test]
async fn a_lack_of_room_is_not_remembered() {
    let held = Barrier::new();
    held.open();
    let upstream = Upstream::answering(held.holding(|call| match call.method.as_str() {
        "GET" => Reply::ok(vec![b'x'; 6 * MIB]),
        _ => Reply::status(200),
    }))
    .await;
    let seawall = Seawall::start(&upstream, RULES).await;
    let uploads = use_up_the_budget(&seawall).await;
    assert_eq!(seawall.get("/large/1").await.detail(), Some("no-room"));
    drop(uploads);
    repeat_until(seawall.get("/large/2"), Response::was_stored).await;
    seawall.together(&upstream, &held, vec![seawall.get("/large/1"); 3]).await;
    assert_eq!(upstream.count_of("/large/1"), 2);
}

#[tokio::test]
async fn abandoned_writes_hold_back_their_own_connection_and_still_invalidate() {
    let held = Barrier::new();
    let barrier = held.clone();
    let upstream = Upstream::answering(move |call| match call.method.as_str() {
        "PUT" => Reply::status(200).after(&barrier),
        _ => obliging(call),
    })
    .await;
    let seawall = Seawall::start(&upstream, RULES).await;
    seawall.prime(&["/shops/7"]).await;
    let (client, before) = (http2(&seawall).await, upstream.count());
    tokio::select! {
        _ = join_all((0..200).map(|_| ask(&client, "PUT", "/shops/7", &[], ""))) => panic!("a write was answered"),
        () = upstream.wait_for_calls(before + 200) => {}
    }
    // Its answer shows that the resets before it have been read.
    ask(&client, "GET", "/shops/8", &[], "").await;
    seawall.catch_up().await;

    assert_eq!(seawall.request("POST", "/orders").await.status, 200);
    let refused = ask(&client, "POST", "/orders", &[], "").await;
    assert_eq!((refused.status().as_u16(), upstream.count_of("/orders")), (503, 1));
    held.open();
    assert_eq!(ask(&client, "POST", "/orders", &[], "").await.status(), 200);
    repeat_until(seawall.get("/shops/7"), |response| response.text() != "v1").await;
}
