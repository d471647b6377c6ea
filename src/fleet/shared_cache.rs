//! What Redis adds to a read: the sync check, a second place to look, and one fetch for all instances.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;

use super::leases::{Contest, Lease, Turn};
use super::log::Log;
use super::redis::shelf::{Shelf, Stored};
use super::redis::{Redis, entries};
use crate::admission::token_bucket::Budget;
use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::entry::Entry;
use crate::cache::flights::{Permit, Role};
use crate::cache::hints::Hint;
use crate::cache::lookup::{Found, Miss};
use crate::cache::outcome::{Detail, Fate, Outcome};
use crate::cache::record::{Position, Record};
use crate::cache::respond::Answer;
use crate::cache::tag_table::Validity;
use crate::config;
use crate::gate::{Gate, Sharing, Verdict};
use crate::proxy::Proxy;
use crate::proxy::read::fill::{Fetched, Fill, Landed};
use crate::proxy::read::{Read, hint_key};
use crate::proxy::routes::Route;
use crate::server::Peer;

/// The holder's upstream may be stuck while this instance's is well.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// A signpost, an entry that is dead, one that a write outdates, and one that must then fit.
const MAX_TURNS: usize = 4;
/// The same entry seems this much younger or older, at most, from one transfer to the next.
const TRANSFER_ERROR: Duration = Duration::from_millis(50);
/// An entry that is born invalid is of use only to those who wait for it.
const FOR_WAITERS: Duration = Duration::from_secs(1);

const OUTAGE_READS: config::Rate = config::Rate { count: 20, per: Duration::from_secs(1) };

pub struct Fleet {
    pub redis: Redis,
    pub log: Log,
    pub sharing: Sharing,
    outage_ttl: Duration,
    /// The reads that go to the upstream although memory has a copy, while Redis is out of reach.
    pub outage_reads: Budget,
}

pub enum Consulted {
    /// Another instance's entry, and whether it had to be waited for.
    Entry(Arc<Entry>, bool),
    Fetch(Option<Lease>),
}

impl Fleet {
    pub fn new(redis: &Redis, settings: &config::Redis) -> Fleet {
        let log = Log::new(redis.clone(), settings);
        let sharing = Sharing { shelf: Shelf::new(redis), heard: log.heard() };
        Fleet {
            redis: redis.clone(),
            log,
            sharing,
            outage_ttl: settings.outage_ttl,
            outage_reads: Budget::new(OUTAGE_READS),
        }
    }

    /// Whether an entry is too old to trust without Redis. Each key loses up to a fifth, so they do not end together.
    #[inline]
    pub fn distrusts(&self, entry: &Entry, now: Moment) -> bool {
        self.log.is_cut_off() && now >= entry.life.born + self.outage_ttl / 1280 * (1280 - u32::from(entry.key.0[0]))
    }

    fn shelf(&self) -> Option<&Shelf> {
        (!self.log.is_cut_off()).then_some(&self.sharing.shelf)
    }

    fn unpack(&self, stored: &Stored, key: Key) -> Option<Arc<Entry>> {
        entries::unpack(stored, key, |cursor| self.log.position_of(cursor)).map(Arc::new)
    }
}

impl Proxy {
    /// Applies the fleet's log for as long as the process lives.
    pub async fn follow_fleet(&self) {
        let Some(fleet) = &self.fleet else { return };
        let doubt = |why| self.gates().iter().for_each(|gate| gate.doubt(why));
        let apply = |record: &Record| self.apply(&self.check_seals(record));
        // A look at nothing opens the connection that the first miss will need.
        tokio::join!(fleet.log.follow(apply, doubt), fleet.sharing.shelf.get(Key::default()));
    }

    /// Resolves once every write that the fleet has answered is known here, or Redis is out of reach.
    pub async fn catch_up(&self) {
        if let Some(fleet) = &self.fleet {
            fleet.log.catch_up(Moment::now()).await;
        }
    }

    /// A gate can take another instance's filter only once it has the ids in the log.
    pub async fn run_gate(&'static self, gate: Arc<Gate>, upstream: &'static config::Upstream) {
        self.catch_up().await;
        gate.run(upstream, self.fleet().map(|fleet| &fleet.sharing)).await;
    }

    pub fn fleet(&self) -> Option<&Fleet> {
        self.fleet.as_ref()
    }

    /// A read that must wait for a poll. If memory lacks its entry, Redis is asked during the same round trip.
    pub(crate) async fn read_once_synced(
        &'static self,
        fleet: &Fleet,
        (route, head, body): (Arc<Route>, Parts, Bytes),
        peer: Peer,
        arrived: Moment,
    ) -> Answer {
        let key = route.keying.key(&head, &body);
        let is_unstorable = || {
            route.rules.shadow
                || route.rules.ttl == Some(Duration::ZERO)
                || matches!(self.hints.get(hint_key(&key), arrived), Some(Hint::Unstorable(_)))
        };
        if let Found::Miss(miss) = self.look_up(&key, &head.headers, arrived)
            && route.verdict(&head) != Some(Verdict::Suspect)
            && !is_unstorable()
            && let Role::Lead(permit) = self.flights.join(miss.key, self.tags.position(), |_| false)
        {
            // In a task of its own, or a client that left would send those who wait to the upstream.
            let looking = tokio::spawn(async move {
                let stored = self.fleet.as_ref()?.sharing.shelf.get(miss.key).await;
                permit.land(Landed::Again);
                stored
            });
            let (stored, ()) = tokio::join!(looking, fleet.log.catch_up(arrived));
            if let Some(entry) = stored.ok().flatten().and_then(|stored| fleet.unpack(&stored, miss.key)) {
                let read = Read::new(self, route.clone(), head.clone(), body.clone(), &peer, key, arrived);
                if read.fits(&entry) && read.has_room_for(&entry) && read.adopt(&entry, read.position) {
                    return read.serve_adopted(&entry, &miss, false);
                }
            }
        }
        fleet.log.catch_up(arrived).await;
        self.read_synced(&route, head, body, &peer, Moment::now()).response().await
    }
}

impl Read {
    /// The fetch of a flight's leader, unless another instance makes it: then the error is the leader's answer.
    pub async fn fill_for_all(
        self: Arc<Self>,
        mut miss: Miss,
        permit: Permit<Landed>,
        patience: Option<Moment>,
    ) -> Result<(Fetched, Miss), Answer> {
        let mut lease = None;
        if self.proxy.fleet.is_some() {
            match Box::pin(self.consult(permit.key(), None, patience)).await {
                Consulted::Entry(entry, waited) => {
                    permit.land(Landed::Entry(entry.clone()));
                    return Err(self.serve_adopted(&entry, &miss, waited));
                }
                Consulted::Fetch(won) => lease = won,
            }
            // Redis may have had a copy that covers for errors.
            if let Found::Miss(later) = self.look_again() {
                miss = later;
            }
        }
        Ok((Fill { lease, ..Fill::new(self, &miss, true, Some(permit)) }.run().await, miss))
    }

    /// Gets a flight's entry from Redis, or the right to fetch it. `due` is the entry that it is to refresh.
    pub async fn consult(&self, key: Key, due: Option<&Entry>, until: Option<Moment>) -> Consulted {
        let began = self.proxy.tags.position();
        let Some((fleet, shelf)) = self.proxy.fleet().and_then(|fleet| Some((fleet, fleet.shelf()?))) else {
            return Consulted::Fetch(None);
        };
        let mut contest = Contest::new(shelf, key, until.unwrap_or(Moment::now() + LONGEST_WAIT));
        contest.follows_signposts = key == self.key.base && due.is_none();
        contest.began = fleet.log.cursor_at(began);
        let is_outdated = |cursor| fleet.log.position_of(cursor).is_some_and(|position| self.is_outdated(position));
        for _ in 0..MAX_TURNS {
            let turn = contest.next(is_outdated).await;
            // A fetch from a position that is out of date would be of no use to the others.
            fleet.log.catch_up(if contest.has_waited || due.is_some() { Moment::now() } else { self.arrived }).await;
            let selector = match turn {
                Turn::Lead(lease) => return Consulted::Fetch(Some(lease)),
                Turn::Alone => break,
                Turn::Signpost(directions) => entries::selector(&directions),
                Turn::Value(stored) => match fleet.unpack(&stored, contest.key) {
                    Some(entry) if !self.fits(&entry) => Some(entry.selector.clone()),
                    Some(entry) if !self.has_room_for(&entry) => break,
                    Some(entry) if due.is_none_or(|due| is_later(&entry, due)) && self.adopt(&entry, began) => {
                        return Consulted::Entry(entry, contest.has_waited);
                    }
                    _ => continue,
                },
            };
            contest.key = selector.map_or(contest.key, |selector| self.key.narrow(&selector, &self.head.headers));
            contest.follows_signposts = false;
        }
        Consulted::Fetch(None)
    }

    /// Without room, the answer streams from the upstream, and no slow client can hold all of it.
    fn has_room_for(&self, entry: &Entry) -> bool {
        self.proxy.store.has_room(entry.content.charged())
    }

    /// Takes an entry into memory, if only to cover for errors. True if it may answer those who arrived by `began`.
    fn adopt(&self, entry: &Arc<Entry>, began: Position) -> bool {
        let fetched_from = entry.stamp.read().0;
        let validity = self.proxy.validity(entry);
        let is_alive = Moment::now() < entry.life.serve_until;
        let is_better = |miss: &Miss| miss.previous.as_ref().is_none_or(|held| held.life.born < entry.life.born);
        if (validity == Validity::Valid && is_alive)
            || (validity != Validity::Invalid && matches!(self.look_again(), Found::Miss(miss) if is_better(&miss)))
        {
            self.proxy.store.insert(self.key.base, entry, self.is_personal(entry));
        }
        is_alive && (validity == Validity::Valid || fetched_from >= began)
    }

    fn serve_adopted(self: &Arc<Self>, entry: &Arc<Entry>, miss: &Miss, waited: bool) -> Answer {
        let (now, detail) = (Moment::now(), Some(Detail::Redis));
        if self.proxy.is_due(entry, &self.route, &self.head, &self.body, now) {
            self.begin_refresh(entry.clone());
        }
        let collapsed = Outcome::Forwarded { cause: miss.cause, status: None, fate: Fate::Collapsed, detail };
        self.serve(entry, if waited { collapsed } else { Outcome::Hit { ttl: entry.life.ttl(now), detail } })
    }
}

fn is_later(entry: &Entry, due: &Entry) -> bool {
    entry.life.fresh_until > (due.life.fresh_until + TRANSFER_ERROR).max(Moment::now())
}

impl Fill {
    /// A shadow route's copies stay in this process.
    fn fleet(&self) -> Option<&'static Fleet> {
        self.read.proxy.fleet().filter(|_| !self.read.route.rules.shadow)
    }

    /// Sends an entry to Redis, off the request's path. It takes the place of the previous one.
    pub fn share(&mut self, entry: &Arc<Entry>) {
        let Some(fleet) = self.fleet() else { return };
        self.read.proxy.remember_login(&self.read.route, &self.read.head.headers, entry);
        let life = entry.life.serve_until.max(entry.life.cover_until).since(Moment::now());
        let began = fleet.log.cursor_at(self.position).filter(|_| entry.life.is_reusable() && !life.is_zero());
        let Some(began) = began else { return self.withdraw() };
        if self.previous.as_ref().is_some_and(|previous| previous.key != entry.key) {
            self.withdraw();
        }
        let life = if self.read.proxy.validity(entry) == Validity::Valid { life } else { life.min(FOR_WAITERS) };
        let (shelf, entry, base, lease) = (&fleet.sharing.shelf, entry.clone(), self.read.key.base, self.lease.take());
        tokio::spawn(async move {
            let parcel = entries::pack(&entry, began, life);
            let Some(_room) = shelf.reserve(&parcel) else { return };
            let (own, other) = match lease {
                Some(lease) if lease.key == entry.key => (Some(lease), None),
                other => (None, other),
            };
            let stored = match own {
                Some(lease) => lease.fulfil(&parcel).await,
                None => shelf.put(entry.key, None, &parcel).await,
            };
            if stored && entry.key != base {
                shelf.post(base, &entries::directions(&entry.selector), life).await;
            }
            if let Some(lease) = other.filter(|lease| stored && lease.key == base) {
                lease.release().await;
            }
        });
    }

    /// What a fetch has ended must not come back from Redis.
    pub fn withdraw(&self) {
        if let Some((shelf, previous)) = self.fleet().and_then(Fleet::shelf).zip(self.previous.as_ref()) {
            let key = previous.key;
            tokio::spawn(shelf.remove(key));
        }
    }
}
