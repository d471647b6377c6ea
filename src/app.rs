//! Builds the parts and connects them.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;

use crate::admin::{Admin, Readiness};
use crate::base::allocator;
use crate::base::memory::BUDGET;
use crate::config::{Address, Config, WarmSettings, hidden_route};
use crate::database;
use crate::proxy::reload::reload;
use crate::proxy::warm;
use crate::proxy::{Proxy, background};
use crate::server::{Listener, Serving, start_workers};

const PUBLISH_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a Redis that is out of reach has to come back for the outbox.
const OUTBOX_TIMEOUT: Duration = Duration::from_secs(2);

/// A running seawall. Its parts live as long as the process, so that a request counts no references to them.
pub struct App {
    pub address: Address,
    pub admin_address: Option<Address>,
    /// The settings at the start. A reload changes nothing that is read from here.
    config: &'static Config,
    pub proxy: &'static Proxy,
    readiness: &'static Readiness,
    warm: watch::Sender<Vec<WarmSettings>>,
    serving: Serving,
    _admin: Option<Serving>,
}

impl App {
    /// Requests are served by worker threads; everything else runs on the caller's runtime.
    pub fn start(config: Config) -> Result<App, String> {
        let config = forever(config);
        warn_of_hidden_route(config);
        BUDGET.derive_from(config.cache.memory);
        let listener = bind(&config.listen, "listen or --listen")?;
        let admin_listener =
            config.admin.as_ref().map(|admin| bind(&admin.listen, "admin.listen or --admin")).transpose()?;
        let (proxy, readiness) = (forever(Proxy::new(config)?), forever(Readiness::default()));
        let workers = start_workers(config.workers).map_err(|error| format!("cannot start the workers: {error}"))?;

        tokio::spawn(allocator::limit_slack(config.cache.memory));
        background::start(proxy, &config.upstream)?;
        let warm = watch::Sender::new(config.warm.clone());
        tokio::spawn(warm_up(proxy, readiness, warm.subscribe()));

        let (address, admin_address) = (listener.address(), admin_listener.as_ref().map(Listener::address));
        let serving = Serving::on(workers, listener, proxy);
        let admin = config.admin.as_ref().zip(admin_listener).map(|(settings, listener)| {
            tracing::info!(address = %listener.address(), "admin listening");
            Serving::here(listener, forever(Admin::new(settings, address.clone(), proxy, readiness)))
        });
        tracing::info!(%address, upstream = %config.upstream.url, workers = config.workers, "listening");
        Ok(App { address, admin_address, config, proxy, readiness, warm, serving, _admin: admin })
    }

    /// Resolves when `/readyz` would pass.
    pub async fn ready(&self) {
        while !self.readiness.started.load(Ordering::Relaxed) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Applies all of the new settings, or none.
    pub fn reload(&self, config: &Config) -> Result<(), String> {
        let fixed = self.config.needs_restart_for(config);
        if !fixed.is_empty() {
            return Err(format!("a change to {} needs a restart; undo it, or restart seawall", fixed.join(", ")));
        }
        warn_of_hidden_route(config);
        let unchanged = reload(self.proxy, config, &self.config.upstream);
        self.warm.send_replace(config.warm.clone());
        tracing::info!(routes = config.routes.len(), unchanged, "reloaded");
        Ok(())
    }

    /// Waits for `POST /drain`, and then sends clients elsewhere. Serving goes on until `drain`.
    pub async fn leave_when_asked(&self) {
        self.readiness.leaving.notified().await;
        self.serving.send_clients_away();
        tracing::info!("sending clients elsewhere");
    }

    /// Fails `/readyz`, and finishes what is in flight.
    pub async fn drain(self) {
        self.readiness.draining.store(true, Ordering::Relaxed);
        self.serving.drain().await;
        background::report_shadow(self.proxy);
        // The upstream has `timeout` to answer a write, so one that is still open has only to be published.
        if tokio::time::timeout(self.config.upstream.timeout + PUBLISH_TIMEOUT, self.proxy.writes.finished())
            .await
            .is_err()
        {
            tracing::warn!("leaving writes that did not end");
        }
        if let Some(fleet) = &self.proxy.fleet
            && tokio::time::timeout(OUTBOX_TIMEOUT, fleet.log().flush()).await.is_err()
        {
            tracing::warn!(records = fleet.log().unsent(), "leaving with invalidations that never reached Redis");
        }
        if let (Some(database), Some(fleet)) = (&self.proxy.database, &self.proxy.fleet) {
            database::resign(database, fleet).await;
        }
    }
}

/// Makes the first tries that readiness waits for, then keeps the latest list of entries warm.
async fn warm_up(proxy: &'static Proxy, readiness: &Readiness, mut entries: watch::Receiver<Vec<WarmSettings>>) {
    proxy.catch_up().await;
    if let Some(database) = &proxy.database {
        database.first_try().await;
    }
    for gated in &proxy.routes.snapshot().gated {
        gated.gate.first_try().await;
    }
    loop {
        let listed = entries.borrow_and_update().clone();
        let _keepers = warm::start(proxy, &listed).await;
        readiness.started.store(true, Ordering::Relaxed);
        if entries.changed().await.is_err() {
            return;
        }
    }
}

fn warn_of_hidden_route(config: &Config) {
    if let Some((_, message)) = hidden_route(config) {
        tracing::warn!("{message}");
    }
}

fn bind(address: &Address, setting: &str) -> Result<Listener, String> {
    Listener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => format!("{address} is already in use; stop what listens there, or change {setting}"),
        _ => format!("cannot listen on {address}: {error}; change {setting}"),
    })
}

fn forever<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}
