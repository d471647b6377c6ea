//! Sharing among logged-in callers: who gets whose answer, and what a check and a route's test allow.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::json;

use crate::database::{self, following, postgres_with_shops};
use crate::fleet::instances;
use crate::harness::*;

const REFUTED: &str = "shared_by does not hold";

/// `auth` holds further keys of `[auth]`.
fn config(auth: &str) -> String {
    format!(
        "workers = 1
        write = [{{ path = '/{{*rest}}', settle = '0s' }}]
        route = [{{ path = '/{{*rest}}', ttl = '1h', shared_by = '{{auth:$.role}}' }}]
        [auth]
        check = '/me'
        {auth}\n"
    )
}

/// A token such as `staff-7` logs in that user with that role, and `staff-7+2` is the same user's second login.
/// A page says which role it was made for. Beneath `/own` it also names its user.
#[derive(Clone, Default)]
struct App(Arc<Mutex<AppState>>);

#[derive(Default)]
struct AppState {
    /// By user, in place of the role in the token. `revoked` ends the login.
    roles: HashMap<String, &'static str>,
    /// Answers the checks of one user, or with the empty name those without credentials.
    check_replies: HashMap<String, Reply>,
    held_pages: Option<Barrier>,
    version: u32,
}

impl App {
    async fn start() -> (App, Upstream) {
        let app = App::default();
        let state = app.0.clone();
        (app, Upstream::answering(move |call| state.lock().answer(&call)).await)
    }

    fn set_role(&self, user: &str, role: &'static str) {
        self.0.lock().roles.insert(user.to_owned(), role);
    }

    fn answer_checks_of(&self, user: &str, reply: Reply) {
        self.0.lock().check_replies.insert(user.to_owned(), reply);
    }
}

impl AppState {
    fn answer(&mut self, call: &Call) -> Reply {
        let bearer = call.header("authorization").and_then(|value| value.strip_prefix("Bearer "));
        let session = call.header("cookie").and_then(|line| line.split("; ").find_map(|it| it.strip_prefix("sid=")));
        let user = bearer.or(session).unwrap_or_default().split(['+', '.']).next().unwrap();
        let role = self.roles.get(user).copied().or(user.split_once('-').map(|(role, _)| role)).unwrap_or("guest");
        if call.path() == "/me" {
            return match self.check_replies.get(user) {
                Some(reply) => reply.clone(),
                None if role == "revoked" => Reply::status(401),
                None => Reply::json(json!({ "id": user, "role": role, "phone": "555-0100" })),
            };
        }
        if call.method != "GET" {
            self.version += 1;
            return Reply::status(204);
        }
        let reply = match role {
            "revoked" => Reply::status(401),
            _ if call.path().starts_with("/own") => Reply::ok(format!("{role} {user}")),
            _ if call.path().starts_with("/versioned") => Reply::ok(format!("{role} {}", self.version)),
            _ if call.path().starts_with("/signed") => Reply::ok(role).header("x-for", user),
            _ if call.path() == format!("/forbidden/{user}") => Reply::status(403),
            _ => Reply::ok(role),
        };
        let reply = reply.header("vary", "Authorization, Cookie");
        self.held_pages.iter().fold(reply, Reply::after)
    }
}

fn get(seawall: &Seawall, token: &str, target: &str) -> Request {
    seawall.get(target).header("authorization", format!("Bearer {token}"))
}

/// The sample and the 20 fetches that match it.
async fn pass_test(seawall: &Seawall, target: &str) {
    for number in 0..=20 {
        assert!(get(seawall, &format!("tester-{number}"), target).await.was_stored());
    }
    assert_eq!(state(seawall).await, "sharing");
}

async fn state(seawall: &Seawall) -> String {
    let metrics = seawall.admin("GET", "/metrics").await;
    let line = metrics.text().lines().find(|line| line.starts_with("seawall_shared_by_state{") && line.ends_with(" 1"));
    line.unwrap().split('"').nth(3).unwrap().to_owned()
}

async fn sharing(auth: &str) -> (App, Upstream, Seawall) {
    let (app, upstream) = App::start().await;
    let seawall = Seawall::start(&upstream, &config(auth)).await;
    pass_test(&seawall, "/first").await;
    (app, upstream, seawall)
}

#[track_caller]
fn assert_got(response: Response, text: &str, is_hit: bool) {
    assert_eq!((response.text(), response.is_hit()), (text, is_hit), "{response:?}");
}

#[tokio::test]
async fn callers_share_within_their_group_and_no_further() {
    let (_, upstream, seawall) = sharing("ttl = '1h'").await;
    for role in ["staff", "Staff", "partner"] {
        assert_got(get(&seawall, &format!("{role}-1"), "/page").await, role, false);
        assert_eq!(
            upstream.calls().iter().rfind(|call| call.target == "/page").unwrap().header("authorization"),
            Some(&*format!("Bearer {role}-1"))
        );
        assert_got(get(&seawall, &format!("{role}-2"), "/page").await, role, true);
        assert_got(seawall.get("/page").header("cookie", format!("sid={role}-3; csrf=3")).await, role, true);
    }
    assert_got(seawall.get("/page").await, "guest", false);
    assert_got(seawall.get("/page").header("cookie", "_ga=1").await, "guest", true);
    assert_got(get(&seawall, "staff-2", "/page").header("x-tenant", "b").await, "staff", false);
    // The app takes these for no login, so they have only their own copies.
    for token in ["junk", "guest-1"] {
        assert_got(get(&seawall, token, "/page").await, "guest", false);
        assert_got(get(&seawall, token, "/page").await, "guest", true);
    }
    for user in ["staff-1", "staff-2"] {
        assert_eq!(get(&seawall, user, "/me").await.json()["id"], user);
    }

    let explain = "/explain?url=http://api.test/page&header=Authorization:+Bearer+staff-2";
    let explained = seawall.admin("GET", explain).await.json();
    assert_eq!((&explained["decision"], &explained["shared_by"]["verdict"]), (&json!("hit"), &json!("shared")));
    assert!(!explained.to_string().contains("staff"));
}

#[tokio::test]
async fn other_cookies_still_split_a_group_where_sessions_are_listed() {
    let (_, _upstream, seawall) = sharing("[cache]\nsession_cookies = ['sid']").await;
    let read = |cookies| seawall.get("/page").header("cookie", cookies);
    assert_got(read("sid=staff-1; lang=de").await, "staff", false);
    assert_got(read("sid=staff-2; lang=de").await, "staff", true);
    assert_got(read("sid=staff-2; lang=fr").await, "staff", false);
}

#[tokio::test]
async fn a_false_claim_leaks_nothing_to_many_callers_at_once() {
    let (app, upstream) = App::start().await;
    let seawall = Seawall::start(&upstream, &config("").replace("workers = 1", "workers = 2")).await;
    let users: Vec<String> = (0..60).map(|number| format!("staff-{number}")).collect();
    let held = Barrier::new();
    app.0.lock().held_pages = Some(held.clone());
    let crowd = begin_all(users.iter().map(|user| get(&seawall, user, "/own/0"))).await;
    eventually("a fetch for each caller", async || upstream.count_of("/own/0") == users.len()).await;
    held.open();
    for (user, response) in users.iter().zip(responses(crowd).await) {
        assert_eq!(response.text(), format!("staff {user}"));
    }
    let reads = users.iter().map(async |user| {
        for page in 0..10 {
            assert_eq!(get(&seawall, user, &format!("/own/{}", page % 5)).await.text(), format!("staff {user}"));
        }
    });
    join_all(reads).await;
    assert!(seawall.wait_for_log(REFUTED).await.contains("different bodies"));
    assert!(get(&seawall, "staff-1", "/own/1").await.is_hit());
    assert!(!seawall.log().contains("staff"));
}

#[tokio::test]
async fn one_users_many_logins_prove_nothing() {
    let (_, upstream) = App::start().await;
    let seawall = Seawall::start(&upstream, &config("")).await;
    for login in 0..30 {
        assert_got(get(&seawall, &format!("staff-1+{login}"), "/own").await, "staff staff-1", false);
    }
    assert_got(get(&seawall, "staff-2", "/own").await, "staff staff-2", false);
}

#[tokio::test]
async fn a_header_that_differs_within_a_group_does_not_cross() {
    let (_, upstream) = App::start().await;
    let seawall = Seawall::start(&upstream, &config("")).await;
    pass_test(&seawall, "/signed").await;
    assert_eq!(get(&seawall, "staff-1", "/signed").await.header("x-for"), Some("staff-1"));
    let shared = get(&seawall, "staff-2", "/signed").await;
    assert_eq!((shared.is_hit(), shared.header("x-for")), (true, None));
}

#[tokio::test]
async fn a_spot_check_refutes_the_claim_on_every_instance_until_a_reload() {
    let ((_, upstream), redis) = (App::start().await, Redis::start(Deployment::Single).await);
    let [a, b] = instances(&upstream, &format!("{}\n{}", redis.config(""), config("ttl = '1h'"))).await;
    pass_test(&a, "/first").await;
    pass_test(&b, "/second").await;
    assert_got(get(&a, "staff-1", "/page").await, "staff", false);
    assert_eq!(get(&b, "staff-2", "/page").await.detail(), Some("redis"));
    assert_eq!(upstream.count_of("/page"), 1);

    get(&a, "staff-1", "/forbidden/staff-2").await;
    for _ in 0..200 {
        get(&a, "staff-2", "/forbidden/staff-2").await;
    }
    assert!(a.wait_for_log(REFUTED).await.contains("different access"));
    assert!(b.wait_for_log(REFUTED).await.contains("another instance"));
    for (seawall, user) in [(&a, "staff-3"), (&b, "staff-4")] {
        assert_eq!(get(seawall, "staff-2", "/forbidden/staff-2").await.status, 403);
        assert_got(get(seawall, user, "/page").await, "staff", false);
        assert!(seawall.admin("GET", "/stats").await.text().contains(REFUTED));
    }

    a.signal(Signal::HUP);
    eventually("another try", async || state(&a).await == "testing").await;
    pass_test(&a, "/third").await;
    assert_got(get(&a, "staff-5", "/page").await, "staff", false);

    // A body of "tester" is followed by a checksum, which may begin with a dash.
    let token = regex::Regex::new("tester-[0-9]").unwrap();
    for key in redis.keys("*").await {
        let dump: Option<Vec<u8>> = redis.servers[0].call(&format!("DUMP {key}")).await;
        let stored = key + &String::from_utf8_lossy(&dump.unwrap_or_default());
        assert!(!stored.contains("555-0100") && !stored.contains("Bearer") && !token.is_match(&stored), "{stored}");
    }
}

#[tokio::test]
async fn a_reload_keeps_a_passed_test_unless_the_check_changes() {
    let (_, _upstream, seawall) = sharing("").await;
    get(&seawall, "staff-1", "/page").await;
    seawall.signal(Signal::HUP);
    seawall.wait_for_log(r#""message":"reloaded""#).await;
    assert_got(get(&seawall, "staff-2", "/page").await, "staff", true);

    let file = seawall.directory.path().join("seawall.toml");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap().replace("\"/me\"", "\"/me?v=2\"")).unwrap();
    seawall.signal(Signal::HUP);
    eventually("a new test", async || state(&seawall).await == "testing").await;
    assert_got(get(&seawall, "staff-2", "/page").await, "staff", false);
}

#[tokio::test]
async fn a_write_or_a_promotion_explains_a_difference() {
    let (app, upstream) = App::start().await;
    let seawall = Seawall::start(&upstream, &config("ttl = '1h'")).await;
    assert_got(get(&seawall, "staff-1", "/versioned").await, "staff 0", false);
    seawall.request("PUT", "/versioned").await;
    assert_got(get(&seawall, "staff-2", "/versioned").await, "staff 1", false);
    app.set_role("staff-1", "admin");
    assert_got(get(&seawall, "staff-1", "/versioned").await, "admin 1", false);
    for number in 3..23 {
        assert_got(get(&seawall, &format!("staff-{number}"), "/versioned").await, "staff 1", false);
    }
    eventually("the test to be passed", async || state(&seawall).await == "sharing").await;
}

#[tokio::test]
async fn a_promoted_user_does_not_fill_the_old_group() {
    let (app, upstream, seawall) = sharing("ttl = '1h'").await;
    for user in ["staff-1", "staff-2"] {
        get(&seawall, user, "/other").await;
    }
    app.set_role("staff-1", "admin");
    let held = Barrier::new();
    app.0.lock().held_pages = Some(held.clone());
    let both = ["staff-1", "staff-2"].map(|user| get(&seawall, user, "/page"));
    let [promoted, waiter] = &seawall.together(&upstream, &held, both).await[..] else { panic!("not two") };
    assert_eq!((promoted.text(), promoted.detail()), ("admin", Some("group-unconfirmed")));
    assert_eq!(waiter.text(), "staff");
    assert_got(get(&seawall, "staff-3", "/page").await, "staff", true);
    assert_got(get(&seawall, "staff-1", "/page").await, "admin", false);
}

#[tokio::test]
async fn a_revoked_login_reads_for_no_longer_than_the_checks_ttl() {
    let (app, _upstream, shares) = sharing("ttl = '1s'").await;
    let (testing_app, upstream) = App::start().await;
    let tests = Seawall::start(&upstream, &config("ttl = '1s'")).await;
    let users = ["staff-1", "staff-2", "staff-3"];
    for (app, seawall) in [(&app, &shares), (&testing_app, &tests)] {
        app.answer_checks_of("staff-3", Reply::json(json!({ "role": null })));
        for user in users {
            repeat_until(get(seawall, user, "/page"), Response::is_hit).await;
        }
        // One app refuses a dead login, and another takes it for none.
        app.set_role("staff-1", "revoked");
        app.set_role("staff-2", "guest");
        app.set_role("staff-3", "revoked");
    }
    outlive(1000).await;
    for seawall in [&shares, &tests] {
        let got = join_all(users.map(|user| get(seawall, user, "/page").into_future())).await;
        assert_eq!((got[0].status, got[1].text(), got[2].status), (401, "guest", 401));
    }
}

#[tokio::test]
async fn a_login_ends_at_once_with_its_own_write_a_401_or_its_expiry() {
    let (app, _upstream, seawall) = sharing("ttl = '1h'").await;
    let expiry = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() + 1.0;
    let jwt = format!("staff-3.{}.signature", URL_SAFE_NO_PAD.encode(json!({ "exp": expiry }).to_string()));
    for (token, user) in [(&*jwt, "staff-3"), ("staff-1", "staff-1"), ("staff-2", "staff-2")] {
        assert_eq!(get(&seawall, token, "/page").await.text(), "staff");
        app.set_role(user, "revoked");
    }
    seawall.request("POST", "/logout").header("authorization", "Bearer staff-1").await;
    assert_eq!(get(&seawall, "staff-2", "/uncached").await.status, 401);
    outlive(1000).await;
    for token in ["staff-1", "staff-2", &jwt] {
        assert_eq!(get(&seawall, token, "/page").await.status, 401, "{token}");
    }
}

#[tokio::test]
async fn a_failing_or_slow_check_widens_nothing() {
    let (app, _upstream, seawall) = sharing("ttl = '1h'").await;
    assert_got(get(&seawall, "staff-0", "/own").await, "staff staff-0", false);
    let (staff, never) = (json!({ "role": "staff" }).to_string(), Barrier::new());
    let failures = [
        Reply::status(500).body(&*staff),
        Reply::status(429).body(&*staff),
        Reply::status(203).body(&*staff),
        Reply::status(302).header("location", "/me"),
        Reply::hang_up(),
        Reply::ok("<html>"),
        Reply::json(&staff[..staff.len() - 1]),
        Reply::json(&staff).cut_off(),
        Reply::json(&staff).body(" ".repeat(300 << 10)),
        Reply::json(&staff).after(&never),
        Reply::json(&staff).pause(&never).body(" "),
    ];
    let callers = failures.into_iter().enumerate().map(async |(index, reply)| {
        let user = format!("staff-{}", index + 1);
        app.answer_checks_of(&user, reply);
        assert_got(get(&seawall, &user, "/own").await, &format!("staff {user}"), false);
    });
    join_all(callers).await;
    assert!(seawall.admin("GET", "/metrics").await.text().contains(r#"result="failed"} 7"#));
}

#[tokio::test]
async fn nobody_shares_while_the_anonymous_value_is_unknown() {
    let (app, upstream) = App::start().await;
    app.answer_checks_of("", Reply::status(503));
    let seawall = Seawall::start(&upstream, &config("")).await;
    for number in 0..30 {
        assert_got(get(&seawall, &format!("staff-{number}"), "/page").await, "staff", false);
    }
}

#[tokio::test]
async fn one_check_serves_all_of_a_callers_reads() {
    let (app, upstream, seawall) = sharing("ttl = '1h'\nbody = '{\"query\":\"{ role }\"}'").await;
    get(&seawall, "staff-1", "/page").await;
    let held = Barrier::new();
    app.answer_checks_of("staff-2", Reply::json(json!({ "role": "staff" })).after(&held));
    let before = upstream.count();
    let reads = (0..20).map(|_| get(&seawall, "staff-2", "/page").header("if-none-match", "\"a\""));
    assert!(seawall.together(&upstream, &held, reads).await.iter().all(Response::is_hit));
    let check = upstream.last_call();
    assert_eq!((upstream.count(), &*check.method, check.text()), (before + 1, "POST", r#"{"query":"{ role }"}"#));
    assert_eq!((check.header("host"), check.header("if-none-match")), (Some("api.test"), None));
}

#[tokio::test]
async fn the_database_keeps_checks_current() {
    let ((app, upstream), postgres) = (App::start().await, postgres_with_shops().await);
    postgres.sql("UPDATE shops SET name = 'staff-' || id").await;
    let auth = config("ttl = '1h'\ndepends_on = ['shops.name = {response:$.id}']");
    let auth = auth.replace("ttl = '1h', ", "ttl = '1h', depends_on = [], ");
    let seawall = following(&upstream, &(auth + &database::config(&postgres.url(), ""))).await;
    pass_test(&seawall, "/first").await;
    for user in ["staff-1", "staff-2"] {
        get(&seawall, user, "/other").await;
    }
    assert!(get(&seawall, "staff-1", "/page").await.was_stored());

    app.set_role("staff-1", "admin");
    postgres.sql("UPDATE shops SET seen = 1 WHERE id = 1").await;
    assert_eq!(get(&seawall, "staff-1", "/new").await.text(), "admin");
    assert_got(get(&seawall, "staff-2", "/new").await, "staff", false);
    assert_got(get(&seawall, "staff-1", "/page").await, "admin", false);
    let is_check_of_other =
        |call: &&Call| call.target == "/me" && call.header("authorization") == Some("Bearer staff-2");
    assert_eq!(upstream.calls().iter().filter(is_check_of_other).count(), 1, "its fill needed no second check");
}

#[tokio::test]
async fn check_refuses_a_shared_by_that_could_not_work() {
    let auth = "auth.check = '/me'\n";
    let cases = [
        ("", "shared_by = '{auth:$.role}'", "add an [auth] table"),
        (auth, "shared_by = '$.role'", "only the check's answer"),
        (auth, "shared_by = ['{auth:$.role}', '{jwt:org}']", "only the check's answer"),
        (auth, "shared_by = '{auth:$.role}'\nshared = true", "keep one of the two"),
        (auth, "tags = ['{auth:$.role}']", "only in shared_by"),
        ("auth.check = 'http://other/me'\n", "", "a path on the upstream"),
        ("auth = { check = '/me', body = '{ role }' }\n", "", "must be JSON"),
        ("auth = { check = '/me', depends_on = ['users'] }\n", "", "no database is followed"),
    ];
    for (top, route, message) in cases {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("upstream.url = 'http://app'\n{top}[[route]]\npath = '/a'\n{route}\n")).unwrap();
        let (code, printed) = run(&["check", file.path().to_str().unwrap()]).await;
        assert!(code != 0 && printed.contains(message), "{route}: {printed}");
    }
}
