//! A new row enters the gate before its client hears of it.

use crate::harness::*;

/// With no checks, an id that the gate lacks is refused at once.
const GATED: &str = "
[[route]]
path = '/shops/{id}'
ttl = '5m'
shared = true
[route.gate]
source = '/ids'
verify = '0/s'
false_positive_rate = 1e-9
";

/// The source lists shops 1 to 3 whatever is created, once `loads` is open. It is shut after the first load.
async fn start(config: &str) -> (Upstream, Seawall, Barrier) {
    start_listing("1\n2\n3\n", config).await
}

async fn start_listing(ids: &'static str, config: &str) -> (Upstream, Seawall, Barrier) {
    let loads = Barrier::new();
    loads.open();
    let list = loads.holding(move |_| Reply::ok(ids));
    let upstream =
        Upstream::answering(move |call| if call.target == "/ids" { list(call) } else { obliging(call) }).await;
    let seawall = Seawall::start(&upstream, &format!("{GATED}{config}")).await;
    loads.shut();
    (upstream, seawall, loads)
}

fn post(seawall: &Seawall, target: &str, status: &str, reply: &str) -> Request {
    seawall.request("POST", target).header("reply-status", status).header("reply-body", reply)
}

/// 200 from the upstream; from the gate 404, or 429 while it is in doubt.
async fn shop(seawall: &Seawall, id: u64) -> u16 {
    seawall.get(&format!("/shops/{id}")).await.status
}

#[tokio::test]
async fn each_means_of_naming_the_row_teaches_the_gate() {
    let rule = "[[write]]\npath = '/signup'\ncreates = '/shops/{response:$.shop.id}'";
    let (_upstream, seawall, _loads) = start(rule).await;
    let located = |status, at| post(&seawall, "/shops", status, "").header("reply-with", format!("location: {at}"));
    for (id, create) in [
        (10, located("201", "/shops/10")),
        (11, located("201", "http://api.test/shops/011/")),
        (12, located("303", "/shops/12")),
        (13, located("201", "/shops/13.xml")),
        (18, seawall.request("PUT", "/shops/18")),
        (20, post(&seawall, "/signup", "200", r#"{"shop":{"id":20}}"#)),
        (21, seawall.admin("POST", "/created").json(r#"{"paths":["/shops/21"]}"#)),
    ] {
        assert_eq!(shop(&seawall, id).await, 404, "{id}");
        create.await;
        assert_eq!([shop(&seawall, id).await, shop(&seawall, 999).await], [200, 404], "{id}");
    }
}

#[tokio::test]
async fn an_id_in_a_response_is_learned_and_proves_nothing() {
    for (id, target, status, reply) in [
        (13, "/shops", "201", r#"{"id":13}"#),
        (14, "/shops/", "200", r#"{"data":{"id":"14"}}"#),
        (15, "/SHOPS.json", "200", r#"{"code":200,"data":15}"#),
        (17, "/shops", "201", r#"[{"id":16},{"id":17}]"#),
        (u64::MAX, "/shops", "201", r#"{"id":18446744073709551615}"#),
        (19, "/shops/19", "201", ""),
        (22, "/shops/bulk", "200", r#"[{"id":22}]"#),
        (23, "/shops/1/copy", "200", r#"{"id":23}"#),
    ] {
        let (_upstream, seawall, _loads) = start("").await;
        post(&seawall, target, status, reply).await;
        assert_eq!([shop(&seawall, id).await, shop(&seawall, 999).await], [200, 429], "{id}");
    }
}

#[tokio::test]
async fn a_new_slug_is_learned_or_else_raises_doubt() {
    for (method, target, status, reply, expected) in [
        ("POST", "/shops", "201", r#"{"id":4,"slug":"c#"}"#, [200, 429]),
        ("POST", "/shops", "201", r#"{"id":4}"#, [429, 429]),
        ("POST", "/shops", "200", r#"{"data":"ok"}"#, [429, 429]),
        ("PATCH", "/shops/a", "200", r#"{"id":1,"slug":"c#"}"#, [200, 404]),
        ("PATCH", "/shops/a", "200", r#"{"data":{"slug":"a"}}"#, [404, 404]),
        ("PATCH", "/shops/a", "200", r#"{"id":"x1","data":"ok"}"#, [429, 429]),
        ("PATCH", "/shops/a", "204", "", [429, 429]),
        ("PUT", "/shops/a", "204", "", [429, 429]),
        ("PUT", "/shops/a", "201", "", [404, 404]),
        ("DELETE", "/shops/a", "204", "", [404, 404]),
        ("POST", "/shops/bulk", "200", r#"[{"slug":"c#"}]"#, [200, 429]),
        ("PUT", "/shops/c%23", "201", "", [200, 404]),
        ("POST", "/shops/bulk", "201", "", [429, 429]),
        ("POST", "/shops/a", "201", "", [429, 429]),
    ] {
        let (_upstream, seawall, _loads) = start_listing(r#"[{"slug":"a"},{"slug":"b"}]"#, "ids = '$[*].slug'").await;
        seawall.request(method, target).header("reply-status", status).header("reply-body", reply).await;
        let seen = [seawall.get("/shops/c%23").await.status, seawall.get("/shops/d").await.status];
        assert_eq!(seen, expected, "{method} {target} {status} {reply}");
    }
}

#[tokio::test]
async fn an_id_of_two_parts_takes_its_last_from_the_member_of_that_name() {
    let repos = "[[route]]\npath = '/repos/{org}/{name}'\nshared = true\n\
        gate = { source = '/ids', id = '{org}/{name}', verify = '0/s' }";
    for (reply, expected) in [(r#"{"id":123,"name":"new"}"#, [200, 429]), (r#"{"id":123}"#, [429, 429])] {
        let (_upstream, seawall, _loads) = start_listing("acme/old\n", repos).await;
        post(&seawall, "/repos/acme", "201", reply).await;
        assert_eq!([seawall.get("/repos/acme/new").await.status, seawall.get("/repos/acme/x").await.status], expected);
    }
}

#[tokio::test]
async fn a_location_is_resolved_as_a_client_would() {
    let (_upstream, seawall, _loads) = start("").await;
    let mut unknown = Vec::new();
    for (id, target, location) in [
        (10, "/signup", "shops/10"),
        (11, "/signup", "./shops/11"),
        (12, "/forms/shop", "../shops/12"),
        (13, "/signup", "../../shops/13#top"),
        (14, "/signup", "HTTP://API.test/shops/14"),
        (15, "/signup", "http://elsewhere.test/shops/15"),
    ] {
        post(&seawall, target, "201", "").header("reply-with", format!("location: {location}")).await;
        unknown.extend((shop(&seawall, id).await != 200).then_some(id));
    }
    assert_eq!(unknown, [15]);
}

#[tokio::test]
async fn a_write_that_made_no_row_raises_no_doubt() {
    let rules = "[[write]]\npath = '/shops'\nrejected_when = '@.code == 400'\n\
                 [[write]]\npath = '/shops/{id}/reviews'\ncreates = '/shops/{id}/reviews/{response:$.review}'";
    let (_upstream, seawall, _loads) = start(rules).await;
    post(&seawall, "/shops", "422", r#"{"id":10}"#).await;
    post(&seawall, "/shops", "200", r#"{"code":400,"id":10}"#).await;
    post(&seawall, "/shops/1/reviews", "201", r#"{"review":10}"#).await;
    post(&seawall, "/orders", "201", r#"{"id":10}"#).await;
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        seawall.request(method, "/shops/2").await;
    }
    assert_eq!(shop(&seawall, 10).await, 404);
}

#[tokio::test]
async fn a_load_that_began_before_a_create_does_not_lose_it() {
    let (upstream, seawall, loads) = start("reload = '1s'").await;
    eventually("a reload", async || upstream.count_of("/ids") >= 2).await;
    post(&seawall, "/shops", "201", "").header("reply-with", "location: /shops/10").await;
    assert_eq!(shop(&seawall, 10).await, 200);
    let begun = upstream.count_of("/ids");
    loads.open();
    eventually("the load after it", async || upstream.count_of("/ids") > begun).await;
    assert_eq!([seawall.get("/shops/10?uncached").await.status, shop(&seawall, 999).await], [200, 404]);
}

#[tokio::test]
async fn a_create_whose_id_is_unseen_raises_doubt() {
    let owners = "[[route]]\npath = '/owners/{owner}'\nshared = true\ngate = { pattern = '[0-9]+' }";
    let mut trusted = Vec::new();
    for (config, target, status, reply) in [
        ("", "/shops", "201", ""),
        ("", "/shops", "500", ""),
        ("", "/shops", "hang-up", ""),
        ("", "/shops", "200", r#"{"data":"ok"}"#),
        ("pattern = '[0-9]+'", "/shops", "200", r#"{"data":"ok"}"#),
        ("", "/shops", "200", r#"{"data":1}"#),
        (owners, "/shops", "201", r#"{"number":10,"owner":5}"#),
        ("", "/shops/bulk", "201", ""),
        ("", "/shops/bulk", "200", r#"{"inserted":3}"#),
        ("", "/shops/1/copy", "204", ""),
        ("", "/shops/1:copy", "200", ""),
        ("", "/shops;v=2", "202", ""),
        ("", "/shops:batchCreate", "200", ""),
        ("", "/shops.xml", "201", ""),
        ("", "/shops()", "201", ""),
        ("", "/shops/import", "201", r#"{"id":7,"data":3}"#),
        ("[[write]]\npath = '/signup'\ncreates = '/shops/{response:$.id}'", "/signup", "200", "{}"),
    ] {
        let (_upstream, seawall, _loads) = start(config).await;
        post(&seawall, target, status, reply).await;
        if shop(&seawall, 10).await != 429 {
            trusted.push((config, target, status, reply));
        }
    }
    assert_eq!(trusted, []);
}

#[tokio::test]
async fn a_location_must_name_a_row_other_than_the_one_written_beneath() {
    for (location, expected) in [("/shops/1", 429), ("/shops/1/copy/5", 429), ("/jobs/5", 429), ("/shops/5", 404)] {
        let (_upstream, seawall, _loads) = start("").await;
        post(&seawall, "/shops/1/copy", "303", "").header("reply-with", format!("location: {location}")).await;
        assert_eq!(shop(&seawall, 10).await, expected, "{location}");
    }
}

#[tokio::test]
async fn a_location_of_a_known_row_does_not_name_the_new_one() {
    for (target, status) in [("/shops", "303"), ("/shops", "201"), ("/shops/1", "201"), ("/shops/2/copy", "303")] {
        let (_upstream, seawall, _loads) = start("").await;
        post(&seawall, target, status, "").header("reply-with", "location: /shops/1").await;
        assert_eq!(shop(&seawall, 10).await, 429, "{target} {status}");
    }
}

#[tokio::test]
async fn a_post_to_a_known_row_teaches_the_row_that_it_answers_with() {
    let (_upstream, seawall, _loads) = start("").await;
    post(&seawall, "/shops/1", "200", r#"{"id":10}"#).await;
    assert_eq!([shop(&seawall, 10).await, shop(&seawall, 999).await], [200, 404]);
}

#[tokio::test]
async fn a_location_that_names_no_row_leaves_doubt_until_the_next_load() {
    let (_upstream, seawall, loads) = start("").await;
    post(&seawall, "/shops", "303", "").header("reply-with", "location: /shops/new").await;
    let unsure = seawall.get("/shops/10").await;
    assert_eq!((unsure.status, unsure.header("retry-after").is_some()), (429, true));
    assert_eq!(shop(&seawall, 1).await, 200);
    loads.open();
    repeat_until(seawall.get("/shops/10"), |response| response.status == 404).await;
}

#[tokio::test]
async fn an_announced_row_ends_its_null_and_its_lists() {
    let (_upstream, seawall, _loads) = start(CATCH_ALL).await;
    let announce = |body| seawall.admin("POST", "/created").json(body);
    for faulty in [r#"{"paths":[]}"#, r#"{"paths":["/shops/10","shops/11"]}"#, r#"{"ids":[10]}"#] {
        assert_eq!([announce(faulty).await.status, shop(&seawall, 10).await], [400, 404], "{faulty}");
    }
    let ended = ["/users/absent", "/users/absent/orders", "/users"];
    seawall.assert_ends(announce(r#"{"paths":["/users/absent"]}"#), &ended, &["/users/7", "/shops/1"]).await;
}

#[tokio::test]
async fn the_next_load_does_not_rule_out_a_row_that_was_only_accepted() {
    let (upstream, seawall, loads) = start("reload = '1s'").await;
    loads.open();
    post(&seawall, "/shops", "202", "").await;
    let begun = upstream.count_of("/ids");
    eventually("three more loads", async || upstream.count_of("/ids") >= begun + 3).await;
    assert_eq!(shop(&seawall, 10).await, 429);
}

#[tokio::test]
async fn a_known_id_in_the_path_gets_no_flood_past_the_gate() {
    let upstream = Upstream::answering(|call| match call.path() {
        "/ids" => Reply::ok("1\n2\n"),
        path if path.starts_with("/shops/2") => Reply::ok(""),
        _ => Reply::status(404),
    })
    .await;
    for form in ["/shops/1;N", "/shops/N%2F..%2F1", "/shops/1.N"] {
        let seawall = Seawall::start(&upstream, GATED).await;
        for real in 0..20 {
            assert_eq!(seawall.get(&format!("/shops/2;v={real}")).await.status, 200);
        }
        let mut refused = 0;
        for id in 100..140 {
            refused += usize::from(seawall.get(&form.replace('N', &id.to_string())).await.status == 429);
        }
        assert!(refused >= 20, "{form}: {refused}");
    }
}
