//! One caller never gets another's answer, unless the upstream or the route says that it is shared.

use crate::harness::*;

const SHARED: &str = "[[route]]\npath = '/{*rest}'\nttl = '5m'\nshared = true\n";
const CREDENTIALS: [&str; 8] =
    ["authorization", "cookie", "x-api-key", "apikey", "x-auth-token", "x-session-id", "x-user-id", "x-tenant"];

/// Answers with the value of the request header that the path names.
fn echo(call: &Call) -> Reply {
    Reply::ok(call.header(&call.path()[1..]).unwrap_or("nobody"))
}

/// Asserts that each value of a header gets its own answer from `echo`, and then a hit.
async fn assert_keyed_by(seawall: &Seawall, name: &str) {
    for second_round in [false, true] {
        for value in ["a=1", "a=2"] {
            let response = seawall.get(&format!("/{name}")).header(name, value).await;
            assert_eq!((response.text(), response.is_hit()), (value, second_round), "{name}");
        }
    }
}

#[tokio::test]
async fn shared_cookie() {
    for config in ["", CATCH_ALL, SHARED] {
        let held = Barrier::new();
        let session = |call: Call| Reply::ok("hello").max_age(60).header("set-cookie", format!("sid={}", call.nth));
        let upstream = Upstream::answering(held.holding(session)).await;
        let seawall = Seawall::start(&upstream, config).await;
        let responses = seawall.together(&upstream, &held, vec![seawall.get("/"); 10]).await;
        let cookies: std::collections::HashSet<_> = responses.iter().filter_map(|r| r.header("set-cookie")).collect();
        assert_eq!(cookies.len(), 10, "{config}");
        let later = seawall.get("/").await;
        assert_eq!((later.header("set-cookie"), later.detail()), (Some("sid=11"), Some("set-cookie")));
    }
}

#[tokio::test]
async fn credential_not_in_the_key() {
    for config in ["", CATCH_ALL] {
        let held = Barrier::new();
        let upstream = Upstream::answering(held.holding(|call| echo(&call).max_age(60))).await;
        let seawall = Seawall::start(&upstream, config).await;
        for name in CREDENTIALS {
            let ask = |query: &str| {
                let stranger = seawall.get(&format!("/{name}?{query}"));
                [stranger.clone().header(name, "k=A"), stranger.clone().header(name, "k=B"), stranger]
            };
            let together = seawall.together(&upstream, &held, ask("together")).await;
            assert_eq!(together.iter().map(Response::text).collect::<Vec<_>>(), ["k=A", "k=B", "nobody"], "{name}");
            for _ in 0..2 {
                for (request, own) in ask("in-turn").into_iter().zip(["k=A", "k=B", "nobody"]) {
                    assert_eq!(request.await.text(), own, "{name} with {config:?}");
                }
            }
        }
    }
}

#[tokio::test]
async fn cors() {
    for config in ["", CATCH_ALL, SHARED] {
        let upstream = Upstream::answering(|call| match call.header("origin") {
            Some(good @ "https://good.test") => Reply::ok("").max_age(60).header("access-control-allow-origin", good),
            _ => Reply::ok("").max_age(60),
        })
        .await;
        let seawall = Seawall::start(&upstream, config).await;
        for _ in 0..2 {
            for (origin, allowed) in [("https://refused.test", None), ("https://good.test", Some("https://good.test"))]
            {
                let response = seawall.get("/a").header("origin", origin).await;
                assert_eq!(response.header("access-control-allow-origin"), allowed);
            }
        }
        assert_eq!(upstream.count(), 2);
    }
}

#[tokio::test]
async fn every_key_holds_the_host_the_target_and_what_rewrites_a_request() {
    for config in ["", CATCH_ALL, SHARED] {
        let upstream = Upstream::answering(|call| echo(&call).cache_control("public, max-age=60")).await;
        let seawall = Seawall::start(&upstream, config).await;
        for name in ["host", "x-forwarded-host", "x-forwarded-proto", "x-original-url", "x-rewrite-url"] {
            assert_keyed_by(&seawall, name).await;
        }
        let spellings = ["/a/7", "/a/7/", "/A/7", "/a/%37", "/a/007", "/a/7?x=1&y=2", "/a/7?y=2&x=1"];
        assert_eq!(seawall.hits_among(&spellings).await, [""; 0]);
        assert_eq!(seawall.hits_among(&spellings).await, spellings);
        assert!(!seawall.get("/a/7").header("x-http-method-override", "DELETE").await.is_hit());
    }
}

#[tokio::test]
async fn vary_splits_entries_by_normalised_values() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|call| echo(&call).max_age(60).header("vary", &call.path()[1..])));
    let upstream = upstream.await;
    let seawall = Seawall::start(&upstream, "").await;
    let colours = ["red", "blue", "red", "green", "blue"];
    let crowd = colours.map(|colour| seawall.get("/x-colour").header("x-colour", colour));
    let responses = seawall.together(&upstream, &held, crowd).await;
    assert_eq!(responses.iter().map(Response::text).collect::<Vec<_>>(), colours);
    assert_eq!(seawall.get("/x-colour").await.cache("fwd"), Some("vary-miss"));

    seawall.get("/accept-language").header("accept-language", "en, de").await;
    assert!(seawall.get("/accept-language").header("accept-language", "en,de").await.is_hit());
    seawall.get("/*").await;
    assert_eq!(seawall.get("/*").await.detail(), Some("vary-star"));
}

#[tokio::test]
async fn without_a_ttl_authorization_follows_rfc_9111() {
    let upstream = Upstream::answering(|call| Reply::ok("").cache_control(&call.target[1..])).await;
    let seawall = Seawall::start(&upstream, "").await;
    // The RFC would let `must-revalidate` share an answer too, but frameworks send it on personal pages.
    for (target, stored, shared) in [
        ("/max-age=60", false, false),
        ("/public,max-age=60", true, true),
        ("/s-maxage=60", true, true),
        ("/must-revalidate,max-age=60", true, false),
    ] {
        assert_eq!(seawall.get(target).header("authorization", "Bearer a").await.was_stored(), stored, "{target}");
        assert_eq!(seawall.get(target).header("authorization", "Bearer b").await.is_hit(), shared, "{target}");
    }
}

#[tokio::test]
async fn without_a_ttl_other_credentials_get_their_own_entry_unless_it_is_public() {
    let upstream =
        Upstream::answering(|call| echo(&call).cache_control(call.target.split('?').nth(1).unwrap_or("max-age=60")));
    let upstream = upstream.await;
    let seawall = Seawall::start(&upstream, "").await;
    for name in &CREDENTIALS[1..] {
        assert_keyed_by(&seawall, name).await;
    }
    for target in ["/a?public,max-age=60", "/a?s-maxage=60"] {
        seawall.get(target).header("x-api-key", "a").await;
        assert!(seawall.get(target).header("x-api-key", "b").await.is_hit(), "{target}");
    }
    seawall.get("/b").header("x-colour", "red").await;
    assert!(seawall.get("/b").header("x-colour", "blue").await.is_hit());
}

#[tokio::test]
async fn with_a_ttl_every_header_but_the_neutral_ones_is_in_the_key() {
    let upstream = Upstream::answering(|call| echo(&call)).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    for name in CREDENTIALS.into_iter().chain(["accept", "accept-language", "x-colour", "x-org"]) {
        assert_keyed_by(&seawall, name).await;
    }
    seawall.get("/a").await;
    for (name, value) in [
        ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
        ("x-request-id", "7"),
        ("user-agent", "curl/8"),
        ("x-forwarded-for", "192.0.2.7"),
        ("x-real-ip", "192.0.2.7"),
        ("if-none-match", "\"other\""),
        ("cache-control", "no-cache"),
        ("pragma", "no-cache"),
        ("accept-encoding", "gzip"),
        ("connection", "keep-alive"),
    ] {
        assert!(seawall.get("/a").header(name, value).await.is_hit(), "{name}");
    }
}

#[tokio::test]
async fn a_header_that_ruins_the_hit_ratio_is_reported_without_its_values() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let mut sent = 0;
    eventually("a report that names the header", async || {
        for _ in 0..20 {
            sent += 1;
            seawall.get("/a?code=hush").header("x-nonce", format!("hush{sent}")).header("cookie", "sid=hush").await;
        }
        seawall.log().contains("x-nonce")
    })
    .await;
    assert!(seawall.log().contains("ignore_headers") && !seawall.log().contains("hush"));
}

#[tokio::test]
async fn a_route_adds_to_the_key_and_takes_from_it() {
    let upstream = Upstream::answering(|call| echo(&call).header("vary", "x-nonce")).await;
    let settings = "vary = ['User-Agent']\nignore_headers = ['X-Nonce']\nignore_query = ['utm_*', 'ref']";
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}{settings}")).await;
    assert_keyed_by(&seawall, "user-agent").await;
    seawall.get("/a?page=1&utm_source=x").header("x-nonce", "1").await;
    assert!(seawall.get("/a?ref=y&page=1").header("x-nonce", "2").await.is_hit());
    assert_eq!(seawall.hits_among(&["/a?page=1", "/a?page=2", "/a?page=1&referrer=y"]).await, ["/a?page=1"]);
}

#[tokio::test]
async fn only_session_cookies_identify_a_caller_once_they_are_named() {
    for routes in ["", CATCH_ALL] {
        let upstream = Upstream::answering(|call| echo(&call).max_age(60)).await;
        let seawall = Seawall::start(&upstream, &format!("cache.session_cookies = ['sid']\n{routes}")).await;
        let with = |cookies: &str| seawall.get("/cookie").header("cookie", cookies);
        with("seen=1; sid=a").await;
        assert!(with("sid=a; seen=2").await.is_hit());
        assert_eq!(with("seen=1; sid=b").await.text(), "seen=1; sid=b");
        assert_eq!(with("seen=1").await.text(), "seen=1");
    }
}

#[tokio::test]
async fn a_shared_route_fetches_without_credentials() {
    let upstream = Upstream::answering(|call| echo(&call).header("vary", "Cookie")).await;
    let seawall = Seawall::start(&upstream, SHARED).await;
    for name in ["authorization", "cookie", "x-api-key"] {
        let first = seawall.get(&format!("/{name}")).header(name, "k=A").await;
        let second = seawall.get(&format!("/{name}")).header(name, "k=B").await;
        assert_eq!((first.text(), second.text(), second.is_hit()), ("nobody", "nobody", true), "{name}");
    }
    assert_keyed_by(&seawall, "accept").await;
    assert_keyed_by(&seawall, "accept-language").await;
}

#[tokio::test]
async fn forward_credentials_sends_them_with_a_shared_fill() {
    let upstream = Upstream::answering(|call| echo(&call)).await;
    let seawall = Seawall::start(&upstream, &format!("{SHARED}forward_credentials = true")).await;
    for caller in ["Bearer a", "Bearer b"] {
        assert_eq!(seawall.get("/authorization").header("authorization", caller).await.text(), "Bearer a");
    }
}

#[tokio::test]
async fn a_caller_passes_uncached_where_a_shared_fetch_is_turned_away() {
    let upstream = Upstream::answering(|call| match (call.header("cookie"), call.path()) {
        (Some(cookie), _) => Reply::ok(cookie),
        (None, "/401") => Reply::status(401),
        (None, "/403") => Reply::status(403),
        (None, "/302") => Reply::status(302).header("location", "/login"),
        (None, "/private") => Reply::ok("guest").cache_control("private"),
        (None, "/slow") => Reply::status(200).chunk(r#"{"code":401"#).pause(&Barrier::new()).chunk("}"),
        (None, _) => Reply::json(r#"{"code":401}"#),
    })
    .await;
    let seawall = Seawall::start(&upstream, &format!("{SHARED}error_when = '@.code == 401'")).await;
    for target in ["/401", "/403", "/302", "/private", "/envelope"] {
        for cookie in ["sid=a", "sid=b", "sid=a"] {
            let response = seawall.get(target).header("cookie", cookie).await;
            assert_eq!((response.text(), response.is_hit(), response.was_stored()), (cookie, false, false), "{target}");
        }
        assert!(!seawall.get(target).await.text().contains("sid"));
    }
    assert_eq!(seawall.get("/slow").header("cookie", "sid=a").await.text(), "sid=a");
}

#[tokio::test]
async fn a_cookie_set_by_a_shared_fetch_never_replaces_a_session() {
    for settings in ["", "drop_set_cookie = true"] {
        let upstream = Upstream::answering(|call| match call.header("cookie") {
            Some(_) => Reply::ok("shop"),
            None => Reply::ok("shop").header("set-cookie", "sid=guest"),
        })
        .await;
        let seawall = Seawall::start(&upstream, &format!("{SHARED}{settings}")).await;
        let response = seawall.get("/a").header("cookie", "sid=mine").await;
        assert_eq!((response.text(), response.header("set-cookie")), ("shop", None));
    }
}

#[tokio::test]
async fn drop_set_cookie_stores_the_answer_and_leaves_the_cookie_to_its_fetcher() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(|_| Reply::ok("shop").header("set-cookie", "sid=1"))).await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}drop_set_cookie = true")).await;
    let mut responses = seawall.together(&upstream, &held, vec![seawall.get("/a"); 3]).await;
    responses.push(seawall.get("/a").await);
    let cookies: Vec<_> = responses.iter().map(|response| response.header("set-cookie")).collect();
    assert_eq!((cookies, upstream.count()), (vec![Some("sid=1"), None, None, None], 1));
}

#[tokio::test]
async fn ignoring_a_credential_on_a_shared_route_does_not_log_its_caller_out() {
    let upstream = Upstream::answering(|call| match call.header("cookie") {
        Some(_) => Reply::ok("welcome"),
        None => Reply::status(401).header("set-cookie", "sid=stranger"),
    })
    .await;
    let seawall = Seawall::start(&upstream, &format!("{CATCH_ALL}shared = true\nignore_headers = ['cookie']")).await;
    let response = seawall.get("/a").header("cookie", "sid=ann").await;
    assert_eq!((response.status, response.header("set-cookie")), (200, None));
}

#[tokio::test]
async fn no_spelling_of_a_private_path_falls_to_a_shared_route() {
    let upstream = Upstream::answering(|call| Reply::ok(call.header("authorization").unwrap())).await;
    let routes = "route = [
        { path = '/users/{id}', ttl = '1m', shared = true, forward_credentials = true },
        { path = '/users/me', ttl = '1m' },
    ]";
    let seawall = Seawall::start(&upstream, routes).await;
    for (target, for_bob) in
        ["me", "me.json", "ME", "%6De", "me;a"].map(|id| (id, "bob")).into_iter().chain([("7", "ann")])
    {
        let get = |caller| seawall.get(&format!("/users/{target}")).header("authorization", caller);
        assert_eq!([get("ann").await.text(), get("bob").await.text()], ["ann", for_bob], "{target}");
    }
    assert_eq!(seawall.get("/users/ME").header("authorization", "ann").await.detail(), Some("request"));
    let seawall = Seawall::start(&upstream, &routes.replace("/me", "/Me")).await;
    for caller in ["ann", "bob"] {
        assert_eq!(seawall.get("/users/me").header("authorization", caller).await.text(), caller);
    }
}

#[tokio::test]
async fn a_session_counts_wherever_a_server_may_find_it_among_the_cookies() {
    let upstream = Upstream::answering(|call| Reply::ok(call.header("cookie").unwrap())).await;
    let seawall = Seawall::start(&upstream, &format!("cache.session_cookies = ['sid']\n{CATCH_ALL}")).await;
    for cookie in ["a=1, sid=ann", "a=1, sid=bob", "a=1 sid=ann", "a=1 sid=bob"] {
        assert_eq!(seawall.get("/me").header("cookie", cookie).await.text(), cookie);
    }
    seawall.get("/me").header("cookie", "a=1").await;
    assert!(seawall.get("/me").header("cookie", "consent=ads,sid").await.is_hit());
}

#[tokio::test]
async fn only_the_very_name_of_a_parameter_is_ignored() {
    let upstream = Upstream::answering(|call| Reply::ok(call.target)).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/a', ttl = '1m', ignore_query = ['t'] }]").await;
    for (target, answer) in [("/a?t=1", "/a"), ("/a?t=2", "/a"), ("/a?T=2", "/a?T=2")] {
        assert_eq!(seawall.get(target).await.text(), answer);
    }
}

#[tokio::test]
async fn check_warns_of_a_key_without_any_cookie() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (sessions, is_warned) in [("[]", true), ("['sid']", false)] {
        let route = "route = [{ path = '/a', ttl = '1m', ignore_headers = ['cookie'] }]";
        std::fs::write(&file, format!("upstream.url = 'http://app'\ncache.session_cookies = {sessions}\n{route}"))
            .unwrap();
        let (code, printed) = run(&["check", file.path().to_str().unwrap()]).await;
        assert_eq!((code, printed.contains("each other's answers")), (0, is_warned), "{printed}");
    }
}
