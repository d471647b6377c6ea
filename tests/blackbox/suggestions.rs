//! A user who does what shadow mode and the advice say gets right answers, and is led to the settings that buy hits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use serde_json::json;

use crate::advice::get_each;
use crate::database::{heard, postgres_with_shops, until_up};
use crate::harness::*;

/// Every answer is the number that the test last set.
async fn versioned(dress: fn(Reply) -> Reply) -> (Arc<AtomicU32>, Upstream) {
    let version = Arc::new(AtomicU32::new(0));
    let current = version.clone();
    (version, Upstream::answering(move |_| dress(Reply::json(current.load(Relaxed)))).await)
}

/// It varies on `Cookie`, as frameworks with sessions do. Every caller with a session is staff.
fn site_with_sessions(call: Call) -> Reply {
    let session = call.header("cookie").and_then(|cookies| cookies.split(';').next());
    let body = match call.path() {
        "/me" => json!({"id": session, "role": session.map(|_| "staff")}),
        _ => json!({}),
    };
    Reply::json(body).header("vary", "Cookie")
}

async fn visit(seawall: &Seawall, target: &str, user: u32, nth: u32) -> Response {
    let request = seawall.get(target).header("cookie", format!("session={user}; seen={nth}"));
    request.header("referer", format!("http://site.test/{nth}")).await
}

async fn admin_text(seawall: &Seawall, path: &str) -> String {
    seawall.admin("GET", path).await.text().to_owned()
}

fn launch_with(file: &str) -> Launch {
    Launch::bare().file("a.toml", file).args(&["--config", "a.toml", "--listen", "127.0.0.1:0"])
}

#[tokio::test]
async fn a_route_whose_copies_differed_stays_in_shadow_and_the_database_is_proposed() {
    let (version, upstream) = versioned(|reply| reply).await;
    for flags in [&["--shadow"][..], &["--shadow", "--ttl", "1h"]] {
        let shadow = Seawall::with_flags(&upstream, flags).await;
        get_each(&shadow, &["/shops/1", "/about"], 3).await;
        version.fetch_add(1, Relaxed);
        // One change makes most of the comparisons differ, and is no reason to give the path up.
        get_each(&shadow, &["/shops/1"], 5).await;
        let file = admin_text(&shadow, "/suggestions").await;
        assert!(file.contains("5 of 7 copies differed") && file.contains("--database URL"), "{file}");
        assert!(!admin_text(&shadow, "/stats").await.contains("do not cache this"));

        let seawall = launch_with(&file).start().await;
        get_each(&seawall, &["/shops/1", "/about"], 1).await;
        assert_eq!(seawall.hits_among(&["/shops/1", "/about"]).await, ["/about"], "{file}");
    }
}

#[tokio::test]
async fn shadow_mode_points_to_its_suggestions_and_proposes_no_untried_route() {
    let (_, upstream) = versioned(|reply| reply).await;
    let shadow = Seawall::with_flags(&upstream, &["--shadow"]).await;
    get_each(&shadow, &["/shops/1"], 2).await;
    shadow.wait_for_log("/suggestions").await;
    assert!(!shadow.log().contains("[[route]]") && !admin_text(&shadow, "/stats").await.contains("[[route]]"));
    assert!(admin_text(&shadow, "/shadow").await.contains("/suggestions"));
}

#[tokio::test]
async fn the_file_keeps_the_database_and_its_offered_settings_let_callers_share() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(site_with_sessions).await);
    let shadow = Seawall::with_flags(&upstream, &["--shadow", "--ttl", "1h", "--database", &postgres.url()]).await;
    for nth in 0..30 {
        visit(&shadow, "/shops/1", nth / 5, nth).await;
    }
    heard(&shadow, postgres.sql("DELETE FROM reviews")).await;
    let file = admin_text(&shadow, "/suggestions").await;
    assert!(!file.contains(&postgres.url()) && file.contains(r#"["public.reviews"]"#), "{file}");
    let uncommented = file.replace("\n# ", "\n## ").replace("\n#", "\n");
    assert!(!uncommented.contains("[\"cookie\""), "without session_cookies, all callers would be one: {file}");
    let uncommented =
        uncommented.replace("TABLES_AND_ROWS", "'shops.id = {id}'").replace("[\"referer\"]", "['referer', 'cookie']");
    let completed =
        uncommented.replace("COOKIES", "'session'").replace("PATH", "'/me'").replace("TABLES", "'sessions'");

    let seawall = launch_with(&completed).env("DATABASE_URL", &postgres.url()).start().await;
    until_up(&seawall, true).await;
    for user in 0..30 {
        visit(&seawall, "/shops/1", user, user).await;
    }
    assert!(visit(&seawall, "/shops/1", 30, 30).await.is_hit(), "{completed}");
    heard(&seawall, postgres.sql("UPDATE shops SET name = 'c' WHERE id = 2")).await;
    assert!(visit(&seawall, "/shops/1", 30, 30).await.is_hit());
    let checks = upstream.count_of("/me");
    heard(&seawall, postgres.sql("UPDATE shops SET name = 'c'")).await;
    assert!(visit(&seawall, "/shops/1", 30, 31).await.was_stored());
    assert_eq!(upstream.count_of("/me"), checks);
}

#[tokio::test]
async fn cookies_that_vary_still_splits_by_are_named_until_the_route_ignores_them() {
    let upstream = Upstream::answering(site_with_sessions).await;
    for (ignored, is_named) in [("'referer'", true), ("'referer', 'cookie'", false)] {
        let route = format!("route = [{{ path = '/shops/{{id}}', ttl = '1h', ignore_headers = [{ignored}] }}]");
        let seawall = Seawall::start(&upstream, &format!("cache.session_cookies = ['session']\n{route}")).await;
        for nth in 0..12 {
            assert_eq!(visit(&seawall, "/shops/1", 1, nth).await.is_hit(), nth > 0 && !is_named);
        }
        assert_eq!(admin_text(&seawall, "/stats").await.contains(r#"add \"cookie\" to the route's"#), is_named);
    }
}

#[tokio::test]
async fn a_cookie_that_fills_leave_out_is_not_blamed() {
    let upstream = Upstream::answering(site_with_sessions).await;
    let config = "cache.session_cookies = ['session']\nroute = [{ path = '/shops/{id}', ttl = '1h' }]";
    let seawall = Seawall::start(&upstream, config).await;
    for nth in 0..12 {
        seawall.get("/shops/1").header("cookie", format!("session=1; _ga={nth}")).await;
        seawall.request("PUT", "/shops/1").await;
    }
    assert!(!admin_text(&seawall, "/stats").await.contains("keeps changing"));
}

#[tokio::test]
async fn a_gate_is_proposed_where_many_ids_do_not_exist() {
    let upstream = Upstream::answering(|_| Reply::status(404)).await;
    for (gate, is_proposed) in [("", true), ("gate = { pattern = '[0-9]+' }", false)] {
        let route = format!("[[route]]\npath = '/shops/{{id}}'\nttl = '1h'\nshared = true\n{gate}");
        let seawall = Seawall::start(&upstream, &route).await;
        for id in 0..50 {
            seawall.get(&format!("/shops/{id}")).await;
        }
        assert_eq!(admin_text(&seawall, "/stats").await.contains("[route.gate]"), is_proposed);
    }
}

#[tokio::test]
async fn checks_that_cost_more_than_sharing_saves_are_named() {
    let upstream = Upstream::answering(site_with_sessions).await;
    let config = "auth.check = '/me'\nroute = [{ path = '/shops/{id}', ttl = '1h', shared_by = '{auth:$.role}' }]";
    let seawall = Seawall::start(&upstream, config).await;
    for user in 0..60 {
        visit(&seawall, &format!("/shops/{user}"), user, 0).await;
    }
    let stats = admin_text(&seawall, "/stats").await;
    assert!(stats.contains("120 checks of callers") && stats.contains("auth.depends_on"), "{stats}");
    for _ in 0..260 {
        visit(&seawall, "/shops/59", 59, 0).await;
    }
    assert!(!admin_text(&seawall, "/stats").await.contains("checks of callers"));
}

#[tokio::test]
async fn shadow_mode_counts_an_unseen_change_once_and_proposes_the_database_before_a_rule() {
    let answers: [fn(Reply) -> Reply; 3] = [
        |reply| reply,
        |reply| reply.cache_control("no-cache").header("etag", "\"a\""),
        |reply| reply.header("set-cookie", "bucket=a"),
    ];
    for dress in answers {
        let (version, upstream) = versioned(dress).await;
        let shadow = Seawall::with_flags(&upstream, &["--shadow", "--ttl", "50ms"]).await;
        shadow.get("/shops/1").await;
        shadow.request("POST", "/reviews").await;
        version.store(1, Relaxed);
        outlive(50).await;
        shadow.get("/shops/1").await;
        shadow.wait_for_log("follow the database with --database URL. Or, POST /reviews").await;
        // A second count would come as long after the request as the first.
        outlive(100).await;
        let metrics = admin_text(&shadow, "/metrics").await;
        let counts: Vec<_> = metrics.lines().filter(|line| line.starts_with("seawall_unseen_changes_total")).collect();
        assert!(counts.len() == 1 && counts[0].ends_with(" 1"), "{counts:?}");
    }
}
