//! Three instances that follow a real database under a seeded schedule of faults, checked from their history.
//!
//! There are no write rules, and a write's URL has nothing in common with a read's. So only the database can say what
//! changed. `DATABASE_SEEDS=1..=50 tests/run database_history` runs other seeds.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use rustix::process::Signal;
use serde_json::json;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, RwLock};

use crate::database::until_up;
use crate::harness::history::{History, InstanceAddress, Read};
use crate::harness::*;

const CLIENTS: usize = 4;
const JOBS: usize = 2;
const ROWS: u64 = 6;
/// A change made straight in the database shows within this time.
const PROMISED_MILLIS: u64 = 100;
/// A stream or a reader that has just failed is trusted for this much longer.
const UNNOTICED_MILLIS: u64 = 500;
/// Longer than a client takes from a write to its next read, and too short for the stream to count as down.
const SLOW_LINK_MILLIS: u64 = 120;
const NEW_STREAM: &str = "following the database";

const ROUTES: &str = r#"
workers = 1
route = [
    { path = "/rows/{id}", ttl = "1h", depends_on = ["items.id = {id}"] },
    { path = "/pairs/{id}", ttl = "1h", depends_on = ["items.id = {response:$.rows[*][0]}"] },
    { path = "/all/{page}", ttl = "1h" },
]
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    RestartDatabase,
    KillStream,
    KillReader,
    /// On loopback the stream outruns any client, so only this shows whether a write's response waits for it.
    SlowLink,
}

enum Server {
    Postgres(Postgres),
    MariaDb(MariaDb),
}

enum Session {
    Postgres(Box<Psql>),
    MariaDb(mysql_async::Conn),
}

impl Session {
    /// The one column of the rows that the statements return. `None` if the connection failed.
    async fn sql(&mut self, statements: &str) -> Option<Vec<u64>> {
        match self {
            Session::Postgres(psql) => {
                Some(psql.sql(statements).await?.lines().map(|line| line.parse().unwrap()).collect())
            }
            Session::MariaDb(conn) => {
                let (mut results, mut values) = (conn.query_iter(statements).await.ok()?, Vec::new());
                while !results.is_empty() {
                    values.extend(results.collect::<u64>().await.ok()?);
                }
                Some(values)
            }
        }
    }
}

/// What the upstream and the jobs share. While the database is down, they wait for it.
struct App {
    server: RwLock<Server>,
    idle: Mutex<Vec<Session>>,
}

impl App {
    async fn sql(&self, statements: &str) -> Vec<u64> {
        loop {
            let idle = self.idle.lock().await.pop();
            let mut session = match idle {
                Some(session) => session,
                None => match &*self.server.read().await {
                    Server::Postgres(server) => Session::Postgres(Box::new(server.connect())),
                    Server::MariaDb(server) => Session::MariaDb(server.connect().await.unwrap()),
                },
            };
            if let Some(values) = session.sql(statements).await {
                self.idle.lock().await.push(session);
                return values;
            }
        }
    }

    /// Returns the row's new version.
    async fn write(&self, row: u64) -> u64 {
        let update = format!("UPDATE items SET version = version + 1 WHERE id = {row}");
        self.sql(&format!("BEGIN; {update}; SELECT version FROM items WHERE id = {row}; COMMIT")).await[0]
    }

    async fn answer(self: Arc<App>, call: Call) -> Reply {
        let (kind, row) = call.target[1..].split_once('/').unwrap();
        let row: u64 = row.parse().unwrap();
        let wanted = match kind {
            "actions" => return Reply::json(self.write(row).await),
            "rows" => vec![row],
            "pairs" => vec![row, (row + 1) % ROWS],
            _ => (0..ROWS).collect(),
        };
        let versions = self.sql("SELECT version FROM items ORDER BY id").await;
        // A write can then overtake the answer.
        outlive(0).await;
        Reply::json(json!({ "rows": wanted.iter().map(|row| (*row, versions[*row as usize])).collect::<Vec<_>>() }))
    }
}

/// Stands between the instances and the database, and delays what the database sends while `is_slow`.
async fn link(listener: TcpListener, database_port: u16, is_slow: Arc<AtomicBool>) {
    while let Ok((instance, _)) = listener.accept().await {
        tokio::spawn(forward(instance, database_port, is_slow.clone()));
    }
}

async fn forward(mut instance: TcpStream, database_port: u16, is_slow: Arc<AtomicBool>) -> std::io::Result<()> {
    let mut database = TcpStream::connect(("127.0.0.1", database_port)).await?;
    instance.set_nodelay(true)?;
    database.set_nodelay(true)?;
    let ((mut from_instance, mut to_instance), (mut from_database, mut to_database)) =
        (instance.split(), database.split());
    let answers = async {
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = from_database.read(&mut buffer).await? {
            if is_slow.load(Ordering::Relaxed) {
                sleep_millis(SLOW_LINK_MILLIS).await;
            }
            to_instance.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = answers => result,
        result = tokio::io::copy(&mut from_instance, &mut to_database) => result.map(drop),
    }
}

#[derive(Default)]
struct Run {
    /// Writes through seawall, and every read.
    history: History,
    /// The jobs' writes, and the reads that are not marked stale.
    job_history: History,
    /// `None` while an instance is being replaced.
    addresses: [InstanceAddress; 3],
    /// Counts the starts and the ends of faults, so it is odd during one.
    fault_edges: Cell<u64>,
    answered_writes: Cell<u64>,
    is_over: Cell<bool>,
}

/// The last rows are seldom written, so that an entry which wrongly survives a fault stays to be seen.
fn row_to_write(random: &mut Rng) -> u64 {
    random.u64(..ROWS).min(random.u64(..ROWS))
}

impl Run {
    async fn read(&self, instance: usize, target: String) {
        let (began, began_for_jobs) = (self.history.now(), self.job_history.now());
        let Some(response) = self.addresses[instance].send("GET", &target).await else { return };
        let rows = serde_json::from_value(response.json()["rows"].take()).unwrap();
        let read = Read { began, target, rows, cache_status: response.cache_status().into() };
        if response.detail() != Some("stale") {
            self.job_history.read(Read { began: began_for_jobs, ..read.clone() });
        }
        self.history.read(read);
    }

    async fn client(&self, mut random: Rng) {
        while !self.is_over.get() {
            outlive(random.u64(..20)).await;
            let writes = random.u8(..8) == 0;
            let row = if writes { row_to_write(&mut random) } else { random.u64(..ROWS) };
            let target = random.choice([format!("/rows/{row}"), format!("/pairs/{row}"), "/all/1".into()]).unwrap();
            if writes {
                // This leaves an entry for the write to end.
                self.read(random.usize(..3), target.clone()).await;
                let Some(response) = self.addresses[random.usize(..3)].send("POST", &format!("/actions/{row}")).await
                else {
                    continue;
                };
                self.history.wrote(row, response.json().as_u64().unwrap());
                self.answered_writes.set(self.answered_writes.get() + 1);
            }
            self.read(random.usize(..3), target).await;
        }
    }

    /// A job's write enters the history at the moment from which reads must show it.
    async fn job(&self, app: &App, mut random: Rng) {
        while !self.is_over.get() {
            outlive(random.u64(..400)).await;
            let (row, edges) = (row_to_write(&mut random), self.fault_edges.get());
            let version = app.write(row).await;
            sleep_millis(PROMISED_MILLIS).await;
            if edges % 2 == 1 || edges != self.fault_edges.get() {
                sleep_millis(UNNOTICED_MILLIS).await;
            }
            self.job_history.wrote(row, version);
            self.read(random.usize(..3), format!("/rows/{row}")).await;
        }
    }

    async fn let_writes_pass(&self, count: u64) {
        let wanted = self.answered_writes.get() + count;
        eventually("writes", async || self.answered_writes.get() >= wanted).await;
    }
}

async fn sleep_millis(millis: u64) {
    tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
}

/// How many streams each instance has opened.
fn streams(fleet: &[Seawall; 3]) -> [usize; 3] {
    fleet.each_ref().map(|seawall| seawall.log().matches(NEW_STREAM).count())
}

/// Waits until an instance has opened a stream since `before`, and all go by it. Returns that instance.
async fn next_reader(fleet: &[Seawall; 3], before: [usize; 3]) -> usize {
    let reader = || (0..3).find(|&instance| streams(fleet)[instance] > before[instance]);
    eventually("a new stream", async || reader().is_some()).await;
    for seawall in fleet {
        until_up(seawall, true).await;
    }
    reader().unwrap()
}

async fn run_seed(server: Server, seed: u64) {
    let (url, port) = match &server {
        Server::Postgres(server) => (server.url(), server.port),
        Server::MariaDb(server) => (server.url(), server.port),
    };
    let (listener, is_slow) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicBool::new(false)));
    let url = url.replace(&format!(":{port}/"), &format!(":{}/", listener.local_addr().unwrap().port()));
    tokio::spawn(link(listener, port, is_slow.clone()));
    let is_postgres = matches!(server, Server::Postgres(_));
    let app = Arc::new(App { server: RwLock::new(server), idle: Mutex::default() });
    let values: Vec<_> = (0..ROWS).map(|row| format!("({row}, 0)")).collect();
    app.sql("CREATE TABLE items (id int PRIMARY KEY, version int)").await;
    app.sql(&format!("INSERT INTO items VALUES {}", values.join(", "))).await;
    if is_postgres {
        app.sql("ALTER PUBLICATION seawall ADD TABLE items").await;
    }
    let (redis, handler) = (Redis::start(Deployment::Single).await, app.clone());
    let upstream = Upstream::start(move |call| handler.clone().answer(call)).await;
    let config = format!("{}database = {{ url = '{url}', settle = '0s' }}\n{ROUTES}", redis.config(""));
    let mut fleet: [_; 3] = crate::fleet::instances(&upstream, &config).await;
    let mut reader = next_reader(&fleet, [0; 3]).await;

    let (run, mut random) = (Run::default(), Rng::with_seed(seed));
    run.addresses.iter().zip(&fleet).for_each(|(address, seawall)| address.set(Some(seawall.address)));
    let mut faults = [Fault::RestartDatabase, Fault::KillStream, Fault::KillReader, Fault::SlowLink];
    random.shuffle(&mut faults);
    println!("seed {seed}: {faults:?}");

    let clients = join_all((0..CLIENTS).map(|_| run.client(random.fork())).collect::<Vec<_>>());
    let jobs = join_all((0..JOBS).map(|_| run.job(&app, random.fork())).collect::<Vec<_>>());
    let trouble = async {
        for fault in faults {
            run.let_writes_pass(random.u64(3..9)).await;
            run.fault_edges.set(run.fault_edges.get() + 1);
            if fault == Fault::SlowLink {
                is_slow.store(true, Ordering::Relaxed);
                run.let_writes_pass(10).await;
                is_slow.store(false, Ordering::Relaxed);
                sleep_millis(SLOW_LINK_MILLIS).await;
                run.fault_edges.set(run.fault_edges.get() + 1);
                continue;
            }
            let mut before = streams(&fleet);
            if fault == Fault::KillReader {
                run.addresses[reader].set(None);
                fleet[reader].signal(Signal::KILL);
                fleet[reader] = Seawall::start(&upstream, &config).await;
                run.addresses[reader].set(Some(fleet[reader].address));
                before[reader] = 0;
            } else {
                match (&mut *app.server.write().await, fault) {
                    (Server::Postgres(server), Fault::RestartDatabase) => server.restart().await,
                    (Server::MariaDb(server), Fault::RestartDatabase) => server.restart().await,
                    (Server::Postgres(server), _) => server.kill_streams().await,
                    (Server::MariaDb(server), _) => server.kill_streams().await,
                }
            }
            reader = next_reader(&fleet, before).await;
            run.fault_edges.set(run.fault_edges.get() + 1);
        }
        run.let_writes_pass(6).await;
        eventually("hits, without which this proves nothing", async || run.job_history.share("hit") > 0.15).await;
        run.is_over.set(true);
    };
    tokio::join!(clients, jobs, trouble);

    for (writer, history) in [("a client", &run.history), ("a job", &run.job_history)] {
        let old = history.old_reads();
        assert!(old.is_empty(), "seed {seed}: {} reads missed the write of {writer}, such as {:?}", old.len(), old[0]);
    }
    println!("seed {seed} passed: {:.2} hits, {} writes", run.job_history.share("hit"), run.answered_writes.get());
}

fn seeds() -> std::ops::RangeInclusive<u64> {
    let seeds = std::env::var("DATABASE_SEEDS").unwrap_or("1..=1".into());
    let (first, last) = seeds.split_once("..=").expect("DATABASE_SEEDS is like 1..=50");
    first.parse().unwrap()..=last.parse().unwrap()
}

#[tokio::test]
async fn no_read_is_old_on_postgres() {
    // A debug build takes long to hash a password, and these instances log in many times.
    let no_passwords = [("pg_hba.conf", "host all all 127.0.0.1/32 trust\n")];
    for seed in seeds() {
        run_seed(Server::Postgres(Postgres::with_files("", &no_passwords).await), seed).await;
    }
}

#[tokio::test]
async fn no_read_is_old_on_mariadb() {
    for seed in seeds() {
        run_seed(Server::MariaDb(MariaDb::start("").await), seed).await;
    }
}
