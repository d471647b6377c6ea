//! In a fleet, one instance loads a source and the others take its filter.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bloom_gate::Gate;
use super::known::Filter;
use super::source;
use super::trust::Load;
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;
use crate::fleet::leases::{Lease, LeaseAttempt, LeaseOutcome};
use crate::fleet::redis::store::RedisStore;
use crate::fleet::redis::value::EncodedValue;
use crate::fleet::shared_cache::Fleet;

/// A filter is stored in pieces of this size, so that each is sent well within a call's deadline.
const PIECE: usize = 512 << 10;
/// Part of the key. Change it when ids are hashed differently, so that no release takes another's filter.
const FORMAT: &str = "gate 2";
const MIN_TTL: Duration = Duration::from_secs(5);

/// The value under a gate's key. Each piece has a key of its own, and the filter's id as its metadata.
#[derive(Serialize, Deserialize)]
struct FilterHeader {
    id: u64,
    pieces: usize,
    ids: usize,
    began: i64,
    ended: i64,
    rows_moved: bool,
}

pub enum FleetAnswer {
    /// Another instance's filter, with its id.
    Filter(u64, Load, Filter),
    /// This instance must load the source. With a lease, it then shares the filter.
    LoadHere(Option<Lease>),
}

impl Gate {
    pub(super) async fn ask_fleet(&self, fleet: &Fleet) -> FleetAnswer {
        let Some(log) = fleet.log().coverage() else { return FleetAnswer::LoadHere(None) };
        let key = Digest::default().part(FORMAT).part(log.epoch.to_le_bytes()).part(self.fingerprint.0).finish();
        let has_ids_since = if self.born > log.told_from { self.born.max(log.since) } else { log.since };
        let mut attempt = LeaseAttempt::new(fleet.store(), key, Moment::now() + source::MAX_TIME);
        loop {
            let stored = match attempt.next(|_| false).await {
                LeaseOutcome::Value(stored) => stored,
                LeaseOutcome::Lead(lease) => return FleetAnswer::LoadHere(Some(lease)),
                LeaseOutcome::VaryIndex(_) | LeaseOutcome::Alone => return FleetAnswer::LoadHere(None),
            };
            let Some((header, _, clock)) = stored.decode::<FilterHeader>() else { continue };
            let (began, ended) = (clock.to_local(header.began), clock.to_local(header.ended));
            let is_useful = {
                let state = self.state.read();
                header.id != state.shared && began >= has_ids_since && state.trust.would_do(began, ended, Moment::now())
            };
            if is_useful && let Some(filter) = fetch(fleet.store(), key, &header).await {
                let load = Load { ids: header.ids, began, ended, rows_moved: header.rows_moved, written: None };
                return FleetAnswer::Filter(header.id, load, filter);
            }
        }
    }

    pub(super) async fn share(&self, store: &RedisStore, lease: Lease, load: Load, filter: Vec<u8>) {
        let (id, ttl) = (fastrand::u64(1..), self.settings.reload.max(MIN_TTL));
        self.state.write().shared = id;
        for (index, piece) in filter.chunks(PIECE).enumerate() {
            if !store.put(piece_key(lease.key, index), None, &EncodedValue::new(ttl + MIN_TTL, &id, piece)).await {
                return;
            }
        }
        let Load { ids, began: Moment(began), ended: Moment(ended), rows_moved, .. } = load;
        let header = FilterHeader { id, pieces: filter.len().div_ceil(PIECE), ids, began, ended, rows_moved };
        lease.fulfil(&EncodedValue::new(ttl, &header, &[])).await;
    }
}

/// `None` if a piece is gone, or belongs to another load.
async fn fetch(store: &RedisStore, key: Key, header: &FilterHeader) -> Option<Filter> {
    let mut bytes = Vec::new();
    for index in 0..header.pieces {
        let stored = store.get(piece_key(key, index)).await?;
        let (_, piece, _) = stored.decode::<u64>().filter(|(id, ..)| *id == header.id)?;
        bytes.extend_from_slice(piece);
    }
    Filter::from_bytes(bytes)
}

fn piece_key(key: Key, index: usize) -> Key {
    Digest::default().part(key.0).part((index as u64).to_le_bytes()).finish()
}
