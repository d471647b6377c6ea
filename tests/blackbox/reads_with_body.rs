//! QUERY and POST as reads, keyed by their body.

use crate::harness::*;

const SEARCH: &str = "[[route]]\npath = '/shops/search'\nmethods = ['GET', 'QUERY', 'POST']\nttl = '5m'\n";

fn echo(call: Call) -> Reply {
    Reply::ok(format!("{} {} {}", call.method, call.header("content-type").unwrap_or("-"), call.text()))
}

async fn start(config: &str) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(echo).await;
    let seawall = Seawall::start(&upstream, config).await;
    (upstream, seawall)
}

fn search(seawall: &Seawall, method: &str, body: &str) -> Request {
    seawall.request(method, "/shops/search").json(body)
}

#[tokio::test]
async fn the_method_the_body_and_its_type_are_in_the_key() {
    let (upstream, seawall) = start(&format!("{SEARCH}shared = true")).await;
    let reads = [
        ("POST", "application/json", "1"),
        ("POST", "application/json", "2"),
        ("POST", "application/json", ""),
        ("POST", "text/plain", "1"),
        ("QUERY", "application/json", "1"),
    ];
    for is_repeat in [false, true] {
        for (method, kind, body) in reads {
            let response = seawall.request(method, "/shops/search").header("content-type", kind).body(body).await;
            assert_eq!((response.text(), response.is_hit()), (&*format!("{method} {kind} {body}"), is_repeat));
        }
        assert_eq!(seawall.get("/shops/search").await.text(), "GET - ");
    }
    let chunked = search(&seawall, "POST", "1\r\n2\r\n0\r\n\r\n").header("transfer-encoding", "chunked").await;
    assert_eq!((chunked.text(), upstream.count()), ("POST application/json 2", reads.len() + 1));
}

#[tokio::test]
async fn equal_bodies_share_one_fetch() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(echo)).await;
    let seawall = Seawall::start(&upstream, SEARCH).await;
    let bodies = ["1", "2", "1", "2", "1"];
    let answers = seawall.together(&upstream, &held, bodies.map(|body| search(&seawall, "QUERY", body))).await;
    assert!(answers.iter().zip(bodies).all(|(answer, body)| answer.text().ends_with(body)));
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn such_a_read_ends_nothing_and_a_write_ends_it() {
    let (_upstream, seawall) = start(&format!("{CATCH_ALL}{SEARCH}")).await;
    seawall.assert_ends(search(&seawall, "POST", "1"), &[], &["/shops", "/shops/search"]).await;
    assert!(search(&seawall, "POST", "1").await.is_hit());
    seawall.request("DELETE", "/shops").await;
    assert!(!search(&seawall, "POST", "1").await.is_hit());
}

#[tokio::test]
async fn what_no_route_lists_as_a_read_always_reaches_the_upstream() {
    let (upstream, seawall) = start(&format!("{CATCH_ALL}{SEARCH}")).await;
    for _ in 0..2 {
        seawall.request("POST", "/shops").json("1").await;
        seawall.request("QUERY", "/shops").json("1").await;
        search(&seawall, "POST", "1").header("x-http-method-override", "DELETE").await;
    }
    assert_eq!(upstream.count(), 6);
}

#[tokio::test]
async fn a_get_with_a_body_is_not_confused_with_one_without() {
    let (_upstream, seawall) = start(CATCH_ALL).await;
    for body in ["1", "", "2", ""] {
        assert_eq!(seawall.get("/a").body(body).await.text(), format!("GET - {body}"));
    }
}

#[tokio::test]
async fn a_body_past_the_limit_is_forwarded_whole_and_uncached() {
    let (upstream, seawall) = start(&format!("[cache]\nmax_body = '1KiB'\n{SEARCH}")).await;
    let body = "7".repeat(100_000);
    for count in [1, 2] {
        assert_eq!(search(&seawall, "POST", &body).await.detail(), Some("too-large"));
        assert_eq!((upstream.count(), upstream.last_call().text()), (count, &*body));
    }
}

#[tokio::test]
async fn tags_come_from_the_body_and_one_that_cannot_be_read_is_not_stored() {
    let (_upstream, seawall) = start(&format!("{SEARCH}tags = ['shop:{{request:$.id}}']")).await;
    let read = search(&seawall, "POST", r#"{"id":7}"#);
    assert!(read.clone().await.was_stored());
    seawall.admin("POST", "/purge").json(r#"{"tags":["shop:7"]}"#).await;
    assert!(!read.await.is_hit());
    assert_eq!(search(&seawall, "POST", "id=7").await.detail(), Some("unreadable"));
}

#[tokio::test]
async fn a_range_of_rows_or_a_precondition_is_the_upstreams_to_answer() {
    let rows = |call: Call| Reply::ok(call.header("range").or(call.header("if-match")).unwrap_or("all")).max_age(60);
    let upstream = Upstream::answering(rows).await;
    for ttl in ["", ", ttl = '1m'"] {
        let seawall = Seawall::start(&upstream, &format!("route = [{{ path = '/a', methods = ['POST']{ttl} }}]")).await;
        for (name, value) in [("range", "0-2"), ("accept", "all"), ("range", "3-5"), ("if-match", "\"v1\"")] {
            assert_eq!(seawall.request("POST", "/a").json("{}").header(name, value).await.text(), value);
        }
    }
}

#[tokio::test]
async fn naming_another_method_is_no_way_round_the_limit() {
    let (upstream, seawall) = start(&format!("{SEARCH}limit.rate = '1/h'")).await;
    assert_eq!(search(&seawall, "POST", "1").await.status, 200);
    let by_header = search(&seawall, "POST", "2").header("x-http-method-override", "PUT");
    for read in [search(&seawall, "POST", r#"{"_method":"x"}"#), by_header] {
        assert_eq!(read.await.status, 429);
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_body_that_names_the_method_of_a_write_is_a_write() {
    let rule = "[[write]]\npath = '/shops/search'\nmethods = ['PUT']\nlock = 'search'";
    let (upstream, seawall) = start(&format!("{CATCH_ALL}{SEARCH}{rule}")).await;
    let put = search(&seawall, "POST", r#"{"_method":"PUT"}"#);
    for write in [put.clone(), put.clone(), put.header("if-match", "*")] {
        let was_locked = async {
            assert_eq!(write.await.cache("fwd"), Some("method"));
            upstream.last_call().header("seawall-fencing-token").is_some()
        };
        assert!(seawall.assert_ends(was_locked, &["/shops"], &["/users"]).await);
    }
    for body in [r#"{"_method":"GET"}"#, r#"{"payment_method":"put"}"#] {
        assert!(search(&seawall, "POST", body).await.was_stored(), "{body}");
    }
}
