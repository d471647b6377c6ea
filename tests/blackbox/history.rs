//! A seeded mix of reads, writes, slow fills, refreshes, evictions and hang-ups, checked from its history.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::json;

use crate::harness::history::{History, Read};
use crate::harness::*;

pub const CONFIG: &str = r#"
workers = 2
cache = { memory = "1MiB", tracked_tags = 64 }
route = [
    { path = "/rows/{id}", ttl = "5m", tags = ["row:{id}"] },
    { path = "/brief/{id}", ttl = "30ms", stale_while_revalidate = "forever", tags = ["row:{id}"] },
    { path = "/pairs/{id}", ttl = "5m", tags = ["row:{response:$.rows[*][0]}"] },
]
# Without settling, an entry that wrongly survives a race stays to be seen.
write = [
    { path = "/rows/{id}", invalidates = ["row:{id}"], settle = "0s" },
    { path = "/row", defaults = false, invalidates = ["row:{request:$.id}"], settle = "0s" },
]
"#;
const CLIENTS: u64 = 8;
const STEPS: usize = 500;
/// Most reads go to these rows, and most writes to the first few of them.
const HOT_ROWS: u64 = 12;
const CONTENDED_ROWS: u64 = 3;

/// Reads its rows at once and may answer much later. A write commits at some moment before its answer.
pub async fn database(seed: u64) -> Upstream {
    let state = Arc::new(Mutex::new((HashMap::<u64, u64>::new(), Rng::with_seed(seed))));
    Upstream::start(move |call| {
        let state = state.clone();
        async move {
            let delay = || {
                let random = &mut state.lock().1;
                tokio::time::sleep(Duration::from_millis(if random.u8(..4) == 0 { random.u64(5..30) } else { 0 }))
            };
            let id = match call.path().rsplit_once('/').unwrap() {
                (_, "row") => serde_json::from_slice::<serde_json::Value>(&call.body).unwrap()["id"].as_u64().unwrap(),
                (_, id) => id.parse().unwrap(),
            };
            let reply = if call.method == "GET" {
                let ids = id..=id + u64::from(call.target.starts_with("/pairs"));
                let rows: Vec<_> = ids.map(|id| (id, state.lock().0.get(&id).copied().unwrap_or(0))).collect();
                // Rows that are read once are large, so that they force evictions.
                let padding = " ".repeat(if id > HOT_ROWS { 10_000 } else { 0 });
                let etag = format!("\"{}\"", rows.iter().map(|(_, version)| version).sum::<u64>());
                let unchanged = call.header("if-none-match") == Some(&etag);
                let reply = if unchanged { Reply::status(304) } else { Reply::json(json!({ "rows": rows })) };
                reply.body(padding).header("etag", etag)
            } else {
                delay().await;
                Reply::json(*state.lock().0.entry(id).and_modify(|version| *version += 1).or_insert(1))
            };
            delay().await;
            reply
        }
    })
    .await
}

async fn client(seawall: &Seawall, history: &History, mut random: Rng) {
    let mut connection = seawall.connect().await;
    for _ in 0..STEPS {
        let route = ["rows", "brief", "pairs"][random.usize(..3)];
        let (hot, contended, cold) = (random.u64(..HOT_ROWS), random.u64(..CONTENDED_ROWS), random.u64(100..1 << 30));
        match random.u8(..100) {
            0..3 => write(seawall, &mut connection, history, contended, random.bool()).await,
            // Each adds tags to the table, which rolls over many times.
            3..10 => write(seawall, &mut connection, history, cold, random.bool()).await,
            10..12 => drop(seawall.get(&format!("/{route}/{contended}")).begin().await),
            12 => drop(seawall.request("PUT", &format!("/rows/{contended}")).begin().await),
            13..20 => read(seawall, &mut connection, history, format!("/{route}/{cold}")).await,
            _ => read(seawall, &mut connection, history, format!("/{route}/{hot}")).await,
        }
    }
}

async fn read(seawall: &Seawall, connection: &mut Connection, history: &History, target: String) {
    let began = history.now();
    let response = connection.send(seawall.get(&target)).await;
    assert_eq!(response.status, 200, "{response:?}");
    let rows = serde_json::from_value(response.json()["rows"].take()).unwrap();
    history.read(Read { began, target, rows, cache_status: response.cache_status().into() });
}

async fn write(seawall: &Seawall, connection: &mut Connection, history: &History, row: u64, id_in_body: bool) {
    let target = if id_in_body { "/row".into() } else { format!("/rows/{row}") };
    let response = connection.send(seawall.request("PUT", &target).json(json!({ "id": row }))).await;
    history.wrote(row, response.json().as_u64().unwrap());
}

#[tokio::test]
async fn no_read_is_older_than_a_write_answered_before_it_began() {
    for seed in 1..=2 {
        let upstream = database(seed).await;
        let seawall = Seawall::start(&upstream, CONFIG).await;
        let history = History::default();
        let clients = (0..CLIENTS).map(|index| client(&seawall, &history, Rng::with_seed(seed * CLIENTS + index)));
        futures_util::future::join_all(clients).await;

        let old = history.old_reads();
        assert!(old.is_empty(), "seed {seed}: {} old reads, such as {:?}", old.len(), old[0]);
        let [hits, collapsed, stale] = ["hit", "collapsed", "detail=stale"].map(|text| history.share(text));
        println!("seed {seed}: {hits:.2} hits, {collapsed:.3} collapsed, {stale:.3} stale");
        assert!(hits > 0.7, "seed {seed}: a cache that seldom hits proves nothing, and this one hit {hits:.2}");
        assert!(collapsed > 0.0 && stale > 0.0, "seed {seed}: no shared fetch or no refresh was exercised");
    }
}

#[test]
fn the_checker_blames_only_a_read_that_began_after_the_answer() {
    let history = History::default();
    let read = |began, target: &str, version| {
        history.read(Read { began, target: target.into(), rows: vec![(7, version)], cache_status: String::new() })
    };
    let before = history.now();
    history.wrote(7, 2);
    read(before, "overlapping", 1);
    read(history.now(), "current", 2);
    read(history.now(), "old", 1);
    assert_eq!(history.old_reads().iter().map(|(read, _)| &*read.target).collect::<Vec<_>>(), ["old"]);
}
