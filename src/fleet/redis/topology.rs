//! Which server holds a key: the only one, the master that the Sentinels name, or the Cluster node for its slot.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use redis::io::tcp::TcpSettings;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo as _, ProtocolVersion, RedisError};
use redis::{FromRedisValue as _, Value};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::endpoint::{Endpoint, Error, answer, pause_safe_timeout};
use super::link::{BETWEEN_WARNINGS, RedisNode};
use super::tls::RedisTls;
use crate::base::time::Moment;
use crate::config::{self, RedisUrl};

/// How often the topology is read again while calls fail.
const RETRY: Duration = Duration::from_millis(250);
/// How often it is read otherwise. This can be rare, since Sentinels announce a change and Cluster nodes redirect.
const RECHECK_SENTINEL: Duration = Duration::from_secs(5);
const RECHECK_CLUSTER: Duration = Duration::from_secs(60);
/// Sentinels that are set up afresh count epochs from zero again, so a lower epoch is accepted after this long.
const LONGEST_LAG: Duration = Duration::from_secs(15);

/// The last slot of each range, with the node that holds the range, in ascending order.
type Holders = Vec<(u16, Arc<RedisNode>)>;

pub struct Topology {
    /// `None` until the first attempt to read the topology has ended.
    holders: watch::Sender<Option<Holders>>,
    nodes: Mutex<HashMap<(String, u16), Weak<RedisNode>>>,
    /// The login, the database and the scheme of every server that holds data.
    template: ConnectionInfo,
    tls: Option<Arc<RedisTls>>,
    pub timeout: Duration,
    pub is_cluster: bool,
    recheck_wanted: Arc<Notify>,
    runtime: Handle,
}

/// The highest config epoch that any Sentinel has reported, and when it was last reported.
#[derive(Default)]
struct LatestFailover(Option<(u64, Moment)>);

impl LatestFailover {
    /// Whether a Sentinel with this epoch is up to date. For seconds after a failover, some still name the old master.
    fn admits(&mut self, epoch: u64, now: Moment) -> bool {
        let is_behind = self.0.is_some_and(|(newest, told)| epoch < newest && now < told + LONGEST_LAG);
        if !is_behind {
            self.0 = Some((epoch, now));
        }
        !is_behind
    }
}

impl Topology {
    pub fn start(settings: &config::RedisSettings) -> Result<Arc<Topology>, String> {
        let urls = settings.url.iter().chain(&settings.cluster).chain(&settings.sentinels);
        let seeds: Vec<ConnectionInfo> = urls.map(parse).collect::<Result<_, _>>()?;
        let first = seeds.first().ok_or("redis has no url")?;
        let mut login = first.redis_settings().clone();
        if let Some(username) = &settings.username {
            login = login.set_username(username);
        }
        if let Some(password) = settings.password.as_ref().filter(|password| !password.0.is_empty()) {
            login = login.set_password(&password.0);
        }
        let tls_names: Vec<String> = seeds.iter().filter_map(tls_name).collect();
        let tls = if tls_names.is_empty() { None } else { Some(Arc::new(RedisTls::new(settings, tls_names)?)) };
        let topology = Arc::new(Topology {
            holders: watch::Sender::new(None),
            nodes: Mutex::default(),
            template: first.clone().set_redis_settings(login),
            tls,
            timeout: settings.timeout,
            is_cluster: !settings.cluster.is_empty(),
            recheck_wanted: Arc::default(),
            runtime: Handle::current(),
        });
        let as_holder =
            |seed: ConnectionInfo| topology.endpoint(topology.template.clone().set_addr(seed.addr().clone()));
        // The database number in the URL is meant for the master. A Sentinel has no databases.
        let as_sentinel = |seed: ConnectionInfo| {
            let login = seed.redis_settings().clone().set_db(0);
            topology.endpoint(seed.set_redis_settings(login))
        };
        match (&settings.url, &settings.master) {
            (Some(_), _) => topology.hold_all(topology.new_node(as_holder(first.clone()))),
            (None, Some(master)) => {
                let sentinels = seeds.into_iter().map(as_sentinel).collect();
                tokio::spawn(topology.clone().follow_sentinels(sentinels, master.clone()));
            }
            (None, None) => {
                let seeds = seeds.into_iter().map(as_holder).collect();
                tokio::spawn(topology.clone().follow_cluster(seeds));
            }
        }
        Ok(topology)
    }

    pub async fn holder(&self, key: &str) -> Result<Arc<RedisNode>, Error> {
        if self.holders.borrow().is_none() {
            let mut changes = self.holders.subscribe();
            pause_safe_timeout(self.timeout, async { changes.wait_for(Option::is_some).await.is_ok() }).await;
        }
        let holders = self.holders.borrow();
        let holders = holders.as_deref().unwrap_or_default();
        let slot = if self.is_cluster { slot(key) } else { 0 };
        let index = holders.partition_point(|(last, _)| *last < slot);
        holders.get(index).map(|(_, node)| node.clone()).ok_or(Error::Unreachable)
    }

    /// The node that a MOVED or an ASK from `sender` names.
    pub fn redirected(&self, sender: &RedisNode, error: &RedisError) -> Option<Arc<RedisNode>> {
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        if !self.is_cluster {
            static ADVICE: std::sync::Once = std::sync::Once::new();
            ADVICE.call_once(|| tracing::warn!("this Redis is a Cluster; write `cluster = [URL]` in place of `url`"));
            return None;
        }
        self.recheck();
        Some(self.node(announced_host(host, &sender.endpoint)?, port.parse().ok()?))
    }

    /// Asks for the topology to be read again, since it may have changed.
    pub fn recheck(&self) {
        self.recheck_wanted.notify_one();
    }

    async fn follow_sentinels(self: Arc<Self>, sentinels: Vec<Endpoint>, master: String) {
        let (mut warned, mut newest) = (Moment::LONG_AGO, LatestFailover::default());
        for (turn, sentinel) in sentinels.iter().cycle().enumerate() {
            let result = self.follow_sentinel(sentinel, &master, &mut newest).await;
            self.report(result, sentinel, turn + 1 >= sentinels.len(), &mut warned).await;
        }
    }

    /// Returns when calls to the master fail, so that the next Sentinel is asked: this one may be partitioned.
    async fn follow_sentinel(
        &self,
        sentinel: &Endpoint,
        master: &str,
        newest: &mut LatestFailover,
    ) -> Result<(), String> {
        let news = Arc::new(Notify::new());
        let mut connection = sentinel.connect(news.clone()).await?;
        // The Sentinel that leads a failover names the new master from the promotion on, well before the switch.
        answer(self.timeout, connection.calls.subscribe(&["+switch-master", "+promoted-slave"])).await?;
        let ask_state = redis::cmd("SENTINEL").arg("MASTER").arg(master).clone();
        let ask_address = redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(master).clone();
        loop {
            let state: Result<HashMap<String, String>, _> =
                answer(self.timeout, ask_state.query_async(&mut connection.calls)).await;
            let epoch = state.ok().and_then(|state| state.get("config-epoch")?.parse().ok()).unwrap_or_default();
            let named: Option<(String, u16)> =
                answer(self.timeout, ask_address.query_async(&mut connection.calls)).await?;
            let (host, port) = named.ok_or_else(|| format!("it knows no master named {master:?}"))?;
            if newest.admits(epoch, Moment::now()) {
                self.hold_all(self.node(&host, port));
            }
            tokio::select! {
                _ = tokio::time::timeout(RECHECK_SENTINEL, news.notified()) => {}
                () = self.recheck_wanted.notified() => return Ok(()),
            }
        }
    }

    async fn follow_cluster(self: Arc<Self>, seeds: Vec<Endpoint>) {
        let mut warned = Moment::LONG_AGO;
        for turn in 0.. {
            let known: Vec<_> = self.nodes.lock().values().filter_map(Weak::upgrade).collect();
            let candidates: Vec<_> =
                seeds.iter().cloned().chain(known.iter().map(|node| node.endpoint.clone())).collect();
            drop(known);
            let asked = &candidates[turn % candidates.len()];
            let result = self.read_slots(asked).await;
            let found = result.is_ok();
            self.report(result, asked, turn + 1 >= seeds.len(), &mut warned).await;
            if found {
                _ = tokio::time::timeout(RECHECK_CLUSTER, self.recheck_wanted.notified()).await;
            }
        }
    }

    async fn read_slots(&self, asked: &Endpoint) -> Result<(), String> {
        let mut connection = asked.connect(Arc::default()).await?;
        let ranges: Vec<Vec<Value>> =
            answer(self.timeout, redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection.calls)).await?;
        let holder = |range: &Vec<Value>| {
            let [_, last, Value::Array(master), ..] = &range[..] else { return None };
            let [host, port, ..] = &master[..] else { return None };
            let host = String::from_redis_value_ref(host).unwrap_or_default();
            let node = self.node(announced_host(&host, asked)?, u16::from_redis_value_ref(port).ok()?);
            Some((u16::from_redis_value_ref(last).ok()?, node))
        };
        let mut holders: Holders = ranges.iter().filter_map(holder).collect();
        if holders.is_empty() {
            return Err("its Cluster has no slots assigned".to_owned());
        }
        holders.sort_by_key(|(last, _)| *last);
        self.holders.send_replace(Some(holders));
        Ok(())
    }

    /// Logs a failed attempt, and pauses before the next unless some seed has not been tried yet.
    async fn report(&self, result: Result<(), String>, asked: &Endpoint, tried_all: bool, warned: &mut Moment) {
        if let Err(cause) = &result
            && *warned + BETWEEN_WARNINGS <= Moment::now()
        {
            *warned = Moment::now();
            tracing::warn!(server = %asked.address(), "cannot ask where Redis is: {cause}");
        }
        if tried_all || result.is_ok() {
            self.holders.send_modify(|holders| _ = holders.get_or_insert_default());
            tokio::time::sleep(RETRY).await;
        }
    }

    fn hold_all(&self, node: Arc<RedisNode>) {
        self.holders.send_replace(Some(vec![(u16::MAX, node)]));
    }

    fn node(&self, host: &str, port: u16) -> Arc<RedisNode> {
        let (mut nodes, host) = (self.nodes.lock(), host.trim_matches(['[', ']']).to_owned());
        nodes.retain(|_, node| node.strong_count() > 0);
        if let Some(node) = nodes.get(&(host.clone(), port)).and_then(Weak::upgrade) {
            return node;
        }
        let address = match self.template.addr() {
            ConnectionAddr::TcpTls { .. } => {
                ConnectionAddr::TcpTls { host: host.clone(), port, insecure: false, tls_params: None }
            }
            _ => ConnectionAddr::Tcp(host.clone(), port),
        };
        let node = self.new_node(self.endpoint(self.template.clone().set_addr(address)));
        nodes.insert((host, port), Arc::downgrade(&node));
        node
    }

    fn new_node(&self, endpoint: Endpoint) -> Arc<RedisNode> {
        Arc::new(RedisNode::new(endpoint, self.runtime.clone()))
    }

    fn endpoint(&self, info: ConnectionInfo) -> Endpoint {
        Endpoint { info, tls: self.tls.clone(), timeout: self.timeout }
    }
}

/// The hash slot of a key, as in the Cluster specification: a hash tag in braces is hashed in place of the key.
fn slot(key: &str) -> u16 {
    let group = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(group, _)| group);
    let counted = group.filter(|group| !group.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(counted.as_bytes()) % 16_384
}

/// Selects RESP3, which reports a closed connection at once and lets one connection both subscribe and query.
fn parse(RedisUrl(url): &RedisUrl) -> Result<ConnectionInfo, String> {
    let server = url.0.as_str().into_connection_info().map_err(|_| "a Redis URL is not valid")?;
    let login = server.redis_settings().clone().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name();
    Ok(server.set_redis_settings(login).set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

fn tls_name(server: &ConnectionInfo) -> Option<String> {
    match server.addr() {
        ConnectionAddr::TcpTls { host, .. } => Some(host.clone()),
        _ => None,
    }
}

/// A Cluster node that names no host, or "?" for one that it does not know, means the host that it was reached at.
fn announced_host<'a>(host: &'a str, sender: &'a Endpoint) -> Option<&'a str> {
    if host.is_empty() || host == "?" { sender.host() } else { Some(host) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentinel_that_has_missed_a_failover_is_not_believed_for_a_while() {
        let mut newest = LatestFailover::default();
        let heard = [(0, 0), (1, 1), (0, 2), (1, 10), (0, 24), (0, 25), (0, 26)];
        let believed = heard.map(|(epoch, second)| newest.admits(epoch, Moment(second * 1_000_000)));
        assert_eq!(believed, [true, true, false, true, false, true, true]);
    }
}
