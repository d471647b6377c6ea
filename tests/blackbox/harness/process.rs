//! The real binary: started, watched through its log, and killed when dropped.

use std::io::{BufRead as _, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::upstream::PING;
use super::{Connection, Request, Upstream, eventually, within};

const ANY_PORT: &str = "127.0.0.1:0";

/// The binary, with none of the caller's settings for it. `SEAWALL` names another one to test, such as the shipped one.
pub fn command() -> Command {
    let mut command = Command::new(std::env::var_os("SEAWALL").unwrap_or(env!("CARGO_BIN_EXE_seawall").into()));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("SEAWALL_") || name == "RUST_LOG") {
        command.env_remove(name);
    }
    command.stdin(Stdio::null());
    command
}

/// Runs it to its end, and returns the exit code with all that it printed.
pub async fn run(args: &[&str]) -> (i32, String) {
    let mut command = tokio::process::Command::from(command());
    let output = within("seawall to exit", command.args(args).kill_on_drop(true).output()).await.unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().expect("ended by a signal"), printed)
}

/// A start that needs more than `Seawall::start` offers. It runs in a directory of its own.
pub struct Launch {
    command: Command,
    directory: TempDir,
}

impl Launch {
    /// With no arguments at all.
    pub fn bare() -> Launch {
        let (mut command, directory) = (command(), tempfile::tempdir().unwrap());
        command.current_dir(&directory);
        Launch { command, directory }
    }

    /// With `seawall.toml`: the fragment, plus `listen`, `upstream.url` and `admin.listen` where it has none.
    pub fn config(upstream_url: &str, fragment: &str) -> Launch {
        let mut file: toml::Table = fragment.parse().unwrap();
        file.entry("listen").or_insert(ANY_PORT.into());
        for (table, key, value) in [("upstream", "url", upstream_url), ("admin", "listen", ANY_PORT)] {
            let table = file.entry(table).or_insert(toml::Table::new().into());
            table.as_table_mut().unwrap().entry(key).or_insert(value.into());
        }
        Launch::bare().file("seawall.toml", file.to_string()).args(&["--config", "seawall.toml"])
    }

    /// With no file.
    pub fn flags(upstream_url: &str) -> Launch {
        Launch::bare().args(&["--upstream", upstream_url, "--listen", ANY_PORT, "--admin", ANY_PORT])
    }

    pub fn args(mut self, args: &[&str]) -> Launch {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Launch {
        self.command.env(name, value);
        self
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Launch {
        std::fs::write(self.directory.path().join(name), contents).unwrap();
        self
    }

    /// Returns once `/readyz` passes.
    pub async fn start(self) -> Seawall {
        let seawall = self.listening().await;
        eventually("/readyz", async || seawall.admin("GET", "/readyz").await.status == 200).await;
        seawall
    }

    /// Returns once both listeners are open, ready or not.
    pub async fn listening(self) -> Seawall {
        let mut seawall = self.spawn();
        seawall.address = seawall.announced("listening").await;
        seawall.admin_address = seawall.announced("admin listening").await;
        seawall
    }

    /// Returns at once, with the addresses unknown.
    pub fn spawn(mut self) -> Seawall {
        let mut child = self.command.stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(Vec::new()));
        let (lines, sink) = (BufReader::new(child.stderr.take().unwrap()).lines(), log.clone());
        let reader = std::thread::spawn(move || lines.map_while(Result::ok).for_each(|line| sink.lock().push(line)));
        let unknown = ANY_PORT.parse().unwrap();
        Seawall { address: unknown, admin_address: unknown, directory: self.directory, child, log, reader }
    }
}

pub struct Seawall {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub directory: TempDir,
    child: Child,
    log: Arc<Mutex<Vec<String>>>,
    reader: std::thread::JoinHandle<()>,
}

impl Seawall {
    /// See `Launch::config`.
    pub async fn start(upstream: &Upstream, fragment: &str) -> Seawall {
        Launch::config(&upstream.url(), fragment).start().await
    }

    pub async fn with_flags(upstream: &Upstream, flags: &[&str]) -> Seawall {
        Launch::flags(&upstream.url()).args(flags).start().await
    }

    pub fn request(&self, method: &str, target: &str) -> Request {
        Request::new(self.address, method, target)
    }

    pub fn get(&self, target: &str) -> Request {
        self.request("GET", target)
    }

    pub fn admin(&self, method: &str, target: &str) -> Request {
        Request::new(self.admin_address, method, target).header("host", self.admin_address)
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(self.address).await
    }

    /// Gives every worker a turn at the requests sent so far. A busy machine can still leave one unread.
    pub async fn catch_up(&self) {
        for _ in 0..8 {
            self.request("OPTIONS", PING).await;
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn log(&self) -> String {
        self.log.lock().join("\n")
    }

    /// Returns the first line that holds `text`.
    pub async fn wait_for_log(&self, text: &str) -> String {
        let find = || self.log.lock().iter().find(|line| line.contains(text)).cloned();
        eventually(&format!("{text:?} in the log"), async || self.reader.is_finished() || find().is_some()).await;
        find().unwrap_or_else(|| panic!("seawall exited without logging {text:?}"))
    }

    /// Waits for it to end by itself. The log is then complete.
    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("seawall to exit", async || self.reader.is_finished()).await;
        self.child.wait().unwrap().code()
    }

    async fn announced(&self, message: &str) -> SocketAddr {
        let line = self.wait_for_log(&format!(r#""message":"{message}""#)).await;
        let line: serde_json::Value = serde_json::from_str(&line).unwrap();
        line["address"].as_str().unwrap().parse().unwrap()
    }
}

impl Drop for Seawall {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("--- the log of seawall on {} ---\n{log}", self.address);
        } else {
            assert!(!log.contains("panicked at"), "seawall panicked:\n{log}");
        }
    }
}
