//! In a fleet, one instance loads a source and the others take its filter.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::known::Filter;
use super::reload::Load;
use super::{Gate, source};
use crate::base::digest::{Digest, Key};
use crate::base::time::Moment;
use crate::fleet::leases::{Contest, Lease, Turn};
use crate::fleet::redis::shelf::{Parcel, Shelf, Stored};

/// A filter travels in pieces, each well within a call's deadline.
const PIECE: usize = 512 << 10;
/// Changes with the way that ids are printed, so that no release takes another's filter.
const FORMAT: &str = "gate 2";
const SHORTEST_LIFE: Duration = Duration::from_secs(5);

/// What the gates need of the fleet.
pub struct Sharing {
    pub shelf: Shelf,
    /// `None` while Redis is out of reach, and before the first try has ended.
    pub heard: watch::Receiver<Option<Heard>>,
}

/// How much of the log this process has seen. Another's filter is safe only with every id created since its load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heard {
    pub epoch: u64,
    /// It has seen every record of the epoch that is younger than this...
    pub since: Moment,
    /// ...and told the gates that existed at this moment.
    pub told_from: Moment,
}

/// What stands under a gate's key. The pieces have keys of their own.
struct Label {
    id: u64,
    pieces: u64,
    load: Load,
}

pub enum Shared {
    Filter(u64, Load, Filter),
    /// It is this instance's turn to load, for all or for itself alone.
    Turn(Option<Lease>),
}

impl Gate {
    pub(super) async fn ask_fleet(self: &Arc<Self>, sharing: &Sharing) -> Shared {
        let Some(heard) = *sharing.heard.borrow() else { return Shared::Turn(None) };
        let key = Digest::default().part(FORMAT).part(heard.epoch.to_le_bytes()).part(self.fingerprint.0).finish();
        let heard_since = if self.born > heard.told_from { self.born.max(heard.since) } else { heard.since };
        let mut contest = Contest::new(&sharing.shelf, key, Moment::now() + source::MAX_TIME);
        loop {
            let label = match contest.next(|_| false).await {
                Turn::Value(stored) => Label::read(&stored),
                Turn::Lead(lease) => return Shared::Turn(Some(lease)),
                Turn::Signpost(_) | Turn::Alone => return Shared::Turn(None),
            };
            let is_useful = |Label { id, load, .. }: &Label| {
                let state = self.state.read();
                *id != state.shared
                    && load.began >= heard_since
                    && state.trust.would_do(load.began, load.ended, Moment::now())
            };
            if let Some(label) = label.filter(is_useful)
                && let Some(filter) = fetch(&sharing.shelf, key, &label).await
            {
                return Shared::Filter(label.id, label.load, filter);
            }
        }
    }

    pub(super) async fn share(&self, shelf: &Shelf, lease: Lease, load: Load, filter: Vec<u8>) {
        let (id, life) = (fastrand::u64(1..), self.settings.reload.max(SHORTEST_LIFE));
        self.state.write().shared = id;
        for (piece, index) in filter.chunks(PIECE).zip(0..) {
            let parcel = Parcel::new(life + SHORTEST_LIFE, |out, _| _ = out.number(id).bytes(piece));
            if !shelf.put(piece_key(lease.key, index), None, &parcel).await {
                return;
            }
        }
        let label = Parcel::new(life, |out, now| {
            out.number(id).number(filter.len().div_ceil(PIECE) as u64).number(load.ids as u64);
            out.moment(load.began, now).moment(load.ended, now).flags([load.rows_moved]);
        });
        lease.fulfil(&label).await;
    }
}

impl Label {
    fn read(stored: &Stored) -> Option<Label> {
        let (mut from, written) = stored.open()?;
        let (id, pieces, ids) = (from.number()?, from.number()?, from.number()?.try_into().ok()?);
        let (began, ended, [rows_moved]) = (from.moment(written)?, from.moment(written)?, from.flags()?);
        Some(Label { id, pieces, load: Load { ids, began, ended, rows_moved, written: None } })
    }
}

/// `None` if a piece is gone, or belongs to another load.
async fn fetch(shelf: &Shelf, key: Key, label: &Label) -> Option<Filter> {
    let mut bytes = Vec::new();
    for index in 0..label.pieces {
        let piece = shelf.get(piece_key(key, index)).await?;
        let (mut from, _) = piece.open()?;
        from.number().filter(|id| *id == label.id)?;
        bytes.extend_from_slice(from.bytes()?);
    }
    Filter::from_bytes(bytes)
}

fn piece_key(key: Key, index: u64) -> Key {
    Digest::default().part(key.0).part(index.to_le_bytes()).finish()
}
