//! Real `redis-server` processes on free loopback ports, killed when dropped. `REDIS_SERVER` names another program.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;
use redis::{FromRedisValue, RedisResult};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::eventually;

pub struct RedisServer {
    pub port: u16,
    /// What seawall and other servers connect to: the TLS port if there is one. Tests always use `port`.
    pub public_port: u16,
    pub directory: TempDir,
    /// `user:password@`, for a server whose settings ask for one.
    pub login: String,
    child: Child,
    is_sentinel: bool,
}

impl RedisServer {
    /// `settings` are lines of redis.conf, in which `SPARE_PORT` stands for a further free port.
    pub async fn start(settings: &str) -> RedisServer {
        loop {
            let (port, directory) = (free_port(), tempfile::tempdir().unwrap());
            let lines = settings.lines().map(|line| line.replace("SPARE_PORT", &free_port().to_string()) + "\n");
            let own: String = lines.collect();
            let setting = |name| own.lines().find_map(|line| line.strip_prefix(name));
            let public_port = setting("tls-port ").map_or(port, |port| port.parse().unwrap());
            let login = setting("requirepass ").map(|password| format!(":{password}@")).unwrap_or_default();
            let is_sentinel = own.contains("sentinel monitor");
            let data = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
            let file = format!("bind 127.0.0.1\nport {port}\nlogfile log\n{data}{own}\n");
            std::fs::write(directory.path().join("redis.conf"), file).unwrap();
            let child = spawn(&directory, is_sentinel);
            let mut server = RedisServer { port, public_port, directory, login, child, is_sentinel };
            if server.came_up().await {
                return server;
            }
            assert!(server.log().contains("already in use"), "redis-server did not start:\n{}", server.log());
        }
    }

    pub fn url(&self) -> String {
        format!("redis://{}127.0.0.1:{}", self.login, self.port)
    }

    /// Over TLS if the server has it, and then by name.
    pub fn public_url(&self) -> String {
        if self.public_port == self.port {
            return self.url();
        }
        format!("rediss://{}localhost:{}", self.login, self.public_port)
    }

    /// `command` is split at spaces.
    pub async fn call<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_call(command).await.unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub async fn try_call<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        self.query(redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>())).await
    }

    pub async fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> RedisResult<T> {
        let limit = Some(Duration::from_secs(5));
        let settings = redis::AsyncConnectionConfig::new().set_connection_timeout(limit).set_response_timeout(limit);
        let client = redis::Client::open(self.url())?;
        command.query_async(&mut client.get_multiplexed_async_connection_with_config(&settings).await?).await
    }

    /// Whether its answer holds `text`. False while it cannot answer.
    pub async fn says(&self, command: &str, text: &str) -> bool {
        self.try_call::<redis::Value>(command).await.is_ok_and(|answer| format!("{answer:?}").contains(text))
    }

    /// It still accepts connections, and answers nothing.
    pub fn pause(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }

    /// On the same port, with what it last saved.
    pub async fn restart(&mut self) {
        eventually("redis-server to get its port back", async || {
            self.kill();
            self.child = spawn(&self.directory, self.is_sentinel);
            self.came_up().await
        })
        .await;
    }

    async fn came_up(&mut self) -> bool {
        let ready = if self.is_sentinel { "+monitor" } else { "Ready to accept" };
        eventually("redis-server to start", async || {
            self.child.try_wait().unwrap().is_some()
                || (self.log().contains(ready) && TcpStream::connect(("127.0.0.1", self.port)).await.is_ok())
        })
        .await;
        self.child.try_wait().unwrap().is_none()
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(directory: &TempDir, is_sentinel: bool) -> Child {
    std::fs::remove_file(directory.path().join("log")).ok();
    let mut command = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.current_dir(directory).arg("redis.conf").args(is_sentinel.then_some("--sentinel"));
    command.stdin(Stdio::null()).spawn().expect("the tests need redis-server, which tests/run installs")
}

/// Below the ports that the kernel hands out, so that nobody is given it while its server is down.
pub(super) fn free_port() -> u16 {
    let candidates = std::iter::repeat_with(|| fastrand::u16(12_000..32_000));
    candidates.take(1000).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deployment {
    Single,
    /// A master, a replica and three Sentinels.
    Sentinel,
    /// Three masters.
    Cluster,
}

pub struct Redis {
    pub deployment: Deployment,
    /// The servers that hold data.
    pub servers: Vec<RedisServer>,
    pub sentinels: Vec<RedisServer>,
}

impl Redis {
    pub async fn start(deployment: Deployment) -> Redis {
        Redis::start_with(deployment, "", "").await
    }

    /// With further lines of redis.conf for the servers that hold data, and for the Sentinels.
    pub async fn start_with(deployment: Deployment, settings: &str, sentinel_settings: &str) -> Redis {
        let (servers, sentinels) = match deployment {
            Deployment::Single => (vec![RedisServer::start(settings).await], Vec::new()),
            Deployment::Sentinel => watched_pair(settings, sentinel_settings).await,
            Deployment::Cluster => (cluster(settings).await, Vec::new()),
        };
        Redis { deployment, servers, sentinels }
    }

    /// A `redis = { … }` line for the top of a configuration. `more` is further keys, such as `"outage_ttl = '1s'"`.
    /// Unless it names one, the timeout is long enough that a busy machine is not taken for an outage.
    pub fn config(&self, more: &str) -> String {
        let urls = |servers: &[RedisServer]| servers.iter().map(RedisServer::public_url).collect::<Vec<_>>();
        let place = match self.deployment {
            Deployment::Single => format!("url = {:?}", self.servers[0].public_url()),
            Deployment::Sentinel => format!("sentinels = {:?}, master = 'main'", urls(&self.sentinels)),
            Deployment::Cluster => format!("cluster = {:?}", urls(&self.servers)),
        };
        let defaults = [("namespace", "namespace = 'test'"), ("timeout", "timeout = '5s'")];
        let defaults = defaults.into_iter().filter(|(key, _)| !more.contains(key)).map(|(_, line)| line);
        let keys: Vec<&str> = [&*place, more].into_iter().chain(defaults).filter(|keys| !keys.is_empty()).collect();
        format!("redis = {{ {} }}\n", keys.join(", "))
    }

    /// The servers that take writes.
    pub async fn masters(&self) -> Vec<&RedisServer> {
        let Some(sentinel) = self.sentinels.first() else { return self.servers.iter().collect() };
        let (_, port): (String, u16) = sentinel.call("SENTINEL GET-MASTER-ADDR-BY-NAME main").await;
        self.servers.iter().filter(|server| server.public_port == port).collect()
    }

    pub async fn on_masters<T: FromRedisValue>(&self, command: &str) -> Vec<T> {
        join_all(self.masters().await.iter().map(|server| server.call(command))).await
    }

    pub async fn keys(&self, pattern: &str) -> Vec<String> {
        let mut keys = self.on_masters::<Vec<String>>(&format!("KEYS {pattern}")).await.concat();
        keys.sort();
        keys
    }

    /// Returns a replica of one of a Cluster's servers, once it holds that server's data.
    pub async fn cluster_replica(&self, master: usize, settings: &str) -> RedisServer {
        let replica = cluster_node(settings).await;
        for server in &self.servers {
            meet(&replica, server).await;
        }
        let id: String = self.servers[master].call("CLUSTER MYID").await;
        let follow = format!("CLUSTER REPLICATE {id}");
        eventually("the master to be known", async || replica.try_call::<()>(&follow).await.is_ok()).await;
        eventually("the first sync", async || replica.says("INFO replication", "master_link_status:up").await).await;
        let (question, own_id) = (format!("CLUSTER REPLICAS {id}"), replica.call::<String>("CLUSTER MYID").await);
        for server in &self.servers {
            eventually("the replica to be known", async || server.says(&question, &own_id).await).await;
        }
        eventually("the Cluster", async || replica.says("CLUSTER INFO", "cluster_state:ok").await).await;
        replica
    }

    /// Returns once the replica is the master. The old master goes on taking writes for a while.
    pub async fn fail_over(&self) {
        let old = self.masters().await[0].port;
        eventually("a failover", async || {
            self.sentinels[0].try_call::<()>("SENTINEL FAILOVER main").await.is_ok()
                || self.masters().await[0].port != old
        })
        .await;
        eventually("a new master", async || self.masters().await[0].port != old).await;
    }
}

async fn watched_pair(settings: &str, sentinel_settings: &str) -> (Vec<RedisServer>, Vec<RedisServer>) {
    let master = RedisServer::start(settings).await;
    let replica = RedisServer::start(&format!("{settings}\nreplicaof 127.0.0.1 {}", master.public_port)).await;
    // A Sentinel that misses the replica at its first look takes ten seconds to look again.
    eventually("the replica to connect", async || master.says("INFO replication", "state=online").await).await;
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 2000\n\
         sentinel failover-timeout main 3000\n{sentinel_settings}",
        master.public_port
    );
    (vec![master, replica], join_all([0; 3].map(|_| RedisServer::start(&watch))).await)
}

async fn cluster_node(settings: &str) -> RedisServer {
    RedisServer::start(&format!("cluster-enabled yes\ncluster-port SPARE_PORT\n{settings}")).await
}

async fn meet(node: &RedisServer, other: &RedisServer) {
    let (_, bus): (String, u16) = other.call("CONFIG GET cluster-port").await;
    node.call::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", other.public_port)).await;
}

async fn cluster(settings: &str) -> Vec<RedisServer> {
    let nodes = join_all([settings; 3].map(cluster_node)).await;
    for (index, (node, slots)) in nodes.iter().zip(["0 5460", "5461 10922", "10923 16383"]).enumerate() {
        node.call::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)).await;
        node.call::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
    }
    for (node, next) in nodes.iter().zip(nodes.iter().cycle().skip(1)) {
        meet(node, next).await;
    }
    for node in &nodes {
        eventually("the Cluster to form", async || node.says("CLUSTER INFO", "cluster_state:ok").await).await;
    }
    nodes
}
