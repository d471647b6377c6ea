//! `explain` says what would become of a request, and changes nothing.

use serde_json::{Value, json};

use crate::harness::{CATCH_ALL, Launch, RedisServer, Reply, Request, Seawall, Upstream, eventually, obliging, run};
use crate::metrics::metric;

async fn explain(seawall: &Seawall, url: &str, headers: &[&str]) -> Value {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("url", url).extend_pairs(headers.iter().map(|header| ("header", header)));
    seawall.admin("GET", &format!("/explain?{}", query.finish())).await.json()
}

#[tokio::test]
async fn it_follows_an_entry_through_its_life() {
    let upstream = Upstream::answering(obliging).await;
    let seawall =
        Seawall::start(&upstream, "[[route]]\npath = '/shops/{id}'\nttl = '5m'\nignore_query = ['utm']").await;
    let state = async || {
        let found = explain(&seawall, "http://api.test/shops/7?a=1&utm=2", &["User-Agent: x"]).await;
        json!([found["decision"], found["entry"]["state"]])
    };
    assert_eq!(state().await, json!(["miss", null]));
    seawall.get("/shops/7?a=1").await;
    assert_eq!(state().await, json!(["hit", "fresh"]));

    let found = explain(&seawall, "http://api.test/shops/7?a=1&utm=2", &["User-Agent: x", "X-Currency: EUR"]).await;
    let key = [("path", "/shops/7"), ("query", "a=1"), ("host", "api.test"), ("x-currency", "EUR")];
    assert_eq!(
        found["key"],
        key.map(|(name, value)| json!({"name": name, "value": value})).into_iter().collect::<Value>()
    );
    assert_eq!(
        json!([found["decision"], found["route"], found["not_in_key"]]),
        json!(["miss", "/shops/{id}", ["user-agent"]])
    );

    seawall.admin("POST", "/purge").json(json!({"paths": ["/shops/7"], "soft": true})).await;
    assert_eq!(state().await, json!(["miss", "invalidated"]));
    assert_eq!((upstream.count(), metric(&seawall, "requests_total", &[]).await), (1, 1.0));
}

#[tokio::test]
async fn it_names_the_reason_and_the_setting() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/no-store" => Reply::ok("").cache_control("no-store"),
        "/cookie/1" => Reply::ok("").header("set-cookie", "a=b"),
        "/me" => Reply::ok("").max_age(60),
        _ => Reply::ok(""),
    })
    .await;
    let routes = "route = [{ path = '/no-store', ttl = '1m' }, { path = '/cookie/{id}', ttl = '1m' }]";
    let seawall = Seawall::start(&upstream, routes).await;
    for target in ["/no-store", "/cookie/1", "/plain"] {
        seawall.get(target).await;
    }
    seawall.get("/me").header("authorization", "Bearer a").await;
    let cases: [(_, &[_], _, _); 4] = [
        ("/no-store", &[], "no-store", "force_ttl"),
        ("/cookie/1", &[], "set-cookie", "drop_set_cookie"),
        ("/plain", &[], "no-lifetime", "ttl = "),
        ("/me", &["Authorization: Bearer b"], "authorization", "ttl = "),
    ];
    for (url, headers, reason, setting) in cases {
        let found = explain(&seawall, url, headers).await;
        assert!(found["reason"] == reason && found["fix"].as_str().unwrap().contains(setting), "{url}: {found}");
    }
    assert_eq!(explain(&seawall, "/me", &["If-Match: *"]).await["decision"], "pass");
}

#[tokio::test]
async fn a_reason_is_that_urls_own() {
    let upstream = Upstream::answering(|call| match call.path().strip_prefix("/status/") {
        Some(status) => Reply::status(status.parse().unwrap()).header("set-cookie", "a=b"),
        None => Reply::ok("").header("set-cookie", "a=b"),
    })
    .await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    for target in ["/session", "/session", "/status/401", "/status/429", "/status/500", "/health"] {
        seawall.get(target).await;
    }
    for url in ["/shops/9", "/status/200"] {
        let found = explain(&seawall, url, &[]).await;
        assert!(found["reason"].is_null() && !found.to_string().contains("cookie"), "{found}");
    }
    for status in ["401", "429", "500"] {
        let found = explain(&seawall, &format!("/status/{status}"), &[]).await;
        assert!(found["summary"].as_str().unwrap().contains(status), "{found}");
        assert_eq!(json!([found["reason"], found["fix"]]), json!(["status", null]));
    }
    assert_eq!(explain(&seawall, "/health", &[]).await["reason"], "health-check");
}

#[tokio::test]
async fn it_says_where_a_url_is_cached_and_which_header_differs() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/varied" => Reply::ok("").max_age(60).header("vary", "X-Region"),
        _ => Reply::ok(""),
    })
    .await;
    let redis = RedisServer::start("").await;
    let config = format!(
        "redis = {{ url = '{}', namespace = 'a', timeout = '5s' }}\nroute = [{{ path = '/shops/{{id}}', ttl = '5m' }}]",
        redis.url()
    );
    let (a, b) = (Seawall::start(&upstream, &config).await, Seawall::start(&upstream, &config).await);
    a.get("/shops/1").header("accept", "application/json").await;
    a.get("/shops/2").header("accept", "text/csv").header("authorization", "Bearer SECRET").await;
    a.get("/varied").header("x-region", "eu").await;
    let whereabouts = async |seawall, path: &str, headers: &[&str]| {
        let found = explain(seawall, &format!("http://api.test{path}"), headers).await;
        assert!(!found.to_string().contains("SECRET"));
        json!([found["decision"], found["cached_in"], found["differs"]])
    };
    assert_eq!(whereabouts(&a, "/shops/1", &[]).await, json!(["miss", "memory", ["accept"]]));
    assert_eq!(whereabouts(&a, "/shops/2", &[]).await, json!(["miss", "memory", ["accept", "authorization"]]));
    assert_eq!(whereabouts(&a, "/varied", &["X-Region: us"]).await, json!(["miss", "memory", ["x-region"]]));
    assert_eq!(whereabouts(&a, "/shops/3", &[]).await, json!(["miss", null, []]));

    for (path, header) in [("/shops/1", "Accept: application/json"), ("/varied", "X-Region: eu")] {
        eventually("Redis", async || whereabouts(&b, path, &[header]).await == json!(["hit", "redis", []])).await;
    }
    assert_eq!(whereabouts(&b, "/shops/1", &["Accept: text/html"]).await, json!(["miss", "redis", ["accept"]]));
    assert_eq!(metric(&b, "cache_entries", &[]).await, 0.0);
    a.request("PUT", "/shops/1").await;
    assert_eq!(whereabouts(&b, "/shops/1", &["Accept: application/json"]).await, json!(["miss", null, []]));
}

#[tokio::test]
async fn it_gives_the_gates_verdict_and_spends_none_of_its_budget() {
    let upstream = Upstream::answering(|_| Reply::status(404)).await;
    let route = "[[route]]\npath = '/shops/{id}'\nshared = true\n[route.gate]\nsource = 'file:ids'\nverify = '1/h'";
    let config = format!("{route}\nfalse_positive_rate = 1e-9");
    let seawall = Launch::config(&upstream.url(), &config).file("ids", "1\n2\n").start().await;
    for (id, verdict) in [("1", "present"), ("9", "absent"), ("9", "absent"), ("search", "other-shape")] {
        assert_eq!(explain(&seawall, &format!("/shops/{id}"), &[]).await["gate"]["verdict"], verdict);
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(seawall.get("/shops/9").await.detail(), Some("gate-verify"));
}

#[tokio::test]
async fn the_command_finds_what_curl_fetched_and_shows_no_credential() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, &format!("admin.token = 't'\n{CATCH_ALL}")).await;
    let headers = ["Authorization: Bearer SECRET", "Cookie: sid=SECRET", "X-Api-Key: SECRET"];
    let request = Request::new(seawall.address, "GET", "/me?api_key=SECRET&page=2").header("accept", "*/*");
    headers
        .iter()
        .flat_map(|line| line.split_once(": "))
        .fold(request, |it, (name, value)| it.header(name, value))
        .await;

    let admin = seawall.admin_address.to_string();
    let command = async |more: &[&str]| run(&[&["explain", "--admin", &admin, "--token", "t"], more].concat()).await;
    for url in ["/me?api_key=SECRET&page=2", "https://u:SECRET@api.test/me?api_key=SECRET&page=2#top"] {
        let (code, printed) = command(&[url, "-H", headers[0], "-H", headers[1], "--header", headers[2]]).await;
        assert!(code == 0 && printed.starts_with("decision    hit") && !printed.contains("SECRET"), "{printed}");
        assert!(printed.contains("cookie sid: (hidden)") && printed.contains("page=2"), "{printed}");
    }
    let (_, printed) = command(&["/me", "-X", "put", "--json"]).await;
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["decision"], "write");
    let (code, printed) = command(&["/me", "-H", "Bearer SECRET"]).await;
    assert!(code == 1 && printed.contains("Name: value") && !printed.contains("SECRET"), "{printed}");
}

#[tokio::test]
async fn a_faulty_question_is_refused_with_its_cause() {
    let seawall = Launch::flags("http://127.0.0.1:1").start().await;
    for query in ["", "?url=", "?url=http://", "?url=/a&b=1", "?url=/a&method=%20", "?url=/a&header=a:%00"] {
        assert_eq!(seawall.admin("GET", &format!("/explain{query}")).await.status, 400, "{query}");
    }
    for (url, path) in [("/a b/é", "/a%20b/%C3%A9"), ("localhost:8080/a", "/a"), ("http://a", "/"), ("a?b", "/")] {
        assert_eq!(explain(&seawall, url, &[]).await["key"][0]["value"], path, "{url}");
    }
}
