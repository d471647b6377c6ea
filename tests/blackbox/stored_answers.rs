//! A stored answer holds nothing that belongs to one caller or one moment.

use std::time::SystemTime;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::fleet::instances;
use crate::harness::*;

fn bearer(seconds_left: f64) -> String {
    let expiry = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() + seconds_left;
    format!("Bearer e30.{}.c2ln", URL_SAFE_NO_PAD.encode(format!(r#"{{"exp":{expiry}}}"#)))
}

/// `/denied` gets 401.
fn strict(call: Call) -> Reply {
    if call.path() == "/denied" { Reply::status(401) } else { obliging(call) }
}

#[tokio::test]
async fn a_token_in_a_header_counts_as_a_cookie_does() {
    let upstream = Upstream::answering(|call| Reply::ok("").header(&call.path()[1..], call.nth)).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    for name in ["cart-token", "authorization", "x-session-id"] {
        let target = format!("/{name}");
        assert_eq!(seawall.get(&target).await.detail(), Some(&*format!("token:{name}")));
        assert_eq!(seawall.get(&target).await.header(name), Some("2"));
    }
    seawall.wait_for_log("cart-token").await;
    seawall.prime(&["/x-next-page-token", "/surrogate-key"]).await;

    let dropping = Seawall::start(&upstream, &format!("{CATCH_ALL}drop_set_cookie = true")).await;
    assert_eq!(dropping.get("/cart-token").await.header("cart-token"), Some("3"));
    let hit = dropping.get("/cart-token").await;
    assert_eq!((hit.is_hit(), hit.header("cart-token")), (true, None));
}

#[tokio::test]
async fn only_the_caller_who_fetched_sees_the_rate_limit() {
    let names = ["x-ratelimit-remaining", "ratelimit", "x-rate-limit-reset"];
    let upstream =
        Upstream::answering(move |_| names.iter().fold(Reply::ok(""), |reply, name| reply.header(name, 0))).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let (first, second) = (seawall.get("/a").await, seawall.get("/a").await);
    assert!(second.is_hit());
    assert_eq!(names.map(|name| (first.header(name), second.header(name))), [(Some("0"), None); 3]);
}

#[tokio::test]
async fn an_entry_ends_with_its_bearer_token() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}stale_while_revalidate = 'forever'")).await;
    let token = bearer(100.0);
    seawall.get("/a").header("authorization", &token).await;
    let ttl: i64 = seawall.get("/a").header("authorization", &token).await.cache("ttl").unwrap().parse().unwrap();
    assert!((60..100).contains(&ttl), "{ttl}");

    let token = bearer(0.5);
    seawall.get("/b").header("authorization", &token).await;
    outlive(500).await;
    let late = seawall.get("/b").header("authorization", &token).await;
    assert_eq!((late.text(), late.detail()), ("v2", Some("login-expired")));
}

#[tokio::test]
async fn a_401_ends_what_is_stored_for_that_caller_alone() {
    let upstream = Upstream::answering(strict).await;
    let seawall = Seawall::start(&upstream, &format!("cache.session_cookies = ['sid']\n{CATCH_ALL}")).await;
    for (method, name, ann, bob) in [("GET", "authorization", "ann", "bob"), ("POST", "cookie", "sid=a", "sid=b")] {
        let callers = || [seawall.get("/a").header(name, ann), seawall.get("/a").header(name, bob), seawall.get("/a")];
        for request in callers() {
            repeat_until(request, Response::is_hit).await;
        }
        assert_eq!(seawall.request(method, "/denied").header(name, ann).await.status, 401);
        let [ann, bob, guest] = callers();
        assert_eq!([ann.await.is_hit(), bob.await.is_hit(), guest.await.is_hit()], [false, true, true]);
    }
}

#[tokio::test]
async fn a_copy_past_its_ttl_answers_only_while_a_timely_refresh_runs() {
    let held = Barrier::new();
    held.open();
    let upstream = Upstream::answering(held.holding(obliging)).await;
    let config = "route = [{ path = '/{id}', ttl = '1s' }]\nwarm = [{ url = 'http://api/busy' }]";
    let seawall = Seawall::start(&upstream, config).await;
    seawall.get("/quiet").await;
    outlive(1000).await;
    assert_eq!(seawall.get("/quiet").await.text(), "v2");

    held.shut();
    let fetches = upstream.count_of("/busy");
    eventually("a refresh", async || upstream.count_of("/busy") > fetches).await;
    outlive(1000).await;
    let late = seawall.get("/busy").header("host", "api").await;
    assert_eq!((late.is_hit(), late.detail()), (true, Some("stale")));
}

#[tokio::test]
async fn a_304_with_another_etag_is_followed_by_a_whole_fetch() {
    let upstream = Upstream::answering(|call| match call.header("if-none-match") {
        Some(_) => Reply::status(304).header("etag", "\"new\""),
        None => obliging(call).header("etag", "\"old\""),
    })
    .await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/a', ttl = '200ms' }]").await;
    seawall.get("/a").await;
    outlive(200).await;
    assert_eq!(seawall.get("/a").await.text(), "v3");
}

#[tokio::test]
async fn expires_is_read_in_every_form_and_letter_case() {
    let upstream =
        Upstream::answering(|call| Reply::ok("").header("expires", call.header("user-agent").unwrap())).await;
    let seawall = Seawall::start(&upstream, "").await;
    let dates = ["Thu Aug  8 02:01:18 2050", "THU, 18 AUG 2050 02:01:18 gmt", "thursday, 18-aug-50 02:01:18 GMT"];
    for (index, date) in dates.iter().enumerate() {
        assert!(seawall.get(&format!("/{index}")).header("user-agent", date).await.was_stored(), "{date}");
    }
    assert!(!seawall.get("/late").header("user-agent", "Thu, 18 Aug 2050 02:01:18 UTC").await.was_stored());
}

#[tokio::test]
async fn without_redis_light_traffic_asks_the_upstream_and_the_rest_is_marked_stale() {
    let (mut redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(obliging).await);
    let [seawall] = instances(&upstream, &(redis.config("outage_ttl = '1m'") + CATCH_ALL)).await;
    seawall.prime(&["/a"]).await;
    redis.servers[0].kill();
    for version in 2..6 {
        assert_eq!(repeat_until(seawall.get("/a"), |it| !it.is_hit()).await.text(), format!("v{version}"));
    }
    let burst = responses(begin_all((0..200).map(|_| seawall.get("/a"))).await).await;
    let copies: Vec<_> = burst.iter().filter(|response| response.is_hit()).collect();
    assert!(!copies.is_empty() && copies.iter().all(|copy| copy.detail() == Some("stale")));
}

#[tokio::test]
async fn a_401_reaches_the_fleet_only_for_a_caller_who_has_entries() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(strict).await);
    let [a, b] = instances(&upstream, &(redis.config("") + CATCH_ALL)).await;
    let read = || a.get("/a").header("authorization", "ann").header("cookie", "lang=en");
    repeat_until(read(), Response::is_hit).await;
    eventually("the login in Redis", async || !redis.keys("*:login:*").await.is_empty()).await;
    // The 401 lacks the cookie that the entry was stored with.
    for caller in ["ann", "ann", "ann", "x", "y", "z"] {
        b.get("/denied").header("authorization", caller).await;
    }
    assert_eq!(redis.servers[0].call::<u32>("XLEN test:log:{log}").await, 1);
    assert_eq!(read().await.text(), "v2");
}

#[tokio::test]
async fn a_cookie_that_fills_go_without_is_not_set_by_them() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/login" => Reply::ok("").header("set-cookie", "_fbp=new").header("set-cookie", "sid=1"),
        _ => Reply::ok("").header("set-cookie", "_fbp=new; Expires=Thu, 18 Aug 2050 02:01:18 GMT"),
    })
    .await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let stored = seawall.get("/a").header("cookie", "_fbp=mine").await;
    assert_eq!((stored.was_stored(), stored.header("set-cookie")), (true, None));
    let login = seawall.get("/login").header("cookie", "_fbp=mine").await;
    assert_eq!((login.was_stored(), login.header("set-cookie")), (false, Some("sid=1")));
}

#[tokio::test]
async fn a_likely_credential_on_a_shared_route_keeps_the_copy_that_covers_for_errors() {
    let upstream = Upstream::answering(|call| if call.nth > 1 { Reply::status(503) } else { obliging(call) }).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/a', ttl = '200ms', shared = true }]").await;
    seawall.get("/a").header("x-group-by", "day").await;
    outlive(200).await;
    assert_eq!(seawall.get("/a").header("x-group-by", "day").await.text(), "v1");
}
