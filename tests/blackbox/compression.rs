//! Stored JSON is compressed once, for the clients that accept it.

use std::io::Read as _;

use crate::harness::*;

fn list() -> String {
    format!("{:?}", (0..500).collect::<Vec<_>>())
}

fn tagged() -> Reply {
    Reply::json(list()).max_age(300).header("etag", "\"v1\"")
}

async fn start(handler: impl Fn(Call) -> Reply + Send + Sync + 'static) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(handler).await;
    let seawall = Seawall::start(&upstream, "").await;
    (upstream, seawall)
}

fn accepting(seawall: &Seawall, target: &str, codings: &str) -> Request {
    seawall.get(target).header("accept-encoding", codings)
}

async fn once_compressed(seawall: &Seawall, target: &str) -> Response {
    repeat_until(accepting(seawall, target, "gzip"), |response| coding(response).is_some()).await
}

fn coding(response: &Response) -> Option<&str> {
    response.header("content-encoding")
}

fn decoded(response: &Response) -> String {
    let (mut text, mut body) = (String::new(), &response.body[..]);
    match coding(response) {
        Some("gzip") => flate2::read::GzDecoder::new(body).read_to_string(&mut text),
        Some("zstd") => zstd::Decoder::new(body).unwrap().read_to_string(&mut text),
        _ => body.read_to_string(&mut text),
    }
    .unwrap();
    text
}

#[tokio::test]
async fn weights_choose_among_the_codings_of_one_fetch() {
    let (upstream, seawall) = start(|_| tagged()).await;
    assert!(once_compressed(&seawall, "/list").await.body.len() < list().len());
    for (accepted, expected) in [
        ("gzip", Some("gzip")),
        ("zstd", Some("zstd")),
        ("gzip, deflate, br, zstd", Some("zstd")),
        ("zstd;q=0.5, GZIP;q=0.9", Some("gzip")),
        ("*", Some("gzip")),
        ("gzip;q=0, zstd;q=0", None),
        ("gzip;q=0.1, identity", None),
        ("br", None),
        ("", None),
    ] {
        let response = accepting(&seawall, "/list", accepted).await;
        assert_eq!((coding(&response), decoded(&response)), (expected, list()), "{accepted}");
    }
    assert_eq!(seawall.get("/list").await.text(), list());
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn every_form_says_that_it_varies_and_head_describes_its_get() {
    let (_upstream, seawall) = start(|_| tagged().header("vary", "Origin")).await;
    let (plain, packed) = (seawall.get("/list").await, once_compressed(&seawall, "/list").await);
    let head = seawall.request("HEAD", "/list").header("accept-encoding", "gzip").await;
    for response in [&plain, &packed, &head] {
        assert_eq!(response.headers.all("vary"), ["Origin, Accept-Encoding"]);
    }
    for name in ["content-length", "content-encoding", "etag"] {
        assert_eq!(head.header(name), packed.header(name), "{name}");
    }
}

#[tokio::test]
async fn the_tag_of_a_compressed_body_still_validates() {
    let (upstream, seawall) = start(|_| tagged()).await;
    let packed = once_compressed(&seawall, "/list").await;
    let tag = packed.header("etag").unwrap();
    assert_eq!(packed.headers.all("etag"), ["\"v1+seawall-gzip\""], "a strong tag names exact bytes");
    let current = accepting(&seawall, "/list", "gzip").header("if-none-match", tag).await;
    assert_eq!((current.status, current.header("etag"), upstream.count()), (304, Some(tag), 1));

    for (method, target, condition) in [("GET", "/cold", "if-none-match"), ("PUT", "/list", "if-match")] {
        seawall.request(method, target).header(condition, format!("\"v0\", {tag}")).await;
        assert_eq!(upstream.last_call().header(condition), Some("\"v0\", \"v1\""));
    }
}

#[tokio::test]
async fn what_must_stay_as_it_is_is_not_compressed() {
    let (_upstream, seawall) = start(|call| match call.path() {
        "/no-transform" => Reply::json(list()).cache_control("max-age=300, no-transform"),
        "/sealed" => tagged().header("content-digest", "sha-256=:AA==:"),
        "/text" => Reply::ok(list()).max_age(300),
        "/small" => Reply::json("[0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0]").max_age(300),
        _ => tagged(),
    })
    .await;
    let targets = ["/no-transform", "/sealed", "/text", "/small"];
    // Bodies are compressed in the order asked, so by the second round these have had their chance.
    for round in ["/first", "/second"] {
        for target in targets.iter().chain(&targets) {
            assert_eq!(coding(&accepting(&seawall, target, "gzip").await), None, "{target}");
        }
        once_compressed(&seawall, round).await;
    }
    assert_eq!(coding(&accepting(&seawall, "/first", "gzip").header("cache-control", "no-transform").await), None);
}

#[tokio::test]
async fn what_the_upstream_compressed_reaches_only_clients_that_accept_it() {
    let held = Barrier::new();
    let (upstream, seawall) = start(held.holding(|call| match call.header("accept-encoding") {
        Some("gzip") => Reply::ok(gzip(list())).header("content-encoding", "gzip").max_age(300),
        _ => Reply::ok(list()).max_age(300),
    }))
    .await;
    let asked = ["gzip", "gzip", "identity", "gzip;q=0"];
    let answers = seawall.together(&upstream, &held, asked.map(|codings| accepting(&seawall, "/a", codings))).await;
    assert_eq!([0, 2, 3].map(|n| coding(&answers[n])), [Some("gzip"), None, None]);
    assert!(answers.iter().all(|answer| decoded(answer) == list()));

    accepting(&seawall, "/b", "gzip").await;
    let again = accepting(&seawall, "/b", "gzip").await;
    assert_eq!((again.is_hit(), &again.body), (true, &gzip(list())));
    assert_eq!(seawall.get("/b").await.text(), list());
}

#[tokio::test]
async fn a_write_ends_the_compressed_forms_too() {
    let (_upstream, seawall) = start(|call| Reply::json(format!("[{},{}]", call.nth, list())).max_age(300)).await;
    once_compressed(&seawall, "/list").await;
    seawall.request("PUT", "/list").await;
    assert!(!decoded(&once_compressed(&seawall, "/list").await).starts_with("[1,"));
}
