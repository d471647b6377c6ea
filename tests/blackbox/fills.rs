//! A fill sends only what its key holds.

use crate::harness::*;

fn echoing(name: &'static str) -> impl Fn(Call) -> Reply {
    move |call| Reply::ok(call.header(name).unwrap_or("none"))
}

#[tokio::test]
async fn a_shared_route_sends_and_keys_every_header_that_is_no_known_credential() {
    for name in ["x-api-version", "x-group-by", "x-tenant", "x-requested-with"] {
        let upstream = Upstream::answering(echoing(name)).await;
        let seawall = Seawall::start(&upstream, "route = [{ path = '/a', ttl = '1m', shared = true }]").await;
        for value in ["one", "two", "one"] {
            assert_eq!(seawall.get("/a").header(name, value).await.text(), value, "{name}");
        }
        assert_eq!(seawall.get("/a").await.text(), "none");
        assert_eq!(upstream.count(), 3);
    }
}

#[tokio::test]
async fn a_shared_fill_goes_without_the_referer_and_the_listed_credentials() {
    let upstream = Upstream::answering(obliging).await;
    let config = "cache.credential_headers = ['X-Badge']\nroute = [{ path = '/a', ttl = '1m', shared = true }]";
    let seawall = Seawall::start(&upstream, config).await;
    let names = ["authorization", "cookie", "referer", "x-badge"];
    names.iter().fold(seawall.get("/a"), |request, name| request.header(name, "a=1")).await;
    assert_eq!(names.map(|name| upstream.last_call().header(name).is_some()), [false; 4]);
    assert!(seawall.get("/a").await.is_hit());
}

#[tokio::test]
async fn ignored_parameters_are_left_out_of_the_fill() {
    let upstream = Upstream::answering(|call| Reply::ok(call.target)).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/a', ttl = '1m', ignore_query = ['utm_*'] }]").await;
    assert_eq!(seawall.get("/a?utm_id=1&page=2").await.text(), "/a?page=2");
    assert_eq!(seawall.get("/a?utm_id=1").await.text(), "/a");
    assert!(seawall.get("/a?page=2&utm_id=3").await.is_hit());
}

#[tokio::test]
async fn a_request_that_needs_its_ignored_parameter_is_sent_as_it_came_and_not_cached() {
    let signed = |call: Call| Reply::status(if call.target.contains("sig=good") { 200 } else { 403 }).max_age(60);
    let upstream = Upstream::answering(signed).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/a', ttl = '1m', ignore_query = ['sig'] }]").await;
    for (target, status) in [("/a?sig=good", 200), ("/a?sig=bad", 403), ("/a?sig=good", 200)] {
        let response = seawall.get(target).await;
        assert_eq!((response.status, response.is_hit(), response.was_stored()), (status, false, false));
    }
}

#[tokio::test]
async fn a_redirect_or_a_refusal_for_want_of_an_ignored_parameter_reaches_nobody_who_has_it() {
    for status in [302, 303, 307, 401, 403] {
        let signed =
            move |call: Call| Reply::status(if call.target.contains("sig=") { 200 } else { status }).max_age(60);
        let upstream = Upstream::answering(signed).await;
        let seawall =
            Seawall::start(&upstream, "route = [{ path = '/{a}', ttl = '1m', ignore_query = ['sig'] }]").await;
        for (target, expected) in [("/a?sig=1", 200), ("/a", status), ("/b", status), ("/b?sig=1", 200)] {
            assert_eq!(seawall.get(target).await.status, expected, "{target} after {status}");
        }
    }
}

#[tokio::test]
async fn analytics_cookies_are_in_neither_key_nor_fill() {
    let upstream = Upstream::answering(|call| echoing("cookie")(call).header("vary", "Cookie")).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    assert_eq!(seawall.get("/a").header("cookie", "_ga=1; sid=ann; _ga_X1=2").await.text(), "sid=ann");
    assert!(seawall.get("/a").header("cookie", "sid=ann; _fbp=3").await.is_hit());
    assert_eq!(seawall.get("/a").header("cookie", "_gid=4").await.text(), "none");
    assert!(seawall.get("/a").await.is_hit());
    assert_eq!(seawall.get("/a").header("cookie", "_ga=1, sid=bob").await.text(), "_ga=1, sid=bob");
}

#[tokio::test]
async fn a_session_cookie_is_never_ignored() {
    let upstream = Upstream::answering(echoing("cookie")).await;
    let seawall = Seawall::start(&upstream, &format!("cache.session_cookies = ['_gid']\n{CATCH_ALL}")).await;
    for cookie in ["_gid=ann", "_gid=bob"] {
        assert_eq!(seawall.get("/a").header("cookie", cookie).await.text(), cookie);
    }
}

#[tokio::test]
async fn a_signed_head_or_range_is_sent_as_it_came() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    seawall.request("HEAD", "/a").header("authorization", "Signed HEAD").await;
    assert_eq!(upstream.last_call().method, "HEAD");
    seawall.get("/a").header("authorization", "Signed range").header("range", "bytes=0-0").await;
    assert_eq!(upstream.last_call().header("range"), Some("bytes=0-0"));
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn a_connection_that_has_logged_in_is_never_cached() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    assert_eq!(seawall.get("/me").await.text(), "v1");
    let mut connection = seawall.connect().await;
    connection.send(seawall.get("/login").header("authorization", "NTLM proof")).await;
    assert_eq!(connection.send(seawall.get("/me")).await.text(), "v2");
    assert_eq!(seawall.get("/me").await.text(), "v1");
}
