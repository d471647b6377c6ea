//! What counts as JSON, and what becomes of a body that cannot be read.

use crate::harness::*;

/// Whether the second of two reads is a hit.
async fn is_kept(route: &str, reply: Reply) -> bool {
    let upstream = Upstream::answering(move |_| reply.clone()).await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}{route}")).await;
    let read = seawall.get("/a").header("accept-encoding", "gzip");
    assert_eq!(read.clone().await.status, 200);
    read.await.is_hit()
}

fn chunked(body: impl Into<Vec<u8>>) -> Reply {
    Reply::status(200).header("content-type", "application/json").chunk(body)
}

#[tokio::test]
async fn json_without_a_length_is_stored_only_if_it_parses() {
    let deep = "[".repeat(5000) + &"]".repeat(5000);
    for (body, is_whole) in [("[1,", false), ("[1]<b>Fatal error", false), (r#"["\ud83d"]"#, true), (&deep, true)] {
        assert_eq!(is_kept("", chunked(body)).await, is_whole, "{body:.20}");
        assert_eq!(is_kept("", chunked(gzip(body)).header("content-encoding", "gzip")).await, is_whole, "{body:.20}");
    }
    assert!(is_kept("", Reply::json("[1,")).await);
    assert!(is_kept("", Reply::status(200).header("content-type", "text/csv").chunk("[1,")).await);
}

#[tokio::test]
async fn only_a_body_that_error_when_has_read_is_stored() {
    let rule = "error_when = '@.code != 200'";
    assert!(is_kept(rule, Reply::json(r#"{"code":200,"text":"\ud83d"}"#)).await);
    let deep = format!(r#"{{"x":{}{},"code":500}}"#, "[".repeat(5000), "]".repeat(5000));
    for body in [r#"{"code":500,"text":"\ud83d"}"#, r#"{"code":500,"mean":NaN}"#, "<h1>Down for repairs</h1>", &deep] {
        assert!(!is_kept(rule, Reply::json(body)).await, "{body:.30}");
    }
}

#[tokio::test]
async fn a_lone_surrogate_hides_nothing_from_a_write_rule() {
    let upstream = Upstream::answering(obliging).await;
    let rules = "
        route = [{ path = '/shops/{id}', ttl = '5m', tags = ['shop:{id}'] }]
        write = [{ path = '/shop', lock = 'shop:{request:$.id}', invalidates = ['shop:{request:$.id}'] }]";
    let seawall = Seawall::start(&upstream, rules).await;
    let write = seawall.request("POST", "/shop").json(r#"{"name":"\ud83d","id":7}"#);
    assert_eq!(seawall.assert_ends(write, &["/shops/7"], &["/shops/8"]).await.status, 200);
}
