//! In a fleet, one instance loads a source and the others take its filter.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::known::Filter;
use super::reload::Load;
use super::{Gate, source};
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;
use crate::fleet::leases::{Lease, LeaseAttempt, LeaseOutcome};
use crate::fleet::redis::store::{EncodedValue, RedisStore, StoredValue};

/// A filter travels in pieces, each well within a call's deadline.
const PIECE: usize = 512 << 10;
/// Changes with the way that ids are printed, so that no release takes another's filter.
const FORMAT: &str = "gate 2";
const SHORTEST_LIFE: Duration = Duration::from_secs(5);

/// What the gates need of the fleet.
pub struct Sharing {
    pub store: RedisStore,
    /// `None` while Redis is out of reach, and before the first try has ended.
    pub heard: watch::Receiver<Option<LogCoverage>>,
}

/// How much of the log this process has seen. Another's filter is safe only with every id created since its load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogCoverage {
    pub epoch: u64,
    /// It has seen every record of the epoch that is younger than this...
    pub since: Moment,
    /// ...and told the gates that existed at this moment.
    pub told_from: Moment,
}

/// What stands under a gate's key. The pieces have keys of their own.
struct FilterHeader {
    id: u64,
    pieces: u64,
    load: Load,
}

pub enum FleetAnswer {
    Filter(u64, Load, Filter),
    /// It is this instance's turn to load, for all or for itself alone.
    LoadHere(Option<Lease>),
}

impl Gate {
    pub(super) async fn ask_fleet(self: &Arc<Self>, sharing: &Sharing) -> FleetAnswer {
        let Some(heard) = *sharing.heard.borrow() else { return FleetAnswer::LoadHere(None) };
        let key = Digest::default().part(FORMAT).part(heard.epoch.to_le_bytes()).part(self.fingerprint.0).finish();
        let heard_since = if self.born > heard.told_from { self.born.max(heard.since) } else { heard.since };
        let mut attempt = LeaseAttempt::new(&sharing.store, key, Moment::now() + source::MAX_TIME);
        loop {
            let label = match attempt.next(|_| false).await {
                LeaseOutcome::Value(stored) => FilterHeader::read(&stored),
                LeaseOutcome::Lead(lease) => return FleetAnswer::LoadHere(Some(lease)),
                LeaseOutcome::VaryIndex(_) | LeaseOutcome::Alone => return FleetAnswer::LoadHere(None),
            };
            let is_useful = |FilterHeader { id, load, .. }: &FilterHeader| {
                let state = self.state.read();
                *id != state.shared
                    && load.began >= heard_since
                    && state.trust.would_do(load.began, load.ended, Moment::now())
            };
            if let Some(label) = label.filter(is_useful)
                && let Some(filter) = fetch(&sharing.store, key, &label).await
            {
                return FleetAnswer::Filter(label.id, label.load, filter);
            }
        }
    }

    pub(super) async fn share(&self, store: &RedisStore, lease: Lease, load: Load, filter: Vec<u8>) {
        let (id, life) = (fastrand::u64(1..), self.settings.reload.max(SHORTEST_LIFE));
        self.state.write().shared = id;
        for (piece, index) in filter.chunks(PIECE).zip(0..) {
            let value = EncodedValue::new(life + SHORTEST_LIFE, |out, _| _ = out.number(id).bytes(piece));
            if !store.put(piece_key(lease.key, index), None, &value).await {
                return;
            }
        }
        let label = EncodedValue::new(life, |out, now| {
            out.number(id).number(filter.len().div_ceil(PIECE) as u64).number(load.ids as u64);
            out.moment(load.began, now).moment(load.ended, now).flags([load.rows_moved]);
        });
        lease.fulfil(&label).await;
    }
}

impl FilterHeader {
    fn read(stored: &StoredValue) -> Option<FilterHeader> {
        let (mut from, written) = stored.open()?;
        let (id, pieces, ids) = (from.number()?, from.number()?, from.number()?.try_into().ok()?);
        let (began, ended, [rows_moved]) = (from.moment(written)?, from.moment(written)?, from.flags()?);
        Some(FilterHeader { id, pieces, load: Load { ids, began, ended, rows_moved, written: None } })
    }
}

/// `None` if a piece is gone, or belongs to another load.
async fn fetch(store: &RedisStore, key: Key, label: &FilterHeader) -> Option<Filter> {
    let mut bytes = Vec::new();
    for index in 0..label.pieces {
        let piece = store.get(piece_key(key, index)).await?;
        let (mut from, _) = piece.open()?;
        from.number().filter(|id| *id == label.id)?;
        bytes.extend_from_slice(from.bytes()?);
    }
    Filter::from_bytes(bytes)
}

fn piece_key(key: Key, index: u64) -> Key {
    Digest::default().part(key.0).part(index.to_le_bytes()).finish()
}
