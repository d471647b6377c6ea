//! Single ranges are cut from complete entries.

use crate::harness::*;

const DIGITS: &str = "0123456789";
const MODIFIED: &str = "Tue, 01 Sep 2020 10:00:00 GMT";

/// It honours `bytes=2-4`, and no other range.
fn digits(call: Call) -> Reply {
    let reply = match (call.path(), call.header("range")) {
        ("/absent", _) => Reply::status(404).body("no such row"),
        (_, Some("bytes=2-4")) => Reply::status(206).header("content-range", "bytes 2-4/10").body("234"),
        _ => Reply::ok(DIGITS),
    };
    let control = if call.path() == "/private" { "no-store" } else { "max-age=300" };
    reply.cache_control(control).header("etag", "\"v1\"").header("last-modified", MODIFIED)
}

async fn start(config: &str) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(digits).await;
    let seawall = Seawall::start(&upstream, config).await;
    (upstream, seawall)
}

fn part(response: &Response) -> (u16, Option<&str>, &str) {
    (response.status, response.header("content-range"), response.text())
}

#[tokio::test]
async fn each_form_of_range_is_answered_from_one_fetch() {
    let (upstream, seawall) = start(CATCH_ALL).await;
    for (range, expected) in [
        ("bytes=2-4", (206, Some("bytes 2-4/10"), "234")),
        ("bytes=8-", (206, Some("bytes 8-9/10"), "89")),
        ("bytes=-3", (206, Some("bytes 7-9/10"), "789")),
        ("bytes=9-99999999999999999999999", (206, Some("bytes 9-9/10"), "9")),
        ("bytes=10-", (416, Some("bytes */10"), "")),
        ("bytes=0-1,4-5", (200, None, DIGITS)),
        ("bytes=4-2", (200, None, DIGITS)),
    ] {
        assert_eq!(part(&seawall.get("/a").header("range", range).await), expected, "{range}");
    }
    assert_eq!((upstream.count(), upstream.last_call().header("range")), (1, None));
}

#[tokio::test]
async fn if_range_needs_an_exact_validator() {
    let (_upstream, seawall) = start(CATCH_ALL).await;
    let earlier = "Mon, 31 Aug 2020 10:00:00 GMT";
    for (validator, status) in [("\"v1\"", 206), (MODIFIED, 206), ("\"v0\"", 200), ("W/\"v1\"", 200), (earlier, 200)] {
        let response = seawall.get("/a").header("range", "bytes=2-4").header("if-range", validator).await;
        assert_eq!(response.status, status, "{validator}");
    }
}

#[tokio::test]
async fn a_range_yields_to_a_conditional_a_head_and_a_null() {
    let (_upstream, seawall) = start(CATCH_ALL).await;
    let ranged = |method, target| seawall.request(method, target).header("range", "bytes=2-4");
    assert_eq!(ranged("GET", "/a").header("if-none-match", "\"v1\"").await.status, 304);
    let head = ranged("HEAD", "/a").await;
    assert_eq!((head.status, head.header("content-length")), (200, Some("10")));
    assert_eq!(part(&ranged("GET", "/absent").await), (404, None, "no such row"));
}

#[tokio::test]
async fn what_is_not_stored_is_cut_by_the_upstream() {
    for config in ["", CATCH_ALL] {
        let (_upstream, seawall) = start(config).await;
        for _ in 0..2 {
            let response = seawall.get("/private").header("range", "bytes=2-4").await;
            assert_eq!(part(&response), (206, Some("bytes 2-4/10"), "234"));
        }
    }
}

#[tokio::test]
async fn a_range_counts_the_plain_bytes_of_a_compressed_entry() {
    let upstream = Upstream::answering(|_| Reply::json(DIGITS.repeat(100)).max_age(300)).await;
    let seawall = Seawall::start(&upstream, "").await;
    let request = seawall.get("/a").header("accept-encoding", "gzip");
    repeat_until(request.clone(), |response| response.header("content-encoding").is_some()).await;
    let cut = request.header("range", "bytes=12-14").await;
    assert_eq!((part(&cut), cut.header("content-encoding")), ((206, Some("bytes 12-14/1000"), "234"), None));
}

#[tokio::test]
async fn a_download_that_may_have_been_compressed_is_not_resumed_by_date() {
    let date = "Mon, 01 Jan 2024 00:00:00 GMT";
    let list = move |_| Reply::json(format!("{:?}", [0; 999])).max_age(60).header("last-modified", date);
    let upstream = Upstream::answering(list).await;
    let seawall = Seawall::start(&upstream, "").await;
    seawall.get("/a").await;
    let resume = |coding| {
        seawall.get("/a").header("range", "bytes=9-").header("if-range", date).header("accept-encoding", coding)
    };
    assert_eq!([resume("gzip").await.status, resume("identity").await.status], [200, 206]);
}
