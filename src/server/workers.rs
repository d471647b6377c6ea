//! The threads that serve connections. Each has a runtime of its own, so a connection never changes threads.

use std::{io, thread};

use tokio::runtime::{Builder, Handle};

use super::listener::Listener;
use super::service::Service;
use super::serving::Serving;

/// The workers run until the process ends.
pub struct Workers(Vec<Handle>);

impl Workers {
    pub fn start(count: usize) -> io::Result<Workers> {
        let start = |number| {
            // Runs this many ready tasks before polling the sockets again.
            let runtime = Builder::new_current_thread().enable_all().event_interval(255).build()?;
            let handle = runtime.handle().clone();
            let thread = thread::Builder::new().name(format!("worker-{number}"));
            thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        (0..count.max(1)).map(start).collect::<io::Result<_>>().map(Workers)
    }

    /// Distributes the listener's connections over the workers, round-robin.
    pub fn serve(&self, listener: Listener, service: &'static impl Service) -> Serving {
        Serving::on(self.0.clone(), listener, service)
    }
}
