//! A fleet has one reader of the database.

use crate::database::{GATE, ROUTES, config, following, heard, postgres_with_shops, status, until_refused, until_up};
use crate::harness::*;

const STREAMS: &str = "SELECT count(*) FROM pg_replication_slots";

#[tokio::test]
async fn one_reader_serves_instances_with_other_dependencies_and_is_replaced_when_it_dies() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let redis = Redis::start(Deployment::Single).await;
    let base = redis.config("") + &config(&postgres.url(), "");
    let reader = following(&upstream, &(base.clone() + CATCH_ALL)).await;
    let a = following(&upstream, &(base.clone() + ROUTES)).await;
    let b = following(&upstream, &(base + ROUTES)).await;
    assert_eq!(postgres.sql(STREAMS).await, "1");

    // The reader does not look at `shops.id`, so every shop ends. The write is on neither it nor `b`.
    let change = heard(&a, postgres.sql("UPDATE shops SET seen = 1 WHERE id = 1"));
    b.assert_ends(change, &["/shops/1", "/shops/2", "/any"], &["/reviews"]).await;

    drop(reader);
    postgres.sql("UPDATE shops SET seen = 2 WHERE id = 1").await;
    let old = b.get("/shops/1").await.text().to_owned();
    until_up(&b, false).await;
    until_up(&a, true).await;
    until_up(&b, true).await;
    assert_ne!(b.get("/shops/1").await.text(), old);
    assert_eq!(postgres.sql(STREAMS).await, "1");
    for (writer, other) in [(&a, &b), (&b, &a)] {
        let change = heard(writer, postgres.sql("UPDATE shops SET seen = seen + 1 WHERE id = 1"));
        other.assert_ends(change, &["/shops/1"], &["/shops/2"]).await;
    }
}

#[tokio::test]
async fn every_gate_hears_of_a_row_and_an_outage_of_redis_makes_no_further_reader() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let mut redis = Redis::start(Deployment::Single).await;
    let config = redis.config("") + &config(&postgres.url(), GATE);
    let (reader, other) = (following(&upstream, &config).await, following(&upstream, &config).await);
    until_refused(&other, 3).await;
    heard(&other, postgres.sql("INSERT INTO shops VALUES (3)")).await;
    assert_eq!((status(&other, 3).await, status(&other, 4).await), (200, 404));

    redis.servers[0].kill();
    until_up(&other, false).await;
    postgres.sql("INSERT INTO shops VALUES (4)").await;
    assert_eq!((status(&other, 4).await, postgres.sql(STREAMS).await.as_str()), (429, "1"));
    redis.servers[0].restart().await;
    for seawall in [&reader, &other] {
        until_refused(seawall, 5).await;
        assert_eq!(status(seawall, 4).await, 200);
    }
}
