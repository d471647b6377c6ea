//! Builds the parts and connects them.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use crate::admin::{Admin, Readiness};
use crate::config::{Address, Config};
use crate::proxy::Proxy;
use crate::server::{Listener, Serving, Workers};
use crate::warm;

/// A running seawall. Its parts live as long as the process, so that a request counts no references to them.
pub struct App {
    pub address: Address,
    pub admin_address: Option<Address>,
    proxy: &'static Proxy,
    readiness: &'static Readiness,
    serving: Serving,
    _admin: Option<Serving>,
    _workers: Workers,
}

impl App {
    /// Requests are served by worker threads; everything else runs on the caller's runtime.
    pub fn start(config: Config) -> Result<App, String> {
        let config = forever(config);
        let listener = bind(&config.listen, "listen or --listen")?;
        let admin_listener =
            config.admin.as_ref().map(|admin| bind(&admin.listen, "admin.listen or --admin")).transpose()?;
        let (proxy, readiness) = (forever(Proxy::new(config)?), forever(Readiness::default()));
        let workers = Workers::start(config.workers).map_err(|error| format!("cannot start the workers: {error}"))?;

        tokio::spawn(proxy.keep_tidy());
        tokio::spawn(proxy.keep_reporting_shadow());
        for gate in proxy.gates() {
            tokio::spawn(gate.run(&config.upstream));
        }
        tokio::spawn(first_tries(config, proxy, readiness));

        let (address, admin_address) = (listener.address(), admin_listener.as_ref().map(Listener::address));
        let serving = workers.serve(listener, proxy);
        let admin = config.admin.as_ref().zip(admin_listener).map(|(settings, listener)| {
            tracing::info!(address = %listener.address(), "admin listening");
            Serving::here(listener, forever(Admin::new(settings, address.clone(), proxy, readiness)))
        });
        tracing::info!(%address, upstream = %config.upstream.url, workers = config.workers, "listening");
        Ok(App { address, admin_address, proxy, readiness, serving, _admin: admin, _workers: workers })
    }

    /// Resolves when `/readyz` would pass.
    pub async fn ready(&self) {
        while !self.readiness.started.load(Ordering::Relaxed) {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }

    /// Fails `/readyz`, and finishes what is in flight.
    pub async fn drain(self) {
        self.readiness.draining.store(true, Ordering::Relaxed);
        self.serving.drain().await;
        self.proxy.report_shadow();
    }
}

async fn first_tries(config: &Config, proxy: &'static Proxy, readiness: &Readiness) {
    for gate in proxy.gates() {
        gate.first_try().await;
    }
    warm::start(proxy, &config.warm).await.detach_all();
    readiness.started.store(true, Ordering::Relaxed);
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
