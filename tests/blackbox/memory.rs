//! The store stays within its bytes, and keeps what is used.

use std::ops::Range;

use crate::harness::*;

async fn start(memory: &str, upstream: &Upstream) -> Seawall {
    Seawall::start(upstream, &format!("workers = 1\ncache.memory = '{memory}'\n{CATCH_ALL}")).await
}

/// Reads each id once, over a few connections.
async fn flood(seawall: &Seawall, prefix: &str, ids: Range<usize>) {
    const CONNECTIONS: usize = 4;
    futures_util::future::join_all((0..CONNECTIONS).map(async |offset| {
        let mut connection = seawall.connect().await;
        for id in ids.clone().skip(offset).step_by(CONNECTIONS) {
            connection.send(seawall.get(&format!("{prefix}/{id}"))).await;
        }
    }))
    .await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn pinned_buffers() {
    let resident_kib = |seawall: &Seawall| -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", seawall.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
    };
    let upstream = Upstream::answering(|call| Reply::json("{}").header("etag", format!("\"{}\"", call.target))).await;
    let seawall = start("4MiB", &upstream).await;
    flood(&seawall, "/warm-up", 0..200).await;
    let before = resident_kib(&seawall);
    flood(&seawall, "/tiny", 0..12_000).await;
    // A store full of entries that each pin an 8 KiB read buffer would be several times this.
    let grown = resident_kib(&seawall).saturating_sub(before);
    assert!(grown < 12 * 1024, "a 4 MiB store grew by {grown} KiB");
}

#[tokio::test]
async fn the_store_is_bounded_in_bytes() {
    let upstream = Upstream::answering(|_| Reply::ok(vec![b'x'; 20_000])).await;
    let seawall = start("2MiB", &upstream).await;
    flood(&seawall, "/a", 0..300).await;
    flood(&seawall, "/a", 0..300).await;
    let hits = 600 - upstream.count();
    assert!((30..=105).contains(&hits), "{hits} entries of 20 kB in 2 MiB");
}

#[tokio::test]
async fn neither_a_scan_nor_a_flood_of_nulls_pushes_out_the_working_set() {
    for flooded in ["/scan", "/absent"] {
        let upstream = Upstream::answering(|call| obliging(call).body(vec![b' '; 4_000])).await;
        let seawall = start("2MiB", &upstream).await;
        for _ in 0..3 {
            flood(&seawall, "/hot", 0..50).await;
        }
        flood(&seawall, flooded, 0..1_500).await;
        let before = upstream.count();
        flood(&seawall, "/hot", 0..50).await;
        assert_eq!(upstream.count() - before, 0, "entries lost to {flooded}");
    }
}

#[tokio::test]
async fn a_body_past_max_body_streams_through_whole() {
    let upstream = Upstream::answering(|call| {
        let body = vec![b'x'; call.path()[1..].parse().unwrap()];
        if call.target.ends_with("chunked") { Reply::status(200).chunk(body) } else { Reply::ok(body) }
    })
    .await;
    let seawall = Seawall::start(&upstream, &format!("cache.max_body = '10KiB'\n{CATCH_ALL}")).await;
    for (size, detail) in [(10_240, None), (10_241, Some("too-large")), (1_000_000, Some("too-large"))] {
        for framing in ["sized", "chunked"] {
            let request = seawall.get(&format!("/{size}?{framing}"));
            assert_eq!(request.clone().await.body.len(), size);
            let second = request.await;
            assert_eq!((second.body.len(), second.is_hit(), second.detail()), (size, detail.is_none(), detail));
        }
    }
}

#[tokio::test]
async fn what_is_said_to_be_stored_is_stored() {
    let upstream = Upstream::answering(|call| Reply::ok(vec![b'x'; call.target[1..].parse().unwrap()])).await;
    let seawall = start("2MiB", &upstream).await;
    for size in [10_000, 100_000, 400_000, 1_000_000, 3_000_000] {
        let first = seawall.get(&format!("/{size}")).await;
        assert_eq!(first.body.len(), size);
        assert_eq!(seawall.get(&format!("/{size}")).await.is_hit(), first.was_stored(), "{size} bytes");
    }
}
