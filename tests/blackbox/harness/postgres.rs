//! Real PostgreSQL servers on free loopback ports, stopped when dropped. `POSTGRES_BIN` names the programs' directory.

use std::os::unix::process::CommandExt as _;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::process::{ChildStdin, ChildStdout};

use super::redis::free_port;
use super::{eventually, within};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
const SETTINGS: &str = "listen_addresses = '127.0.0.1'
    unix_socket_directories = ''
    wal_level = logical
    fsync = off
    autovacuum = off
    shared_buffers = 8MB
    dynamic_shared_memory_type = mmap";
const ACCESS: &str = "host all seawall 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n";
const SET_UP: &str = "CREATE ROLE seawall LOGIN REPLICATION PASSWORD 'sesame' IN ROLE pg_read_all_data;
    CREATE PUBLICATION seawall";

static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let debian = || std::fs::read_dir("/usr/lib/postgresql").ok()?.flatten().map(|it| it.path().join("bin")).max();
    let named = std::env::var_os("POSTGRES_BIN").map(PathBuf::from);
    named.or_else(debian).expect("the tests need PostgreSQL, which tests/run installs")
});

/// A new server's data. It takes seconds to make, so it is kept between runs, and each server gets a copy.
static TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
    let version = run(Command::new(PROGRAMS.join("postgres")).arg("--version"));
    let template = Path::new(env!("CARGO_TARGET_TMPDIR")).join(version.replace(|c: char| !c.is_alphanumeric(), ""));
    if !template.exists() {
        let (made, draft) = (tempfile::tempdir().unwrap(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        hand_over(made.path());
        run(program("initdb", made.path()).args(["-U", "postgres", "-E", "UTF8", "--no-locale", "-N", "data"]));
        run(Command::new("cp").arg("-R").arg(made.path().join("data")).arg(draft.path()));
        // This fails only if another run made the template meanwhile.
        std::fs::rename(draft.path().join("data"), &template).ok();
    }
    template
});

/// It has an empty publication `seawall`, and a role `seawall` with no more rights than the docs ask for.
pub struct Postgres {
    pub port: u16,
    directory: TempDir,
    child: Child,
}

/// One session of the superuser.
pub struct Psql {
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    _child: tokio::process::Child,
}

impl Postgres {
    /// `settings` are lines of postgresql.conf. They override the usual ones.
    pub async fn start(settings: &str) -> Postgres {
        Postgres::with_files(settings, &[]).await
    }

    /// `files` are put in the data directory.
    pub async fn with_files(settings: &str, files: &[(&str, &str)]) -> Postgres {
        let (port, directory) = (free_port(), tempfile::tempdir().unwrap());
        let data = directory.path().join("data");
        run(Command::new("cp").arg("-R").arg(&*TEMPLATE).arg(&data));
        let settings = format!("{SETTINGS}\nport = {port}\n{settings}\n");
        for (name, contents) in [("postgresql.conf", &*settings), ("pg_hba.conf", ACCESS)].iter().chain(files) {
            std::fs::write(data.join(name), contents).unwrap();
        }
        hand_over(directory.path());
        let mut server = Postgres { port, child: spawn(directory.path()), directory };
        server.wait_until_up().await;
        server.sql(&format!("SET synchronous_commit = local; {SET_UP}")).await;
        server
    }

    /// What seawall connects to.
    pub fn url(&self) -> String {
        format!("postgres://seawall:sesame@127.0.0.1:{}/postgres", self.port)
    }

    pub fn connect(&self) -> Psql {
        let mut command = tokio::process::Command::new(PROGRAMS.join("psql"));
        let url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", self.port);
        command.args(["-XAtq", "-v", "ON_ERROR_STOP=1", &url]).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        Psql { input: child.stdin.take().unwrap(), output: BufReader::new(child.stdout.take().unwrap()), _child: child }
    }

    /// Runs statements in a session of their own, and returns their rows as lines.
    pub async fn sql(&self, statements: &str) -> String {
        let rows = within(statements, self.connect().sql(statements)).await;
        rows.unwrap_or_else(|| panic!("{statements} failed:\n{}", self.log()))
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    /// Ends every replication connection, as a network fault would.
    pub async fn kill_streams(&self) {
        self.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication").await;
    }

    /// A fast shutdown, which waits for every stream to acknowledge the end of the WAL.
    pub async fn shut_down(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
        eventually("the database to shut down", async || self.child.try_wait().unwrap().is_some()).await;
    }

    /// As if it crashed.
    pub fn stop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            kill_process(Pid::from_child(&self.child), Signal::QUIT).ok();
            self.child.wait().ok();
        }
    }

    /// Stops it, and starts it on the same port with the same data.
    pub async fn restart(&mut self) {
        self.stop();
        self.child = spawn(self.directory.path());
        self.wait_until_up().await;
    }

    async fn wait_until_up(&mut self) {
        eventually("the database to start", async || {
            assert!(self.child.try_wait().unwrap().is_none(), "the database did not start:\n{}", self.log());
            self.connect().sql("SELECT 1").await.is_some()
        })
        .await;
    }
}

impl Psql {
    /// The rows, as lines. `None` if a statement or the connection failed, which ends the session.
    pub async fn sql(&mut self, statements: &str) -> Option<String> {
        self.input.write_all(format!("{statements};\n\\echo .\n").as_bytes()).await.ok()?;
        let mut rows = String::new();
        while rows != ".\n" && !rows.ends_with("\n.\n") {
            self.output.read_line(&mut rows).await.ok().filter(|length| *length > 0)?;
        }
        Some(rows[..rows.len() - 2].trim_end().to_owned())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

fn spawn(directory: &Path) -> Child {
    let log = std::fs::File::options().create(true).append(true).open(directory.join("log")).unwrap();
    program("postgres", directory).args(["-D", "data"]).stdin(Stdio::null()).stderr(log).spawn().unwrap()
}

fn program(name: &str, directory: &Path) -> Command {
    let mut command = Command::new(PROGRAMS.join(name));
    command.current_dir(directory);
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn hand_over(directory: &Path) {
    run(Command::new("chmod").args(["-R", "go="]).arg(directory));
    if geteuid().is_root() {
        run(Command::new("chown").arg("-R").arg(format!("{NOBODY}:{NOBODY}")).arg(directory));
    }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
