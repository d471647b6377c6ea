//! The gate answers floods of unknown ids, and invents no 404.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::json;

use crate::harness::{Barrier, Call, Launch, Reply, Response, Seawall, Upstream, eventually, gzip};

/// No budget comes back while a test runs.
const TWO_CHECKS: &str = "verify = '2/h'\ncomplete = true";
const NO_CHECKS: &str = "verify = '0/s'";
const LIST: &str = "source = '/ids'\nids = '$[*]'";

fn config(keys: &[&str]) -> String {
    let route = "path = '/shops/{id}'\nttl = '5m'\nshared = true\nerror_when = '@.code == 500'";
    format!("[[route]]\n{route}\n[route.gate]\nfalse_positive_rate = 1e-9\n{}\n", keys.join("\n"))
}

fn by_gate(response: &Response) -> Option<u16> {
    response.header("proxy-status").is_some_and(|status| status.contains("details=\"gate\"")).then_some(response.status)
}

async fn gated(seawall: &Seawall, id: impl std::fmt::Display) -> Option<u16> {
    by_gate(&seawall.get(&format!("/shops/{id}")).await)
}

/// A table of shops, listed at `/ids`.
#[derive(Clone)]
struct Shops(Arc<Mutex<BTreeSet<u64>>>);

impl Shops {
    fn up_to(last: u64) -> Shops {
        Shops(Arc::new(Mutex::new((1..=last).collect())))
    }

    fn answer(&self, call: &Call) -> Reply {
        let rows = self.0.lock();
        match call.path().strip_prefix("/shops/").map(str::parse) {
            None => Reply::json(json!(*rows)),
            Some(Ok(id)) if !rows.contains(&id) => Reply::status(404),
            Some(_) => Reply::json("{}"),
        }
    }

    async fn serve(&self) -> Upstream {
        let shops = self.clone();
        Upstream::answering(move |call| shops.answer(&call)).await
    }
}

#[tokio::test]
async fn a_flood_is_answered_once_the_budget_is_spent() {
    let upstream = Shops::up_to(10).serve().await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, TWO_CHECKS])).await;
    for id in [101, 102] {
        let checked = seawall.get(&format!("/shops/{id}")).await;
        assert_eq!((checked.status, checked.detail()), (404, Some("gate-verify")));
    }
    for id in 103..150 {
        assert_eq!(gated(&seawall, id).await, Some(404));
    }
    assert_eq!(upstream.count(), 3);
    let refused = seawall.get("/shops/150").await;
    assert_eq!((refused.header("cache-control"), &refused.json()["status"]), (Some("no-store"), &json!(404)));
    for real in ["7", "007", "%37", "7.json", "7/", "7;v=2"] {
        assert_eq!(seawall.get(&format!("/shops/{real}")).await.status, 200, "{real}");
    }
}

#[tokio::test]
async fn at_most_32_checks_are_in_flight_and_the_rest_take_their_verdict() {
    let (shops, held) = (Shops::up_to(10), Barrier::new());
    held.open();
    let upstream = Upstream::answering(held.holding(move |call| shops.answer(&call))).await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, "verify = '1/h'\ncomplete = true"])).await;
    held.shut();
    let flood = join_all((100..200).map(|id| seawall.get(&format!("/shops/{id}")).begin())).await;
    upstream.wait_for_calls(1 + 32).await;
    seawall.catch_up().await;
    held.open();
    let responses = join_all(flood.into_iter().map(|request| request.response())).await;
    assert!(responses.iter().all(|response| response.status == 404));
    assert_eq!(upstream.count(), 1 + 32);
}

#[tokio::test]
async fn every_check_that_finds_no_row_spends_the_budget() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/ids" => Reply::json("[1]"),
        "/shops/10" => Reply::status(500),
        "/shops/11" => Reply::status(401),
        "/shops/13" => Reply::status(302),
        "/shops/12" => Reply::json(r#"{"code":500}"#),
        _ => Reply::status(404),
    })
    .await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, "verify = '5/h'"])).await;
    for id in 10..15 {
        assert_eq!(gated(&seawall, id).await, None, "{id}");
    }
    assert_eq!(gated(&seawall, 15).await, Some(429));
}

#[tokio::test]
async fn a_gate_proved_wrong_answers_429_until_it_has_reloaded() {
    let (shops, reload) = (Shops::up_to(10), Barrier::new());
    let (table, held) = (shops.clone(), reload.clone());
    let upstream = Upstream::answering(move |call| match (call.path(), call.nth) {
        ("/ids", 2..) => table.answer(&call).after(&held),
        _ => table.answer(&call),
    })
    .await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, TWO_CHECKS])).await;
    shops.0.lock().extend([11, 12]);
    assert_eq!(seawall.get("/shops/11").await.status, 200);
    assert_eq!([gated(&seawall, 101).await, gated(&seawall, 102).await], [None, None]);
    let unsure = seawall.get("/shops/12").await;
    assert_eq!((by_gate(&unsure), unsure.header("retry-after").is_some()), (Some(429), true));
    reload.open();
    eventually("the doubt ends", async || gated(&seawall, 103).await == Some(404)).await;
    assert_eq!(seawall.get("/shops/12").await.status, 200);
}

#[tokio::test]
async fn a_source_that_shrinks_sharply_is_not_believed() {
    let upstream = Upstream::answering(|call| match (call.path(), call.nth) {
        ("/ids", 1) => Reply::json("[1,2,3,4,5]"),
        _ => Reply::json("[1]"),
    })
    .await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, NO_CHECKS, "reload = '50ms'"])).await;
    seawall.wait_for_log("down from 5").await;
    eventually("failures raise doubt", async || gated(&seawall, 99).await == Some(429)).await;
    assert_eq!(gated(&seawall, 5).await, None);
}

#[tokio::test]
async fn a_bad_source_leaves_the_gate_open_and_is_reported() {
    let sources = [
        (Reply::json("[]"), "no ids"),
        (Reply::ok("<html>Sign in</html>"), "HTML"),
        (Reply::json("[1,2"), "not JSON"),
        (Reply::json("[1,2]").cut_off(), "cut off"),
        (Reply::json(r#"{"code":500}"#), "error_when"),
        (Reply::status(401), "401"),
    ];
    join_all(sources.map(async |(source, cause)| {
        let answer = move |call: Call| if call.path() == "/ids" { source.clone() } else { Reply::ok("") };
        let upstream = Upstream::answering(answer).await;
        let keys = ["source = '/ids?key=secret'\nids = '$[*]'", NO_CHECKS];
        let seawall = Seawall::start(&upstream, &config(&keys)).await;
        assert!(seawall.wait_for_log("could not load").await.contains(cause), "{}", seawall.log());
        assert_eq!(gated(&seawall, 99).await, None);
        assert!(!seawall.log().contains("secret"));
    }))
    .await;
}

#[tokio::test]
async fn until_it_has_loaded_the_gate_is_open_and_seawall_is_not_ready() {
    let (shops, load) = (Shops::up_to(3), Barrier::new());
    let held = load.clone();
    let upstream = Upstream::answering(move |call| match call.path() {
        "/ids" => shops.answer(&call).after(&held),
        _ => shops.answer(&call),
    })
    .await;
    let seawall = Launch::config(&upstream.url(), &config(&[LIST, NO_CHECKS])).listening().await;
    assert_eq!((gated(&seawall, 98).await, seawall.admin("GET", "/readyz").await.status), (None, 503));
    load.open();
    eventually("ready", async || seawall.admin("GET", "/readyz").await.status == 200).await;
    assert_eq!(gated(&seawall, 99).await, Some(404));
}

/// Ids 1 to 7, three to a page, in the manner that the path names.
fn paged(call: &Call) -> Reply {
    let at: u64 = call.target.split_once('=').map_or(1, |(_, at)| at.parse().unwrap());
    let after = |skip: u64| (skip + 1..=7).take(3).map(|id| json!({ "id": id })).collect::<Vec<_>>();
    let page = after(at.saturating_sub(1) * 3);
    let next = (at < 3).then(|| format!("http://elsewhere.invalid{}?page={}", call.path(), at + 1));
    match (call.path(), next) {
        _ if call.header("x-token") != Some("t") => Reply::status(403),
        ("/numbered", _) if at == 0 || page.is_empty() => Reply::status(404),
        ("/numbered" | "/next", next) => Reply::json(json!({ "count": 7, "next": next, "rows": page })),
        ("/linked", Some(next)) => Reply::json(json!({ "rows": page })).header("link", format!("<{next}>; rel=next")),
        ("/linked", None) => Reply::ok(gzip(json!({ "rows": page }).to_string())).header("content-encoding", "gzip"),
        _ => Reply::json(json!({ "rows": after(at) })),
    }
}

#[tokio::test]
async fn every_kind_of_paging_loads_every_id() {
    let (upstream, other) = (Shops::up_to(7).serve().await, Upstream::answering(|call| paged(&call)).await);
    let sources = [
        "/numbered?page={page}'\ntotal = '$.count'",
        "/numbered?page={page}'\nfirst_page = 1",
        "/next'\nnext = '$.next'",
        "/linked'",
        "/rows?skip={offset}'",
        "/rows?after={last_id}'",
    ];
    join_all(sources.map(async |source| {
        let source = format!("source = '{}{source}", other.url());
        let keys = [&source, "ids = '$.rows[*].id'\nheaders = { x-token = 't' }", NO_CHECKS];
        let seawall = Seawall::start(&upstream, &config(&keys)).await;
        for id in 1..=8 {
            assert_eq!(gated(&seawall, id).await, (id == 8).then_some(404), "{id} of {source}\n{}", seawall.log());
        }
    }))
    .await;
}

#[tokio::test]
async fn a_row_that_slips_between_pages_gets_no_404() {
    let upstream = Upstream::answering(|call| match (&*call.target, call.nth) {
        ("/ids?skip=0", 1) => Reply::json(r#"{"count":4,"ids":[1,2]}"#),
        ("/ids?skip=0", _) => Reply::json(r#"{"count":3,"ids":[2,3]}"#),
        ("/ids?skip=2", _) => Reply::json(r#"{"count":3,"ids":[4]}"#),
        _ => Reply::json(r#"{"count":3,"ids":[]}"#),
    })
    .await;
    let keys = ["source = '/ids?skip={offset}'\nids = '$.ids'\ntotal = '$.count'", NO_CHECKS];
    let seawall = Seawall::start(&upstream, &config(&keys)).await;
    assert_ne!(gated(&seawall, 3).await, Some(404));
    eventually("a second load", async || gated(&seawall, 99).await == Some(404)).await;
    assert_eq!(gated(&seawall, 3).await, None);
}

#[tokio::test]
async fn a_file_is_read_again_at_each_reload() {
    let upstream = Shops::up_to(3).serve().await;
    let keys = ["source = 'file:ids.txt'\nreload = '50ms'", NO_CHECKS];
    let seawall =
        Launch::config(&upstream.url(), &config(&keys)).file("ids.txt", "\u{feff}1\r\n\r\n2\r\n").start().await;
    assert_eq!([gated(&seawall, 1).await, gated(&seawall, 3).await], [None, Some(404)]);
    std::fs::write(seawall.directory.path().join("ids.txt"), gzip("1\n2\n3\n")).unwrap();
    eventually("the new id is known", async || gated(&seawall, 3).await.is_none()).await;
}

#[tokio::test]
async fn a_pattern_alone_gates_an_id_in_the_query() {
    let upstream = Upstream::answering(|_| Reply::json("{}")).await;
    let keys = ["id = '{query:n}'\npattern = '[1-9][0-9]*'\nreply = { status = 200, body = '[]' }", NO_CHECKS];
    let seawall = Seawall::start(&upstream, &config(&keys)).await;
    for (query, body) in [("n=7", "{}"), ("", "{}"), ("n=7x", "[]"), ("n=-1", "[]")] {
        assert_eq!(seawall.get(&format!("/shops/all?{query}")).await.text(), body, "{query}");
    }
}

#[tokio::test]
async fn the_gates_404_has_the_cors_headers_of_the_upstreams() {
    let shops = Shops::up_to(3);
    let upstream = Upstream::answering(move |call| match call.header("origin") {
        Some(origin @ "https://app.test") => shops.answer(&call).header("access-control-allow-origin", origin),
        _ => shops.answer(&call),
    })
    .await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, TWO_CHECKS])).await;
    for (id, origin) in (100..).zip(["https://app.test", "https://other.test"].repeat(3)) {
        let response = seawall.get(&format!("/shops/{id}")).header("origin", origin).await;
        assert_eq!(by_gate(&response).is_some(), id > 101);
        assert_eq!(response.header("access-control-allow-origin"), (origin == "https://app.test").then_some(origin));
    }
}

#[tokio::test]
async fn a_read_that_skips_the_cache_does_not_skip_the_gate() {
    let upstream = Shops::up_to(10).serve().await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, TWO_CHECKS])).await;
    let mut verdicts = Vec::new();
    for id in [101, 102, 103, 7] {
        verdicts.push(by_gate(&seawall.get(&format!("/shops/{id}")).header("if-match", "*").await));
    }
    assert_eq!(verdicts, [None, None, Some(404), None]);
}

#[tokio::test]
async fn only_a_pattern_or_a_complete_list_earns_a_404() {
    let upstream = Shops::up_to(10).serve().await;
    for (keys, expected) in [
        ("", [429, 429]),
        ("pattern = '[0-9]+'", [429, 404]),
        ("complete = true", [404, 429]),
        ("complete = true\npattern = '[0-9]+'", [404, 404]),
    ] {
        let seawall = Seawall::start(&upstream, &config(&[LIST, "verify = '1/h'", keys])).await;
        assert_eq!(gated(&seawall, 100).await, None);
        for (id, status) in ["101", "search"].into_iter().zip(expected) {
            let refused = seawall.get(&format!("/shops/{id}")).await;
            assert_eq!((by_gate(&refused), refused.header("retry-after").is_some()), (Some(status), status == 429));
        }
    }
}

#[tokio::test]
async fn a_client_that_retries_finds_a_new_row_during_a_flood() {
    let shops = Shops::up_to(10);
    let upstream = shops.serve().await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, "verify = '2/s'"])).await;
    shops.0.lock().insert(11);
    let (mut flood, mut statuses) = (1000.., Vec::new());
    while statuses.last() != Some(&200) && statuses.len() < 3 {
        let retry_after = Duration::from_secs(if statuses.is_empty() { 0 } else { 1 });
        let began = Instant::now();
        while gated(&seawall, flood.next().unwrap()).await.is_none() || began.elapsed() < retry_after {}
        statuses.push(seawall.get("/shops/11").await.status);
    }
    assert!(matches!(statuses[..], [200] | [429, 200] | [429, 429, 200]), "{statuses:?}");
    seawall.request("POST", "/shops").await;
    assert!(!seawall.log().contains("doubt"), "{}", seawall.log());
    assert_eq!(upstream.count_of("/ids"), 1);
}

#[tokio::test]
async fn an_id_that_is_known_in_any_reading_passes() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/ids" => Reply::json(r#"["web", "a;b", "/docs/intro", "img/", "x//y"]"#),
        _ => Reply::json("{}"),
    })
    .await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, NO_CHECKS]).replace("{id}", "{*rest}")).await;
    for id in ["web;jsessionid=1", "a;b", "a%3Bb", "docs/intro", "docs;v=1/intro/", "docs%2Fintro", "img/", "x//y"] {
        assert_eq!(gated(&seawall, id).await, None, "{id}");
    }
    for id in ["app;jsessionid=1", "docs/other", "a"] {
        assert_eq!(gated(&seawall, id).await, Some(404), "{id}");
    }
}

#[tokio::test]
async fn several_ids_are_no_way_round_the_gate_and_get_no_404() {
    let upstream = Upstream::answering(|_| Reply::json("[1,2]")).await;
    let seawall = Seawall::start(&upstream, &config(&[LIST, TWO_CHECKS, "id = '{query:id}'"])).await;
    let long = format!("id={}", "9".repeat(2000));
    let mut verdicts = Vec::new();
    for query in ["id=1&id=7", "id=8&id=1", "id=1&id=9", "id=10&id=11", &long, "id=1&id=2", "id=7"] {
        verdicts.push(gated(&seawall, format!("all?{query}")).await);
    }
    assert_eq!(verdicts, [None, None, Some(429), Some(429), Some(429), None, Some(404)]);
}

#[tokio::test]
async fn a_csv_export_is_a_source() {
    let upstream = Shops::up_to(3).serve().await;
    let export = "\u{feff}name;id;floor\r\n\"Bread; cakes\";1;3\r\nBooks;2;3\r\n";
    let launch = Launch::config(&upstream.url(), &config(&["source = 'file:shops.csv'", NO_CHECKS]));
    let seawall = launch.file("shops.csv", export).start().await;
    assert_eq!([gated(&seawall, 1).await, gated(&seawall, 2).await, gated(&seawall, 3).await], [None, None, Some(404)]);
}

#[tokio::test]
async fn an_id_that_an_editor_has_respelled_is_known_in_both_forms() {
    let upstream = Upstream::answering(|_| Reply::json("{}")).await;
    let export = "id;name\ncafe\u{301};a\no’neil–2;b\n1,234;c\n1.234.567;d\n2.5;e\n";
    let launch = Launch::config(&upstream.url(), &config(&["source = 'file:shops.csv'", NO_CHECKS]));
    let seawall = launch.file("shops.csv", export).start().await;
    for id in ["caf%C3%A9", "cafe%CC%81", "o'neil-2", "o%E2%80%99neil%E2%80%932", "1234", "1,234", "1234567"] {
        assert_eq!(seawall.get(&format!("/shops/{id}")).await.status, 200, "{id}");
    }
    assert_eq!(seawall.get("/shops/25").await.status, 404);
}
