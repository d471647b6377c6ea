//! What is particular to PostgreSQL: where its stream says too little, and what a reader could do to the server.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::Signal;

use crate::database::{GATE, ROUTES, config, following, heard, postgres_with_shops, status, until_up};
use crate::harness::*;

const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

async fn until(postgres: &Postgres, query: &str, answer: &str) {
    eventually(query, async || postgres.sql(query).await == answer).await;
}

/// `seawall check --connect`.
async fn check(config: &str) -> (i32, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("upstream.url = 'http://127.0.0.1:1'\n{config}")).unwrap();
    run(&["check", "--connect", file.path().to_str().unwrap()]).await
}

/// Runs the SQL that a check printed.
async fn mend(postgres: &Postgres, printed: &str) {
    let statements: Vec<&str> = printed.lines().filter(|line| line.starts_with("    ")).collect();
    postgres.sql(&(statements.join("\n") + "\nSELECT")).await;
}

fn route(depends_on: &str) -> String {
    format!("[[route]]\npath = '/{{id}}'\nttl = '1h'\ndepends_on = ['{depends_on}']\n")
}

#[tokio::test]
async fn no_wal_is_held_back_and_no_slot_outlives_a_kill() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    let seawall = following(&upstream, &config(&postgres.url(), "")).await;
    let end = postgres.sql("CREATE TABLE other AS SELECT generate_series(1, 999); SELECT pg_current_wal_lsn()").await;
    until(&postgres, &format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"), "t").await;
    seawall.signal(Signal::KILL);
    until(&postgres, SLOTS, "0").await;

    // A new slot waits for this transaction, which holds up neither the start nor the clearing away.
    let mut writer = postgres.connect();
    writer.sql("BEGIN; DELETE FROM shops").await.unwrap();
    let seawall = Launch::config(&upstream.url(), &config(&postgres.url(), "")).listening().await;
    until(&postgres, SLOTS, "1").await;
    assert_eq!(seawall.get("/shops/1").await.status, 200);
    seawall.signal(Signal::KILL);
    until(&postgres, SLOTS, "0").await;
}

#[tokio::test]
async fn it_refuses_to_stream_where_that_would_harm_the_server() {
    let upstream = Upstream::answering(obliging).await;
    let cases = [
        ("synchronous_standby_names = '*'", "would make seawall a synchronous standby"),
        ("max_replication_slots = 1", "max_replication_slots is 1"),
        ("max_wal_senders = 1", "max_wal_senders is 1"),
        ("wal_level = replica", "ALTER SYSTEM SET wal_level = logical"),
    ];
    for (setting, cause) in cases {
        let postgres = Postgres::start(setting).await;
        let seawall = Seawall::start(&upstream, &config(&postgres.url(), "")).await;
        seawall.wait_for_log(cause).await;
        assert_eq!(postgres.sql(SLOTS).await, "0");
        let (code, printed) = check(&config(&postgres.url(), "")).await;
        assert!(code == 1 && printed.contains(cause), "{printed}");
    }
}

#[tokio::test]
async fn a_commit_that_waits_for_a_standby_is_invalidated_again_once_it_is_visible() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    postgres.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'; SELECT pg_reload_conf()").await;
    let seawall = following(&upstream, &(config(&postgres.url(), "") + ROUTES)).await;
    seawall.prime(&["/shops/1"]).await;
    let readers = async {
        repeat_until(seawall.get("/shops/1"), |response| !response.is_hit()).await;
        assert_eq!(postgres.sql("SELECT name FROM shops WHERE id = 1").await, "a");
        let release = async {
            postgres.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'").await;
            until(&postgres, "SELECT name FROM shops WHERE id = 1", "z").await;
        };
        seawall.assert_ends(heard(&seawall, release), &["/shops/1"], &["/shops/2"]).await;
    };
    tokio::join!(postgres.sql("UPDATE shops SET name = 'z' WHERE id = 1"), readers);
}

#[tokio::test]
async fn what_the_stream_leaves_out_is_unknown() {
    let (postgres, upstream) = (Postgres::start("").await, Upstream::answering(obliging).await);
    let tables =
        "CREATE TABLE items (id int PRIMARY KEY, owner int, text text, twice int GENERATED ALWAYS AS (id * 2) STORED);
        ALTER TABLE items ALTER text SET STORAGE EXTERNAL;
        INSERT INTO items VALUES (1, 1, repeat('x', 9000)), (2, 2, '');
        ALTER PUBLICATION seawall ADD TABLE items";
    postgres.sql(tables).await;
    let routes =
        ["id", "owner", "twice"].map(|it| route(&format!("items.{it} = {{id}}")).replace("/", &format!("/{it}/")));
    let seawall = following(&upstream, &config(&postgres.url(), &routes.concat())).await;
    let cases: [(&str, &[&str], &[&str]); 4] = [
        ("INSERT INTO items VALUES (3, 3)", &["/id/3", "/owner/3", "/twice/6"], &["/id/1", "/owner/1"]),
        ("UPDATE items SET owner = 4 WHERE id = 1", &["/id/1", "/owner/1", "/owner/4"], &["/id/2"]),
        ("DELETE FROM items WHERE id = 2", &["/id/2", "/owner/2", "/twice/4"], &["/id/1"]),
        ("INSERT INTO items VALUES (5, 5, repeat('x', 5000000))", &["/id/5", "/owner/5"], &[]),
    ];
    for (statement, ended, spared) in cases {
        seawall.assert_ends(heard(&seawall, postgres.sql(statement)), ended, spared).await;
    }
    assert_eq!(seawall.log().matches("following the database").count(), 1);
}

#[tokio::test]
async fn partitions_count_as_their_table_and_silent_ddl_is_noticed() {
    let (postgres, upstream) = (Postgres::start("").await, Upstream::answering(obliging).await);
    let tables = "CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF events FOR VALUES FROM (0) TO (10);
        ALTER PUBLICATION seawall ADD TABLE events";
    postgres.sql(tables).await;
    let seawall = following(&upstream, &config(&postgres.url(), &route("events.id = {id}"))).await;
    seawall.assert_ends(heard(&seawall, postgres.sql("INSERT INTO events VALUES (1)")), &["/1"], &["/2"]).await;
    let grow = "CREATE TABLE high PARTITION OF events FOR VALUES FROM (10) TO (20); INSERT INTO events VALUES (11)";
    seawall.assert_ends(heard(&seawall, postgres.sql(grow)), &["/11"], &[]).await;
    seawall.assert_ends(heard(&seawall, postgres.sql("TRUNCATE low")), &["/1"], &[]).await;

    seawall.prime(&["/11"]).await;
    postgres.sql("DROP TABLE events; CREATE TABLE events (id int PRIMARY KEY)").await;
    seawall.wait_for_log("public.events is not followed: it is not in the publication seawall").await;
    assert!(!seawall.get("/11").await.is_hit());
}

#[tokio::test]
async fn the_sql_that_check_prints_is_enough_and_breaks_no_update() {
    let postgres = Postgres::start("").await;
    let tables = r#"DROP PUBLICATION seawall; ALTER ROLE seawall NOREPLICATION; REVOKE pg_read_all_data FROM seawall;
        CREATE TABLE shops (id int PRIMARY KEY, owner int); CREATE TABLE "No Key" (n int);
        CREATE TABLE made (n int, m int GENERATED ALWAYS AS (n) STORED); CREATE TABLE heir () INHERITS (shops);
        CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY); CREATE VIEW top AS SELECT * FROM shops;
        INSERT INTO "No Key" VALUES (1); INSERT INTO made VALUES (1); INSERT INTO heir VALUES (1);
        ALTER TABLE shops ENABLE ROW LEVEL SECURITY"#;
    postgres.sql(tables).await;
    let usable = config(&postgres.url(), &(route("shops.owner = {id}") + GATE));
    for missing in [["CREATE PUBLICATION", "REPLICATION"], ["GRANT SELECT", "BYPASSRLS"]] {
        let (code, printed) = check(&usable).await;
        assert!(code == 1 && missing.iter().all(|sql| printed.contains(sql)), "{printed}");
        mend(&postgres, &printed).await;
    }
    let (code, printed) = check(&usable).await;
    assert!(code == 0 && !printed.contains("ALTER"), "{printed}");
    postgres.sql(r#"UPDATE "No Key" SET n = 2; UPDATE made SET n = 2; UPDATE shops SET owner = 2"#).await;

    for (name, cause) in [("top", "it is a view"), ("scratch", "it is unlogged"), ("shops.ownr = 1", "`owner`?")] {
        let (code, printed) = check(&config(&postgres.url(), &route(name))).await;
        assert!(code == 1 && printed.contains(cause), "{printed}");
    }
}

#[tokio::test]
async fn row_security_fails_a_load_and_does_not_empty_the_gate() {
    let (postgres, upstream) = (postgres_with_shops().await, Upstream::answering(obliging).await);
    postgres.sql("ALTER TABLE shops ENABLE ROW LEVEL SECURITY").await;
    let seawall = following(&upstream, &config(&postgres.url(), GATE)).await;
    seawall.wait_for_log("row-level security").await;
    assert_eq!(status(&seawall, 1).await, 200);
}

#[tokio::test]
async fn tls_checks_as_much_as_sslmode_says() {
    let mut authority = CertificateParams::new([]).unwrap();
    authority.distinguished_name.push(DnType::CommonName, "authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["localhost".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let files = [("server.crt", &*certificate.pem()), ("server.key", &*key.serialize_pem())];
    let postgres = Postgres::with_files("ssl = on", &files).await;
    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca, authority.pem()).unwrap();

    let trusting = |mode| format!("{}?sslmode={mode}&sslrootcert={}", postgres.url(), ca.path().display());
    let cases = [
        (postgres.url() + "?sslmode=require", 0),
        (postgres.url() + "?sslmode=verify-ca", 1),
        (trusting("verify-ca"), 0),
        (trusting("verify-full"), 1),
        (trusting("verify-full").replace("127.0.0.1", "localhost"), 0),
    ];
    for (url, expected) in cases {
        let (code, printed) = check(&config(&url, "")).await;
        assert_eq!(code, expected, "{url}: {printed}");
    }
    let seawall = Seawall::start(&Upstream::answering(obliging).await, &config(&postgres.url(), "")).await;
    until_up(&seawall, true).await;
    assert_eq!(postgres.sql("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)").await, "t");
}
