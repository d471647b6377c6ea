//! What a change in the database ends, on PostgreSQL, and on MariaDB where the two share code.

use std::sync::Arc;

use crate::harness::*;

pub const SHOPS: &str = "CREATE TABLE shops (id int PRIMARY KEY, name varchar(20), seen int);
    CREATE TABLE reviews (id int PRIMARY KEY, shop_id int);
    CREATE TABLE sessions (id int PRIMARY KEY);
    INSERT INTO shops VALUES (1, 'a', 0), (2, 'b', 0);
    INSERT INTO reviews VALUES (1, 1), (2, 2)";

pub const ROUTES: &str = "
    [[route]]
    path = '/shops/{id}'
    ttl = '1h'
    depends_on = ['shops.id = {id}', 'reviews.shop_id = {id}']
    [[route]]
    path = '/reviews'
    ttl = '1h'
    depends_on = ['rev*']
    [[route]]
    path = '/lists'
    ttl = '1h'
    ignore_query = ['utm']
    depends_on = ['shops']
    narrow = [{ only = ['page', 'sort=name'], depends_on = ['shops(name)'] }]
    [[route]]
    path = '/constant'
    ttl = '1h'
    depends_on = []
    [[route]]
    path = '/{*rest}'
    ttl = '1h'
";

pub async fn postgres_with_shops() -> Postgres {
    let postgres = Postgres::start("").await;
    let publish = "ALTER TABLE shops REPLICA IDENTITY FULL; ALTER TABLE reviews REPLICA IDENTITY FULL;
        ALTER PUBLICATION seawall ADD TABLE shops, reviews, sessions";
    postgres.sql(&format!("{SHOPS}; {publish}")).await;
    postgres
}

/// `more` may begin with further keys of `[database]`.
pub fn config(url: &str, more: &str) -> String {
    format!("[database]\nurl = '{url}'\nsettle = '0s'\n{more}\n")
}

pub async fn following(upstream: &Upstream, config: &str) -> Seawall {
    let seawall = Seawall::start(upstream, config).await;
    until_up(&seawall, true).await;
    seawall
}

pub async fn until_up(seawall: &Seawall, up: bool) {
    let line = format!("seawall_database_up {}\n", u8::from(up));
    eventually(&line, async || seawall.admin("GET", "/metrics").await.text().contains(&line)).await;
}

/// Runs SQL, and then a write that has no other effect than to wait until seawall has heard of it.
pub async fn heard<T>(seawall: &Seawall, sql: impl Future<Output = T>) {
    sql.await;
    assert_eq!(seawall.request("POST", "/nothing/1").await.status, 200);
}

async fn changes_end_what_depends_on_them(url: String, sql: impl AsyncFn(&str) -> String) {
    let upstream = Upstream::answering(obliging).await;
    let seawall = following(&upstream, &(config(&url, "ignore = ['sessions', 'shops.seen']") + ROUTES)).await;
    let all = ["/shops/1", "/shops/2", "/shops/3", "/shops/mine", "/reviews", "/constant", "/any"];
    let cases: [(&str, &[&str]); 7] = [
        ("UPDATE shops SET name = 'c' WHERE id = 1", &["/shops/1", "/shops/mine", "/any"]),
        ("INSERT INTO shops VALUES (3, 'c', 0)", &["/shops/3", "/shops/mine", "/any"]),
        ("UPDATE reviews SET shop_id = 3 WHERE id = 2", &["/shops/2", "/shops/3", "/shops/mine", "/reviews", "/any"]),
        ("DELETE FROM reviews WHERE id = 1", &["/shops/1", "/shops/mine", "/reviews", "/any"]),
        ("INSERT INTO sessions VALUES (1); UPDATE shops SET seen = 1", &[]),
        ("BEGIN; DELETE FROM shops; ROLLBACK", &[]),
        ("TRUNCATE reviews", &["/shops/1", "/shops/2", "/shops/3", "/shops/mine", "/reviews", "/any"]),
    ];
    for (statement, ended) in cases {
        let spared: Vec<&str> = all.into_iter().filter(|target| !ended.contains(target)).collect();
        seawall.assert_ends(heard(&seawall, sql(statement)), ended, &spared).await;
    }
    assert!(!seawall.log().contains("sesame"));
}

async fn a_narrow_list_outlives_changes_to_other_columns(url: String, sql: impl AsyncFn(&str) -> String) {
    let upstream = Upstream::answering(obliging).await;
    let seawall = following(&upstream, &(config(&url, "") + ROUTES)).await;
    let narrow = ["/lists?sort=name", "/lists?page=2&sort=name&utm=a"];
    let wide = ["/lists", "/lists?sort=seen", "/lists?sort=name&seen=1", "/lists?sort=name&page=1;seen=1"];
    seawall.assert_ends(heard(&seawall, sql("UPDATE shops SET seen = 1")), &wide, &narrow).await;
    for statement in
        ["UPDATE shops SET name = 'z' WHERE id = 1", "INSERT INTO shops VALUES (3, 'c', 0)", "DELETE FROM shops"]
    {
        seawall.assert_ends(heard(&seawall, sql(statement)), &narrow, &["/reviews"]).await;
    }
}

#[tokio::test]
async fn a_narrow_list_outlives_changes_to_other_columns_in_postgres() {
    let postgres = postgres_with_shops().await;
    a_narrow_list_outlives_changes_to_other_columns(postgres.url(), async |sql| postgres.sql(sql).await).await;
}

#[tokio::test]
async fn a_narrow_list_outlives_changes_to_other_columns_in_mariadb() {
    let mariadb = MariaDb::start("").await;
    mariadb.sql(SHOPS).await;
    a_narrow_list_outlives_changes_to_other_columns(mariadb.url(), async |sql| mariadb.sql(sql).await).await;
}

#[tokio::test]
async fn with_in_only_a_response_that_is_known_to_show_no_row_depends_on_none() {
    let postgres = postgres_with_shops().await;
    let upstream = Upstream::answering(|call| match call.path().rsplit('/').next() {
        Some("one") => Reply::json(r#"{"shop":1}"#),
        Some("two") => Reply::json(r#"{"shop":2}"#),
        Some("blank") => Reply::json(r#"{"shop":""}"#),
        Some("gone") => Reply::status(404),
        Some("page") => Reply::ok("<p>Shop 1</p>"),
        _ => Reply::json("{}"),
    })
    .await;
    let route = |path, operator| {
        format!(
            "[[route]]\npath = '/{path}/{{id}}'\nttl = '1h'\ndepends_on = ['shops.id {operator} {{response:$.shop}}']\n"
        )
    };
    let seawall = following(&upstream, &config(&postgres.url(), &(route("in", "in") + &route("is", "=")))).await;
    let change = heard(&seawall, postgres.sql("DELETE FROM shops WHERE id = 1"));
    let ended = ["/in/one", "/in/blank", "/in/page", "/is/none", "/is/gone"];
    seawall.assert_ends(change, &ended, &["/in/two", "/in/none", "/in/gone"]).await;
}

#[tokio::test]
async fn changes_in_postgres_end_what_depends_on_them() {
    let postgres = postgres_with_shops().await;
    changes_end_what_depends_on_them(postgres.url(), async |sql| postgres.sql(sql).await).await;
}

#[tokio::test]
async fn changes_in_mariadb_end_what_depends_on_them() {
    let mariadb = MariaDb::start("").await;
    mariadb.sql(SHOPS).await;
    changes_end_what_depends_on_them(mariadb.url(), async |sql| mariadb.sql(sql).await).await;
}

#[tokio::test]
async fn a_write_needs_no_rule_even_if_its_commit_is_asynchronous() {
    let postgres = postgres_with_shops().await;
    postgres.sql("ALTER SYSTEM SET wal_writer_delay = '10s'; SELECT pg_reload_conf()").await;
    let app = Arc::new(tokio::sync::Mutex::new(postgres.connect()));
    let upstream = Upstream::start(move |call| {
        let app = app.clone();
        async move {
            let write = "SET synchronous_commit = off; UPDATE shops SET seen = seen + 1 WHERE id = 1";
            let sql = if call.method == "GET" { "SELECT seen FROM shops WHERE id = 1" } else { write };
            Reply::ok(app.lock().await.sql(sql).await.unwrap())
        }
    })
    .await;
    let seawall = following(&upstream, &(config(&postgres.url(), "") + ROUTES)).await;
    for count in 1..=20 {
        seawall.assert_ends(seawall.request("POST", "/admin/visit"), &["/shops/1"], &["/shops/2"]).await;
        assert_eq!(seawall.get("/shops/1").await.text(), count.to_string());
    }
}

#[tokio::test]
async fn a_value_may_come_from_the_response_and_the_flag_is_enough() {
    let postgres = postgres_with_shops().await;
    let upstream = Upstream::answering(|call| Reply::json(format!(r#"{{"shop":{}}}"#, &call.path()[9..]))).await;
    let route = "[[route]]\npath = '/reviews/{id}'\nttl = '1h'\ndepends_on = ['public.shops.id = {response:$.shop}']";
    let seawall = following(&upstream, &config(&postgres.url(), route)).await;
    let bare = Seawall::with_flags(&upstream, &["--ttl", "1h", "--database", &postgres.url()]).await;
    bare.prime(&["/reviews/2"]).await;
    let change = heard(&seawall, postgres.sql("DELETE FROM shops WHERE id = 1"));
    seawall.assert_ends(change, &["/reviews/1"], &["/reviews/2"]).await;
    repeat_until(bare.get("/reviews/2"), |response| !response.is_hit()).await;
}

#[tokio::test]
async fn nothing_is_trusted_without_a_stream_and_a_new_one_ends_what_depends_on_it() {
    let (mut postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let seawall = following(&upstream, &(config(&postgres.url(), "") + ROUTES)).await;
    seawall.prime(&["/shops/1", "/shops/2", "/any", "/constant"]).await;
    postgres.shut_down().await;
    until_up(&seawall, false).await;
    assert_eq!(seawall.hits_among(&["/shops/1", "/any", "/constant"]).await, ["/constant"]);
    assert_eq!(seawall.admin("GET", "/readyz").await.status, 200);
    // Only a flood gets copies, and they say what they are.
    let mut flood = responses(begin_all((0..60).map(|_| seawall.get("/shops/2"))).await).await;
    flood.retain(Response::is_hit);
    assert!(!flood.is_empty() && flood.iter().all(|copy| copy.detail() == Some("stale")));

    postgres.restart().await;
    until_up(&seawall, true).await;
    assert_eq!(seawall.hits_among(&["/shops/1", "/shops/2", "/any", "/constant"]).await, ["/constant"]);
}

#[tokio::test]
async fn a_stalled_stream_counts_as_down_and_loses_nothing_when_it_catches_up() {
    use rustix::process::{Pid, Signal, kill_process};
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let seawall = following(&upstream, &(config(&postgres.url(), "") + ROUTES)).await;
    let sender = Pid::from_raw(postgres.sql("SELECT pid FROM pg_stat_replication").await.parse().unwrap()).unwrap();
    let stall = async {
        kill_process(sender, Signal::STOP).unwrap();
        postgres.sql("DELETE FROM shops WHERE id = 1").await;
        until_up(&seawall, false).await;
        kill_process(sender, Signal::CONT).unwrap();
        heard(&seawall, until_up(&seawall, true)).await;
    };
    seawall.assert_ends(stall, &["/shops/1"], &["/shops/2"]).await;

    // A write that cannot wait for the stream ends all that it may have changed.
    let write = async {
        kill_process(sender, Signal::STOP).unwrap();
        heard(&seawall, postgres.sql("INSERT INTO sessions VALUES (1)")).await;
        kill_process(sender, Signal::CONT).unwrap();
        until_up(&seawall, true).await;
    };
    seawall.assert_ends(write, &["/shops/1", "/shops/2"], &["/constant"]).await;
}

pub const GATE: &str = "[[route]]\npath = '/shops/{id}'\nttl = '1h'\nshared = true\ndepends_on = ['shops.id = {id}']
    gate = { source = 'table:shops.id', verify = '0/s', false_positive_rate = 1e-9 }";

pub async fn status(seawall: &Seawall, id: u32) -> u16 {
    seawall.get(&format!("/shops/{id}")).await.status
}

pub async fn until_refused(seawall: &Seawall, id: u32) {
    eventually("the gate to load", async || crate::metrics::metric(seawall, "gate_loaded", &[]).await > 0.0).await;
    eventually("the gate to be sure", async || status(seawall, id).await == 404).await;
}

/// The upstream would serve any id, so a 404 is the gate's. `many` inserts the ids from 100,001 to 120,000.
async fn the_gate_follows_its_table(url: String, sql: impl AsyncFn(&str) -> String, many: &str) {
    let upstream = Upstream::answering(obliging).await;
    sql("DELETE FROM shops").await;
    let seawall = following(&upstream, &config(&url, GATE)).await;
    until_refused(&seawall, 1).await;

    let flood = async {
        for absent in 1_000_000..1_000_300 {
            assert_eq!(status(&seawall, absent).await, 404);
        }
    };
    let inserts = async {
        for id in 1..=10 {
            heard(&seawall, sql(&format!("INSERT INTO shops (id) VALUES ({id})"))).await;
            assert_eq!(status(&seawall, id).await, 200);
        }
    };
    tokio::join!(flood, inserts);
    heard(&seawall, sql("UPDATE shops SET id = 77 WHERE id = 7")).await;
    seawall.request("POST", "/shops").await;
    assert_eq!((status(&seawall, 77).await, status(&seawall, 78).await), (200, 404));

    heard(&seawall, sql(many)).await;
    repeat_until(seawall.get("/shops/119999"), |response| {
        assert_ne!(response.status, 404);
        response.status == 200
    })
    .await;
    until_refused(&seawall, 120_001).await;
}

#[tokio::test]
async fn a_gate_follows_its_table_in_postgres() {
    let (postgres, many) = (postgres_with_shops().await, "INSERT INTO shops SELECT generate_series(100001, 120000)");
    the_gate_follows_its_table(postgres.url(), async |sql| postgres.sql(sql).await, many).await;
}

#[tokio::test]
async fn a_gate_follows_its_table_in_mariadb() {
    let mariadb = MariaDb::start("").await;
    mariadb.sql(SHOPS).await;
    let rows: Vec<String> = (100_001..=120_000).map(|id| format!("({id})")).collect();
    let many = format!("INSERT INTO shops (id) VALUES {}", rows.join(","));
    the_gate_follows_its_table(mariadb.url(), async |sql| mariadb.sql(sql).await, &many).await;
}

#[tokio::test]
async fn a_gate_is_in_doubt_without_a_stream_and_loads_again_with_the_next() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let seawall = following(&upstream, &config(&postgres.url(), GATE)).await;
    until_refused(&seawall, 3).await;
    postgres.sql("ALTER ROLE seawall NOREPLICATION").await;
    postgres.kill_streams().await;
    until_up(&seawall, false).await;
    postgres.sql("INSERT INTO shops VALUES (3)").await;
    assert_eq!(status(&seawall, 3).await, 429);
    postgres.sql("ALTER ROLE seawall REPLICATION").await;
    until_refused(&seawall, 4).await;
    assert_eq!(status(&seawall, 3).await, 200);
}

#[tokio::test]
async fn mistakes_are_named_and_nothing_old_is_trusted() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let cases = [
        (config(&postgres.url().replace("sesame", "hush"), ""), "password authentication failed"),
        (config(&postgres.url(), "publication = 'other'"), "the publication other does not exist"),
    ];
    for (config, cause) in cases {
        let seawall = Seawall::start(&upstream, &(config + ROUTES)).await;
        seawall.wait_for_log(cause).await;
        assert_ne!(seawall.get("/any").await.text(), seawall.get("/any").await.text());
        assert!(!seawall.log().contains("hush"));
    }
    let seawall = following(&upstream, &(config(&postgres.url(), "") + &ROUTES.replace("shops.id", "shop.id"))).await;
    seawall.wait_for_log("no table `shop` (did you mean `shops`?)").await;
    let change = heard(&seawall, postgres.sql("DELETE FROM shops WHERE id = 1"));
    seawall.assert_ends(change, &["/shops/1"], &["/reviews"]).await;
}

#[tokio::test]
async fn a_row_of_a_huge_transaction_is_never_refused_while_the_stream_works_through_it() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let seawall = following(&upstream, &config(&postgres.url(), GATE)).await;
    until_refused(&seawall, 3).await;
    postgres.sql("INSERT INTO shops SELECT generate_series(100001, 140000)").await;
    // By now a stream that has not delivered the commit counts as behind, however busy the machine is.
    outlive(500).await;
    repeat_until(seawall.get("/shops/140000"), |response| {
        assert_ne!(response.status, 404);
        response.status == 200
    })
    .await;
}

#[tokio::test]
async fn a_write_that_fails_with_the_database_leaves_the_copies_that_cover_for_errors() {
    let mut postgres = postgres_with_shops().await;
    let upstream = Upstream::answering(|call| match (&*call.method, call.nth) {
        ("GET", 1) => Reply::ok("old"),
        _ => Reply::status(500),
    })
    .await;
    let seawall = following(&upstream, &(config(&postgres.url(), "") + ROUTES)).await;
    seawall.prime(&["/shops/1"]).await;
    postgres.stop();
    until_up(&seawall, false).await;
    assert_eq!(seawall.request("POST", "/orders").await.status, 500);
    let copy = seawall.get("/shops/1").await;
    assert_eq!((copy.text(), copy.detail()), ("old", Some("stale")));
}

#[tokio::test]
async fn a_reload_brings_a_gate_and_explain_shows_what_a_route_depends_on() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let seawall = following(&upstream, &config(&postgres.url(), "")).await;
    let file = seawall.directory.path().join("seawall.toml");
    std::fs::write(&file, format!("{}\n{GATE}", std::fs::read_to_string(&file).unwrap())).unwrap();
    seawall.wait_for_log("the gate has loaded").await;
    until_refused(&seawall, 3).await;
    seawall.assert_ends(heard(&seawall, postgres.sql("INSERT INTO shops VALUES (3)")), &[], &["/shops/1"]).await;
    assert_eq!(status(&seawall, 3).await, 200);
    let explained = seawall.admin("GET", "/explain?url=/shops/1").await.json();
    assert_eq!(explained["database"]["verdict"], "up");
    assert_eq!(explained["depends_on"], serde_json::json!(["shops.id = {id}"]));
}
