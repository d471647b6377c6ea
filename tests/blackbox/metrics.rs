//! Each request is counted once, under its route, and the shipped alerts and dashboard name real metrics.

use futures_util::future::join_all;
use regex::Regex;

use crate::harness::{Barrier, CATCH_ALL, Launch, RedisServer, Reply, Seawall, Upstream, eventually, obliging};

const SHOPS: &str = "[[route]]\npath = '/shops/{id}'\nttl = '5m'\nshared = true\n";

/// The sum of a metric's samples whose labels hold each of `labels`.
pub async fn metric(seawall: &Seawall, name: &str, labels: &[&str]) -> f64 {
    let scrape = seawall.admin("GET", "/metrics").await;
    let samples = scrape.text().lines().filter_map(|line| line.strip_prefix("seawall_")?.strip_prefix(name));
    let samples = samples.filter(|rest| rest.starts_with(['{', ' ']) && labels.iter().all(|it| rest.contains(it)));
    samples.map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

async fn outcomes(seawall: &Seawall, route: &str) -> serde_json::Value {
    let stats = seawall.admin("GET", "/stats").await.json();
    stats["routes"].as_array().unwrap().iter().find(|it| it["route"] == route).unwrap()["outcomes"].clone()
}

#[tokio::test]
async fn every_kind_of_answer_is_counted_once_under_its_route() {
    let upstream = Upstream::answering(obliging).await;
    let more = "[route.gate]\npattern = '[0-9]+'\nverify = '0/s'\n[route.limit]\nrate = '2/h'
        [[route]]\npath = '/search'\nmethods = ['POST']\nttl = '5m'
        [[write]]\npath = '/orders'\nlock = 'user:{header:x-user}'";
    let seawall = Seawall::start(&upstream, &format!("{SHOPS}{more}")).await;
    for target in ["/shops/1", "/shops/1", "/shops/1", "/shops/x", "/shops/2", "/shops/3", "/other?token=a"] {
        seawall.get(target).await;
    }
    for (method, target) in [("PUT", "/shops/9"), ("OPTIONS", "/shops/9"), ("POST", "/orders")] {
        seawall.request(method, target).await;
    }
    seawall.request("POST", "/orders").header("x-user", "a").await;
    seawall.request("POST", "/search").body("a").await;
    seawall.request("POST", "/search").body("a").await;
    assert_eq!(seawall.request("POST", "/other").header("transfer-encoding", "gzip, chunked").await.status, 400);

    let shops = serde_json::json!({"hit": 2, "miss": 2, "gate": 1, "limit": 1, "write": 1, "pass": 1});
    assert_eq!(outcomes(&seawall, "/shops/{id}").await, shops);
    assert_eq!(outcomes(&seawall, "/orders").await, serde_json::json!({"lock": 1, "write": 1}));
    assert_eq!(outcomes(&seawall, "/search").await, serde_json::json!({"hit": 1, "miss": 1}));
    assert_eq!(outcomes(&seawall, "(no route)").await, serde_json::json!({"uncached": 1, "refused": 1}));
    for name in ["requests_total", "responses_total", "request_duration_seconds_count"] {
        assert_eq!(metric(&seawall, name, &[]).await, 14.0, "{name}");
    }
    for name in ["upstream_calls_total", "upstream_duration_seconds_count"] {
        assert_eq!(metric(&seawall, name, &[]).await, upstream.count() as f64, "{name}");
    }
    assert_eq!(metric(&seawall, "upstream_calls_saved_total", &[r#"route="/shops/{id}""#]).await, 3.0);
    assert_eq!(metric(&seawall, "not_stored_total", &[r#"reason="no-lifetime""#]).await, 1.0);
    assert_eq!(metric(&seawall, "responses_total", &[r#"code="4xx""#]).await, 4.0);
    assert_eq!(metric(&seawall, "gate_loaded", &[]).await, 1.0);
    assert_eq!(metric(&seawall, "cache_entries", &[]).await, 3.0);
}

#[tokio::test]
async fn waiters_and_clients_that_leave_are_counted() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let seawall = Seawall::start(&upstream, SHOPS).await;
    let answers = seawall.together(&upstream, &held, vec![seawall.get("/shops/1"); 5]).await;
    let collapsed = answers.iter().filter(|answer| answer.was_collapsed()).count();
    assert_eq!(metric(&seawall, "requests_total", &[r#"outcome="collapsed""#]).await, collapsed as f64);
    assert_eq!(metric(&seawall, "upstream_calls_saved_total", &[]).await, 4.0);

    held.shut();
    let leaver = seawall.get("/shops/2").begin().await;
    upstream.wait_for_calls(2).await;
    assert_eq!(metric(&seawall, "fills", &["in_flight"]).await, 1.0);
    drop(leaver);
    eventually("the count", async || metric(&seawall, "requests_total", &["abandoned"]).await == 1.0).await;
}

#[tokio::test]
async fn a_failing_upstream_shows_in_calls_and_the_breaker() {
    let upstream = Upstream::answering(|_| Reply::hang_up()).await;
    let seawall = Seawall::start(&upstream, SHOPS).await;
    for id in 0..120 {
        seawall.get(&format!("/shops/{id}")).await;
    }
    let (failed, refused) = (&[r#"code="error""#], &[r#"outcome="breaker""#]);
    let refused = metric(&seawall, "requests_total", refused).await;
    assert!(refused > 0.0);
    assert_eq!(metric(&seawall, "upstream_calls_total", failed).await + refused, 120.0);
    assert_eq!(metric(&seawall, "breaker_open", &[r#"route="/shops/{id}""#]).await, 1.0);
}

#[tokio::test]
async fn workers_lose_no_count_and_paths_make_no_series() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, &format!("workers = 4\n{CATCH_ALL}")).await;
    let client = async |client| {
        let mut connection = seawall.connect().await;
        for number in 0..200 {
            connection.send(seawall.get(&format!("/unique-{client}-{}", number % 20))).await;
        }
    };
    join_all((0..8).map(client)).await;
    assert_eq!(metric(&seawall, "requests_total", &[r#"outcome="hit""#]).await, 1440.0);
    assert_eq!(metric(&seawall, "request_duration_seconds_bucket", &[r#"le="+Inf""#]).await, 1600.0);
    assert!(!seawall.admin("GET", "/metrics").await.text().contains("unique"));
}

#[tokio::test]
async fn redis_shows_in_hits_and_in_an_outage() {
    let (upstream, mut server) = (Upstream::answering(obliging).await, RedisServer::start("").await);
    let config = format!("redis = {{ url = '{}', namespace = 'a' }}\n{SHOPS}", server.url());
    let (first, second) = (Seawall::start(&upstream, &config).await, Seawall::start(&upstream, &config).await);
    eventually("a hit from Redis", async || {
        let target = format!("/shops/{}", upstream.count());
        first.get(&target).await;
        second.get(&target).await.detail() == Some("redis")
    })
    .await;
    assert_eq!(metric(&second, "requests_total", &[r#"outcome="redis""#]).await, 1.0);
    assert_eq!(metric(&first, "redis_up", &[]).await, 1.0);

    server.kill();
    first.request("PUT", "/shops/1").await;
    assert_eq!(first.admin("GET", "/stats").await.json()["redis"], serde_json::json!({"up": false, "unsent": 1}));
    assert_eq!((metric(&first, "redis_up", &[]).await, metric(&first, "redis_unsent_records", &[]).await), (0.0, 1.0));
}

#[tokio::test]
async fn a_refused_file_shows_until_a_good_one_comes() {
    let seawall = Launch::flags("http://127.0.0.1:1").file("a.toml", SHOPS).args(&["--config", "a.toml"]).start().await;
    for (text, failed) in [("nonsense", 1.0), (CATCH_ALL, 0.0)] {
        std::fs::write(seawall.directory.path().join("a.toml"), text).unwrap();
        eventually("the gauge", async || metric(&seawall, "reload_failed", &[]).await == failed).await;
    }
}

#[tokio::test]
async fn metrics_need_no_token_and_the_rest_do() {
    let seawall = Launch::config("http://127.0.0.1:1", "admin.token = 'secret'").start().await;
    let scrape = seawall.admin("GET", "/metrics").await;
    assert_eq!((scrape.status, scrape.header("content-type")), (200, Some("text/plain; version=0.0.4; charset=utf-8")));
    for path in ["/", "/stats", "/explain?url=/"] {
        assert_eq!(seawall.admin("GET", path).await.status, 401, "{path}");
        assert_eq!(seawall.admin("GET", path).header("authorization", "Bearer secret").await.status, 200, "{path}");
        assert_eq!(seawall.admin("PUT", path).header("authorization", "Bearer secret").await.status, 405, "{path}");
    }
}

#[tokio::test]
async fn the_alerts_and_the_grafana_dashboard_name_what_exists() {
    let seawall = Launch::flags("http://127.0.0.1:1").start().await;
    let scrape = seawall.admin("GET", "/metrics").await;
    let grafana = include_str!("../../deploy/monitoring/grafana.json");
    assert!(serde_json::from_str::<serde_json::Value>(grafana).unwrap()["panels"].as_array().unwrap().len() > 10);
    let outcomes = seawall::cache::outcome::Class::ALL.map(|class| class.name());
    let [metric_name, outcome_label] = [r"seawall_\w+", r#"outcome=~?\\?"([^"\\]+)"#].map(|it| Regex::new(it).unwrap());
    for file in [include_str!("../../deploy/monitoring/alerts.yml"), grafana] {
        let names: Vec<_> = metric_name.find_iter(file).map(|name| name.as_str()).collect();
        assert!(names.len() > 10);
        for name in names {
            let declared = name.strip_suffix("_bucket").map_or(format!("{name} "), |name| format!("{name} histogram"));
            assert!(scrape.text().contains(&format!("# TYPE {declared}")), "{name}");
        }
        for named in outcome_label.captures_iter(file) {
            assert!(named[1].split('|').all(|outcome| outcomes.contains(&outcome)), "{}", &named[0]);
        }
    }
}
