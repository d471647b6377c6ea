//! `[route.limit]` and `[write.limit]`. The rates are so slow that no token comes back while a test runs.

use futures_util::future::join_all;

use crate::harness::*;

async fn statuses(requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(request.await.status);
    }
    statuses
}

async fn limited(limit: &str) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(|_| Reply::ok("good")).await;
    let route = format!("route = [{{ path = '/a/{{id}}', ttl = '1m', shared = true, limit = {{ {limit} }} }}]");
    let seawall = Seawall::start(&upstream, &route).await;
    (upstream, seawall)
}

#[tokio::test]
async fn only_what_would_reach_the_upstream_counts() {
    let (upstream, seawall) = limited("rate = '2/h'").await;
    let targets = ["/a/1", "/a/1", "/a/1", "/a/2", "/a/3", "/a/1", "/other"];
    assert_eq!(statuses(targets.map(|target| seawall.get(target))).await, [200, 200, 200, 200, 429, 200, 200]);
    let refused = seawall.get("/a/3").await;
    assert!((1700..=1800).contains(&refused.header("retry-after").unwrap().parse().unwrap()), "{refused:?}");
    seawall.admin("POST", "/purge").json(r#"{"all": true, "soft": true}"#).await;
    let covered = seawall.get("/a/1").await;
    assert_eq!((covered.text(), covered.detail(), upstream.count()), ("good", Some("stale"), 3));
}

#[tokio::test]
async fn no_spelling_or_header_leads_round_it() {
    let (upstream, seawall) = limited("rate = '1/h', key = '{id}'").await;
    assert_eq!(statuses([seawall.get("/a/7"), seawall.get("/a/8")]).await, [200, 200]);
    let respelled = ["/a/007", "/A/7", "/a/%37?x", "/b/../a/7"].map(|target| seawall.get(target));
    let uncached = [seawall.get("/a/7").header("if-match", "*"), seawall.get("/a/7").body("x")];
    assert_eq!(statuses(respelled.into_iter().chain(uncached)).await, [429; 6]);
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn an_id_with_a_slash_has_a_bucket_of_its_own() {
    let (_upstream, seawall) = limited("rate = '1/h', key = '{id}'").await;
    let targets = ["/a/x%2F1", "/a/x%2F2", "/a/x", "/a/x%2f1", "/A/x%2F2"];
    assert_eq!(statuses(targets.map(|target| seawall.get(target))).await, [200, 200, 200, 429, 429]);
}

#[tokio::test]
async fn each_value_of_the_key_has_a_bucket() {
    let (_upstream, seawall) = limited("rate = '1/h', key = '{header:x-caller}'").await;
    let long = "k".repeat(3000);
    let callers: [&[&str]; 8] = [&["ann"], &["ann"], &["Ann"], &["ann", "x"], &[], &[], &[&long], &[&long]];
    let requests = callers.iter().enumerate().map(|(id, values)| {
        values.iter().fold(seawall.get(&format!("/a/{id}")), |request, value| request.header("x-caller", value))
    });
    assert_eq!(statuses(requests).await, [200, 429, 200, 429, 200, 429, 200, 429]);
}

#[tokio::test]
async fn a_write_over_the_limit_is_not_sent() {
    let upstream = Upstream::answering(|_| Reply::ok("")).await;
    let rule = "write = [{ path = '/login', limit = { rate = '1/h', key = '{request:$.user}' } }]";
    let seawall = Seawall::start(&upstream, rule).await;
    let logins = [1, 1, 2].map(|user| seawall.request("POST", "/login").json(format!(r#"{{"user": {user}}}"#)));
    assert_eq!((statuses(logins).await, upstream.count()), (vec![200, 429, 200], 2));
}

#[tokio::test]
async fn one_callers_limit_is_not_a_waiters() {
    let (redis, upstream) = (Redis::start(Deployment::Single).await, Upstream::answering(|_| Reply::ok("good")).await);
    let route = "route = [{ path = '/a/{id}', ttl = '1m', shared = true, \
                 limit = { rate = '1/h', key = '{header:x-caller}', fleet = true } }]";
    let seawall = Seawall::start(&upstream, &(redis.config("") + route)).await;
    let read = |caller, id| seawall.get(&format!("/a/{id}")).header("x-caller", caller);
    read("greedy", 1).await;
    redis.servers[0].pause();
    let greedy = read("greedy", 2).begin().await;
    seawall.catch_up().await;
    let modest = read("modest", 2).begin().await;
    seawall.catch_up().await;
    redis.servers[0].resume();
    assert_eq!(modest.response().await.text(), "good");
    let greedy = greedy.response().await;
    assert!(greedy.status == 429 || !greedy.was_stored(), "{greedy:?}");
}

#[tokio::test]
async fn a_fleet_has_one_budget_and_shares_it_out_when_redis_is_gone() {
    for deployment in [Deployment::Single, Deployment::Cluster] {
        let (mut redis, upstream) = (Redis::start(deployment).await, Upstream::answering(|_| Reply::ok("")).await);
        let rule = "write = [{ path = '/{id}', limit = { rate = '12/d', key = '{id}', fleet = true } }]";
        let config = redis.config("") + rule;
        let fleet = join_all([0; 3].map(|_| Seawall::start(&upstream, &config))).await;
        let admitted = async |target| {
            let writes = fleet.iter().cycle().take(45).map(|seawall| seawall.request("POST", target).into_future());
            join_all(writes).await.iter().filter(|response| response.status == 200).count()
        };
        assert_eq!(admitted("/first").await, 12);
        for seawall in &fleet {
            eventually("a census", async || seawall.admin("GET", "/stats").await.json()["instances"] == 3).await;
        }
        redis.servers.iter_mut().for_each(RedisServer::kill);
        assert_eq!(admitted("/second").await, 12);
    }
}
