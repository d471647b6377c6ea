//! The MySQL driver against a real server: what it reads from the binlog, and what it says of the server.

use mysql_async::prelude::Queryable;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use seawall::database::catalogue::{ColumnType, TableName};
use seawall::database::driver::{Cell, ChangeStream, Commit, Driver, Event, QuerySession, Severity};
use seawall::database::mysql::Mysql;

use crate::harness::*;

fn driver(url: &str) -> Mysql {
    Mysql::new(url.parse().unwrap())
}

struct Reader {
    session: Box<dyn QuerySession>,
    stream: Box<dyn ChangeStream>,
}

impl Reader {
    async fn open(server: &MariaDb) -> Reader {
        let driver = driver(&server.url());
        Reader { session: driver.session().await.unwrap(), stream: driver.stream().await.unwrap() }
    }

    /// The changes up to the binlog's end, read as a write's barrier reads them.
    async fn changes(&mut self) -> Vec<Event> {
        let end = self.session.position().await.unwrap();
        let (mut committed, mut open) = (Vec::new(), Vec::new());
        loop {
            let position = match within("an event", self.stream.next()).await.unwrap() {
                Event::Commit(commit) => {
                    committed.append(&mut open);
                    commit.position
                }
                Event::Keepalive(position) => position,
                change => {
                    open.push(change);
                    continue;
                }
            };
            if position >= end {
                assert_eq!(open, [], "changes without a commit");
                return committed;
            }
        }
    }

    /// Runs the statements, and spells what the stream makes of them, such as `shops: 1,a > 1,b`.
    async fn after(&mut self, server: &MariaDb, statements: &str) -> String {
        server.sql(statements).await;
        self.changes().await.iter().flat_map(spell).collect::<Vec<_>>().join("; ")
    }

    async fn next_commit(&mut self) -> Commit {
        loop {
            if let Event::Commit(commit) = within("a commit", self.stream.next()).await.unwrap() {
                return commit;
            }
        }
    }

    async fn scan(&mut self, table: &str, column: &str) -> Vec<String> {
        let mut values = Vec::new();
        let mut each = |value: &[u8]| values.push(String::from_utf8(value.to_vec()).unwrap());
        self.session.scan(&TableName::new("app", table), column, &mut each).await.unwrap();
        values
    }
}

fn spell(event: &Event) -> Vec<String> {
    let row = |cells: &Option<Vec<Cell>>| cells.iter().flatten().map(spell_cell).collect::<Vec<_>>().join(",");
    match event {
        Event::Rows(relation, changes) => {
            let lines =
                changes.iter().map(|c| format!("{}: {} > {}", relation.table.name, row(&c.before), row(&c.after)));
            lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
        }
        Event::Table(table) => vec![format!("all of {}", table.name)],
        _ => vec!["everything".into()],
    }
}

fn spell_cell(cell: &Cell) -> String {
    match cell {
        Cell::Value(value) => String::from_utf8_lossy(value).into_owned(),
        other => format!("{other:?}"),
    }
}

#[tokio::test]
async fn every_way_to_change_a_row_is_reported() {
    let server = MariaDb::start("").await;
    server.sql("CREATE TABLE t (id INT PRIMARY KEY, a TEXT, b INT); CREATE TABLE plain (id INT) ENGINE = MyISAM").await;
    server.sql("CREATE DATABASE other; CREATE TABLE other.t (id INT)").await;
    let (mut reader, mut second) = (Reader::open(&server).await, Reader::open(&server).await);
    let minimal = "SET binlog_row_image = MINIMAL";
    for (statements, expected) in [
        ("INSERT INTO t VALUES (1, 'x', NULL), (2, 'y', 5)", "t: > 1,x,Null; t: > 2,y,5"),
        ("UPDATE t SET a = 'z' WHERE id = 1", "t: 1,x,Null > 1,z,Null"),
        ("BEGIN; DELETE FROM t WHERE id = 1; SAVEPOINT s; DELETE FROM t; ROLLBACK TO s; COMMIT", "t: 1,z,Null >"),
        ("BEGIN; DELETE FROM t; ROLLBACK", ""),
        ("INSERT INTO other.t VALUES (1)", ""),
        ("INSERT INTO plain VALUES (7)", "plain: > 7"),
        ("FLUSH BINARY LOGS", ""),
        ("SET GLOBAL binlog_checksum = NONE; UPDATE t SET b = 6", "t: 2,y,5 > 2,y,6"),
        (&format!("{minimal}; UPDATE t SET b = 7"), "t: 2,Unknown,Unknown > Unknown,Unknown,7"),
        (&format!("{minimal}; INSERT INTO t (id) VALUES (3)"), "t: > 3,Unknown,Unknown"),
        ("SET binlog_format = STATEMENT; USE other; DELETE FROM app.t WHERE id = 3", "everything"),
        // Its row becomes visible only with the second statement.
        ("XA START 'x'; DELETE FROM t; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'", "t: 2,y,7 >; everything"),
        ("TRUNCATE t", "everything"),
        ("ALTER TABLE t DROP a; INSERT INTO t VALUES (4, 8)", "everything; t: > 4,8"),
        ("SET GLOBAL binlog_row_metadata = MINIMAL; DELETE FROM t", "all of t"),
    ] {
        assert_eq!(reader.after(&server, statements).await, expected, "{statements}");
    }
    assert!(second.changes().await.len() > 10, "one reader does not evict another");
    assert!(matches!(within("a heartbeat", reader.stream.next()).await, Ok(Event::Keepalive(_))));
}

#[tokio::test]
async fn large_and_compressed_changes_are_not_lost() {
    let server = MariaDb::start("--max-allowed-packet=64M").await;
    server.sql("CREATE TABLE t (id INT PRIMARY KEY, a LONGTEXT); CREATE TABLE j (id INT PRIMARY KEY, a JSON)").await;
    let mut reader = Reader::open(&server).await;
    assert_eq!(reader.after(&server, "INSERT INTO t VALUES (1, REPEAT('x', 5000000))").await.len(), 5_000_007);

    let insert = "INSERT INTO t VALUES (2, REPEAT('x', 1000)); INSERT INTO t VALUES (3, '')";
    if MariaDb::is_mysql() {
        let changes = reader.after(&server, &format!("SET binlog_transaction_compression = ON; {insert}")).await;
        assert_eq!(changes, format!("t: > 2,{}; t: > 3,", "x".repeat(1000)));
        reader.after(&server, "INSERT INTO j VALUES (1, JSON_OBJECT('a', 1, 'b', REPEAT('x', 99)))").await;
        let patch = "SET binlog_row_value_options = PARTIAL_JSON; UPDATE j SET a = JSON_SET(a, '$.a', 2)";
        assert_eq!(reader.after(&server, patch).await, "all of j");
    } else {
        let changes = reader.after(&server, &format!("SET GLOBAL log_bin_compress = ON; {insert}")).await;
        assert_eq!(changes, "all of t; t: > 3,");
        let long_statement = format!("ALTER TABLE t COMMENT '{}'", "x".repeat(1000));
        assert_eq!(reader.after(&server, &long_statement).await, "everything");
        let column = "SET GLOBAL log_bin_compress = OFF; ALTER TABLE j ADD z TEXT COMPRESSED; INSERT j (id) VALUES (1)";
        assert_eq!(reader.after(&server, column).await, "everything; all of j");
    }

    server.sql("INSERT INTO t VALUES (4, REPEAT('x', 17000000))").await;
    within("the stream to end", async { while reader.stream.next().await.is_ok() {} }).await;
    let mut next = Reader::open(&server).await;
    assert_eq!(next.after(&server, "DELETE FROM t WHERE id = 3").await, "t: 3, >");
}

/// A column's definition, and values for it.
const PICKABLE: &[(&str, &[&str])] = &[
    ("TINYINT", &["-128", "127"]),
    ("TINYINT UNSIGNED", &["255"]),
    ("SMALLINT", &["-32768", "0"]),
    ("MEDIUMINT", &["-5", "8388607"]),
    ("MEDIUMINT UNSIGNED", &["16777211"]),
    ("INT(6) ZEROFILL", &["5", "4294967295"]),
    ("BIGINT", &["-9223372036854775808", "-1"]),
    ("BIGINT UNSIGNED", &["18446744073709551615"]),
    ("INT AS (1 - 8) VIRTUAL", &["DEFAULT"]),
    ("CHAR(4) CHARSET utf8mb4", &["'é😀 '", "''"]),
    ("CHAR(200) CHARSET utf8mb4", &["'Zoë'"]),
    ("CHAR(16) CHARSET ascii", &["'abc'"]),
    ("VARCHAR(255) CHARSET latin1", &["'Zoë € ž'", "'plain '"]),
    ("VARCHAR(256) COLLATE latin1_bin", &["'Œuvre ÿ'"]),
    ("VARCHAR(20) CHARSET utf8mb3", &["'日本'"]),
    ("TINYTEXT CHARSET latin1", &["'café'"]),
    ("MEDIUMTEXT CHARSET utf8mb4", &["REPEAT('é', 40000)"]),
];
const UUID: (&str, &[&str]) = (
    "UUID",
    &[
        "'123e4567-e89b-12d3-a456-426655440000'",
        "'f47ac10b-58cc-4372-a567-0e02b2c3d400'",
        "'018f6b1c-7a00-7000-8000-000000000000'",
    ],
);
const OTHERS: &[(&str, &[&str])] = &[
    ("DECIMAL(30, 11)", &["-1.5"]),
    ("DECIMAL(9, 0) UNSIGNED", &["3"]),
    ("FLOAT", &["1.5"]),
    ("DOUBLE", &["2.5"]),
    ("BIT(1)", &["1"]),
    ("BIT(17)", &["9"]),
    ("YEAR", &["2024"]),
    ("DATE", &["'2024-02-29'"]),
    ("TIME(3)", &["'-1:02:03.4'"]),
    ("DATETIME", &["NOW()"]),
    ("DATETIME(6)", &["NOW()"]),
    ("TIMESTAMP(1) NULL", &["NOW()"]),
    ("ENUM('a', 'b')", &["'b'"]),
    ("SET('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i')", &["'a,i'"]),
    ("BINARY(16)", &["0x01"]),
    ("VARBINARY(300)", &["0xFF00"]),
    ("LONGBLOB", &["0xFF"]),
    ("VARCHAR(9) CHARSET utf16", &["'é'"]),
    ("POINT", &["POINT(1, 2)"]),
];

#[tokio::test]
async fn the_stream_spells_a_value_as_a_query_does_whatever_columns_surround_it() {
    let server = MariaDb::start("").await;
    let mut reader = Reader::open(&server).await;
    let mut kinds = [PICKABLE, OTHERS].concat();
    if MariaDb::is_mysql() {
        kinds.extend([("JSON", &["'[1]'"][..]), ("VECTOR(2)", &["TO_VECTOR('[1, 2]')"])]);
    } else {
        kinds.extend([UUID, ("INET6", &["'::1'"])]);
    }
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        random.shuffle(&mut kinds);
        let definitions: Vec<_> =
            kinds.iter().enumerate().map(|(index, (kind, _))| format!("c{index} {kind}")).collect();
        let mut pick = |values: &[&'static str]| {
            if random.u8(..8) == 0 { "DEFAULT" } else { values[random.usize(..values.len())] }
        };
        let rows = [0; 3].map(|_| kinds.iter().map(|(_, values)| pick(values)).collect::<Vec<_>>().join(", "));
        let create = format!("DROP TABLE IF EXISTS t; CREATE TABLE t ({})", definitions.join(", "));
        server.sql(&format!("SET NAMES utf8mb4; {create}; INSERT INTO t VALUES ({})", rows.join("), ("))).await;

        let mut logged = Vec::new();
        for event in reader.changes().await {
            if let Event::Rows(_, changes) = event {
                logged.extend(changes.into_iter().filter_map(|change| change.after));
            }
        }
        assert_eq!(logged.len(), 3, "seed {seed}");
        let columns = reader.session.catalogue().await.unwrap().tables.remove(0).columns;
        for (index, (column, kind)) in columns.iter().zip(&kinds).enumerate() {
            assert_eq!(column.kind != ColumnType::Other, PICKABLE.contains(kind) || *kind == UUID, "{}", kind.0);
            if column.kind == ColumnType::Other {
                continue;
            }
            let cells = logged.iter().map(|row| &row[index]).filter(|cell| **cell != Cell::Null);
            let mut scanned = reader.scan("t", &column.name).await;
            if column.kind == ColumnType::Uuid {
                scanned.iter_mut().for_each(|uuid| uuid.retain(|digit| digit != '-'));
            }
            assert_eq!(cells.map(spell_cell).collect::<Vec<_>>(), scanned, "seed {seed}: {}", kind.0);
        }
    }
}

#[tokio::test]
async fn the_catalogue_has_the_cascades_that_the_binlog_lacks() {
    let server = MariaDb::start("").await;
    let child = |name, key| format!("CREATE TABLE {name} (p INT, FOREIGN KEY (p) REFERENCES {key});");
    let tables = [
        "CREATE TABLE parent (id INT PRIMARY KEY); CREATE VIEW seen AS SELECT 1;".into(),
        "CREATE DATABASE other; CREATE TABLE other.users (id INT PRIMARY KEY);".into(),
        child("deleted", "parent (id) ON DELETE CASCADE"),
        child("guarded", "parent (id)"),
        child("updated", "parent (id) ON UPDATE SET NULL"),
        child("owned", "other.users (id) ON DELETE SET NULL"),
    ];
    server.sql(&tables.concat()).await;
    let mut reader = Reader::open(&server).await;
    let cascades = async |session: &mut Box<dyn QuerySession>| {
        let mut lines = Vec::new();
        for table in session.catalogue().await.unwrap().tables {
            assert_eq!(table.not_followed.is_some(), table.name.name == "seen");
            let each = table.cascades.iter();
            lines.extend(each.map(|c| format!("{} {} {} {:?}", table.name, c.child.name, c.on_delete, c.on_update_of)));
        }
        lines
    };
    let expected = ["app.parent deleted true []", r#"app.parent updated false ["id"]"#, "other.users owned true []"];
    assert_eq!(cascades(&mut reader.session).await, expected);
    assert_eq!(reader.after(&server, "INSERT INTO other.users VALUES (1)").await, "users: > 1");

    server.sql("REVOKE REFERENCES ON app.* FROM seawall").await;
    let mut session = driver(&server.url()).session().await.unwrap();
    let (seen, findings) = (cascades(&mut session).await, session.check(&[]).await.unwrap());
    if MariaDb::is_mysql() {
        assert_eq!((seen.len(), findings.len()), (3, 0));
    } else {
        assert!(seen.contains(&r#"app.parent guarded true ["id"]"#.into()), "{seen:?}");
        assert_eq!(findings[0].fix, "GRANT REFERENCES ON `app`.* TO `seawall`@`%`;");
    }
}

/// Makes each commit wait, after it is logged, for a replica that does not exist. Returns the SQL that ends the wait.
pub async fn hold_commits(server: &MariaDb) -> &'static str {
    if MariaDb::is_mysql() {
        server.sql("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'").await;
        server.sql("SET GLOBAL rpl_semi_sync_source_timeout = 60000, GLOBAL rpl_semi_sync_source_enabled = ON").await;
        return "SET GLOBAL rpl_semi_sync_source_enabled = OFF";
    }
    server
        .sql("SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 60000")
        .await;
    server.sql("SET GLOBAL rpl_semi_sync_master_enabled = ON").await;
    "SET GLOBAL rpl_semi_sync_master_enabled = OFF"
}

#[tokio::test]
async fn a_commit_is_not_called_visible_while_it_waits_for_a_replica() {
    let modes: &[&str] = if MariaDb::is_mysql() { &["--gtid-mode=OFF", "--gtid-mode=ON"] } else { &[""] };
    for options in modes {
        let server = MariaDb::start(options).await;
        let mut reader = Reader::open(&server).await;
        server.sql("CREATE TABLE t (id INT PRIMARY KEY)").await;
        let earlier = reader.next_commit().await;
        let release = hold_commits(&server).await;
        let mut writer = server.connect().await.unwrap();
        let write = tokio::spawn(async move { writer.query_drop("INSERT INTO t VALUES (1)").await });
        let held = reader.next_commit().await;
        assert_eq!(server.sql("SELECT COUNT(*) FROM t").await, "0");
        assert_eq!(reader.session.visible(&[earlier, held]).await.unwrap(), [true, false], "{options}");

        // A stream that starts now has missed the commit, and must still say when it shows.
        let mut late = Reader::open(&server).await;
        assert_eq!(late.stream.next().await, Ok(Event::Everything));
        let missed = late.next_commit().await;
        assert_eq!(late.session.visible(&[missed]).await.unwrap(), [false], "{options}");
        server.sql(release).await;
        write.await.unwrap().unwrap();
        assert_eq!(reader.session.visible(&[earlier, held]).await.unwrap(), [true, true], "{options}");
        assert_eq!(late.session.visible(&[missed]).await.unwrap(), [true], "{options}");
    }
}

#[tokio::test]
async fn each_finding_has_the_sql_that_mends_it() {
    let server = MariaDb::start("--binlog-format=MIXED --binlog-row-metadata=MINIMAL --binlog-row-image=MINIMAL").await;
    server.sql("CREATE TABLE t (id INT); CREATE USER bare IDENTIFIED BY 'sesame'; GRANT SELECT ON t TO bare").await;
    let bare = driver(&server.url().replace("seawall", "bare"));
    let findings = bare.session().await.unwrap().check(&[]).await.unwrap();
    let expected = [
        (Severity::Error, "binlog_format is MIXED"),
        (Severity::Error, "binlog_row_metadata is MINIMAL"),
        (Severity::Advice, "binlog_row_image is MINIMAL"),
        (Severity::Error, "the user may not read the binlog"),
        (Severity::Error, "the user may not see every table"),
    ];
    assert_eq!(findings.len(), expected.len(), "{findings:?}");
    for (finding, (severity, problem)) in findings.iter().zip(expected) {
        assert!(finding.severity == severity && finding.problem.starts_with(problem), "{finding:?}");
        if severity == Severity::Error {
            assert!(bare.stream().await.err().unwrap().0.starts_with(problem));
        }
        server.sql(&finding.fix).await;
    }
    assert_eq!(bare.session().await.unwrap().check(&[]).await.unwrap(), []);
    assert!(bare.stream().await.is_ok());

    let error = driver(&server.url().replace("sesame", "open-up")).stream().await.err().unwrap().0;
    assert!(error.contains("check the URL's user and password") && !error.contains("open-up"), "{error}");
}

#[tokio::test]
async fn a_binlog_that_would_miss_changes_is_refused() {
    for (options, problem) in [
        ("--skip-log-bin", "the binlog is off"),
        ("--binlog-do-db=other", "the binlog leaves out the database app"),
        ("--read-only --log-slave-updates=0", "the server is a replica"),
    ] {
        let server = MariaDb::start(options).await;
        let error = driver(&server.url()).stream().await.err().unwrap().0;
        assert!(error.starts_with(problem) && error.contains("my.cnf"), "{error}");
    }
}

#[tokio::test]
async fn a_binlog_that_starts_again_from_nothing_ends_the_stream() {
    let server = MariaDb::start("").await;
    server.sql("CREATE TABLE t (id INT)").await;
    let mut reader = Reader::open(&server).await;
    server.sql(if MariaDb::is_mysql() { "RESET BINARY LOGS AND GTIDS" } else { "RESET MASTER" }).await;
    server.sql("INSERT INTO t VALUES (1)").await;
    assert_eq!(reader.session.catalogue().await.unwrap_err().0, "the binlog was reset");
    within("the stream to end", async { while reader.stream.next().await.is_ok() {} }).await;
}

#[tokio::test]
async fn tls_is_as_strict_as_the_url_says() {
    let files = tempfile::tempdir().unwrap();
    let save = |name: &str, text: String| {
        std::fs::write(files.path().join(name), text).unwrap();
        files.path().join(name).display().to_string()
    };
    let parameters = |name: &str, is_ca| {
        let mut parameters = CertificateParams::new(["localhost".into()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.is_ca = is_ca;
        parameters
    };
    let [authority, stranger] = ["ca", "stranger"].map(|name| {
        let parameters = parameters(name, IsCa::Ca(BasicConstraints::Unconstrained));
        CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
    });
    let key = KeyPair::generate().unwrap();
    let cert = save("cert", parameters("server", IsCa::NoCa).signed_by(&key, &authority).unwrap().pem());
    let (key, ca) = (save("key", key.serialize_pem()), save("ca", authority.pem()));
    let stranger = save("stranger", stranger.pem());
    let from_notepad = save("notepad", format!("\u{feff}{}", authority.pem().replace('\n', "\r\n")));

    let server = MariaDb::start(&format!("--ssl-ca={ca} --ssl-cert={cert} --ssl-key={key}")).await;
    let outcome = async |host: &str, query: &str| {
        let url = format!("{}?{query}", server.url().replace("127.0.0.1", host));
        driver(&url).stream().await.map_or_else(|error| error.0, |_| "connected".into())
    };
    server.sql("ALTER USER seawall REQUIRE SSL").await;
    for (host, query, expected) in [
        ("127.0.0.1", "", "connected"),
        ("127.0.0.1", "ssl-mode=DISABLED", "Access denied"),
        ("127.0.0.1", "ssl-mode=REQUIRED", "connected"),
        ("127.0.0.1", &format!("ssl-mode=VERIFY_CA&ssl-ca={from_notepad}"), "connected"),
        ("127.0.0.1", &format!("ssl-ca={stranger}"), "name the PEM file of its authority"),
        ("127.0.0.1", &format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}"), "subjectAltName"),
        ("localhost", &format!("ssl-mode=VERIFY_IDENTITY&ssl-ca={ca}"), "connected"),
        ("localhost", "ssl-mode=VERIFY_IDENTITY", "name the PEM file of its authority"),
        ("localhost", "ssl-ca=/no/such.pem", "cannot read /no/such.pem"),
    ] {
        let outcome = outcome(host, query).await;
        assert!(outcome.contains(expected), "{host} {query}: {outcome}");
    }
    server.sql("ALTER USER seawall REQUIRE X509").await;
    assert!(outcome("localhost", "").await.contains("Access denied"));
    assert_eq!(outcome("localhost", &format!("ssl-cert={cert}&ssl-key={key}")).await, "connected");

    let plain = MariaDb::start(if MariaDb::is_mysql() { "--tls-version=" } else { "--skip-ssl" }).await;
    let error = driver(&format!("{}?ssl-mode=REQUIRED", plain.url())).session().await.err().unwrap().0;
    assert_eq!(error, "the URL asks for TLS, and the server offers none");
}
