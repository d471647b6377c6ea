//! Another spelling of a route's path escapes none of that route's rules.

use crate::harness::*;

#[tokio::test]
async fn a_route_that_never_caches_does_so_in_any_spelling() {
    let upstream = Upstream::answering(obliging).await;
    let config = format!(
        "{CATCH_ALL}[[route]]\npath = '/api/{{*rest}}'\nttl = '1m'\n[[route]]\npath = '/api/balance'\nttl = '0s'"
    );
    let seawall = Seawall::start(&upstream, &config).await;
    for target in
        ["/api/Balance", "/API/balance", "/api/balance.json", "/api/%62alance", "/api/balance;a", "/a/../api/balance"]
    {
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
    seawall.assert_ends(seawall.request("POST", "/items/search"), &[], &["/items/7"]).await;
}

#[tokio::test]
async fn a_lock_compares_letters_and_digits_and_a_typed_one_refuses_other_forms() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let rule = |path| format!("[[write]]\npath = '{path}'\nlock = 'item:{{id}}'\nlock_wait = '0s'\n");
    let seawall = Seawall::start(&upstream, &(rule("/items/{id}/buy") + &rule("/typed/{id:int}/buy"))).await;
    let _holder = seawall.request("POST", "/items/17/buy").begin().await;
    upstream.wait_for_calls(1).await;
    for target in ["/items/+17/buy", "/items/1_7/buy", "/items/%2017/buy", "/ITEMS/017;a/buy", "/typed/17/buy"] {
        assert_eq!(seawall.request("POST", target).await.status, 503, "{target}");
    }
    for target in ["/typed/+17/buy", "/typed/17.0/buy", "/typed/0x11/buy"] {
        assert_eq!(seawall.request("POST", target).await.status, 400, "{target}");
    }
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
        seawall.assert_ends(seawall.request("POST", "/jobs/7:cancel"), &["/jobs/7", "/jobs"], &["/jobs/8"]).await;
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
