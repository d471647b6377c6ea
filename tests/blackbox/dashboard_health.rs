//! In Chromium: the dashboard says when something is wrong, and when its own figures are old.

use rustix::process::Signal;
use serde_json::json;

use crate::database::{config, following, postgres_with_shops};
use crate::harness::{
    Barrier, Browser, CATCH_ALL, Deployment, Launch, Redis, Reply, Seawall, Upstream, begin_all, eventually, obliging,
    responses,
};

async fn get_many(seawall: &Seawall, target: &str, count: usize) {
    let mut connection = seawall.connect().await;
    for _ in 0..count {
        connection.send(seawall.get(target)).await;
    }
}

#[tokio::test]
async fn a_failing_or_silent_api_is_the_first_thing_on_a_phone() {
    let held = Barrier::new();
    let barrier = held.clone();
    let upstream = Upstream::answering(move |call| match call.path() {
        "/broken" => Reply::status(500),
        "/hang" => Reply::ok("").after(&barrier),
        _ => Reply::ok("").cache_control("no-store"),
    })
    .await;
    let (seawall, browser) = (Seawall::start(&upstream, "").await, Browser::open().await);
    browser.visit(&seawall, 390).await;
    browser
        .sees("#welcome", &format!("to http://{}. seawall passes them on to {}", seawall.address, upstream.url()))
        .await;

    let waiting = begin_all((0..30).map(|number| seawall.get(&format!("/hang?{number}")))).await;
    browser.sees("#tiles", "30 waiting").await;
    browser.sees("#alerts .warn", "30 requests have been waiting").await;
    held.open();
    responses(waiting).await;
    browser.sees("#connection", "live").await;
    assert_eq!(browser.text("#welcome").await, "");

    get_many(&seawall, "/broken", 100).await;
    browser.sees("#alerts .bad", "The API is failing").await;
    browser.sees("#tiles", "failing").await;
    browser.sees("#connection.bad", "needs attention").await;
    let top = browser.evaluate("document.querySelector('#alerts').getBoundingClientRect().top").await;
    assert!(top.as_f64().unwrap() < 100.0, "{top}");

    eventually("the line to go", async || {
        seawall.get("/well").await;
        !browser.text("#alerts").await.contains("is failing")
    })
    .await;

    let dead = Launch::flags("http://127.0.0.1:1").start().await;
    get_many(&dead, "/shops/1", 3).await;
    browser.visit(&dead, 390).await;
    browser.sees("#alerts .bad", "The API is failing: 3 of its last 3 calls").await;
}

#[tokio::test]
async fn figures_are_true_or_marked_as_old() {
    let upstream = Upstream::answering(obliging).await;
    let (seawall, browser) = (Seawall::start(&upstream, CATCH_ALL).await, Browser::open().await);
    for number in 0..20 {
        seawall.get(&format!("/shops/{number}")).await;
    }
    browser.visit(&seawall, 1280).await;
    browser.sees("#tiles", "20 so far").await;
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('#tiles strong'))").await;
    seawall.get("/shops/1").await;
    browser.sees("#tiles", "21 so far").await;
    browser.sees("#window", "cover the last").await;

    seawall.signal(Signal::STOP);
    browser.sees("#outdated", "s old").await;
    browser.sees("#connection", "does not answer").await;
    seawall.signal(Signal::CONT);
    browser.sees("#connection", "live").await;
    seawall.admin("POST", "/drain").await;
    browser.sees("#connection", "draining").await;

    // The page is kept from looking until the new process has more requests and more uptime than the old one had.
    let block = async |urls: &[&str]| browser.devtools("Network.setBlockedURLs", json!({"urls": urls})).await;
    browser.devtools("Network.enable", json!({})).await;
    block(&["*"]).await;
    browser.type_in("#url", "/shops/1\n").await;
    browser.sees("#explanation", "did not answer").await;
    let uptime = async |it: &Seawall| it.admin("GET", "/stats").await.json()["uptime_seconds"].as_f64().unwrap();
    let (old_uptime, admin) = (uptime(&seawall).await, seawall.admin_address);
    drop(seawall);
    let seawall = Seawall::start(&upstream, &format!("admin.listen = '{admin}'\n{CATCH_ALL}")).await;
    get_many(&seawall, "/shops/1", 30).await;
    eventually("the old uptime", async || uptime(&seawall).await > old_uptime).await;
    block(&[]).await;
    browser.sees("#tiles", "Hit ratio–96.6% so far").await;
    browser.sees("#tiles", "1 entry").await;
    browser.sees("#explanation", "seawall is back").await;
}

#[tokio::test]
async fn a_failing_cluster_is_shown_and_a_purge_says_how_far_it_got() {
    let (upstream, mut redis) = (Upstream::answering(obliging).await, Redis::start(Deployment::Cluster).await);
    let seawall = Seawall::start(&upstream, &format!("{}{CATCH_ALL}", redis.config("timeout = '2s'"))).await;
    let browser = Browser::open().await;
    browser.visit(&seawall, 1280).await;
    browser.sees("#health", "connected").await;
    browser.type_in("#what", "/shops/1\n").await;
    browser.sees("#purged .good", "Purged /shops/1.").await;

    redis.servers.iter_mut().for_each(|server| server.kill());
    browser.sees("#alerts .bad", "Redis is out of reach").await;
    browser.type_in("#what", "/shops/1\n").await;
    browser.sees("#purged .warn", "Only this instance so far").await;
}

#[tokio::test]
async fn a_health_line_lasts_as_long_as_sentinels_have_no_master() {
    let (upstream, redis) = (Upstream::answering(obliging).await, Redis::start(Deployment::Sentinel).await);
    let seawall = Seawall::start(&upstream, &format!("{}{CATCH_ALL}", redis.config("timeout = '1s'"))).await;
    let health = async || seawall.admin("GET", "/stats").await.json()["health"].take();
    eventually("no line", async || health().await == json!([])).await;
    redis.servers.iter().for_each(|server| server.pause());
    eventually("a line", async || health().await[0]["about"] == "redis").await;
    redis.servers.iter().for_each(|server| server.resume());
    eventually("no line again", async || health().await == json!([])).await;
}

#[tokio::test]
async fn a_failing_database_is_shown_until_it_is_back() {
    let (upstream, mut postgres) = (Upstream::answering(obliging).await, postgres_with_shops().await);
    let (seawall, browser) = (following(&upstream, &config(&postgres.url(), CATCH_ALL)).await, Browser::open().await);
    browser.visit(&seawall, 1280).await;
    browser.sees("#health", "followed,").await;
    postgres.stop();
    browser.sees("#alerts .bad", "The database is not being followed").await;
    postgres.restart().await;
    browser.sees("#connection", "live").await;
}
