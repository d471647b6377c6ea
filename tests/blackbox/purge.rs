//! Purging and announcing rows through the admin listener, and who may.

use crate::harness::*;

const ROUTES: &str =
    "route = [{ path = '/{*rest}', ttl = '5m' }, { path = '/shops/{id}', ttl = '5m', tags = ['shop:{id}'] }]";
const ALL: &str = r#"{"all":true}"#;

async fn start(admin: &str) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, &format!("{ROUTES}\n{admin}")).await;
    (upstream, seawall)
}

fn purge(seawall: &Seawall, body: &str) -> Request {
    seawall.admin("POST", "/purge").json(body)
}

#[tokio::test]
async fn by_path_prefix_tag_or_all_from_the_api_and_the_command_line() {
    let entries = ["/shops/7", "/SHOPS/007?a=1", "/shops/7/items", "/shops/8", "/shops", "/shopping"];
    for (body, flags, ended) in [
        (r#"{"paths":["/shops/7"]}"#, &["--path", "/shops/7"][..], &entries[..2]),
        (r#"{"prefixes":["/shops/7"]}"#, &["--prefix", "/shops/7"], &entries[..3]),
        (r#"{"prefixes":["/shops/"]}"#, &["--prefix", "/shops/"], &entries[..5]),
        (r#"{"tags":["shop:8"],"paths":[],"all":false}"#, &["--tag", "shop:8"], &entries[3..4]),
        (ALL, &["--all"], &entries),
    ] {
        let (_upstream, seawall) = start("").await;
        let spared: Vec<_> = entries.into_iter().filter(|entry| !ended.contains(entry)).collect();
        let response = seawall.assert_ends(purge(&seawall, body), ended, &spared).await;
        assert!((200..300).contains(&response.status), "{response:?}");

        let admin = seawall.admin_address.to_string();
        let arguments = [&["purge", "--admin", &admin], flags].concat();
        let (code, printed) = seawall.assert_ends(run(&arguments), ended, &spared).await;
        assert_eq!(code, 0, "{printed}");
    }
}

#[tokio::test]
async fn only_a_soft_purge_leaves_a_copy_to_cover_for_errors() {
    let upstream = Upstream::answering(|call| if call.nth == 2 { Reply::status(503) } else { obliging(call) }).await;
    let seawall = Seawall::start(&upstream, ROUTES).await;
    seawall.prime(&["/hard", "/soft", "/soft-by-command"]).await;
    purge(&seawall, r#"{"paths":["/hard"]}"#).await;
    purge(&seawall, r#"{"paths":["/soft","/hard"],"soft":true}"#).await;
    run(&["purge", "--admin", &seawall.admin_address.to_string(), "--path", "/soft-by-command", "--soft"]).await;
    for (target, during_error) in [("/hard", 503), ("/soft", 200), ("/soft-by-command", 200)] {
        assert_eq!(seawall.get(target).await.status, during_error, "{target}");
        assert_eq!(seawall.get(target).await.text(), "v3", "{target}");
    }
}

#[tokio::test]
async fn a_purge_reaches_a_fetch_in_flight() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, ROUTES).await;
    let early = seawall.get("/shops/7").begin().await;
    upstream.wait_for_calls(1).await;
    purge(&seawall, r#"{"tags":["shop:7"]}"#).await;
    held.open();
    early.response().await;
    assert_ne!(seawall.get("/shops/7").await.text(), "v1");
}

#[tokio::test]
async fn a_bad_request_names_its_cause_and_purges_nothing() {
    let (_upstream, seawall) = start("").await;
    for (endpoint, body, cause) in [
        ("/purge", r#"{"all":true,"pathz":["/shops/7"]}"#, "pathz"),
        ("/purge", "{}", "nothing"),
        ("/purge", r#"{"paths":[],"soft":true}"#, "nothing"),
        ("/purge", r#"{"paths":["/shops/7","shops/8"]}"#, "shops/8"),
        ("/purge", r#"{"paths":"/shops/7"}"#, "sequence"),
        ("/purge", "all", "expected"),
        ("/created", r#"{"path":"/shops/7"}"#, "path"),
    ] {
        let response = seawall.assert_ends(seawall.admin("POST", endpoint).json(body), &[], &["/shops/7"]).await;
        assert!(response.status == 400 && response.text().to_lowercase().contains(cause), "{body}: {response:?}");
    }
    assert_eq!(seawall.assert_ends(seawall.admin("GET", "/purge").json(ALL), &[], &["/shops/7"]).await.status, 405);
    assert_eq!(run(&["purge", "--admin", &seawall.admin_address.to_string()]).await.0, 2);
}

#[tokio::test]
async fn created_ends_a_null() {
    let (_upstream, seawall) = start("").await;
    let created = seawall.admin("POST", "/created").json(r#"{"paths":["/shops/absent-1"]}"#);
    let response = seawall.assert_ends(created, &["/shops/absent-1"], &["/shops/absent-2", "/shops/7"]).await;
    assert!((200..300).contains(&response.status), "{response:?}");
}

#[tokio::test]
async fn a_token_guards_all_but_the_probes() {
    let (_upstream, seawall) = start("admin.token = 'open-sesame'").await;
    for endpoint in ["/purge", "/created"] {
        let request = seawall.admin("POST", endpoint).json(r#"{"paths":["/shops/absent"]}"#);
        let with = |value| request.clone().header("authorization", value);
        for refused in [request.clone(), with("Bearer open"), with("Bearer open-sesame2"), with("Basic open-sesame")] {
            assert_eq!(seawall.assert_ends(refused, &[], &["/shops/absent"]).await.status, 401);
        }
        seawall.assert_ends(with("Bearer open-sesame"), &["/shops/absent"], &[]).await;
    }
    assert_eq!(seawall.admin("GET", "/healthz").await.status, 200);

    let admin = seawall.admin_address.to_string();
    let without = ["purge", "--admin", &admin, "--all"];
    let (code, printed) = seawall.assert_ends(run(&without), &[], &["/shops/7"]).await;
    assert!(code != 0 && printed.contains("token"), "{code}: {printed}");
    seawall.assert_ends(run(&[&without[..], &["--token", "open-sesame"]].concat()), &["/shops/7"], &[]).await;
    assert!(!seawall.log().contains("sesame"));
}

#[tokio::test]
async fn without_a_token_a_foreign_host_or_origin_is_refused() {
    let (_upstream, seawall) = start("").await;
    let to_host = |host: &str| Request::new(seawall.admin_address, "POST", "/purge").header("host", host).json(ALL);
    let from = |origin: &str| purge(&seawall, ALL).header("origin", origin);
    for refused in [to_host("other.test"), to_host("localhost.other.test"), from("https://other.test"), from("null")] {
        assert_eq!(seawall.assert_ends(refused, &[], &["/shops/7"]).await.status, 403);
    }
    let own = seawall.admin_address;
    for allowed in [to_host(&format!("localhost:{}", own.port())), from(&format!("http://{own}"))] {
        seawall.assert_ends(allowed, &["/shops/7"], &[]).await;
    }
}

#[tokio::test]
async fn the_proxy_listener_has_no_admin_endpoints() {
    let (upstream, seawall) = start("").await;
    seawall.assert_ends(seawall.request("POST", "/purge").json(ALL), &[], &["/shops/7"]).await;
    assert_eq!(upstream.count_of("/purge"), 1);
}

fn purge_method(seawall: &Seawall, target: &str) -> Request {
    Request::new(seawall.admin_address, "PURGE", target).header("host", "shop.test")
}

#[tokio::test]
async fn an_app_purges_with_the_purge_method() {
    let (_upstream, seawall) = start("").await;
    seawall.assert_ends(purge_method(&seawall, "/shops/7?page=2"), &["/shops/7"], &["/shops/8", "/shops"]).await;
    seawall.assert_ends(purge_method(&seawall, "/stats"), &["/stats"], &["/shops/7"]).await;
    seawall.assert_ends(purge_method(&seawall, "/shops/*"), &["/shops/7", "/shops/8"], &["/other"]).await;
    for header in ["xkey", "surrogate-key", "cache-tags"] {
        let request = purge_method(&seawall, "/").header(header, "shop:7 shop:8");
        let response = seawall.assert_ends(request, &["/shops/7", "/shops/8"], &["/shops/9"]).await;
        assert_eq!(response.status, 200, "{header}");
    }
    let from_a_page = purge_method(&seawall, "/shops/7").header("origin", "http://shop.test");
    assert_eq!(seawall.assert_ends(from_a_page, &[], &["/shops/7"]).await.status, 403);
}

#[tokio::test]
async fn the_purge_method_needs_the_token_too() {
    let (_upstream, seawall) = start("admin.token = 'open-sesame'").await;
    let request = purge_method(&seawall, "/shops/7");
    assert_eq!(seawall.assert_ends(request.clone(), &[], &["/shops/7"]).await.status, 401);
    seawall.assert_ends(request.header("authorization", "Bearer open-sesame"), &["/shops/7"], &[]).await;
}

#[tokio::test]
async fn a_full_url_works_and_a_pattern_is_refused() {
    let (_upstream, seawall) = start("").await;
    let url = purge(&seawall, r#"{"paths":["https://shop.test/shops/7?a=*"]}"#);
    seawall.assert_ends(url, &["/shops/7"], &["/shops/8"]).await;
    for body in [r#"{"paths":["/shops/{id}"]}"#, r#"{"prefixes":["/shops/{id}/items"]}"#] {
        let response = seawall.assert_ends(purge(&seawall, body), &[], &["/shops/7"]).await;
        assert!(response.status == 400 && response.text().contains("prefix `/shops/`"), "{response:?}");
    }
}

#[tokio::test]
async fn a_purge_says_whether_it_reached_the_fleet() {
    let mut redis = RedisServer::start("").await;
    let (_upstream, seawall) = start(&format!("redis = {{ url = '{}', namespace = 'test' }}", redis.url())).await;
    assert_eq!(purge(&seawall, ALL).await.json()["fleet"], true);
    redis.kill();
    assert_eq!(purge(&seawall, ALL).await.json()["fleet"], false);
    let (code, printed) = run(&["purge", "--admin", &seawall.admin_address.to_string(), "--all"]).await;
    assert!(code == 0 && printed.contains("only this instance"), "{printed}");
}
