//! An expired copy is served while a refresh runs, and covers for errors, within its windows.

use crate::harness::*;

const BRIEF: &str = "[[route]]\npath = '/{*rest}'\nttl = '100ms'\n";
const ONLY_FOR_ERRORS: &str = "stale_while_revalidate = '0s'\nstale_if_error = '5m'\n";

/// `v1` at first; then the failure that the path names.
fn failing(call: Call) -> Reply {
    match (call.nth, &call.path()[1..]) {
        (1, _) => Reply::ok("v1"),
        (_, "hang-up") => Reply::hang_up(),
        (_, "cut-off") => Reply::ok("v").cut_off(),
        (_, "timeout") => Reply::ok("late").after(&Barrier::new()),
        (_, "envelope") => Reply::json(r#"{"code":500}"#),
        (_, status) => Reply::status(status.parse().unwrap()),
    }
}

#[tokio::test]
async fn expiry_never_makes_a_hot_key_wait() {
    for window in ["'1m'", "'forever'"] {
        let held = Barrier::new();
        let upstream = Upstream::answering(held.holding(|call| match call.nth {
            1 => Reply::ok("v1"),
            _ => Reply::ok("v2").max_age(600),
        }))
        .await;
        let seawall = Seawall::start(&upstream, &format!("{BRIEF}stale_while_revalidate = {window}")).await;
        held.open();
        seawall.get("/a").await;
        held.shut();
        outlive(100).await;
        for response in responses(begin_all(vec![seawall.get("/a"); 20]).await).await {
            assert_eq!((response.text(), response.is_hit(), response.detail()), ("v1", true, Some("stale")));
        }
        held.open();
        assert!(repeat_until(seawall.get("/a"), |response| response.text() == "v2").await.is_hit());
        assert_eq!(upstream.count(), 2);
    }
}

#[tokio::test]
async fn a_refresh_whose_body_is_slow_is_still_the_only_one() {
    let midway = Barrier::new();
    let pause = midway.clone();
    let upstream = Upstream::answering(move |call| match call.nth {
        1 => Reply::ok("v1"),
        _ => Reply::status(200).max_age(600).chunk("v").pause(&pause).chunk("2"),
    })
    .await;
    let seawall = Seawall::start(&upstream, &format!("{BRIEF}stale_while_revalidate = '1m'")).await;
    // Past the entry's lifetime, and then past the second that a body is waited for.
    for millis in [100, 1200, 100] {
        assert_eq!(seawall.get("/a").await.text(), "v1");
        outlive(millis).await;
    }
    midway.open();
    repeat_until(seawall.get("/a"), |response| response.text() == "v2").await;
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn nobody_waits_for_a_refresh_whose_body_has_stalled() {
    let upstream = Upstream::answering(|call| match call.nth {
        2 => Reply::status(200).chunk("v").pause(&Barrier::new()).chunk("2"),
        nth => Reply::ok(format!("v{nth}")),
    })
    .await;
    let seawall = Seawall::start(&upstream, &format!("{BRIEF}stale_while_revalidate = '1500ms'")).await;
    repeat_until(seawall.get("/a"), |response| response.text() == "v3").await;
}

#[tokio::test]
async fn past_its_window_a_copy_is_not_served() {
    let upstream = Upstream::answering(obliging).await;
    let seawall = Seawall::start(&upstream, BRIEF).await;
    seawall.get("/a").await;
    // The window is as long as the ttl.
    outlive(200).await;
    assert_eq!(seawall.get("/a").await.text(), "v2");
}

#[tokio::test]
async fn the_part_that_jitter_cuts_off_is_served_while_a_refresh_runs() {
    let upstream = Upstream::answering(|call| obliging(call).max_age(10_000).header("age", 9_900)).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/{id}', jitter = 0.9 }]").await;
    for id in 0..10 {
        seawall.get(&format!("/{id}")).await;
        let second = seawall.get(&format!("/{id}")).await;
        assert_eq!((second.text(), second.is_hit()), ("v1", true));
    }
}

#[tokio::test]
async fn a_stale_copy_covers_for_errors() {
    let upstream = Upstream::answering(failing).await;
    let config = format!("upstream.timeout = '2s'\n{BRIEF}{ONLY_FOR_ERRORS}error_when = '@.code == 500'");
    let seawall = Seawall::start(&upstream, &config).await;
    let failures = ["/429", "/500", "/502", "/503", "/504", "/hang-up", "/cut-off", "/timeout", "/envelope"];
    seawall.hits_among(&failures).await;
    outlive(100).await;
    for target in failures {
        let response = seawall.get(target).await;
        assert_eq!((response.status, response.text(), response.detail()), (200, "v1", Some("stale")), "{target}");
    }
    drop(upstream);
    assert_eq!(seawall.get("/500").await.text(), "v1");
}

#[tokio::test]
async fn the_upstreams_own_windows_and_prohibitions_win() {
    let upstream = Upstream::answering(|call| match call.nth {
        1 => Reply::ok("v1").cache_control(format!("max-age=1,{}", call.target.split('/').nth(2).unwrap())),
        _ => Reply::status(503),
    })
    .await;
    let route = "route = [{ path = '/route/{said}', stale_while_revalidate = '1m', stale_if_error = '1m' }]";
    let seawall = Seawall::start(&upstream, route).await;
    let cases = [
        ("/no-route/public", 200),
        ("/no-route/stale-if-error=60", 200),
        ("/no-route/stale-if-error=0", 503),
        ("/no-route/must-revalidate", 503),
        ("/route/public", 200),
        ("/route/must-revalidate", 503),
        ("/route/proxy-revalidate", 503),
        ("/route/stale-while-revalidate=0,stale-if-error=0", 503),
    ];
    seawall.hits_among(&cases.map(|(target, _)| target)).await;
    seawall.get("/no-route/stale-while-revalidate=60").await;
    outlive(1000).await;
    for (target, status) in cases {
        assert_eq!(seawall.get(target).await.status, status, "{target}");
    }
    assert!(seawall.get("/no-route/stale-while-revalidate=60").await.is_hit());
}

#[tokio::test]
async fn force_ttl_beats_a_prohibition() {
    let upstream = Upstream::answering(|call| failing(call).cache_control("max-age=0, must-revalidate")).await;
    let seawall = Seawall::start(&upstream, &format!("{BRIEF}force_ttl = true")).await;
    seawall.get("/503").await;
    outlive(200).await;
    assert_eq!(seawall.get("/503").await.text(), "v1");
}

#[tokio::test]
async fn an_entry_for_a_credential_has_no_stale_window_unless_the_route_sets_one() {
    for (settings, status) in [("", 503), ("stale_if_error = '5m'", 200)] {
        let upstream = Upstream::answering(failing).await;
        let seawall = Seawall::start(&upstream, &format!("{BRIEF}{settings}")).await;
        seawall.get("/503").header("x-api-key", "a").await;
        outlive(100).await;
        assert_eq!(seawall.get("/503").header("x-api-key", "a").await.status, status, "{settings}");
    }
}

#[tokio::test]
async fn deleted_still_served() {
    for windows in [ONLY_FOR_ERRORS, "stale_while_revalidate = 'forever'\n"] {
        let upstream = Upstream::answering(|call| match (call.nth, call.path()) {
            (2, "/no-store") => Reply::ok("v2").cache_control("no-store"),
            (1 | 2, _) => failing(call),
            _ => Reply::status(503),
        })
        .await;
        let seawall = Seawall::start(&upstream, &format!("{BRIEF}{windows}")).await;
        for target in ["/404", "/410", "/401", "/403", "/302", "/no-store"] {
            assert_eq!(seawall.get(target).await.text(), "v1");
            repeat_until(seawall.get(target), |response| response.text() != "v1").await;
            // Nor does the old body come back to cover for an error.
            repeat_until(seawall.get(target), |response| {
                assert_ne!(response.text(), "v1", "{target}");
                upstream.count_of(target) > 2
            })
            .await;
        }
    }
}

#[tokio::test]
async fn a_shared_route_that_varies_by_credential_has_no_window_either() {
    let upstream = Upstream::answering(|call| Reply::status(if call.nth == 1 { 200 } else { 503 })).await;
    let seawall = Seawall::start(&upstream, &format!("{BRIEF}shared = true\nvary = ['authorization']")).await;
    let get = || seawall.get("/a").header("authorization", "ann");
    get().await;
    outlive(120).await;
    assert_eq!(get().await.status, 503);
}
