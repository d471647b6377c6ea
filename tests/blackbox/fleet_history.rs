//! Three instances under a seeded schedule of faults, checked from their history.
//!
//! `FLEET_SEEDS=1..=200 tests/run fleet_history` runs other seeds. The seed also picks the kind of deployment.

use std::cell::{Cell, RefCell};

use fastrand::Rng;
use futures_util::future::join_all;
use rustix::process::Signal;

use crate::harness::history::{History, InstanceAddress, Moment, Read};
use crate::harness::*;
use crate::history::{CONFIG, database};

const FAULTS: usize = 3;
const CLIENTS: usize = 6;
const ROWS: u64 = 6;
const TIMEOUT_MILLIS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    PauseRedis,
    KillRedis,
    RestoreSnapshot,
    Flush,
    Trim,
    Fill,
    PauseInstance,
    KillInstance,
    FailOver,
}

#[derive(Default)]
struct Run {
    history: History,
    /// `None` while an instance is being replaced.
    addresses: [InstanceAddress; 3],
    /// From each loss of Redis until all instances have it back. Only then may a read be old.
    outages: RefCell<Vec<(Moment, Option<Moment>)>>,
    is_over: Cell<bool>,
    probes: Cell<u64>,
}

impl Run {
    async fn client(&self, mut random: Rng) {
        while !self.is_over.get() {
            outlive(random.u64(..30)).await;
            // The last rows are seldom written, so that an entry which wrongly survives a fault stays to be seen.
            let row = random.u64(..ROWS);
            if random.u64(..4 << row) == 0
                && let Some(response) = self.addresses[random.usize(..3)].send("PUT", &format!("/rows/{row}")).await
            {
                self.history.wrote(row, response.json().as_u64().unwrap());
            }
            let target = format!("/{}/{row}", ["rows", "brief", "pairs"][random.usize(..3)]);
            let began = self.history.now();
            let Some(response) = self.addresses[random.usize(..3)].send("GET", &target).await else { continue };
            let rows = serde_json::from_value(response.json()["rows"].take()).unwrap();
            if self.outages.borrow().iter().all(|(_, end)| end.is_some_and(|end| end < began)) {
                self.history.read(Read { began, target, rows, cache_status: response.cache_status().into() });
            }
        }
    }

    async fn outage(&self, fault: impl Future<Output = ()>) {
        self.outages.borrow_mut().push((self.history.now(), None));
        fault.await;
        for instance in 0..3 {
            eventually("an instance to share again", async || {
                let target = format!("/rows/{}", 1000 + self.probes.replace(self.probes.get() + 2));
                self.addresses[instance].send("GET", &target).await;
                outlive(20).await;
                self.addresses[(instance + 1) % 3].send("GET", &target).await.unwrap().detail() == Some("redis")
            })
            .await;
        }
        self.outages.borrow_mut().last_mut().unwrap().1 = Some(self.history.now());
    }

    async fn inflict(&self, fault: Fault, redis: &mut Redis, seawall: &Seawall, random: &mut Rng) {
        let ports: Vec<u16> = redis.masters().await.iter().map(|server| server.port).collect();
        let port = random.choice(ports).unwrap();
        let victim = redis.servers.iter().position(|server| server.port == port).unwrap();
        match fault {
            Fault::PauseRedis => {
                self.outage(async {
                    redis.servers[victim].pause();
                    outlive(random.u64(..TIMEOUT_MILLIS * 3 / 2)).await;
                    redis.servers[victim].resume();
                })
                .await;
            }
            Fault::KillRedis | Fault::RestoreSnapshot => {
                let server = &mut redis.servers[victim];
                if fault == Fault::RestoreSnapshot {
                    server.call::<()>("SAVE").await;
                    outlive(200).await;
                }
                self.outage(async {
                    server.kill();
                    outlive(random.u64(..300)).await;
                    server.restart().await;
                    eventually("the Cluster", async || !server.says("CLUSTER INFO", "state:fail").await).await;
                })
                .await;
            }
            Fault::FailOver => {
                self.outage(async {
                    redis.fail_over().await;
                    outlive(random.u64(..300)).await;
                    redis.servers[victim].kill();
                })
                .await;
            }
            Fault::Flush => redis.servers[victim].call("FLUSHALL").await,
            Fault::Fill => {
                redis.on_masters::<()>("CONFIG SET maxmemory 1").await;
                outlive(300).await;
                redis.on_masters::<()>("CONFIG SET maxmemory 0").await;
            }
            Fault::PauseInstance | Fault::Trim => {
                seawall.signal(Signal::STOP);
                outlive(random.u64(..TIMEOUT_MILLIS * 3 / 2)).await;
                for server in redis.masters().await.iter().filter(|_| fault == Fault::Trim) {
                    // In a Cluster, only one of them holds the log.
                    server.try_call::<()>("XTRIM test:log:{log} MAXLEN 0").await.ok();
                }
                seawall.signal(Signal::CONT);
            }
            Fault::KillInstance => seawall.signal(Signal::KILL),
        }
    }
}

fn schedule(deployment: Deployment, random: &mut Rng) -> Vec<Fault> {
    use Fault::*;
    let mut faults = vec![PauseRedis, KillRedis, RestoreSnapshot, Flush, Trim, Fill, PauseInstance, KillInstance];
    random.shuffle(&mut faults);
    faults.truncate(FAULTS);
    if deployment == Deployment::Sentinel {
        faults[random.usize(..2)] = FailOver;
        // A Sentinel needs many seconds to trust a replica again, so its master is killed only afterwards.
        faults.sort_by_key(|fault| matches!(fault, KillRedis | RestoreSnapshot));
    }
    faults
}

async fn run_seed(seed: u64) {
    let deployment = [Deployment::Single, Deployment::Sentinel, Deployment::Cluster][seed as usize % 3];
    let (mut redis, upstream) = (Redis::start(deployment).await, database(seed).await);
    let config = redis.config(&format!("timeout = '{TIMEOUT_MILLIS}ms'")) + CONFIG;
    let mut fleet: [_; 3] = crate::fleet::instances(&upstream, &config).await;
    let (run, mut random) = (Run::default(), Rng::with_seed(seed));
    run.addresses.iter().zip(&fleet).for_each(|(address, seawall)| address.set(Some(seawall.address)));
    let faults = schedule(deployment, &mut random);
    println!("seed {seed}: {deployment:?}, {faults:?}");

    let clients = join_all((0..CLIENTS).map(|_| run.client(random.fork())).collect::<Vec<_>>());
    let trouble = async {
        // A Cluster that has just formed, or a replica that has just joined, may still begin a new epoch.
        run.outage(async {}).await;
        for fault in faults {
            outlive(200).await;
            let instance = random.usize(..3);
            if fault == Fault::KillInstance {
                run.addresses[instance].set(None);
            }
            run.inflict(fault, &mut redis, &fleet[instance], &mut random).await;
            if fault == Fault::KillInstance {
                fleet[instance] = Seawall::start(&upstream, &config).await;
                run.addresses[instance].set(Some(fleet[instance].address));
            }
        }
        outlive(400).await;
        eventually("hits, without which this proves nothing", async || run.history.share("hit") > 0.25).await;
        run.is_over.set(true);
    };
    tokio::join!(clients, trouble);

    let (old, hits) = (run.history.old_reads(), run.history.share("hit"));
    assert!(old.is_empty(), "seed {seed}: {} old reads, such as {:?}; outages {:?}", old.len(), old[0], run.outages);
    println!("seed {seed} passed: {hits:.2} hits, {:.2} from Redis", run.history.share("redis"));
}

#[tokio::test]
async fn no_read_fails_and_none_is_old_outside_an_outage() {
    let seeds = std::env::var("FLEET_SEEDS").unwrap_or("1..=3".into());
    let (first, last) = seeds.split_once("..=").expect("FLEET_SEEDS is like 1..=200");
    for seed in first.parse().unwrap()..=last.parse().unwrap() {
        run_seed(seed).await;
    }
}

/// This seed restarts the new master while the other Sentinels still name the old one.
#[tokio::test]
async fn a_sentinel_that_lags_causes_no_second_outage() {
    run_seed(70).await;
}
