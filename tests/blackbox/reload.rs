//! New settings in a running process.

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::*;

const RELOADED: &str = r#""message":"reloaded""#;
const REFUSED: &str = "not reloaded";
const SHOPS: &str = "[[route]]\npath = '/shops/{id}'\nttl = '5m'\nshared = true\n";
const ITEMS: &str = "[[route]]\npath = '/items/{id}'\nttl = '5m'\n";
const GATE: &str = "[route.gate]\nsource = '/ids'\nverify = '0/s'\n";

/// The file holds only `text`: flags give the addresses.
async fn start(upstream: &Upstream, text: &str) -> Seawall {
    Launch::flags(&upstream.url()).file("seawall.toml", text).args(&["--config", "seawall.toml"]).start().await
}

fn file(seawall: &Seawall) -> PathBuf {
    seawall.directory.path().join("seawall.toml")
}

/// Returns the line with `outcome` that `action` causes.
async fn logged(seawall: &Seawall, outcome: &str, action: impl FnOnce()) -> String {
    let lines = || seawall.log().lines().filter(|line| line.contains(outcome)).map(str::to_owned).collect::<Vec<_>>();
    let before = lines().len();
    action();
    eventually(outcome, async || lines().len() > before).await;
    lines().swap_remove(before)
}

async fn offer(seawall: &Seawall, text: &str, outcome: &str) -> String {
    fs::write(file(seawall), text).unwrap();
    logged(seawall, outcome, || seawall.signal(Signal::HUP)).await
}

async fn reload(seawall: &Seawall, text: &str) {
    offer(seawall, text, RELOADED).await;
}

/// Lists shops 1 and 2, whatever has been created since.
fn with_ids(call: Call) -> Reply {
    if call.path() == "/ids" { Reply::ok("1\n2\n") } else { obliging(call) }
}

fn is_gated(response: &Response) -> bool {
    response.header("proxy-status").is_some_and(|status| status.contains("gate"))
}

async fn until_gating(seawall: &Seawall) {
    let mut ids = 1000..;
    eventually("the gate", async || is_gated(&seawall.get(&format!("/shops/{}", ids.next().unwrap())).await)).await;
}

#[tokio::test]
async fn unchanged_routes_keep_their_entries() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = start(&upstream, &format!("{SHOPS}{ITEMS}")).await;
    let changed = format!("{}tags = ['item']\n# moved\n{}", ITEMS, SHOPS.replace("5m", "300s"));
    seawall.assert_ends(reload(&seawall, &changed), &["/items/1"], &["/shops/1"]).await;
    seawall.assert_ends(reload(&seawall, SHOPS), &["/items/1"], &["/shops/1"]).await;
    assert!(!seawall.get("/items/1").await.was_stored());
    seawall.assert_ends(reload(&seawall, &format!("cache.version = '2'\n{SHOPS}")), &["/shops/1"], &[]).await;
}

#[tokio::test]
async fn a_changed_file_is_noticed_however_it_is_saved() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = start(&upstream, SHOPS).await;
    let at = |name: &str| seawall.directory.path().join(name);
    let route = |name: &str| ITEMS.replace("items", name);
    logged(&seawall, RELOADED, || fs::write(file(&seawall), route("in-place")).unwrap()).await;
    assert!(seawall.get("/in-place/1").await.was_stored());

    // As a ConfigMap is mounted: the file is a link through `..data`, which is swapped.
    let link = |target: &str, name: &str| {
        symlink(target, at("new")).unwrap();
        fs::rename(at("new"), at(name)).unwrap();
    };
    for name in ["first", "second"] {
        fs::create_dir(at(name)).unwrap();
        fs::write(at(name).join("seawall.toml"), route(name)).unwrap();
    }
    link("first", "..data");
    logged(&seawall, RELOADED, || link("..data/seawall.toml", "seawall.toml")).await;
    assert!(seawall.get("/first/1").await.was_stored());
    logged(&seawall, RELOADED, || link("second", "..data")).await;
    assert!(seawall.get("/second/1").await.was_stored());
}

#[tokio::test]
async fn a_file_that_is_still_being_written_is_not_taken() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = start(&upstream, &format!("{SHOPS}{ITEMS}")).await;
    // Its twin starts later, so by the time that it has reloaded, the first has seen the half for as long.
    let twin = start(&upstream, SHOPS).await;
    seawall.prime(&["/items/1"]).await;
    fs::write(file(&seawall), SHOPS).unwrap();
    logged(&twin, RELOADED, || fs::write(file(&twin), ITEMS).unwrap()).await;
    logged(&seawall, RELOADED, || fs::write(file(&seawall), format!("{SHOPS}{ITEMS}# done")).unwrap()).await;
    assert!(seawall.get("/items/1").await.is_hit());
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_settings_and_says_why() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = start(&upstream, SHOPS).await;
    seawall.prime(&["/shops/1"]).await;
    for (text, why) in [
        ("", "the file is empty"),
        ("\u{feff}\r\n", "the file is empty"),
        ("[[route]]\npath = '/shops/{id}'\ntll = '5m'", "seawall.toml:3: unknown key `tll`"),
        ("[[route]]\npath = '/sho", "seawall.toml:2"),
        ("workers = 7\ncache.memory = '1MiB'", "workers, cache.memory needs a restart"),
        ("upstream.timeout = '1s'", "upstream.timeout needs a restart"),
        ("admin.token = 'hunter2", "seawall.toml:1"),
        ("admin.token = hunter2", "text needs quotes"),
        ("[redis]\nurl = redis://:hunter2@127.0.0.1:1", "text needs quotes"),
        ("upstream.max_fills = 1", "upstream.max_fills needs a restart"),
        ("redis = { url = 'redis://:hunter2@127.0.0.1:1', namespace = 'a' }", "[redis] needs a restart"),
        ("admin.token = 'hunter2'", "admin.token needs a restart"),
    ] {
        let line = offer(&seawall, text, REFUSED).await;
        assert!(line.contains(why) && !line.contains("hunter2"), "{line}");
        assert!(seawall.get("/shops/1").await.is_hit());
    }
    assert!(logged(&seawall, REFUSED, || fs::remove_file(file(&seawall)).unwrap()).await.contains("cannot be read"));
    let says = |value| move |metrics: &Response| metrics.text().contains(&format!("\nseawall_reload_failed {value}\n"));
    assert!(says(1)(&seawall.admin("GET", "/metrics").await));
    reload(&seawall, &format!("upstream.timeout = '1m'\n{SHOPS}")).await;
    repeat_until(seawall.admin("GET", "/metrics"), says(0)).await;
    assert!(seawall.get("/shops/1").await.is_hit());
}

#[tokio::test]
async fn flags_still_override_the_file() {
    let upstream = Upstream::answering(obliging).await;
    let launch = Launch::flags(&upstream.url()).file("seawall.toml", SHOPS);
    let seawall = launch.args(&["--config", "seawall.toml", "--ttl", "5m"]).start().await;
    let overridden = "listen = '127.0.0.1:1'\nupstream.url = 'http://127.0.0.1:2'";
    seawall.assert_ends(reload(&seawall, overridden), &["/shops/1"], &["/other"]).await;
}

#[tokio::test]
async fn sighup_without_a_file_is_survived() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::with_flags(&upstream, &[]).await;
    logged(&seawall, "no file to reload", || seawall.signal(Signal::HUP)).await;
    assert_eq!(seawall.get("/a").await.status, 200);
}

#[tokio::test]
async fn a_gate_keeps_its_filter_until_its_own_settings_change() {
    let upstream = Upstream::answering(with_ids).await;
    let with = |ttl, token| format!("{}{GATE}headers.authorization = '{token}'", SHOPS.replace("5m", ttl));
    let seawall = start(&upstream, &with("5m", "a")).await;
    seawall.request("POST", "/shops").header("reply-status", 201).header("reply-with", "location: /shops/3").await;
    reload(&seawall, &with("1m", "a")).await;
    assert!(is_gated(&seawall.get("/shops/9").await));
    assert_eq!(upstream.count_of("/ids"), 1);

    reload(&seawall, &with("1m", "b")).await;
    until_gating(&seawall).await;
    let load = upstream.calls().into_iter().rfind(|call| call.target == "/ids").unwrap();
    assert_eq!((load.nth, load.header("authorization")), (2, Some("b")));
    assert_eq!(seawall.get("/shops/3").await.status, 200, "the source does not list it yet");
}

#[tokio::test]
async fn a_removed_gate_stops_loading() {
    let upstream = Upstream::answering(|_| Reply::ok("1\n2\n")).await;
    let gated =
        |name: &str| format!("{}[route.gate]\nsource = '/{name}'\nreload = '50ms'\n", SHOPS.replace("shops", name));
    let seawall = start(&upstream, &[gated("kept"), gated("removed")].concat()).await;
    reload(&seawall, &gated("kept")).await;
    let [kept, removed] = ["/kept", "/removed"].map(|target| upstream.count_of(target));
    eventually("more loads", async || upstream.count_of("/kept") > kept + 6).await;
    assert!(upstream.count_of("/removed") <= removed + 1, "only a load under way may end");
}

#[tokio::test]
async fn a_write_in_flight_answers_to_the_new_rules_and_gates() {
    let held = Barrier::new();
    let writes = held.holding(obliging);
    let upstream =
        Upstream::answering(move |call| if call.method == "GET" { with_ids(call) } else { writes(call) }).await;
    let seawall = start(&upstream, SHOPS).await;
    let create = seawall.request("POST", "/shops").header("reply-body", r#"{"id": 3}"#).begin().await;
    upstream.wait_for_calls(1).await;
    let rule = "[[write]]\npath = '/shops'\ninvalidates = ['item:{response:$.id}']";
    reload(&seawall, &format!("{SHOPS}{GATE}{ITEMS}tags = ['item:{{id}}']\n{rule}")).await;
    until_gating(&seawall).await;
    let commit = async {
        held.open();
        create.response().await
    };
    assert_eq!(seawall.assert_ends(commit, &["/items/3"], &["/items/4"]).await.json()["id"], 3);
    assert_eq!(seawall.get("/shops/3").await.status, 200);
}

#[tokio::test]
async fn entries_from_before_a_route_had_tags_are_not_served() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = start(&upstream, &format!("{ITEMS}{SHOPS}{CATCH_ALL}")).await;
    let rule = "[[write]]\npath = '/edit'\ninvalidates = ['shop']\n";
    let reload_and_write = async {
        reload(&seawall, &format!("{rule}{ITEMS}{SHOPS}tags = ['shop']\n{CATCH_ALL}")).await;
        seawall.request("POST", "/edit").await
    };
    seawall.assert_ends(reload_and_write, &["/shops/7", "/SHOPS/7"], &["/items/1"]).await;
}

#[tokio::test]
async fn a_rollback_revives_no_entry_that_missed_a_write() {
    let upstream = Upstream::answering(obliging).await;
    let tagged = format!("{SHOPS}tags = ['shop']\n[[write]]\npath = '/edit'\ninvalidates = ['shop']\n");
    let seawall = start(&upstream, &tagged).await;
    let there_and_back = async {
        reload(&seawall, ITEMS).await;
        seawall.request("POST", "/edit").await;
        reload(&seawall, &tagged).await;
    };
    seawall.assert_ends(there_and_back, &["/shops/7"], &[]).await;
}

#[tokio::test]
async fn limits_keep_their_count_and_warm_entries_follow_the_file() {
    let upstream = Upstream::answering(obliging).await;
    let limited = |rate| format!("{ITEMS}limit.rate = '{rate}'\n");
    let warm = |id| format!("[[warm]]\nurl = 'http://api.test/shops/{id}'\n");
    let seawall = start(&upstream, &format!("{SHOPS}{}{}", limited("1/h"), warm(1))).await;
    assert!(seawall.get("/items/1").await.was_stored());
    reload(&seawall, &format!("{SHOPS}{}{}", limited("1/h"), warm(2))).await;
    assert_eq!(seawall.get("/items/2").await.status, 429);
    for fetches in 1..=3 {
        eventually("the new warm entry", async || upstream.count_of("/shops/2") >= fetches).await;
        seawall.admin("POST", "/purge").json(r#"{"prefixes": ["/shops"]}"#).await;
    }
    assert_eq!(upstream.count_of("/shops/1"), 1);
    reload(&seawall, &limited("9/h")).await;
    assert!(seawall.get("/items/1").await.is_hit() && seawall.get("/items/2").await.was_stored());
}

#[tokio::test]
async fn shadow_mode_and_the_access_log_are_switched_while_running() {
    let upstream = Upstream::answering(|call| obliging(call).max_age(300)).await;
    let seawall = start(&upstream, SHOPS).await;
    let targets = ["/shops/1", "/no-route"];
    seawall.prime(&targets).await;
    reload(&seawall, &format!("shadow = true\naccess_log = true\n{SHOPS}")).await;
    for _ in 0..2 {
        assert!(seawall.hits_among(&targets).await.is_empty());
    }
    seawall.wait_for_log("/no-route").await;
    reload(&seawall, SHOPS).await;
    assert!(seawall.hits_among(&targets).await.is_empty(), "a shadow copy was served");
    assert_eq!(seawall.hits_among(&targets).await, targets);
}

#[tokio::test]
async fn a_fleet_reloads_one_by_one_and_goes_on_sharing() {
    let (upstream, redis) = (Upstream::answering(obliging).await, Redis::start(Deployment::Single).await);
    let with = |ttl| format!("{}{}", redis.config(""), SHOPS.replace("5m", ttl));
    let (first, second) = (start(&upstream, &with("5m")).await, start(&upstream, &with("5m")).await);
    second.assert_ends(reload(&first, &with("6m")), &[], &["/shops/1"]).await;
    reload(&first, &with("5m")).await;
    let mut ids = 2..;
    eventually("an entry that both use", async || {
        let target = format!("/shops/{}", ids.next().unwrap());
        second.get(&target).await.was_stored() && first.get(&target).await.detail() == Some("redis")
    })
    .await;
}

#[tokio::test]
async fn a_gate_that_is_added_in_a_fleet_invents_no_404() {
    let upstream = Upstream::answering(|call| match (call.path(), call.nth) {
        ("/ids", 2..) => Reply::ok("1\n2\n3\n"),
        _ => with_ids(call),
    })
    .await;
    let mut redis = Redis::start(Deployment::Single).await;
    let plain = format!("{}{SHOPS}", redis.config(""));
    let gated = format!("{plain}{GATE}");
    let (first, second, third) =
        tokio::join!(start(&upstream, &gated), start(&upstream, &plain), start(&upstream, &plain));
    first.request("POST", "/shops").header("reply-body", r#"{"id": 3}"#).await;
    second.prime(&["/shops/1"]).await;
    reload(&second, &gated).await;
    until_gating(&second).await;
    assert_eq!(second.get("/shops/3").await.status, 200, "the filter in Redis is older than this row");

    // Without Redis, it cannot hear of the others' creates.
    redis.servers[0].kill();
    third.request("PUT", "/other").await;
    reload(&third, &gated).await;
    until_gating(&third).await;
    assert_eq!(third.get("/shops/4").await.status, 429);
}

#[tokio::test]
async fn a_hundred_reloads_under_load_fail_no_request() {
    let upstream = Upstream::answering(with_ids).await;
    let text = |round: usize| format!("{SHOPS}{GATE}{}", ITEMS.replace("5m", &format!("{}s", 300 + round % 3)));
    let seawall = start(&upstream, &text(0)).await;
    seawall.prime(&["/shops/1"]).await;
    let (answered, done) = (Cell::new(0), Cell::new(false));
    let client = async |(method, target): (&str, &str)| {
        let mut connection = seawall.connect().await;
        while !done.get() {
            assert_eq!(connection.send(seawall.request(method, target)).await.status, 200);
            answered.set(answered.get() + 1);
        }
    };
    let reloads = async {
        for round in 1..=100 {
            let before = answered.get();
            reload(&seawall, &text(round)).await;
            eventually("more traffic", async || answered.get() >= before + 10).await;
        }
        done.set(true);
    };
    let clients = [("GET", "/shops/1"), ("GET", "/items/1"), ("GET", "/items/2"), ("PUT", "/items/2"), ("GET", "/a")];
    tokio::join!(futures_util::future::join_all(clients.map(client)), reloads);
    assert_eq!((upstream.count_of("/shops/1"), upstream.count_of("/ids")), (1, 1));
}

#[tokio::test]
async fn advice_on_a_template_ends_once_it_is_corrected() {
    let upstream = Upstream::answering(obliging).await;
    let rule = |name| format!("[[write]]\npath = '/shops'\ninvalidates = ['shop:{{query:{name}}}']\n");
    let seawall = start(&upstream, &rule("di")).await;
    let is_advised = async || seawall.admin("GET", "/stats").await.text().contains("found nothing");
    seawall.request("POST", "/shops?id=1").await;
    reload(&seawall, &(rule("di") + SHOPS)).await;
    assert!(is_advised().await);
    reload(&seawall, &rule("id")).await;
    assert!(!is_advised().await);
}
