//! Shadow mode changes no answer, and reports what caching would have done.

use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    Barrier, Call, Launch, RedisServer, Reply, Seawall, Upstream, begin_all, eventually, gzip, obliging, responses, run,
};
use crate::metrics::metric;

const SHOPS: &str = "[[route]]\npath = '/shops/{id}'\nttl = '5m'\nshared = true\n";

async fn shadowing(upstream: &Upstream, routes: &str) -> Seawall {
    Launch::config(&upstream.url(), routes).args(&["--shadow"]).start().await
}

async fn report(seawall: &Seawall, route: &str) -> Value {
    let stats = seawall.admin("GET", "/stats").await.json();
    stats["routes"].as_array().unwrap().iter().find(|it| it["route"] == route).unwrap().clone()
}

#[tokio::test]
async fn every_request_is_forwarded_as_it_came() {
    let held = Barrier::new();
    let answer = |call: Call| if call.nth > 6 { Reply::status(503) } else { obliging(call).max_age(60) };
    let upstream = Upstream::answering(held.holding(answer)).await;
    let defences = "[route.gate]\npattern = '[0-9]'\nverify = '0/s'\n[route.limit]\nrate = '1/h'
        [[write]]\npath = '/orders'\nlimit = { rate = '1/h' }\n[[warm]]\nurl = 'http://api.test/shops/1'";
    let seawall = shadowing(&upstream, &format!("upstream.max_fills = 1\n{SHOPS}{defences}")).await;
    let request = seawall.get("/shops/77").header("authorization", "Bearer a").header("cookie", "sid=a");

    let together = begin_all(vec![request.clone(); 5]).await;
    upstream.wait_for_calls(5).await;
    held.open();
    assert!(responses(together).await.iter().all(|response| response.status == 200));
    let sixth = request.clone().await;
    assert_eq!((sixth.text(), sixth.cache_status()), ("v6", "seawall; fwd=bypass; detail=shadow"));
    assert_eq!(sixth.header("seawall-shadow-caller"), None);
    assert_eq!(request.await.status, 503);
    let call = upstream.last_call();
    assert_eq!((call.header("authorization"), call.header("cookie")), (Some("Bearer a"), Some("sid=a")));

    for (method, target) in [("GET", "/unrouted"), ("POST", "/orders")].repeat(2) {
        assert_eq!(seawall.request(method, target).await.status, 200);
    }
    assert_eq!(upstream.count(), 11);
}

#[tokio::test]
async fn a_route_that_is_wrongly_shared_is_exposed() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/me" => Reply::json(json!({"user": call.header("authorization")})),
        _ if call.header("accept-encoding").is_some() => Reply::ok(gzip(b"shop")).header("content-encoding", "gzip"),
        _ => Reply::ok("shop"),
    })
    .await;
    let routes = format!("{SHOPS}shadow = true\n[[route]]\npath = '/me'\nttl = '5m'\nshared = true\nshadow = true");
    let seawall = Seawall::start(&upstream, &routes).await;
    for user in ["ann", "bob", "ann", "cy"] {
        assert_eq!(seawall.get("/me").header("authorization", user).await.json()["user"], user);
        let shop = seawall.get("/shops/1").header("authorization", user);
        if user == "cy" { shop.header("accept-encoding", "gzip") } else { shop }.await;
    }
    let findings = |report: &Value| {
        ["hit_ratio", "compared", "differed", "differed_for_another_caller"].map(|name| report["shadow"][name].as_f64())
    };
    let (me, shops) = (report(&seawall, "/me").await, report(&seawall, "/shops/{id}").await);
    assert_eq!(findings(&me), [0.75, 3.0, 2.0, 2.0].map(Some));
    assert_eq!(findings(&shops), [0.75, 3.0, 0.0, 0.0].map(Some));
    assert!(me["advice"][0].as_str().unwrap().contains("remove shared = true") && shops["advice"] == json!([]));
    assert_eq!(metric(&seawall, "shadow_differed_total", &[r#"route="/me",caller="other""#]).await, 2.0);
    assert!(seawall.wait_for_log("remove shared = true").await.contains(r#""route":"/me""#));
}

#[tokio::test]
async fn a_write_ends_the_copy_and_a_change_behind_its_back_differs() {
    static VERSION: AtomicU32 = AtomicU32::new(0);
    let upstream = Upstream::answering(|_| Reply::ok(VERSION.load(Ordering::Relaxed).to_string())).await;
    let mut seawall = shadowing(&upstream, SHOPS).await;
    seawall.get("/shops/1").await;
    VERSION.store(1, Ordering::Relaxed);
    assert_eq!(seawall.get("/shops/1").await.text(), "1");
    seawall.request("PUT", "/shops/1").await;
    seawall.get("/shops/1").await;
    assert_eq!(report(&seawall, "/shops/{id}").await["shadow"]["outcomes"], json!({"hit": 1, "miss": 2}));

    let pid = rustix::process::Pid::from_raw(seawall.pid() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert_eq!(seawall.exit_code().await, Some(0));
    let told = seawall.wait_for_log("shadow report").await;
    assert!(told.contains(r#""hit_ratio":0.333,"compared":1,"differed":1,"differed_for_another_caller":0"#), "{told}");
}

#[tokio::test]
async fn the_predicted_hit_ratio_is_near_the_real_one() {
    let upstream = Upstream::answering(|call| match call.path() {
        path if path.ends_with('7') => Reply::status(404),
        path if path.ends_with('3') => Reply::ok("live").cache_control("no-store"),
        _ if call.header("if-none-match").is_some() => Reply::status(304).header("etag", "\"a\""),
        _ => Reply::ok("row").header("etag", "\"a\""),
    })
    .await;
    // With no settle, how fast the traffic runs makes no difference.
    let routes = format!(
        "{SHOPS}[[route]]\npath = '/carts/{{id}}'\nttl = '5m'\n[[write]]\npath = '/shops/{{id}}'\nsettle = '0s'"
    );
    let (shadow, real) = (shadowing(&upstream, &routes).await, Seawall::start(&upstream, &routes).await);
    let client = async |seawall: &Seawall, seed| {
        let (mut random, mut connection) = (fastrand::Rng::with_seed(seed), seawall.connect().await);
        for _ in 0..300 {
            let id = (random.f64().powi(3) * 300.0) as u32;
            let request = match random.u8(..20) {
                0 => seawall.request("PUT", &format!("/shops/{id}")),
                1 => seawall.request("HEAD", &format!("/shops/{id}")),
                2..6 => seawall.get(&format!("/shops/{id}")).header("if-none-match", "\"a\""),
                6..12 => {
                    seawall.get(&format!("/carts/{}", id / 10)).header("cookie", format!("sid={}", random.u8(..9)))
                }
                _ => seawall.get(&format!("/shops/{id}")).header("cookie", format!("sid={}", random.u8(..9))),
            };
            connection.send(request).await;
        }
    };
    for seawall in [&shadow, &real] {
        join_all((0..8).map(|seed| client(seawall, seed))).await;
    }
    for route in ["/shops/{id}", "/carts/{id}"] {
        let predicted = report(&shadow, route).await["shadow"]["hit_ratio"].as_f64().unwrap();
        let real = report(&real, route).await["hit_ratio"].as_f64().unwrap();
        println!("{route}: predicted {predicted:.3}, real {real:.3}");
        assert!((0.3..0.9).contains(&real) && (predicted - real).abs() < 0.05, "{route}: {predicted} for {real}");
    }
}

#[tokio::test]
async fn switching_it_off_serves_no_copy_and_keeps_the_counts() {
    let upstream = Upstream::answering(|call| Reply::ok(call.header("cookie").unwrap_or("nobody")).max_age(60)).await;
    for (on, off) in [(format!("{SHOPS}shadow = true"), SHOPS), ("shadow = true".to_owned(), "")] {
        let seawall = Launch::flags(&upstream.url()).file("a.toml", on).args(&["--config", "a.toml"]).start().await;
        seawall.get("/shops/1").header("cookie", "ann").await;
        seawall.get("/shops/1").await;
        std::fs::write(seawall.directory.path().join("a.toml"), format!("access_log = true\n{off}")).unwrap();
        seawall.wait_for_log("reloaded").await;

        let first = seawall.get("/shops/1").await;
        assert!(first.was_stored() && first.text() == "nobody", "{first:?}");
        assert_eq!(metric(&seawall, "requests_total", &[]).await, 3.0);
        seawall.wait_for_log(r#""outcome":"miss""#).await;
    }
}

#[tokio::test]
async fn no_copy_reaches_redis() {
    let (upstream, server) = (Upstream::answering(obliging).await, RedisServer::start("").await);
    let routes = format!("{SHOPS}shadow = true\n[[route]]\npath = '/real'\nttl = '5m'");
    let config = format!("redis = {{ url = '{}', namespace = 'a' }}\n{routes}", server.url());
    let seawall = Seawall::start(&upstream, &config).await;
    let keys = async || server.call::<usize>("DBSIZE").await;
    let before = keys().await;
    for id in (0..50).chain(0..50) {
        seawall.get(&format!("/shops/{id}")).header("cookie", "sid=a").await;
    }
    seawall.get("/real").await;
    eventually("the real entry in Redis", async || keys().await > before).await;
    assert!(keys().await < before + 10);
    assert_eq!(report(&seawall, "/shops/{id}").await["shadow"]["hit_ratio"], 0.5);
}

#[tokio::test]
async fn an_answer_that_a_write_overtook_is_not_compared() {
    let held = Barrier::new();
    let barrier = held.clone();
    let upstream =
        Upstream::answering(move |call| if call.nth == 2 { obliging(call).after(&barrier) } else { obliging(call) })
            .await;
    let seawall = shadowing(&upstream, SHOPS).await;
    seawall.get("/shops/1").await;
    let overtaken = seawall.get("/shops/1").header("cookie", "sid=b").begin().await;
    upstream.wait_for_calls(2).await;
    seawall.request("PUT", "/shops/1").await;
    held.open();
    assert_eq!(overtaken.response().await.text(), "v2");
    assert_eq!(report(&seawall, "/shops/{id}").await["shadow"]["compared"], 0);
}

#[tokio::test]
async fn a_stream_is_not_held_back() {
    let never = Barrier::new();
    let events = Reply::status(200).header("content-type", "text/event-stream").chunk("data: 1\n\n").pause(&never);
    let upstream = Upstream::answering(move |_| events.clone()).await;
    let seawall = shadowing(&upstream, SHOPS).await;
    let mut connection = seawall.get("/shops/1").begin().await;
    connection.read_head().await.unwrap();
    assert_eq!(connection.read_piece().await.unwrap().unwrap(), b"data: 1\n\n");
    assert_eq!(report(&seawall, "/shops/{id}").await["not_stored"], json!({"stream": 1}));
}

#[tokio::test]
async fn unrouted_traffic_yields_routes_that_pass_check_and_cache() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/stated" => Reply::ok("").max_age(60),
        "/feed" => Reply::ok("").cache_control("no-cache"),
        "/absent" => Reply::status(404),
        _ => Reply::ok("row"),
    })
    .await;
    let seawall = shadowing(&upstream, "").await;
    let hostile = ["/files/a\"b", "/files/%22%0A[[route]]", "/files/{x}*", "/{x}/a", "/absent", "/healthz", "/stated"];
    for target in [&["/shops/1", "/shops/2?key=SECRET", "/shops/1/items/9", "/feed"], &hostile[..]].concat().repeat(4) {
        assert_ne!(seawall.get(target).await.status, 400, "{target}");
    }
    let suggestions = seawall.admin("GET", "/stats").await.json()["suggestions"].as_array().unwrap().clone();
    let field = |name: &'static str| suggestions.iter().map(move |it| it[name].as_str().unwrap());
    assert_eq!(field("path").collect::<Vec<_>>(), ["/files/{id}", "/shops/{id}", "/feed", "/shops/{id}/items/{id2}"]);
    let routes: String = field("toml").collect();
    assert!(routes.contains("75% of 8 requests") && routes.matches("\nforce_ttl = true").count() == 1, "{routes}");

    let file = seawall.directory.path().join("pasted.toml");
    std::fs::write(&file, format!("upstream.url = 'http://app'\n{routes}")).unwrap();
    assert_eq!(run(&["check", file.to_str().unwrap()]).await.0, 0);
    Seawall::start(&upstream, &routes).await.prime(&["/shops/5", "/shops/5/items/6"]).await;
}
