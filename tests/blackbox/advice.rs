//! Traffic is grouped by the shape of its paths, and advice is for one shape, with evidence.

use serde_json::{Value, json};

use crate::harness::{Call, Launch, Reply, Seawall, Upstream, run};
use crate::metrics::metric;

const FORM: &str = r#"<form><input type="hidden" name="csrfmiddlewaretoken" value="SECRET"></form>"#;

pub fn site(call: Call) -> Reply {
    let html = |body: &str| Reply::ok(body).header("content-type", "text/html; charset=utf-8");
    match call.path() {
        "/session" => Reply::json("{}").header("set-cookie", "sid=SECRET"),
        "/banner" => Reply::json("{}").header("set-cookie", "bucket=SECRET"),
        "/feed" => Reply::json("[]").cache_control("no-store"),
        "/clock" => Reply::json(call.nth).cache_control("no-store"),
        "/accounts/enter" => html(FORM).header("set-cookie", "csrftoken=SECRET").cache_control("no-cache"),
        "/contact" => html(FORM).header("set-cookie", "_app_session=SECRET").cache_control("private"),
        "/comments/new" => html(FORM),
        "/stated" => Reply::json("{}").max_age(60),
        path if path.starts_with("/absent") => Reply::status(404),
        _ => Reply::json("{}"),
    }
}

pub async fn get_each(seawall: &Seawall, targets: &[&str], times: usize) {
    let mut connection = seawall.connect().await;
    for target in targets.repeat(times) {
        connection.send(seawall.get(target)).await;
    }
}

async fn stats(seawall: &Seawall) -> Value {
    seawall.admin("GET", "/stats").await.json()
}

async fn shape(seawall: &Seawall, pattern: &str) -> Value {
    let shapes = stats(seawall).await["shapes"].take();
    shapes.as_array().unwrap().iter().find(|shape| shape["shape"] == pattern).cloned().unwrap_or_default()
}

async fn advice(seawall: &Seawall, pattern: &str) -> String {
    shape(seawall, pattern).await["advice"][0].as_str().unwrap_or_default().to_owned()
}

#[tokio::test]
async fn each_shape_has_its_ratio_its_reasons_and_its_own_setting() {
    let upstream = Upstream::answering(site).await;
    let seawall = Seawall::with_flags(&upstream, &["--ttl", "5m"]).await;
    get_each(&seawall, &["/shops/1", "/shops/2?key=SECRET", "/shops/3;jsessionid=SECRET", "/shops/1"], 6).await;
    get_each(&seawall, &["/banner?key=SECRET", "/feed", "/health", "/absent/a"], 2).await;

    let shops = shape(&seawall, "/shops/{id}").await;
    assert_eq!(json!([shops["requests"], shops["hit_ratio"], shops["advice"]]), json!([24, 0.875, []]));
    assert_eq!(shape(&seawall, "/feed").await["not_stored"], json!({"no-store": 2}));
    assert!(advice(&seawall, "/feed").await.ends_with(r#"path = "/feed", ttl = "300s", force_ttl = true"#));
    assert!(advice(&seawall, "/banner").await.ends_with(r#"path = "/banner", ttl = "300s", drop_set_cookie = true"#));
    assert_eq!(shape(&seawall, "/health").await["advice"], json!([]));
    assert_eq!(shape(&seawall, "(other paths)").await["requests"], 2);
    seawall.wait_for_log("force_ttl = true").await;
    assert!(!seawall.log().contains("SECRET") && !stats(&seawall).await.to_string().contains("SECRET"));
}

#[tokio::test]
async fn a_login_or_a_form_gets_no_advice_to_cache_it() {
    let upstream = Upstream::answering(site).await;
    for flags in [&["--ttl", "30s"][..], &[], &["--shadow"]] {
        let seawall = Seawall::with_flags(&upstream, flags).await;
        get_each(&seawall, &["/accounts/enter", "/contact", "/session", "/feed"], 1).await;
        assert!(!stats(&seawall).await.to_string().contains("not stored ("), "{flags:?}");

        get_each(&seawall, &["/accounts/enter", "/contact", "/session"], 20).await;
        for pattern in ["/accounts/enter", "/contact", "/session"] {
            assert!(advice(&seawall, pattern).await.contains("leave it uncached"), "{flags:?} {pattern}");
        }
        seawall.wait_for_log("/session").await;
        let told = format!("{}{}", seawall.log(), stats(&seawall).await);
        assert!(!told.contains("= true") && !told.contains("[[route]] with") && !told.contains("--force"), "{told}");
    }
}

#[tokio::test]
async fn advice_ends_when_it_is_followed() {
    let upstream = Upstream::answering(site).await;
    let launch = Launch::flags(&upstream.url()).file("a.toml", "").args(&["--config", "a.toml", "--ttl", "30s"]);
    let seawall = launch.start().await;
    get_each(&seawall, &["/feed"], 2).await;
    let advised = advice(&seawall, "/feed").await;
    let settings = advised.split_once("[[route]] with ").unwrap().1;
    std::fs::write(seawall.directory.path().join("a.toml"), format!("route = [{{ {settings} }}]")).unwrap();
    seawall.wait_for_log("reloaded").await;
    seawall.prime(&["/feed"]).await;
    assert!(!stats(&seawall).await.to_string().contains("not stored ("));
}

#[tokio::test]
async fn distinct_paths_fill_a_table_of_fixed_size_and_all_are_counted() {
    let upstream = Upstream::answering(site).await;
    let seawall = Seawall::start(&upstream, "").await;
    let (mut random, mut connection) = (fastrand::Rng::with_seed(1), seawall.connect().await);
    for _ in 0..300 {
        let path: String = (0..8).flat_map(|_| ['/', random.lowercase()]).collect();
        connection.send(seawall.get(&path)).await;
    }
    let shapes = stats(&seawall).await["shapes"].as_array().unwrap().clone();
    assert_eq!(shapes[0]["shape"], "(other paths)");
    assert_eq!(shapes.iter().map(|shape| shape["requests"].as_u64().unwrap()).sum::<u64>(), 300);
}

#[tokio::test]
async fn plain_shadow_mode_predicts_and_compares_for_the_routes_that_it_suggests() {
    let upstream = Upstream::answering(site).await;
    let seawall = Seawall::with_flags(&upstream, &["--shadow"]).await;
    get_each(&seawall, &["/shops/1", "/shops/2"], 10).await;
    let found = stats(&seawall).await;
    for shadow in [&found["totals"]["shadow"], &found["shapes"][0]["shadow"]] {
        assert_eq!(json!([shadow["hit_ratio"], shadow["compared"], shadow["differed"]]), json!([0.9, 18, 0]));
    }
    assert_eq!(found["suggestions"][0]["hit_ratio"], 0.9);

    seawall.request("PUT", "/shops/1").await;
    seawall.get("/shops/1").await;
    assert_eq!(metric(&seawall, "shadow_requests_total", &["miss"]).await, 3.0);
    assert_eq!(upstream.count(), 22);
}

#[tokio::test]
async fn the_suggested_file_passes_check_and_caches_only_what_is_safe() {
    let upstream = Upstream::answering(site).await;
    let cached = ["/shops/1", "/accounts/7", "/feed", "/banner", "/stated"];
    let uncached = ["/accounts/enter", "/contact", "/comments/new", "/session", "/clock", "/health"];
    for flags in [&["--shadow"][..], &["--shadow", "--ttl", "1m"], &["--shadow", "--ttl", "1m", "--force-ttl"]] {
        let shadow = Seawall::with_flags(&upstream, flags).await;
        assert_eq!(shadow.admin("GET", "/suggestions").await.status, 404);
        get_each(&shadow, &[&cached[..], &uncached].concat(), 4).await;
        assert!(advice(&shadow, "/clock").await.contains("do not cache this"));
        let text = shadow.admin("GET", "/suggestions").await.text().to_owned();
        assert!(!text.contains("SECRET"), "{text}");

        let file = shadow.directory.path().join("suggested.toml");
        std::fs::write(&file, &text).unwrap();
        let (code, printed) = run(&["check", file.to_str().unwrap()]).await;
        assert_eq!(code, 0, "{printed}{text}");
        let arguments = ["--config", file.to_str().unwrap(), "--listen", "127.0.0.1:0"];
        let seawall = Launch::bare().args(&arguments).start().await;
        get_each(&seawall, &[&cached[..], &uncached].concat(), 1).await;
        assert_eq!(seawall.hits_among(&[&cached[..], &uncached].concat()).await, cached, "{text}");
    }
}

#[tokio::test]
async fn shared_by_is_suggested_only_where_callers_get_the_same_answer() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/me" => Reply::json(json!(call.header("authorization"))),
        _ => Reply::json("{}"),
    })
    .await;
    let seawall = Seawall::with_flags(&upstream, &["--shadow"]).await;
    for (user, target) in (0..5).flat_map(|user| [(user, "/me"), (user, "/products/1")]) {
        seawall.get(target).header("authorization", format!("Bearer SECRET{user}")).await;
    }
    let suggestions = stats(&seawall).await["suggestions"].as_array().unwrap().clone();
    let shared: Vec<_> = suggestions.iter().filter(|it| it["toml"].as_str().unwrap().contains("shared_by")).collect();
    assert!(suggestions.len() == 2 && shared.len() == 1 && shared[0]["path"] == "/products/{id}", "{suggestions:?}");
}

#[tokio::test]
async fn a_graphql_path_is_suggested_as_one() {
    let upstream = Upstream::answering(|_| Reply::json(r#"{"data":{"a":1}}"#)).await;
    let shadow = Seawall::with_flags(&upstream, &["--shadow"]).await;
    let query = |seawall: &Seawall| seawall.request("POST", "/api/graphql").json(json!({"query": "{ a }"}));
    for _ in 0..3 {
        query(&shadow).await;
    }
    let seawall = Seawall::start(&upstream, stats(&shadow).await["suggestions"][0]["toml"].as_str().unwrap()).await;
    assert!(query(&seawall).await.was_stored() && query(&seawall).await.is_hit());
}
