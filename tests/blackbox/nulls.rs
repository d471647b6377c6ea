//! "Not found" is cached too, in a status or an envelope. An error in an envelope never is.

use crate::harness::*;

const ENVELOPES: &str = r#"
[[route]]
path = "/{*rest}"
ttl = "1h"
error_when = "@.code != 200 && @.code != 404"
null_when = "@.data == null || !@.data"
"#;

fn ttl(response: &Response) -> u32 {
    response.cache("ttl").expect("not a hit").parse().unwrap()
}

#[tokio::test]
async fn a_404_or_410_lives_for_the_ttl_but_at_most_thirty_seconds() {
    let upstream = Upstream::answering(|call| Reply::status(call.target[1..].parse().unwrap()).body("gone")).await;
    for (settings, lifetime) in [("ttl = '1h'", 30), ("ttl = '15s'", 15), ("ttl = '1h'\nnull_ttl = '2m'", 120)] {
        let seawall =
            Seawall::start(&upstream, &format!("[[route]]\npath = '/{{code}}'\njitter = 0.0\n{settings}")).await;
        for status in [404, 410] {
            seawall.get(&format!("/{status}")).await;
            let hit = seawall.get(&format!("/{status}")).await;
            assert_eq!((hit.status, hit.text(), hit.detail()), (status, "gone", Some("null")));
            assert!((lifetime - 10..=lifetime).contains(&ttl(&hit)), "{settings}: {hit:?}");
        }
    }
}

#[tokio::test]
async fn a_null_expires_and_the_row_appears() {
    let upstream = Upstream::answering(|call| Reply::status(if call.nth == 1 { 404 } else { 200 })).await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}null_ttl = '200ms'")).await;
    assert!(seawall.get("/a").await.was_stored());
    repeat_until(seawall.get("/a"), |response| response.status == 200).await;
}

#[tokio::test]
async fn a_404_is_not_cached_unless_someone_says_so() {
    let upstream = Upstream::answering(obliging).await;
    for config in ["", &format!("{CATCH_ALL}null_ttl = '0s'")] {
        let seawall = Seawall::start(&upstream, config).await;
        assert_eq!(seawall.hits_among(&["/absent", "/absent"]).await, [""; 0]);
    }
}

#[tokio::test]
async fn envelopes_are_judged_by_their_decoded_body() {
    const CASES: [(&str, bool, Option<&str>); 6] = [
        (r#"{"code":200,"data":{"id":7}}"#, true, None),
        (r#"{"code":200,"data":null}"#, true, Some("null")),
        (r#"{"code":200}"#, true, Some("null")),
        (r#"{"code":404,"data":null}"#, true, Some("null")),
        (r#"{"code":500,"data":{"id":7}}"#, false, Some("error-when")),
        (r#"{"code":500,"data":null}"#, false, Some("error-when")),
    ];
    let upstream = Upstream::answering(|call| {
        let body = CASES[call.path()[1..].parse::<usize>().unwrap()].0;
        match call.target.ends_with("gzip") {
            true => Reply::json("").body(gzip(body)).header("content-encoding", "gzip"),
            false => Reply::json(body),
        }
    })
    .await;
    let seawall = Seawall::start(&upstream, ENVELOPES).await;
    for (index, (body, stored, detail)) in CASES.into_iter().enumerate() {
        for (coding, sent) in [("identity", body.as_bytes()), ("gzip", &gzip(body))] {
            let request = seawall.get(&format!("/{index}?{coding}")).header("accept-encoding", coding);
            request.clone().await;
            let second = request.await;
            assert_eq!((second.is_hit(), second.detail(), &*second.body), (stored, detail, sent), "{body} {coding}");
            assert!(!stored || (ttl(&second) <= 30) == detail.is_some(), "{second:?}");
        }
    }
}

#[tokio::test]
async fn a_body_that_is_not_json_matches_no_rule_and_passes_unchanged() {
    let deep = format!(r#"{{"code":200,"data":1,"x":{}{}}}"#, "[".repeat(50_000), "]".repeat(50_000));
    let bodies = [b"<html>".to_vec(), vec![], vec![0xff, 0xfe, 0], br#"{"code":500"#.to_vec(), deep.into_bytes()];
    let served = bodies.clone();
    let body_at = move |call: Call| Reply::json("").body(served[call.target[1..].parse::<usize>().unwrap()].clone());
    let upstream = Upstream::answering(body_at).await;
    let seawall = Seawall::start(&upstream, ENVELOPES).await;
    for (index, body) in bodies.iter().enumerate() {
        for _ in 0..2 {
            let response = seawall.get(&format!("/{index}")).await;
            assert!(response.status == 200 && response.body == *body, "{response:?}");
            assert!(!matches!(response.detail(), Some("null" | "error-when")), "{response:?}");
        }
    }
}
