//! Another spelling of a route's path escapes none of that route's rules.

use crate::harness::*;

#[tokio::test]
async fn a_route_that_never_caches_does_so_in_any_spelling() {
    let upstream = Upstream::answering(obliging).await;
    let config = format!(
        "{CATCH_ALL}[[route]]\npath = '/api/{{*rest}}'\nttl = '1m'\n[[route]]\npath = '/api/balance'\nttl = '0s'"
    );
    let seawall = Seawall::start(&upstream, &config).await;
    for target in [
        "/api/Balance",
        "/API/balance",
        "/api/balance.json",
        "/api/balance.xml",
        "/api/%62alance",
        "/api/balance;a",
        "/api/balance()",
        "/api()/balance%28%29.xml",
        "/a/../api/balance",
    ] {
        seawall.get(target).await;
        assert_eq!(seawall.get(target).await.text(), "v2", "{target}");
    }
}

#[tokio::test]
async fn a_typed_parameter_in_another_form_is_limited_and_not_cached() {
    let upstream = Upstream::answering(obliging).await;
    let config = "route = [{ path = '/items/{id:int}', ttl = '1m', limit = { rate = '3/h', key = '{id}' } }]";
    let seawall = Seawall::start(&upstream, config).await;
    seawall.prime(&["/items/7"]).await;
    for text in ["v1", "v2"] {
        let response = seawall.get("/items/+7").await;
        assert_eq!((response.text(), response.detail()), (text, Some("request")));
    }
    assert_eq!(seawall.get("/ITEMS/007").await.status, 429);
}

#[tokio::test]
async fn a_read_in_another_form_waits_for_a_slot() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let config = "upstream.max_fills = 1\nroute = [{ path = '/items/{id:int}', ttl = '1m' }]";
    let seawall = Seawall::start(&upstream, config).await;
    let reads = begin_all(["/items/+7", "/items/0x7"].map(|target| seawall.get(target))).await;
    eventually("a queued read", async || seawall.admin("GET", "/stats").await.json()["fills"]["queued"] == 1).await;
    held.open();
    assert!(responses(reads).await.iter().all(|response| response.status == 200));
}

#[tokio::test]
async fn a_write_to_a_typed_id_in_another_form_ends_any_row_that_it_could_mean() {
    let upstream = Upstream::answering(obliging).await;
    let seawall =
        Seawall::start(&upstream, &format!("{CATCH_ALL}[[route]]\npath = '/items/{{id:int}}'\nttl = '1m'")).await;
    seawall.assert_ends(seawall.request("PUT", "/items/0x7"), &["/items/7"], &["/shops/7"]).await;
    seawall.assert_ends(seawall.request("PUT", "/items/007"), &["/items/7"], &["/items/8"]).await;
    for target in ["/items/search", "/items/import-v2", "/items/8:cancel"] {
        seawall.assert_ends(seawall.request("POST", target), &[], &["/items/7"]).await;
    }
}

#[tokio::test]
async fn a_lock_compares_letters_and_digits_and_a_typed_one_refuses_other_forms() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let rule = |path| format!("[[write]]\npath = '{path}'\nlock = 'item:{{id}}'\nlock_wait = '0s'\n");
    let seawall =
        Seawall::start(&upstream, &["/items/{id}/buy", "/typed/{id:int}/buy", "/plain/{id}"].map(rule).concat()).await;
    let _holder = seawall.request("POST", "/items/17/buy").begin().await;
    upstream.wait_for_calls(1).await;
    for target in ["/items/+17/buy", "/items/1_7/buy", "/items/%2017/buy", "/ITEMS/017;a/buy", "/typed/17/buy"] {
        assert_eq!(seawall.request("POST", target).await.status, 503, "{target}");
    }
    for target in ["/items/17.0/buy", "/items/17/buy.xml", "/plain/17.xml"] {
        assert_eq!(seawall.request("POST", target).await.status, 503, "{target}");
    }
    for id in ["17:buy", "0x11", "0o21", "0b10001", "17e0", "%D9%A1%D9%A7", "%EF%BC%917", "0x11:buy.xml", "17()"] {
        assert_eq!(seawall.request("POST", &format!("/plain/{id}")).await.status, 503, "{id}");
    }
    assert_eq!(seawall.request("POST", "/items/17/buy()").await.status, 503);
    for target in ["/typed/+17/buy", "/typed/17.0/buy", "/typed/0x11/buy"] {
        assert_eq!(seawall.request("POST", target).await.status, 400, "{target}");
    }
}

#[tokio::test]
async fn ids_that_only_begin_alike_do_not_wait_for_each_other() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, "write = [{ path = '/{id}', lock = '{id}', lock_wait = '0s' }]").await;
    let targets = ["/65", "/65a1", "/65a2", "/65-1", "/65:2", "/sku-1", "/sku-2"];
    let _writes = begin_all(targets.map(|target| seawall.request("POST", target))).await;
    upstream.wait_for_calls(targets.len()).await;
    let _named = begin_all(["/user:ann", "/user:bob"].map(|target| seawall.request("PUT", target))).await;
    upstream.wait_for_calls(targets.len() + 2).await;
}

#[tokio::test]
async fn check_recommends_a_type_for_a_locked_parameter() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("seawall.toml");
    for (parameter, is_recommended) in [("{id}", true), ("{id:uuid}", false)] {
        let text = format!("upstream.url = 'http://app'\nwrite = [{{ path = '/a/{parameter}', lock = '{{id}}' }}]");
        std::fs::write(&file, text).unwrap();
        let (code, printed) = run(&["check", file.to_str().unwrap()]).await;
        assert_eq!((code, printed.contains("{id:int}")), (0, is_recommended), "{printed}");
    }
}

#[tokio::test]
async fn keys_in_brackets_and_actions_after_a_colon_reach_their_rows() {
    let upstream = Upstream::answering(obliging).await;
    for routes in ["", "[[route]]\npath = '/jobs/{id}'\nttl = '1m'\n[[route]]\npath = '/odata/{set}'\nttl = '1m'"] {
        let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}{routes}")).await;
        let boats = ["/odata/Boats", "/odata/Boats?$top=5", "/odata/Boats(Id=2)", "/odata/Boats(2)/Name"];
        seawall.assert_ends(seawall.request("PATCH", "/odata/Boats(2)"), &boats, &["/odata/Boats(3)"]).await;
        seawall
            .assert_ends(seawall.request("POST", "/jobs/7:cancel"), &["/jobs/7", "/jobs/7/log", "/jobs"], &["/jobs/8"])
            .await;
    }
}

#[tokio::test]
async fn a_tag_folds_each_value_before_it_joins_them() {
    let upstream = Upstream::answering(obliging).await;
    let config = "
        route = [{ path = '/months/{y}/{m}', ttl = '1m', tags = ['month:{y}{m}'] }, { path = '/files/{*p}', ttl = '1m', tags = ['file:{p}'] }]
        write = [{ path = '/edit', invalidates = ['month:{request:$.y}{request:$.m}', 'file:{request:$.p}'], settle = '0s' }]";
    let seawall = Seawall::start(&upstream, config).await;
    let (ended, spared) = (["/months/2024/01", "/months/2024/1", "/files/a/b"], ["/months/2024/02", "/files/a"]);
    for body in [r#"{"y":2024,"m":"01","p":"/a//b/"}"#, r#"{"y":2024,"m":1,"p":"a/b"}"#] {
        seawall.assert_ends(seawall.request("POST", "/edit").json(body), &ended, &spared).await;
    }
    let purge = seawall.admin("POST", "/purge").json(r#"{"tags":["month:202401"]}"#);
    seawall.assert_ends(purge, &["/months/2024/01"], &spared).await;
}

#[tokio::test]
async fn a_catch_all_leaves_health_checks_alone_at_any_depth() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    for target in ["/q/health/live", "/api/v1/Health/db", "/api/health.json"] {
        assert!(!seawall.get(target).await.was_stored(), "{target}");
    }
    seawall.prime(&["/api/healthy/recipes"]).await;
}

#[tokio::test]
async fn a_write_reaches_its_row_in_any_format_and_any_spelling_of_its_number() {
    let upstream = Upstream::answering(obliging).await;
    let row = ["/items/7", "/items/7.csv", "/items/+7", "/items/7.0", "/items/7/notes.xml", "/items.xml"];
    for target in ["/items/7", "/items/7.xml", "/items/+7", "/items/7.0"] {
        let seawall = Seawall::start(&upstream, CATCH_ALL).await;
        seawall.assert_ends(seawall.request("PUT", target), &row, &["/items/8.csv", "/items/70"]).await;
    }
}

#[tokio::test]
async fn a_method_override_brings_the_rules_of_both_methods() {
    let upstream = Upstream::answering(obliging).await;
    let rules = "
        [[write]]\npath = '/{*all}'
        [[write]]\npath = '/buy'\nmethods = ['POST']\nlock = 'buy'\ninvalidates = ['/stock']
        [[write]]\npath = '/login'\nmethods = ['POST']\nlimit = { rate = '1/h' }
        [[write]]\npath = '/orders/{id}'\nmethods = ['PUT']\nlock = 'order:{id}'\ninvalidates = ['/totals']";
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}{rules}")).await;
    let post = |target| seawall.request("POST", target);
    let form = |body| post("/orders/7").header("content-type", "application/x-www-form-urlencoded").body(body);
    let was_locked = || upstream.last_call().header("seawall-fencing-token").is_some();
    for (write, ended) in [
        (post("/buy?_method=x"), "/stock"),
        (post("/buy").header("x-http-method-override", "PUT"), "/stock"),
        (post("/orders/7?%5Fmethod=put"), "/totals"),
        (post("/orders/7?_method=PUT").header("x-http-method", "DELETE"), "/totals"),
        (form("a=1&_method=PUT"), "/totals"),
        (post("/orders/7").json(r#"{"_method":"PUT"}"#), "/totals"),
    ] {
        let is_locked = async {
            write.clone().await;
            was_locked()
        };
        assert!(seawall.assert_ends(is_locked, &[ended], &["/other"]).await, "{write:?}");
    }
    form("payment_method=PUT").await;
    assert!(!was_locked());
    let logins = [post("/login").await, post("/login?_method=x").await, post("/login.xml").await];
    assert_eq!(logins.map(|login| login.status), [200, 429, 429]);
}
