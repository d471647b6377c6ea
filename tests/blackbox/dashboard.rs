//! Chromium drives the dashboard while requests flow. Its screenshots are left in `target/tmp`.

use std::time::Duration;

use serde_json::json;

use crate::advice::{get_each, site};
use crate::harness::{Browser, CATCH_ALL, Call, Launch, Reply, Seawall, Upstream, eventually};

const CONFIG: &str = "
admin.token = 'secret'
route = [
  { path = '/shops/{id}', ttl = '5m', shared = true, gate = { source = 'file:ids', verify = '2/s' } },
  { path = '/search/{words}', ttl = '5m', shared = true },
  { path = '/cart', ttl = '1m' },
  { path = '/me', ttl = '5m', shared = true, shadow = true },
]";
const HOSTILE: &str = "/search/\"onmouseover=alert(1)&amp";
const MARKUP: &str = "<img src=x onerror=alert(1)>";

fn shop(call: Call) -> Reply {
    match call.path() {
        "/me" => Reply::json(json!({"user": call.header("cookie")})),
        "/cart" | "/search/live" => Reply::json("[]").cache_control("no-store"),
        path if path.starts_with("/shops/9") && path.len() > 11 => Reply::status(404),
        _ => Reply::json("{}"),
    }
}

/// Never ends by itself.
async fn load(seawall: &Seawall) {
    let (mut random, mut connection) = (fastrand::Rng::with_seed(1), seawall.connect().await);
    loop {
        let target = match random.u8(..20) {
            0 => "/me".to_owned(),
            1 => "/cart".to_owned(),
            2..4 => format!("/shops/{}", random.u32(90_000..99_999)),
            4 => "/search/live".to_owned(),
            5..8 => HOSTILE.to_owned(),
            _ => format!("/shops/{}", (random.f64().powi(6) * 300.0) as u32 + 1),
        };
        connection.send(seawall.get(&target).header("cookie", format!("sid={}", random.u8(..3)))).await;
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

async fn drive(browser: &Browser, seawall: &Seawall) {
    browser.visit(seawall, 1280).await;
    browser.sees("#login", "Admin token").await;
    browser.type_in("#token", "wrong\n").await;
    browser.sees("#login", "refused").await;
    browser.type_in("#token", "secret\n").await;

    browser.sees("#routes", "/shops/{id}").await;
    browser.sees("#health", "500 ids").await;
    browser.sees("#advice", "force_ttl = true").await;
    browser.sees("#advice", "remove shared = true").await;
    browser.sees("#advice", "not stored (no-store)").await;
    browser.sees("#shadow", "/me").await;
    browser.sees("#hot", HOSTILE).await;
    // Lower on the screen is fewer.
    let heights = "['requests', 'upstream'].map(name => [...document.querySelector(`polyline.${name}`)?.points ?? []].map(it => it.y))";
    eventually("a chart with fewer calls than requests", async || {
        let [requests, calls]: [Vec<f64>; 2] = serde_json::from_value(browser.evaluate(heights).await).unwrap();
        requests.len() >= 4 && requests.last() < calls.last()
    })
    .await;

    seawall.prime(&["/shops/400"]).await;
    browser.type_in("#headers", &format!("Accept-Language: {MARKUP}")).await;
    browser.type_in("#url", "/shops/400\n").await;
    browser.sees("#explanation", MARKUP).await;
    browser.type_in("#headers", "").await;
    browser.type_in("#url", "/shops/400\n").await;
    browser.sees("#explanation", "answered from memory").await;
    browser.type_in("#what", &format!("{MARKUP}\n")).await;
    browser.sees("#purged", &format!("`{MARKUP}` does not")).await;
    browser.type_in("#what", "/shops/400\n").await;
    browser.sees("#purged", "Purged /shops/400").await;
    assert_eq!(browser.text("#explanation").await, "");
    assert!(!seawall.get("/shops/400").await.is_hit());
    assert_eq!(browser.evaluate("document.querySelectorAll('img, [onmouseover]').length").await, 0);

    let mut backgrounds = Vec::new();
    for (scheme, width) in [("light", 1280), ("dark", 1280), ("light", 390)] {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        browser.devtools("Emulation.setEmulatedMedia", features).await;
        browser.resize(width).await;
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth").await, width);
        let file = format!("{}/dashboard-{scheme}-{width}.png", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(file, browser.screenshot().await).unwrap();
    }
    assert_ne!(backgrounds[0], backgrounds[1]);

    browser.post("/refresh", json!({})).await;
    browser.sees("#connection", "live").await;
    // The 401s and the refused purge are the only complaints: no script error, and nothing that the policy blocked.
    let log = browser.post("/se/log", json!({"type": "browser"})).await;
    let is_expected = |line: &serde_json::Value| line["source"] == "network" || line["source"] == "recommendation";
    assert!(log.as_array().unwrap().iter().all(is_expected), "{log:#}");
}

#[tokio::test]
async fn it_shows_the_traffic_and_explains_and_purges() {
    let upstream = Upstream::answering(shop).await;
    let ids: String = (1..=500).map(|id| format!("{id}\n")).collect();
    let seawall = Launch::config(&upstream.url(), CONFIG).file("ids", ids).start().await;
    let browser = Browser::open().await;
    tokio::select! {
        () = load(&seawall) => {}
        () = drive(&browser, &seawall) => {}
    }
    drop(seawall);
    browser.sees("#connection", "does not answer").await;
}

#[tokio::test]
async fn it_shows_each_shape_with_its_advice_and_what_shadow_mode_predicts() {
    let upstream = Upstream::answering(site).await;
    let (seawall, browser) = (Seawall::with_flags(&upstream, &["--ttl", "30s"]).await, Browser::open().await);
    get_each(&seawall, &["/shops/1", "/banner", "/banner", "/feed"], 10).await;
    browser.visit(&seawall, 1280).await;
    browser.sees("#routes", "/shops/{id}").await;
    browser.sees("#routes", "set-cookie 20").await;
    browser.sees("#advice", r#"path = "/banner", ttl = "30s", drop_set_cookie = true"#).await;
    browser.sees("#advice", r#"path = "/feed", ttl = "30s", force_ttl = true"#).await;

    let queries: Vec<_> = (0..6).map(|page| format!("/%E5%BA%97/%E2%80%AE%2F?page={page}")).collect();
    eventually("a hot path", async || {
        get_each(&seawall, &queries.iter().map(String::as_str).collect::<Vec<_>>(), 10).await;
        browser.text("#hot").await.contains("/店/%E2%80%AE%2F")
    })
    .await;
    let hot = browser.text("#hot").await;
    assert!(hot.matches('店').count() == 1 && hot.contains("estimated"), "{hot}");

    let shadow = Seawall::with_flags(&upstream, &["--shadow"]).await;
    get_each(&shadow, &["/shops/1", "/shops/2"], 10).await;
    browser.visit(&shadow, 1280).await;
    browser.sees("#tiles", "90% so far").await;
    browser.sees("#shadow", "/shops/{id}2090%0 of 18").await;
    browser.sees("#suggestions", &format!("url = \"{}\"", upstream.url())).await;
}

#[tokio::test]
async fn a_purge_works_or_is_refused_and_asks_before_it_ends_everything() {
    let upstream = Upstream::answering(site).await;
    let (seawall, browser) = (Seawall::start(&upstream, CATCH_ALL).await, Browser::open().await);
    seawall.prime(&["/shops/1", "/shops/2"]).await;
    browser.visit(&seawall, 1280).await;
    browser.sees("#connection", "live").await;
    browser.type_in("#what", "/shops/{id}\n").await;
    browser.sees("#purged .bad", "/shops/{id}").await;
    browser.type_in("#what", "http://api.test/shops/1\n").await;
    browser.sees("#purged .good", "Purged").await;
    assert_eq!(seawall.hits_among(&["/shops/1", "/shops/2"]).await, ["/shops/2"]);

    browser.evaluate("document.querySelector('#kind').value = 'prefixes'").await;
    for (prefix, answer) in [("/", "dismiss"), ("/*", "dismiss"), ("http://api.test", "dismiss"), ("/", "accept")] {
        assert!(seawall.get("/shops/2").await.is_hit());
        browser.type_in("#what", &format!("{prefix}\n")).await;
        browser.post(&format!("/alert/{answer}"), json!({})).await;
    }
    browser.sees("#purged", "Purged everything").await;
    assert!(!seawall.get("/shops/2").await.is_hit());
}

#[tokio::test]
async fn it_fits_a_phone_and_the_filter_covers_all_advice() {
    let upstream = Upstream::answering(|_| Reply::json("{}").cache_control("no-store")).await;
    let paths: Vec<_> = (0..70).map(|number| format!("/Report{number}")).collect();
    let routes: String = paths.iter().map(|path| format!("[[route]]\npath = '{path}'\nttl = '1m'\n")).collect();
    let (seawall, browser) = (Seawall::start(&upstream, &routes).await, Browser::open().await);
    get_each(&seawall, &paths.iter().map(String::as_str).collect::<Vec<_>>(), 2).await;
    browser.visit(&seawall, 390).await;
    browser.sees("#routes", "20 quieter rows").await;
    let advised = "document.querySelectorAll('#advice code').length";
    assert_eq!(browser.evaluate(advised).await, 70);

    browser.type_in("#what", &format!("/{}\n", "x".repeat(80))).await;
    browser.sees("#purged", "Purged").await;
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth").await, 390);
    browser.evaluate("document.querySelector('#routes').scrollLeft = 1000").await;
    let left = browser.evaluate("document.querySelector('#routes code').getBoundingClientRect().left").await;
    assert!(left.as_f64().unwrap() > 0.0, "{left}");

    browser.type_in("#filter", "rEPORT69").await;
    browser.sees("#routes", "/Report69").await;
    assert_eq!(browser.evaluate(advised).await, 1);
}

#[tokio::test]
async fn a_slow_call_is_shown_in_seconds() {
    let upstream = Upstream::start(|_| async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        Reply::ok("")
    })
    .await;
    let (seawall, browser) = (Seawall::start(&upstream, "").await, Browser::open().await);
    seawall.get("/report").await;
    browser.visit(&seawall, 1280).await;
    browser.sees("#routes td:nth-child(8)", " s").await;
}

#[tokio::test]
async fn the_page_holds_no_data_and_may_load_nothing() {
    let seawall = Launch::config("http://127.0.0.1:1", CONFIG).file("ids", "1").start().await;
    let refusal = seawall.admin("GET", "/").header("accept", "text/html,*/*").await;
    assert!(refusal.status == 401 && refusal.text().contains("Admin token") && !refusal.text().contains("/cart"));
    let policy = refusal.header("content-security-policy").unwrap();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe") && !policy.contains("http"));
    assert_eq!(seawall.admin("GET", "/").await.header("content-type"), Some("application/problem+json"));

    let open = Launch::flags("http://127.0.0.1:1").start().await;
    assert_eq!(open.admin("GET", "/").await.text(), refusal.text());
    assert_eq!(open.admin("GET", "/").header("origin", "http://other.test").await.status, 403);
}
