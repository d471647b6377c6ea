//! What is particular to following MySQL and MariaDB, through the real binary.

use std::sync::Arc;

use mysql_async::prelude::Queryable;

use crate::database::{GATE, following, heard, until_up};
use crate::harness::*;
use crate::mysql_driver::hold_commits;

const TABLES: &str = "
    CREATE TABLE shops (id MEDIUMINT PRIMARY KEY, slug VARCHAR(40) CHARSET latin1, state ENUM('open', 'shut'),
                        about LONGTEXT, visits INT DEFAULT 0);
    CREATE TABLE reviews (id INT PRIMARY KEY, shop_id MEDIUMINT, FOREIGN KEY (shop_id) REFERENCES shops (id) ON DELETE CASCADE);
    CREATE TABLE votes (review_id INT, FOREIGN KEY (review_id) REFERENCES reviews (id) ON DELETE SET NULL);
    CREATE TABLE notes (id INT PRIMARY KEY);
    INSERT INTO shops (id, slug, state) VALUES (-5, 'Café', 'open'), (1, 'one', 'open'), (2, 'two', 'shut');
    INSERT INTO reviews VALUES (10, 1);
    INSERT INTO votes VALUES (10)";

const ROUTES: &str = r#"
route = [
    { path = "/shops/{id}", ttl = "1h", depends_on = ["shops.id = {id}"] },
    { path = "/slugs/{slug}", ttl = "1h", depends_on = ["shops.slug = {slug}"] },
    { path = "/states/{state}", ttl = "1h", depends_on = ["shops.state = {state}"] },
    { path = "/votes", ttl = "1h", depends_on = ["votes"] },
    { path = "/notes", ttl = "1h", depends_on = ["notes"] },
    { path = "/constant", ttl = "1h", depends_on = [] },
]"#;

fn config(url: &str, routes: &str) -> String {
    format!("database = {{ url = '{url}', settle = '0s', ignore = ['shops.visits'] }}\n{routes}")
}

async fn start(routes: &str) -> (MariaDb, Upstream, Seawall) {
    let (server, upstream) = (MariaDb::start("--max-allowed-packet=64M").await, Upstream::answering(obliging).await);
    server.sql(&format!("SET NAMES utf8mb4; {TABLES}")).await;
    let seawall = following(&upstream, &config(&server.url(), routes)).await;
    (server, upstream, seawall)
}

#[tokio::test]
async fn a_change_ends_what_it_may_have_changed() {
    let (server, _upstream, seawall) = start(ROUTES).await;
    let minimal = "SET binlog_row_image = MINIMAL; UPDATE shops SET slug = 'deux' WHERE id = 2";
    let as_text = "SET binlog_format = STATEMENT; UPDATE shops SET slug = 'dos' WHERE id = 2";
    let cases: [(&str, &[&str], &[&str]); 8] = [
        ("UPDATE shops SET about = '' WHERE id = -5", &["/shops/-5", "/slugs/CAF%C3%89"], &["/shops/1", "/slugs/one"]),
        ("UPDATE shops SET visits = 1", &[], &["/shops/1", "/states/open"]),
        ("UPDATE shops SET state = 'open' WHERE id = 2", &["/states/open", "/states/shut"], &["/shops/1"]),
        (minimal, &["/shops/2", "/slugs/two", "/slugs/deux"], &["/notes"]),
        ("DELETE FROM shops WHERE id = 1", &["/shops/1", "/votes"], &["/shops/2", "/notes"]),
        ("FLUSH BINARY LOGS", &[], &["/shops/2"]),
        (as_text, &["/shops/2", "/slugs/deux"], &["/constant"]),
        ("TRUNCATE notes", &["/notes"], &["/constant"]),
    ];
    for (sql, ended, spared) in cases {
        println!("{sql}");
        seawall.assert_ends(heard(&seawall, server.sql(sql)), ended, spared).await;
    }
}

#[tokio::test]
async fn a_change_that_is_compressed_or_too_large_or_in_a_new_binlog_still_shows() {
    let (server, _upstream, seawall) = start(ROUTES).await;
    let (compress, reset) = match MariaDb::is_mysql() {
        true => ("SET binlog_transaction_compression = ON", "RESET BINARY LOGS AND GTIDS"),
        false => ("SET GLOBAL log_bin_compress = ON", "RESET MASTER"),
    };
    for (first, length) in [("DO 0", 17_000_000), ("DO 0", 0), (compress, 1000), (reset, 1)] {
        let sql = format!("{first}; UPDATE shops SET about = REPEAT('x', {length}) WHERE id = 1");
        until_up(&seawall, true).await;
        seawall.assert_ends(heard(&seawall, server.sql(&sql)), &["/shops/1"], &["/constant"]).await;
    }
    seawall.wait_for_log("the binlog was reset").await;
}

#[tokio::test]
async fn a_read_between_a_commits_event_and_its_visibility_is_not_kept() {
    let server = Arc::new(MariaDb::start("").await);
    server.sql(TABLES).await;
    let app = server.clone();
    let upstream = Upstream::start(move |_| {
        let app = app.clone();
        async move { Reply::ok(app.sql("SELECT slug FROM shops WHERE id = 1").await) }
    })
    .await;
    let release = hold_commits(&server).await;
    let seawall = following(&upstream, &config(&server.url(), ROUTES)).await;
    seawall.prime(&["/shops/1"]).await;

    let mut writer = server.connect().await.unwrap();
    let write = tokio::spawn(async move { writer.query_drop("UPDATE shops SET slug = 'uno' WHERE id = 1").await });
    repeat_until(seawall.get("/shops/1"), |response| !response.is_hit()).await;
    assert_eq!(repeat_until(seawall.get("/shops/1"), Response::is_hit).await.text(), "one");
    server.sql(release).await;
    write.await.unwrap().unwrap();
    repeat_until(seawall.get("/shops/1"), |response| response.text() == "uno").await;
}

#[tokio::test]
async fn a_gate_knows_each_row_however_it_was_written() {
    let uuid = if MariaDb::is_mysql() { "CHAR(36)" } else { "UUID" };
    let (server, upstream) = (MariaDb::start("").await, Upstream::answering(obliging).await);
    let id = |last: u8| format!("f47ac10b-58cc-4372-a567-0e02b2c3d4{last:02x}");
    // Django keeps a UUID without its hyphens, and has them in its URLs.
    let insert = |last| format!("INSERT INTO t VALUES (-{last}, '{}', '{}')", id(last), id(last).replace('-', ""));
    server.sql(&format!("CREATE TABLE t (n MEDIUMINT, u {uuid}, c CHAR(32)); {}", insert(1))).await;
    let route = |name| GATE.replace("shops.id", &format!("t.{name}")).replace("shops", name) + "\n";
    let seawall = Seawall::start(&upstream, &config(&server.url(), &["n", "u", "c"].map(route).concat())).await;
    let targets = |last: u8| [format!("/n/-{last}"), format!("/u/{}", id(last)), format!("/c/{}", id(last))];

    let ways = ["DO 0", "SET binlog_row_image = MINIMAL", "SET binlog_format = STATEMENT"];
    for (last, way) in (2..).zip(ways) {
        // The upstream has every id, so a 404 is the gate's.
        for prefix in ["/n/", "/u/f47ac10b-58cc-4372-a567-", "/c/f47ac10b-58cc-4372-a567-"] {
            let absent = || format!("{prefix}{}", fastrand::u64(100_000_000_000..999_999_999_999));
            eventually("the gate's 404", async || seawall.get(&absent()).await.status == 404).await;
        }
        heard(&seawall, server.sql(&format!("{way}; {}", insert(last)))).await;
        for target in targets(1).iter().chain(&targets(last)) {
            let response = repeat_until(seawall.get(target), |response| response.status != 429).await;
            assert_eq!(response.status, 200, "{way}: {target}");
        }
    }
}

#[tokio::test]
async fn a_frozen_server_counts_as_down_and_costs_no_entry_when_it_wakes() {
    let (server, _upstream, seawall) = start(ROUTES).await;
    seawall.prime(&["/shops/1"]).await;
    server.pause();
    until_up(&seawall, false).await;
    assert_eq!(seawall.get("/shops/2").await.status, 200);
    server.resume();
    until_up(&seawall, true).await;
    assert!(seawall.get("/shops/1").await.is_hit());
}

#[tokio::test]
async fn a_server_that_is_not_set_up_is_not_trusted_and_check_says_what_it_lacks() {
    let (server, upstream) = (MariaDb::start("--binlog-format=MIXED").await, Upstream::answering(obliging).await);
    server.sql(TABLES).await;
    let check = async |url: &str, routes: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("upstream.url = '{}'\n{}", upstream.url(), config(url, routes))).unwrap();
        run(&["check", "--connect", file.path().to_str().unwrap()]).await
    };
    let (code, printed) = check(&server.url(), &ROUTES.replace("[\"notes\"]", "[\"note\"]")).await;
    assert_ne!(code, 0);
    for part in ["binlog_format = 'ROW';", "did you mean `notes`", "any change to app.shops counts"] {
        assert!(printed.contains(part), "{part}: {printed}");
    }
    let (code, printed) = check(&server.url().replace("sesame", "open-up"), ROUTES).await;
    assert!(code != 0 && printed.contains("user and password") && !printed.contains("open-up"), "{printed}");

    let seawall = Seawall::start(&upstream, &config(&server.url(), ROUTES)).await;
    seawall.wait_for_log("binlog_format is MIXED").await;
    assert_eq!([seawall.get("/shops/1").await.text(), seawall.get("/shops/1").await.text()], ["v1", "v2"]);
    server.sql("SET GLOBAL binlog_format = ROW").await;
    until_up(&seawall, true).await;
    assert_eq!(check(&server.url(), ROUTES).await.0, 0);
    assert!(!seawall.log().contains("sesame"));
}
