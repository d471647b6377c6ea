//! Real MariaDB servers on free loopback ports, killed when dropped. `MYSQLD` names MySQL's server, to run that instead.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::eventually;
use super::redis::free_port;

/// Small and quick, and no more durable than a killed process needs.
const COMMON: &str = "--no-defaults --innodb-buffer-pool-size=16M --innodb-flush-method=nosync \
                      --innodb-use-native-aio=0 --innodb-flush-log-at-trx-commit=2 --sync-binlog=0 --skip-name-resolve";
const MARIADB: &str = "--innodb-log-file-size=8M --aria-pagecache-buffer-size=1M --key-buffer-size=1M";
const MYSQL: &str = "--innodb-redo-log-capacity=8M --mysqlx=0";

/// What the docs tell users to set.
const FOLLOWABLE: &str = "--log-bin=binlog --server-id=1 --binlog-format=ROW --binlog-row-metadata=FULL";
const SET_UP: &str = "CREATE DATABASE app;
    CREATE USER seawall IDENTIFIED BY 'sesame';
    GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO seawall;
    GRANT SELECT, REFERENCES ON app.* TO seawall";

/// A new server's data. It takes seconds to make, so it is kept between runs, and each server gets a copy.
static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
    let version = Command::new(program()).arg("--version").output();
    let version = version.expect("the tests need mariadbd, which tests/run installs").stdout;
    let name: String = version.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(|byte| *byte as char).collect();
    let template = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !template.exists() {
        let draft = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        initialize(&draft.path().join("data"));
        // This fails only if another run made the template meanwhile.
        std::fs::rename(draft.path().join("data"), &template).ok();
    }
    template
});

/// It has an empty database `app`, and a user `seawall` with no more rights than the docs ask for.
pub struct MariaDb {
    pub port: u16,
    directory: TempDir,
    options: String,
    child: Child,
}

impl MariaDb {
    /// `options` are further arguments for the server, split at spaces. They override the usual ones.
    pub async fn start(options: &str) -> MariaDb {
        let (port, directory) = (free_port(), tempfile::tempdir().unwrap());
        run(Command::new("cp").arg("-R").arg(&*TEMPLATE).arg(directory.path().join("data")));
        let child = spawn(directory.path(), port, options);
        let mut server = MariaDb { port, directory, options: options.into(), child };
        server.wait_until_up().await;
        Conn::new(server.root()).await.unwrap().query_drop(SET_UP).await.unwrap();
        server
    }

    pub fn is_mysql() -> bool {
        std::env::var_os("MYSQLD").is_some()
    }

    /// What seawall connects to.
    pub fn url(&self) -> String {
        format!("mysql://seawall:sesame@127.0.0.1:{}/app", self.port)
    }

    /// As root, in the database `app`.
    pub async fn connect(&self) -> mysql_async::Result<Conn> {
        Conn::new(self.root().db_name(Some("app"))).await
    }

    /// Runs statements in a session of their own, and returns the first column of the first one's rows, as lines.
    pub async fn sql(&self, statements: &str) -> String {
        let result = async {
            let mut session = self.connect().await?;
            let mut results = session.query_iter(statements).await?;
            let values = results.map(|row| row.get::<Option<String>, _>(0).flatten().unwrap_or_default()).await?;
            results.drop_result().await?;
            mysql_async::Result::Ok(values.join("\n"))
        };
        result.await.unwrap_or_else(|error| panic!("{statements}: {error}"))
    }

    /// Ends every binlog connection, as a network fault would.
    pub async fn kill_streams(&self) {
        let mut session = self.connect().await.unwrap();
        let ids = self.sql("SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'").await;
        for id in ids.lines() {
            session.query_drop(format!("KILL {id}")).await.ok();
        }
    }

    /// It still accepts connections, and answers nothing.
    pub fn pause(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    pub fn stop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }

    /// Kills it, and starts it on the same port with the same data.
    pub async fn restart(&mut self) {
        self.stop();
        self.child = spawn(self.directory.path(), self.port, &self.options);
        self.wait_until_up().await;
    }

    fn root(&self) -> OptsBuilder {
        let socket = self.directory.path().join("socket");
        OptsBuilder::default().socket(socket.to_str()).user(Some("root")).max_allowed_packet(Some(1 << 30))
    }

    async fn wait_until_up(&mut self) {
        eventually("the database to start", async || {
            if self.child.try_wait().unwrap().is_some() {
                let log = std::fs::read_to_string(self.directory.path().join("error.log")).unwrap_or_default();
                panic!("the database did not start:\n{log}");
            }
            Conn::new(self.root()).await.is_ok()
        })
        .await;
    }
}

impl Drop for MariaDb {
    fn drop(&mut self) {
        self.stop();
    }
}

fn program() -> PathBuf {
    // Debian puts it in a directory that only root has in its PATH.
    let debian = Path::new("/usr/sbin/mariadbd");
    match std::env::var_os("MYSQLD") {
        Some(program) => program.into(),
        None if debian.exists() => debian.into(),
        None => "mariadbd".into(),
    }
}

fn base_options(data: &Path) -> Vec<String> {
    let own = if MariaDb::is_mysql() { MYSQL } else { MARIADB };
    let mut options: Vec<String> = COMMON.split_whitespace().chain(own.split_whitespace()).map(String::from).collect();
    options.push(format!("--datadir={}", data.display()));
    if rustix::process::geteuid().is_root() {
        options.push("--user=root".into());
    }
    options
}

fn initialize(data: &Path) {
    if MariaDb::is_mysql() {
        run(Command::new(program()).args(base_options(data)).arg("--initialize-insecure"));
    } else {
        let options = ["--auth-root-authentication-method=normal", "--skip-test-db"];
        run(Command::new("mariadb-install-db").args(base_options(data)).args(options));
    }
}

fn spawn(directory: &Path, port: u16, options: &str) -> Child {
    let mut command = Command::new(program());
    command.args(base_options(&directory.join("data"))).arg("--bind-address=127.0.0.1").arg(format!("--port={port}"));
    for (option, file) in [("socket", "socket"), ("log-error", "error.log"), ("pid-file", "pid"), ("tmpdir", ".")] {
        command.arg(format!("--{option}={}", directory.join(file).display()));
    }
    command.args(FOLLOWABLE.split_whitespace()).args(options.split_whitespace());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
}
