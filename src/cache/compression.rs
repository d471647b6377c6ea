//! Compresses an entry once, off the request path, when it proves to be reused.

use std::io::{self, Read as _};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio::sync::mpsc;

use super::directives::forbids_transforming;
use super::entry::Entry;
use super::store::Store;
use crate::base::charge::{BodyCharge, ChargedBody};
use crate::base::memory::BUDGET;
use crate::message::coding::{Coding, is_encoded};
use crate::message::fields::is_json;

/// A smaller body fits one packet anyway.
const MIN_LENGTH: usize = 512;
const QUEUE: usize = 1024;

pub fn is_compressible(status: StatusCode, headers: &HeaderMap, length: usize) -> bool {
    // These headers cover the exact bytes, so compression would break them.
    const INTEGRITY_HEADERS: [&str; 5] = ["content-digest", "repr-digest", "digest", "content-md5", "signature"];
    status == StatusCode::OK
        && length >= MIN_LENGTH
        && is_json(headers)
        && !is_encoded(headers)
        && !forbids_transforming(headers)
        && !headers.keys().any(|name| INTEGRITY_HEADERS.contains(&name.as_str()))
}

pub struct Compressor {
    orders: mpsc::Sender<std::sync::Weak<Entry>>,
}

impl Compressor {
    pub fn start(store: Arc<Store>) -> io::Result<Compressor> {
        let (orders, mut queue) = mpsc::channel::<std::sync::Weak<Entry>>(QUEUE);
        std::thread::Builder::new().name("compressor".to_owned()).spawn(move || {
            while let Some(order) = queue.blocking_recv() {
                let Some(entry) = order.upgrade() else { continue };
                let body = entry.content.body();
                let room = BUDGET.try_reserve_spare(2 * body.len()).filter(|_| store.has_room(body.len()));
                if room.is_none() {
                    // A later hit queues the entry again.
                    entry.compression_ordered.store(false, Ordering::Relaxed);
                    continue;
                }
                entry.compressed.get_or_init(|| Box::new(Coding::ALL.map(|coding| compress(&body, coding))));
                store.reweigh(&entry);
                store.overflow();
            }
        })?;
        Ok(Compressor { orders })
    }

    /// The compressed body, if it is ready and smaller than the original. The first call queues the compression.
    pub fn body(&self, entry: &Arc<Entry>, coding: Coding) -> Option<Bytes> {
        if let Some(bodies) = entry.compressed.get() {
            return Some(bodies[coding as usize].clone()).filter(|body| !body.is_empty());
        }
        if !entry.compression_ordered.swap(true, Ordering::Relaxed)
            && self.orders.try_send(Arc::downgrade(entry)).is_err()
        {
            entry.compression_ordered.store(false, Ordering::Relaxed);
        }
        None
    }
}

/// Empty when compressing gains nothing.
fn compress(body: &[u8], coding: Coding) -> Bytes {
    let packed = match coding {
        Coding::Zstd => zstd::bulk::compress(body, zstd::DEFAULT_COMPRESSION_LEVEL),
        Coding::Gzip => {
            let mut packed = Vec::with_capacity(body.len());
            flate2::bufread::GzEncoder::new(body, flate2::Compression::default())
                .take(body.len() as u64)
                .read_to_end(&mut packed)
                .map(|_| packed)
        }
    };
    match packed {
        Ok(packed) if packed.len() < body.len() => {
            Bytes::from_owner(ChargedBody(Box::<[u8]>::from(&packed[..]), BodyCharge::of(packed.len())))
        }
        _ => Bytes::new(),
    }
}
