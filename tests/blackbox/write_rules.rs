//! `[[write]]` rules, tags and templates.

use std::time::{Duration, Instant};

use crate::harness::*;

const ROUTES: &str = r#"
[[route]]
path = "/{*rest}"
ttl = "5m"

[[route]]
path = "/shops/{id}"
ttl = "5m"
tags = ["shop:{id}"]

[[route]]
path = "/top/{list}"
ttl = "5m"
tags = ["shop:{response:$.data[*].id}"]
"#;

/// `/top/7,8` lists those shops, and `/tagged/NAME?VALUE` sends that header.
fn shops(call: Call) -> Reply {
    if let Some(ids) = call.target.strip_prefix("/top/") {
        let rows: Vec<_> = ids.split(',').map(|id| format!(r#"{{"id":{id}}}"#)).collect();
        return Reply::json(format!(r#"{{"data":[{}]}}"#, rows.join(",")));
    }
    match call.target.strip_prefix("/tagged/").and_then(|rest| rest.split_once('?')) {
        Some((name, value)) => Reply::ok("tagged").header(name, value.replace('+', " ").replace('\'', "\"")),
        None => obliging(call),
    }
}

/// With one rule, for `/shop`, that invalidates only what it names.
async fn start(rule: &str) -> (Upstream, Seawall) {
    start_with(&format!("{ROUTES}[[write]]\npath = '/shop'\ndefaults = false\nsettle = '0s'\n{rule}")).await
}

async fn start_with(config: &str) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(shops).await;
    let seawall = Seawall::start(&upstream, config).await;
    (upstream, seawall)
}

#[tokio::test]
async fn an_id_in_the_body_ends_its_row_and_the_lists_that_hold_it() {
    let (upstream, seawall) = start("invalidates = ['shop:{request:$.id}']").await;
    for body in [r#"{"id":7}"#, r#"{"id":"007"}"#] {
        let spared = ["/shops/8", "/top/8,9", "/shop", "/"];
        let write = async {
            seawall.request("PUT", "/shop").json(body).await;
            assert_eq!(upstream.last_call().text(), body);
        };
        seawall.assert_ends(write, &["/shops/7", "/shops/%37", "/top/6,7"], &spared).await;
    }
}

#[tokio::test]
async fn sixty_four_bit_ids_stay_exact() {
    let (_upstream, seawall) = start("invalidates = ['shop:{request:$.id}']").await;
    let write = seawall.request("PUT", "/shop").json(r#"{"id":9007199254740993}"#);
    let [ended, spared] = [3, 2].map(|last| ["shops", "top"].map(|route| format!("/{route}/900719925474099{last}")));
    seawall.assert_ends(write, &[&ended[0], &ended[1]], &[&spared[0], &spared[1]]).await;
}

#[tokio::test]
async fn a_template_reads_every_part_of_the_exchange() {
    // The token's payload is {"shop":7}.
    let token = "Bearer e30.eyJzaG9wIjo3fQ.c2ln";
    for (source, name, value) in [
        ("query:id", "accept", "*/*"),
        ("header:x-shop", "x-shop", "7"),
        ("cookie:shop", "cookie", "a=8; shop=7"),
        ("jwt:shop", "authorization", token),
        ("response:$.data.id", "reply-body", r#"{"data":{"id":7}}"#),
        ("response:$[*]", "reply-body", "[5,6,7]"),
    ] {
        let (_upstream, seawall) = start(&format!("invalidates = ['shop:{{{source}}}']")).await;
        let write = seawall.request("POST", "/shop?id=7").header(name, value);
        seawall.assert_ends(write, &["/shops/7"], &["/shops/8"]).await;
    }
}

#[tokio::test]
async fn a_rule_names_paths_and_prefixes_on_top_of_the_defaults() {
    let rule = "[[write]]\npath = '/items/{id}'\nmethods = ['PUT']\ninvalidates = ['/search/*', '/stock/{id}']";
    let (_upstream, seawall) = start_with(&format!("{ROUTES}{rule}")).await;
    seawall.assert_ends(seawall.request("DELETE", "/items/6"), &["/items/6"], &["/search/a", "/stock/6"]).await;
    let ended = ["/items/7", "/items", "/search/a", "/search/a/b?q=1", "/stock/7"];
    seawall.assert_ends(seawall.request("PUT", "/ITEMS/007/"), &ended, &["/searches", "/stock/8", "/items/8"]).await;
}

#[tokio::test]
async fn a_value_in_a_path_is_one_however_a_client_must_spell_it() {
    let (_upstream, seawall) = start("invalidates = ['/tags/{request:$.name}', '/feeds/{request:$.name}/*']").await;
    for (name, spelled) in [("C#", "C%23"), ("why?", "why%3F"), ("a+b&c", "a%2Bb%26c"), ("50% off", "50%25%20off")] {
        let write = seawall.request("PUT", "/shop").json(serde_json::json!({ "name": name }));
        seawall.assert_ends(write, &[&format!("/tags/{spelled}"), &format!("/feeds/{spelled}/1")], &["/tags/d"]).await;
    }
}

#[tokio::test]
async fn a_bare_value_that_begins_with_a_slash_ends_both_its_path_and_its_tag() {
    let (_upstream, seawall) = start("invalidates = ['{query:name}']").await;
    let write = seawall.request("POST", "/shop?name=/docs/a");
    seawall.assert_ends(write, &["/docs/a", "/tagged/xkey?/docs/a"], &["/docs/b"]).await;
}

#[tokio::test]
async fn tags_come_from_response_headers() {
    let (_upstream, seawall) = start("invalidates = ['{query:tag}']").await;
    let tagged =
        ["/tagged/cache-groups?'a',+'b'", "/tagged/surrogate-key?a+b", "/tagged/cache-tag?a,b", "/tagged/xkey?a+b"];
    let spared = ["/tagged/cache-groups?'c'", "/tagged/surrogate-key?ab"];
    seawall.assert_ends(seawall.request("POST", "/shop?tag=a"), &tagged, &spared).await;
    seawall.assert_ends(seawall.request("POST", "/shop?tag=b"), &tagged, &spared).await;
    let write = seawall.request("POST", "/other").header("reply-with", r#"cache-group-invalidation: "z", "b""#);
    seawall.assert_ends(write, &tagged, &spared).await;
}

#[tokio::test]
async fn a_response_past_the_limits_on_tags_is_not_stored() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/top/many" => Reply::json(format!(
            r#"{{"data":[{}{{}}]}}"#,
            (0..20_000).map(|id| format!(r#"{{"id":{id}}},"#)).collect::<String>()
        )),
        _ => Reply::ok("").header("surrogate-key", "x".repeat(5_000)),
    })
    .await;
    let seawall = Seawall::start(&upstream, ROUTES).await;
    for target in ["/top/many", "/long", "/top/many", "/long"] {
        let response = seawall.get(target).await;
        assert_eq!((response.status, response.detail()), (200, Some("too-many-tags")), "{target}");
    }
}

#[tokio::test]
async fn a_template_that_finds_nothing_invalidates_broadly_and_is_reported() {
    let (upstream, seawall) = start("invalidates = ['shop:{request:$.id}']").await;
    let too_large = format!(r#"{{"padding":"{}","id":7}}"#, "x".repeat(9 << 20));
    for body in ["id=7", "{}", "", &too_large] {
        let write = async {
            assert_eq!(seawall.request("PUT", "/shop").json(body).await.status, 200);
            assert!(upstream.last_call().text() == body, "the body was not forwarded whole");
        };
        seawall.assert_ends(write, &["/shops/7", "/top/6,7"], &[]).await;
    }
    seawall.wait_for_log("shop:{request:$.id}").await;
}

#[tokio::test]
async fn an_unknown_outcome_has_no_response_to_read_and_still_ends_the_row() {
    let (_upstream, seawall) = start("invalidates = ['shop:{response:$.id}']").await;
    seawall.assert_ends(seawall.request("PUT", "/shop").header("reply-status", 500), &["/shops/7"], &[]).await;
}

#[tokio::test]
async fn a_refusal_inside_a_200_invalidates_nothing() {
    let (_upstream, seawall) = start("invalidates = ['shop:7']\nrejected_when = '@.code == 400'").await;
    let write = |body| seawall.request("PUT", "/shop").header("reply-body", body);
    let refused = seawall.assert_ends(write(r#"{"code":400}"#), &[], &["/shops/7"]).await;
    assert_eq!((refused.status, refused.text()), (200, r#"{"code":400}"#));
    for body in [r#"{"code":200}"#, "not json"] {
        assert_eq!(seawall.assert_ends(write(body), &["/shops/7"], &[]).await.text(), body);
    }
}

#[tokio::test]
async fn a_create_ends_the_null_of_its_row() {
    let (_upstream, seawall) = start("creates = '/shops/{response:$.data}'").await;
    let create = seawall.request("POST", "/shop").header("reply-body", r#"{"data":"absent-1"}"#);
    seawall.assert_ends(create, &["/shops/absent-1"], &["/shops/absent-2", "/shops/7"]).await;
}

#[tokio::test]
async fn what_is_fetched_while_a_write_settles_lives_only_until_then() {
    for (rule, settle) in [("", 1000), ("[[write]]\npath = '/shops/{id}'\nsettle = '1500ms'", 1500)] {
        let (_upstream, seawall) = start_with(&format!("{ROUTES}{rule}")).await;
        let sent = Instant::now();
        seawall.request("PUT", "/shops/7").await;
        let lagging = seawall.get("/shops/7").await;
        assert!(sent.elapsed() < Duration::from_millis(settle), "the machine stalled for the whole of settle");
        let settled = repeat_until(seawall.get("/shops/7"), |response| response.body != lagging.body).await;
        // It was not served stale behind a refresh.
        assert!(!settled.is_hit(), "{settled:?}");
        let lasting = |response: &Response| response.cache("ttl").is_some_and(|ttl| ttl.len() == 3);
        repeat_until(seawall.get("/shops/7"), lasting).await;
        assert!(sent.elapsed() >= Duration::from_millis(settle));
    }
}

#[tokio::test]
async fn a_get_that_a_rule_lists_is_never_cached_coalesced_or_retried() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|call| match call.header("reply-status") {
        Some(_) => Reply::hang_up(),
        None => obliging(call).max_age(60),
    }))
    .await;
    let rule = "[[write]]\npath = '/logout'\nmethods = ['GET']\ninvalidates = ['/me']";
    let seawall = Seawall::start(&upstream, &format!("workers = 1\n{ROUTES}{rule}")).await;
    let together = begin_all(vec![seawall.get("/logout"); 3]).await;
    upstream.wait_for_calls(3).await;
    held.open();
    responses(together).await;
    assert_eq!(seawall.assert_ends(seawall.get("/logout"), &["/me"], &["/shops/7"]).await.text(), "v4");
    assert_eq!(seawall.get("/logout").header("reply-status", "hang-up").await.status, 502);
    assert_eq!(upstream.count_of("/logout"), 5);
}

#[tokio::test]
async fn an_id_may_hold_an_encoded_slash() {
    let rules = "[[write]]\npath = '/shop'\ndefaults = false\ninvalidates = ['shop:{request:$.id}']\n\
                 [[write]]\npath = '/rename/{id}'\ndefaults = false\ninvalidates = ['shop:{id}']";
    let (_upstream, seawall) = start_with(&format!("{ROUTES}{rules}")).await;
    for write in [seawall.request("PUT", "/shop").json(r#"{"id":"a/b"}"#), seawall.request("POST", "/rename/a%2Fb")] {
        seawall.assert_ends(write, &["/shops/a%2Fb"], &["/shops/c%2Fb"]).await;
    }
}
