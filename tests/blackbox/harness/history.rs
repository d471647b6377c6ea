//! A record of reads and writes, and the check that no read is older than a write answered before it began.
//!
//! Each write of a row raises its version. One counter orders events, so the record holds for any number of instances.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt as _;
use tokio::net::TcpStream;

use super::{Connection, Response};

/// Where an instance listens, which changes when a fault restarts it. `None` while it is dead.
#[derive(Default)]
pub struct InstanceAddress(Cell<Option<SocketAddr>>);

impl InstanceAddress {
    pub fn set(&self, address: Option<SocketAddr>) {
        self.0.set(address);
    }

    /// `None` if the instance was killed.
    pub async fn send(&self, method: &str, target: &str) -> Option<Response> {
        let address = self.0.get()?;
        let exchange = async {
            let mut socket = TcpStream::connect(address).await?;
            let head = format!("{method} {target} HTTP/1.1\r\nhost: api\r\ncontent-length: 0\r\n\r\n");
            socket.write_all(head.as_bytes()).await?;
            Connection::over(socket).read().await
        };
        match exchange.await {
            Err(_) if self.0.get() != Some(address) => None,
            result => Some(result.unwrap()).inspect(|response| assert_eq!(response.status, 200, "{response:?}")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

#[derive(Clone, Debug)]
pub struct Read {
    /// Taken before the request is sent.
    pub began: Moment,
    pub target: String,
    /// Each row in the answer, with its version.
    pub rows: Vec<(u64, u64)>,
    pub cache_status: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub answered: Moment,
    pub row: u64,
    pub version: u64,
}

#[derive(Default)]
pub struct History {
    clock: AtomicU64,
    reads: Mutex<Vec<Read>>,
    writes: Mutex<HashMap<u64, Vec<Write>>>,
}

impl History {
    pub fn now(&self) -> Moment {
        Moment(self.clock.fetch_add(1, Ordering::SeqCst))
    }

    pub fn read(&self, read: Read) {
        self.reads.lock().push(read);
    }

    /// Call it once the write's response has arrived.
    pub fn wrote(&self, row: u64, version: u64) {
        self.writes.lock().entry(row).or_default().push(Write { answered: self.now(), row, version });
    }

    /// Each read that was old, with a write that it should have seen.
    pub fn old_reads(&self) -> Vec<(Read, Write)> {
        let writes = self.writes.lock();
        let missed = |read: &Read, &(row, version): &(u64, u64)| {
            writes.get(&row)?.iter().find(|write| write.answered < read.began && write.version > version).copied()
        };
        let first_missed = |read: &Read| read.rows.iter().find_map(|row| missed(read, row));
        self.reads.lock().iter().filter_map(|read| first_missed(read).map(|write| (read.clone(), write))).collect()
    }

    /// The share of reads whose `Cache-Status` holds `text`.
    pub fn share(&self, text: &str) -> f64 {
        let reads = self.reads.lock();
        reads.iter().filter(|read| read.cache_status.contains(text)).count() as f64 / reads.len() as f64
    }
}
