//! What is stored, and for how long.

use std::time::{Duration, SystemTime};

use crate::harness::*;

type Lines<'a> = &'a [(&'a str, &'a str)];

/// Starts an upstream whose answer at `/N` has the Nth set of headers, and returns the `ttl` of each second read.
async fn lifetimes(config: &str, answers: &[Lines<'_>]) -> Vec<Option<i64>> {
    let with = |headers: Lines| headers.iter().fold(Reply::ok("x"), |reply, (n, v)| reply.header(n, v));
    let replies: Vec<_> = answers.iter().map(|headers| with(headers)).collect();
    let upstream = Upstream::answering(move |call| replies[call.target[1..].parse::<usize>().unwrap()].clone()).await;
    let seawall = Seawall::start(&upstream, config).await;
    let mut lifetimes = Vec::new();
    for index in 0..answers.len() {
        seawall.get(&format!("/{index}")).await;
        lifetimes.push(seawall.get(&format!("/{index}")).await.cache("ttl").map(|ttl| ttl.parse().unwrap()));
    }
    lifetimes
}

/// Each lifetime is the stated one, less jitter and the time that the test took.
async fn assert_lifetimes(config: &str, cases: &[(Lines<'_>, Option<i64>)]) {
    let answers: Vec<_> = cases.iter().map(|(headers, _)| *headers).collect();
    for ((headers, stated), seen) in cases.iter().zip(lifetimes(config, &answers).await) {
        let fits =
            stated.zip(seen).map_or(*stated == seen, |(stated, seen)| (stated * 7 / 10..=stated).contains(&seen));
        assert!(fits, "{headers:?} should live {stated:?}, not {seen:?}");
    }
}

#[tokio::test]
async fn without_a_ttl_only_a_stated_lifetime_counts() {
    let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
    assert_lifetimes(
        "",
        &[
            (&[], None),
            (&[("last-modified", "Mon, 01 Jan 2001 00:00:00 GMT"), ("cache-control", "public")], None),
            (&[("cache-control", "max-age=600")], Some(600)),
            (&[("cache-control", "max-age=600, s-maxage=6000")], Some(6000)),
            (&[("cache-control", "max-age=1000"), ("age", "100")], Some(900)),
            (&[("cache-control", "max-age=600"), ("age", "700")], None),
            (&[("expires", &in_an_hour)], Some(3600)),
            (&[("expires", "0")], None),
            (&[("cache-control", "no-store"), ("cdn-cache-control", "max-age=600")], Some(600)),
            (&[("cache-control", "max-age=600"), ("cdn-cache-control", "no-store")], None),
            (&[("cache-control", "max-age=600, no-store")], None),
            (&[("cache-control", "max-age=600, no-cache")], None),
            (&[("cache-control", "max-age=600, private")], None),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_ttl_yields_to_the_upstream() {
    assert_lifetimes(
        CATCH_ALL,
        &[
            (&[], Some(300)),
            (&[("cache-control", "max-age=6000")], Some(6000)),
            (&[("cache-control", "max-age=0")], None),
            (&[("cache-control", "no-cache")], None),
            (&[("cache-control", "no-store")], None),
            (&[("cache-control", "private")], None),
        ],
    )
    .await;
}

#[tokio::test]
async fn force_ttl_beats_the_upstream_whose_headers_clients_still_see() {
    let upstream = Upstream::answering(|call| Reply::ok("x").cache_control(&call.target[1..])).await;
    let seawall = Seawall::with_flags(&upstream, &["--ttl", "5m", "--force-ttl"]).await;
    for said in ["no-cache", "no-cache,no-store,max-age=0,must-revalidate", "max-age=0,private", "max-age=6000"] {
        seawall.get(&format!("/{said}")).await;
        let hit = seawall.get(&format!("/{said}")).await;
        assert_eq!(hit.header("cache-control"), Some(said));
        assert!(hit.cache("ttl").is_some_and(|ttl| (200..=300).contains(&ttl.parse().unwrap())), "{hit:?}");
    }
}

#[tokio::test]
async fn a_ttl_covers_only_the_statuses_that_last() {
    let upstream = Upstream::answering(|call| Reply::status(call.target[1..].parse().unwrap())).await;
    let seawall = Seawall::start(&upstream, CATCH_ALL).await;
    let lasting = ["/200", "/203", "/204", "/301", "/308"];
    let all =
        [&lasting[..], &["/201", "/202", "/302", "/307", "/400", "/401", "/403", "/429", "/500", "/503"]].concat();
    seawall.hits_among(&all).await;
    assert_eq!(seawall.hits_among(&all).await, lasting);
}

#[tokio::test]
async fn the_most_specific_route_wins_and_a_ttl_of_zero_never_caches() {
    let upstream = Upstream::answering(obliging).await;
    let routes = "route = [{ path = '/shops/{id}', ttl = '5m' }, { path = '/shops/mine', ttl = '0s' }]";
    let seawall = Seawall::start(&upstream, routes).await;
    let all = ["/shops/7", "/shops/7/", "/shops/mine", "/shops/mine/", "/shops/7/items", "/shops"];
    seawall.hits_among(&all).await;
    assert_eq!(seawall.hits_among(&all).await, ["/shops/7", "/shops/7/"]);
}

#[tokio::test]
async fn jitter_spreads_lifetimes_and_never_lengthens_one() {
    let route = "[[route]]\npath = '/{id}'\nttl = '1000s'\n";
    for (config, headers, least) in [
        ("", &[("cache-control", "max-age=1000")][..], 800),
        (route, &[], 800),
        (&format!("{route}jitter = 0.6"), &[], 400),
    ] {
        let seen: Vec<_> = lifetimes(config, &[headers; 60]).await.into_iter().map(Option::unwrap).collect();
        let (shortest, longest) = (*seen.iter().min().unwrap(), *seen.iter().max().unwrap());
        assert!(shortest >= least - 30 && longest <= 1000 && longest - shortest > (1000 - least) / 2, "{seen:?}");
    }
}

#[tokio::test]
async fn an_entry_ages_and_then_expires() {
    let upstream = Upstream::answering(|call| obliging(call).max_age(1003).header("age", 1000)).await;
    let seawall = Seawall::start(&upstream, "route = [{ path = '/a', jitter = 0.0 }]").await;
    seawall.get("/a").await;
    let aged = repeat_until(seawall.get("/a"), |response| response.header("age") != Some("1000")).await;
    assert!(aged.is_hit() && matches!(aged.headers.all("age")[..], ["1001" | "1002"]), "{aged:?}");
    outlive(2000).await;
    let next = seawall.get("/a").await;
    assert!(next.was_stored(), "{next:?}");
}

#[tokio::test]
async fn a_route_that_stores_nothing_is_reported_with_the_fix() {
    let upstream = Upstream::answering(|_| Reply::json("{}").cache_control("no-cache").header("etag", "W/\"1\"")).await;
    let seawall = Seawall::with_flags(&upstream, &["--ttl", "30s"]).await;
    repeat_until(seawall.get("/shops/1"), |_| seawall.log().contains("force_ttl = true")).await;
}

#[tokio::test]
async fn cache_status_gives_the_reason_and_follows_the_upstreams_own() {
    let upstream = Upstream::answering(|call| {
        Reply::ok("x").cache_control(&call.target[1..]).header("cache-status", "origin; fwd=miss")
    })
    .await;
    let seawall = Seawall::start(&upstream, "").await;
    for (said, reason) in [("no-store", "no-store"), ("private", "private"), ("no-transform", "no-lifetime")] {
        assert_eq!(seawall.get(&format!("/{said}")).await.detail(), Some(reason));
    }
    assert_eq!(seawall.request("POST", "/a").await.cache("fwd"), Some("method"));
    for ours in ["fwd=uri-miss; stored", "hit; ttl="] {
        let members = seawall.get("/max-age=60").await.headers.all("cache-status").join(", ");
        assert!(members.starts_with(&format!("origin; fwd=miss, seawall; {ours}")), "{members}");
    }
}
