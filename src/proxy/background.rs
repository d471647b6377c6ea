//! The work that goes on beside the requests.

use std::sync::Arc;
use std::time::Duration;

use super::endpoints::{suggestions, unnamed_endpoints};
use super::parts::Proxy;
use crate::auth::claim::Claim;
use crate::base::digest::Key;
use crate::cache::record::Record;
use crate::config;
use crate::database::{self, Database};
use crate::fleet::log::LogGap;
use crate::fleet::shared_cache::Fleet;
use crate::gate::{DistrustReason, Gate};
use crate::observe::counters::RouteCounters;
use crate::observe::shadow_report;

const SHADOW_REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// Starts all of it on the caller's runtime, for as long as the process lives.
pub fn start(proxy: &'static Proxy, upstream: &'static config::UpstreamSettings) -> Result<(), String> {
    tokio::spawn(proxy.cache.keep_sweeping());
    tokio::spawn(proxy.admission.buckets.keep_count(|| proxy.routes.load().has_fleet_limits));
    tokio::spawn(keep_reporting_shadow(proxy));
    if let Some(fleet) = &proxy.fleet {
        tokio::spawn(follow_log(proxy, fleet));
    }
    for gated in &proxy.routes.load().gated {
        tokio::spawn(keep_gate_loaded(proxy, gated.gate.clone(), upstream));
    }
    if let Some(database) = &proxy.database {
        follow_database(proxy, database).map_err(|error| format!("cannot start a thread: {error}"))?;
    }
    Ok(())
}

/// On a thread of its own, so that a large transaction holds up nothing else.
fn follow_database(proxy: &'static Proxy, database: &'static Database) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("database".to_owned()).spawn(move || {
        let log = |record| proxy.invalidator().append_change(record);
        runtime.block_on(database::follow(database, &log, proxy.fleet.as_ref()));
    })?;
    Ok(())
}

async fn follow_log(proxy: &Proxy, fleet: &Fleet) {
    let apply = |record: &Record| {
        if Claim::is_refutation(record) {
            let routes = proxy.routes.load();
            routes.all().filter_map(|route| route.claim.as_ref()).for_each(|claim| claim.hear(record));
        }
        proxy.invalidator().apply_from_log(record)
    };
    let distrust = |gap| {
        let why = match gap {
            LogGap::Outage => DistrustReason::RedisOutage,
            LogGap::LostRecords => DistrustReason::UnseenCreate,
        };
        proxy.routes.load().gated.iter().for_each(|gated| gated.gate.distrust(why));
    };
    // Asking for nothing opens the connection that the first miss will need.
    tokio::join!(fleet.log().follow(apply, distrust), fleet.store().get(Key::default()));
}

pub(super) async fn keep_gate_loaded(
    proxy: &'static Proxy,
    gate: Arc<Gate>,
    upstream: &'static config::UpstreamSettings,
) {
    // A gate can take another instance's filter only once it has the ids in the log.
    proxy.catch_up().await;
    gate.run(upstream, proxy.fleet.as_ref(), proxy.database.as_ref()).await;
}

/// Logs what shadow mode has found, whenever there is something new.
async fn keep_reporting_shadow(proxy: &Proxy) {
    let mut reported = 0;
    loop {
        tokio::time::sleep(SHADOW_REPORT_INTERVAL).await;
        let seen = RouteCounters::used().iter().flat_map(|counters| counters.sum().shadow).sum();
        if seen != reported {
            report_shadow(proxy);
            reported = seen;
        }
    }
}

pub fn report_shadow(proxy: &Proxy) {
    let routes = proxy.routes.snapshot();
    let shadowed = routes.all().filter(|route| route.rules.shadow).map(|route| route.counters);
    shadow_report::log(shadowed.collect(), &suggestions(&unnamed_endpoints(&routes)));
}
