//! seawall's own refusals, as a browser app sees them.

use crate::harness::*;

const APP: &str = "https://app.test";
const OTHER: &str = "https://other.test";

/// Allows `APP`, except beneath `/private` and on the host `other.test`. Its errors lack CORS headers, as many do.
fn api(call: Call) -> Reply {
    let is_open = !call.path().starts_with("/private") && call.header("host") != Some("other.test");
    match call.header("origin") {
        _ if call.path().ends_with("broken") => Reply::status(503),
        _ if call.path().ends_with("dead") => Reply::hang_up(),
        Some(APP) if is_open && !call.path().ends_with("revoked") => Reply::ok("")
            .header("access-control-allow-origin", APP)
            .header("access-control-allow-credentials", "true")
            .header("access-control-expose-headers", "X-Total-Count"),
        _ => Reply::ok(""),
    }
}

fn seen(response: &Response) -> (u16, Option<&str>) {
    (response.status, response.header("access-control-allow-origin"))
}

#[tokio::test]
async fn a_429_is_granted_to_the_origins_that_the_upstream_granted_on_that_route_and_host() {
    let upstream = Upstream::answering(api).await;
    let routes = "route = [
        { path = '/a/{id}', ttl = '1m', limit = { rate = '3/h' } },
        { path = '/private/{id}', ttl = '1m', limit = { rate = '1/h' } },
    ]";
    let seawall = Seawall::start(&upstream, routes).await;
    let get = |target, origin| seawall.get(target).header("origin", origin);
    for (target, origin) in [("/a/1", APP), ("/a/1", OTHER), ("/a/broken", APP), ("/private/1", APP)] {
        get(target, origin).await;
    }
    let refused = get("/a/2", APP).await;
    assert_eq!((seen(&refused), refused.header("access-control-allow-credentials")), ((429, Some(APP)), Some("true")));
    assert_eq!(refused.headers.all("access-control-expose-headers"), ["X-Total-Count", "Retry-After"]);
    assert_eq!(seen(&get("/a/2", APP).header("if-match", "*").await), (429, Some(APP)));
    for stranger in [
        get("/a/2", OTHER),
        get("/a/2", "https://new.test"),
        get("/a/2", APP).header("host", "other.test"),
        get("/private/2", APP),
        seawall.get("/a/2"),
    ] {
        let refused = stranger.await;
        assert_eq!((seen(&refused), refused.header("access-control-expose-headers")), ((429, None), None));
    }
}

#[tokio::test]
async fn a_grant_ends_when_the_upstream_stops_giving_it() {
    let upstream = Upstream::answering(api).await;
    let seawall = Seawall::start(&upstream, "write = [{ path = '/a/{id}', limit = { rate = '2/h' } }]").await;
    let post = |target| seawall.request("POST", target).header("origin", APP);
    assert_eq!(seen(&post("/a/1").await), (200, Some(APP)));
    assert_eq!(seen(&post("/a/revoked").await), (200, None));
    assert_eq!(seen(&post("/a/1").await), (429, None));
}

#[tokio::test]
async fn an_open_breaker_and_its_fallback_are_granted_too() {
    let upstream = Upstream::answering(api).await;
    for (fallback, status) in [("", 503), (", fallback = { body = '[]' }", 200)] {
        let seawall =
            Seawall::start(&upstream, &format!("route = [{{ path = '/a/{{id}}', ttl = '1m'{fallback} }}]")).await;
        let get = |id: &str| seawall.get(&format!("/a/{id}")).header("origin", APP);
        get("1").await;
        for id in 0..100 {
            get(&format!("{id}-broken")).await;
        }
        let refused = repeat_until(get("broken"), |response| response.header("proxy-status").is_some()).await;
        assert_eq!(seen(&refused), (status, Some(APP)));
    }
}

#[tokio::test]
async fn a_502_is_granted_too() {
    let upstream = Upstream::answering(api).await;
    for config in ["", "route = [{ path = '/a/{id}', ttl = '1m', shadow = true }]"] {
        let seawall = Seawall::start(&upstream, config).await;
        seawall.get("/a/1").header("origin", APP).await;
        for method in ["GET", "PROPFIND", "POST"] {
            let ask = |origin| seawall.request(method, "/a/dead").header("origin", origin);
            assert_eq!((seen(&ask(APP).await), seen(&ask(OTHER).await)), ((502, Some(APP)), (502, None)), "{method}");
        }
    }
}

#[tokio::test]
async fn a_busy_lock_is_granted_too() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(api)).await;
    let seawall = Seawall::start(&upstream, "write = [{ path = '/a/{id}', lock = '{id}', lock_wait = '0s' }]").await;
    let post = || seawall.request("POST", "/a/1").header("origin", APP);
    held.open();
    post().await;
    held.shut();
    let _holder = post().begin().await;
    upstream.wait_for_calls(2).await;
    assert_eq!(seen(&post().await), (503, Some(APP)));
}
