//! Input that is too large, malformed or ambiguous is refused with its reason, and never reaches the upstream.

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::harness::{Reply, Response, Seawall, Upstream};

async fn start() -> (Upstream, Seawall) {
    let upstream = Upstream::answering(|_| Reply::ok("fine").max_age(60)).await;
    let seawall = Seawall::start(&upstream, "").await;
    (upstream, seawall)
}

#[track_caller]
fn assert_refused(response: &Response, status: u16, reason: &str) {
    assert_eq!(response.status, status, "{response:?}");
    assert_eq!(response.header("proxy-status"), Some("seawall; error=http_request_error"));
    assert!(response.json()["detail"].as_str().unwrap().contains(reason), "{response:?}");
}

#[tokio::test]
async fn a_head_may_have_64_kib() {
    let (upstream, seawall) = start().await;
    let with_token = |size| seawall.get("/a").header("authorization", "t".repeat(size));
    assert_eq!(with_token(65_000).await.text(), "fine");
    for size in [66_000, 4_000_000] {
        assert_refused(&with_token(size).await, 431, "64 KiB");
    }
    assert_refused(&seawall.get(&"/a".repeat(40_000)).await, 431, "64 KiB");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_head_may_have_100_lines() {
    let (upstream, seawall) = start().await;
    let with_lines = |count| (1..count).fold(seawall.get("/a"), |request, n| request.header(&format!("x-{n}"), n));
    assert_eq!(with_lines(100).await.text(), "fine");
    assert_refused(&with_lines(101).await, 431, "100 header lines");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn ambiguous_and_malformed_requests_never_reach_the_upstream() {
    let (upstream, seawall) = start().await;
    seawall.get("/first").await;
    let post = |fields: &str| format!("POST /a HTTP/1.1\r\nHost: a\r\n{fields}\r\n\r\n0\r\n\r\n");
    let cases = [
        (post("Content-Length: 5\r\nTransfer-Encoding: chunked"), 400, "not both"),
        (post("transfer-encoding: chunked\r\nCONTENT-LENGTH: 0"), 400, "not both"),
        (post("Content-Length: 5\r\nContent-Length: 4"), 400, "content-length"),
        (post("Content-Length: +5"), 400, "content-length"),
        (post("Transfer-Encoding: chunked, gzip"), 400, "transfer-encoding"),
        (post("Transfer-Encoding: gzip, chunked"), 400, "chunked"),
        (post("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked"), 400, "chunked"),
        (post("Transfer-Encoding : chunked"), 400, "header"),
        (post("X: a\r\n Transfer-Encoding: chunked"), 400, "header"),
        (post("X: a\0b"), 400, "header"),
        (post("Host: b"), 400, "one Host"),
        ("POST /a HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n".into(), 400, "transfer-encoding"),
        ("GET /a HTTP/1.1\r\n\r\n".into(), 400, "Host"),
        ("GET /a HTTP/1.1\r\nHost: a/b\r\n\r\n".into(), 400, "Host"),
        ("GET a HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400, "path"),
        ("GET /a b HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400, "not valid HTTP"),
        ("\x16\x03\x01\x02\x00\x01".into(), 400, "not valid HTTP"),
        ("CONNECT api.test:443 HTTP/1.1\r\nHost: a\r\n\r\n".into(), 405, "CONNECT"),
    ];
    for (request, status, reason) in cases {
        for is_first in [true, false] {
            let mut client = seawall.connect().await;
            if !is_first {
                assert!(client.send(seawall.get("/first")).await.is_hit());
            }
            client.write_raw(request.clone() + "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n").await;
            assert_refused(&client.read().await.expect(&request), status, reason);
            assert!(client.read_until_closed().await.is_empty(), "{request}");
        }
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn running_out_of_descriptors_only_delays_new_clients() {
    let (_upstream, seawall) = start().await;
    let mut early = seawall.connect().await;
    early.send(seawall.get("/a")).await;
    let open = std::fs::read_dir(format!("/proc/{}/fd", seawall.pid())).unwrap().count() as u64;
    let few = Some(open + 5);
    prlimit(Pid::from_raw(seawall.pid() as i32), Resource::Nofile, Rlimit { current: few, maximum: few }).unwrap();

    let mut crowd = Vec::new();
    for _ in 0..30 {
        crowd.push(seawall.connect().await);
    }
    let late = seawall.get("/a").begin().await;
    seawall.wait_for_log("cannot accept connections").await;
    assert!(early.send(seawall.get("/a")).await.is_hit());
    drop(crowd);
    assert!(late.response().await.is_hit());
}
