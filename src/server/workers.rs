//! The threads that serve connections. Each has a runtime of its own, so a connection never changes threads.

use std::{io, thread};

use tokio::runtime::{Builder, Handle};

/// The workers run until the process ends.
pub fn start_workers(count: usize) -> io::Result<Vec<Handle>> {
    let mut workers = Vec::new();
    for number in 0..count {
        // Runs this many ready tasks before polling the sockets again.
        let runtime = Builder::new_current_thread().enable_all().event_interval(255).build()?;
        workers.push(runtime.handle().clone());
        let thread = thread::Builder::new().name(format!("worker-{number}"));
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    }
    Ok(workers)
}
