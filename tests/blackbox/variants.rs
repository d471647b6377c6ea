//! What the upstream's own headers make of an entry: its variants, its validation and its age.

use crate::harness::*;

const MAX_VARIANTS: usize = 128;

/// Answers with the headers in `reply-with`, which no key holds without a `ttl`.
async fn start() -> (Upstream, Seawall) {
    let upstream = Upstream::answering(|call| {
        let is_current = call.header("if-none-match") == Some("\"v1\"");
        let reply = if is_current { Reply::status(304) } else { Reply::ok(format!("v{}", call.nth)) };
        let headers = call.headers.all("reply-with").into_iter().filter_map(|line| line.split_once(": "));
        headers.fold(reply, |reply, (name, value)| reply.header(name, value))
    })
    .await;
    let seawall = Seawall::start(&upstream, "").await;
    (upstream, seawall)
}

fn replied(seawall: &Seawall, target: &str, headers: &[&str]) -> Request {
    headers.iter().fold(seawall.get(target), |request, line| request.header("reply-with", line))
}

fn varying(seawall: &Seawall, names: &str) -> Request {
    replied(seawall, "/a", &["cache-control: max-age=300", &format!("vary: {names}")])
}

#[tokio::test]
async fn the_oldest_variant_gives_way_at_the_bound() {
    let (_upstream, seawall) = start().await;
    let variant = |n| varying(&seawall, "X-Theme").header("x-theme", n);
    for n in 0..=MAX_VARIANTS {
        assert!(variant(n).await.was_stored());
    }
    assert!(variant(1).await.is_hit() && variant(MAX_VARIANTS).await.is_hit());
    assert_eq!(variant(0).await.cache("fwd"), Some("vary-miss"));
}

#[tokio::test]
async fn callers_do_not_count_towards_the_bound() {
    let (_upstream, seawall) = start().await;
    for is_repeat in [false, true] {
        for n in 1..=MAX_VARIANTS + 5 {
            let response = varying(&seawall, "Cookie").header("cookie", format!("sid={n}")).await;
            assert_eq!((response.text(), response.is_hit()), (&*format!("v{n}"), is_repeat));
        }
    }
}

#[tokio::test]
async fn only_differences_without_meaning_are_normalised_away() {
    let (_upstream, seawall) = start().await;
    let cases: [(&[(&str, &str)], &str); 9] = [
        (&[("accept-language", "en, fr")], "v1"),
        (&[("accept-language", "EN,fr")], "v1"),
        (&[("accept-language", "en"), ("accept-language", "fr")], "v1"),
        (&[("accept-language", "fr, en")], "v2"),
        (&[("x-theme", "dark")], "v3"),
        (&[("x-theme", "DARK")], "v4"),
        (&[("accept-language", "dark")], "v5"),
        (&[("x-theme", "")], "v6"),
        (&[], "v7"),
    ];
    for (headers, expected) in cases {
        let request = varying(&seawall, "x-THEME, Accept-Language");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        assert_eq!(request.await.text(), expected, "{headers:?}");
    }
}

#[tokio::test]
async fn a_no_cache_response_is_validated_on_every_use() {
    let (upstream, seawall) = start().await;
    let read = replied(&seawall, "/a", &["cache-control: no-cache, max-age=300", "etag: \"v1\""]);
    read.clone().await;
    for count in [2, 3] {
        let response = read.clone().header("reply-with", format!("x-count: {count}")).await;
        assert_eq!((response.status, response.text(), response.cache("fwd-status")), (200, "v1", Some("304")));
        assert_eq!((response.header("x-count"), upstream.count()), (Some(&*count.to_string()), count));
    }
    drop(upstream);
    assert_eq!(read.await.status, 502, "it covers for no error");
}

#[tokio::test]
async fn cdn_cache_control_replaces_cache_control_for_seawall_alone() {
    let (_upstream, seawall) = start().await;
    for (target, targeted, general, is_stored) in [
        ("/a", "max-age=300", "no-store", true),
        ("/b", "no-store", "max-age=300", false),
        ("/c", "private", "max-age=300", false),
        ("/d", "max-age=300, &", "no-store", false),
    ] {
        let headers = [&*format!("cdn-cache-control: {targeted}"), &*format!("cache-control: {general}")];
        let read = replied(&seawall, target, &headers);
        read.clone().await;
        let again = read.await;
        assert_eq!((again.is_hit(), again.header("cache-control")), (is_stored, Some(general)), "{targeted}");
    }
}

#[tokio::test]
async fn age_counts_from_the_origin_and_shortens_the_life() {
    let (_upstream, seawall) = start().await;
    let aged = |target, age| replied(&seawall, target, &["cache-control: max-age=3000", age]);
    aged("/a", "age: 2000").await;
    let hit = seawall.get("/a").await;
    let [age] = hit.headers.all("age")[..] else { panic!("not one Age: {hit:?}") };
    assert!((2000..2100).contains(&age.parse().unwrap()), "{hit:?}");
    assert!((700..=1000).contains(&hit.cache("ttl").unwrap().parse().unwrap()), "{hit:?}");
    assert_eq!(aged("/b", "age: 3000").await.detail(), Some("expired"));
    assert_eq!(aged("/c", "date: Tue, 01 Sep 2020 10:00:00 GMT").await.detail(), Some("expired"));
}

#[tokio::test]
async fn an_answer_for_one_address_is_not_stored_for_all_who_connect_directly() {
    let (_upstream, seawall) = start().await;
    let read = varying(&seawall, "X-Forwarded-For");
    assert!(!read.clone().await.was_stored());
    assert!(read.header("x-forwarded-for", "192.0.2.1").await.was_stored());
}
