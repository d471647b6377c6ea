//! Whether the filter can be trusted, and when to load it next. No I/O or clock.

use std::time::Duration;

use crate::base::time::Moment;
use crate::config::DEFAULT_SETTLE;

/// After this many failed loads in a row, the filter is distrusted.
const MAX_FAILURES: u32 = 3;
/// The pause before an early load starts here, and doubles while one early load follows another.
const MIN_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A source that has been less than half its size for this long is accepted as having really shrunk.
const SHRUNK_FOR_GOOD: Duration = Duration::from_secs(3600);
/// An app may write its file of ids this long before the create is answered.
const WRITE_TO_ANSWER: Duration = Duration::from_secs(5);
/// Work that was answered 202 is expected to be done within this time.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(300);

/// Why the filter may lack an id that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DistrustReason {
    ProvedWrong,
    UnseenCreate,
    /// Like `UnseenCreate`, but the write was answered 202, so the row may appear later.
    DeferredCreate,
    TooManyLearned,
    RowsMoved,
    /// Redis was out of reach, or lost its data.
    RedisOutage,
    /// A write went through an instance that lacks this gate.
    WriterLacksGate,
}

/// The facts about a load, apart from its ids.
#[derive(Clone, Copy)]
pub struct Load {
    pub ids: usize,
    pub began: Moment,
    pub ended: Moment,
    pub rows_moved: bool,
    /// When the source was last changed, if it is a file.
    pub written: Option<Moment>,
}

#[derive(Default)]
pub struct Trust {
    reload: Duration,
    /// How far the source may lag behind a new row.
    settle: Duration,
    /// The source cannot list too few ids by mistake.
    is_exact: bool,
    /// When the filter was last distrusted, until a later load restores trust.
    distrusted: Option<Moment>,
    /// When a create last happened whose id the gate lacks. Only a file that was rewritten since can list it.
    lost: Option<Moment>,
    /// Until when a row may yet appear, after a create that was only accepted.
    deferred: Option<Moment>,
    /// When an early load was first requested.
    wanted: Option<Moment>,
    failures: u32,
    pause: Duration,
    /// When the last load ended, and how long it took.
    last: Option<(Moment, Duration)>,
    size: usize,
    shrunk: Option<Moment>,
}

impl Trust {
    pub fn new(reload: Duration) -> Trust {
        Trust { reload, settle: DEFAULT_SETTLE, pause: MIN_PAUSE, ..Trust::default() }
    }

    /// A table is read on the primary and its stream keeps the gate current, so it is reloaded only when distrusted.
    pub fn of_table() -> Trust {
        Trust { reload: Duration::MAX, pause: MIN_PAUSE, is_exact: true, ..Trust::default() }
    }

    pub fn is_distrusted(&self) -> bool {
        self.distrusted.or(self.lost).or(self.deferred).is_some() || self.failures >= MAX_FAILURES
    }

    /// The loads that have failed in a row.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Returns true if the filter was trusted until now.
    pub fn distrust(&mut self, why: DistrustReason, now: Moment) -> bool {
        let is_new = !self.is_distrusted();
        self.request_early_load(now);
        self.distrusted = Some(now);
        // Before the first load, such a write comes from the log's history, and the file may well be newer than it.
        let is_news = why == DistrustReason::WriterLacksGate && self.last.is_some();
        if is_news || matches!(why, DistrustReason::UnseenCreate | DistrustReason::TooManyLearned) {
            self.lost = Some(now);
        }
        if why == DistrustReason::DeferredCreate {
            (self.lost, self.deferred) = (Some(now), Some(now + LONGEST_DEFERRAL));
        }
        is_new
    }

    pub fn inherit(&mut self, old: &Trust) {
        self.distrusted = self.distrusted.max(old.distrusted);
        self.lost = self.lost.max(old.lost);
        self.deferred = self.deferred.max(old.deferred);
    }

    pub fn request_early_load(&mut self, now: Moment) {
        self.wanted.get_or_insert(now);
    }

    pub fn next_load(&self) -> Moment {
        let Some((ended, took)) = self.last else { return Moment::LONG_AGO };
        let wanted = match self.wanted {
            _ if self.failures > 0 => ended,
            Some(wanted) => wanted + self.settle,
            None => Moment::NEVER,
        };
        // Early loads keep the source busy for a third of the time at most.
        let rested = ended + self.pause.max(took * 2).min(MAX_PAUSE.max(took));
        wanted.max(rested).min(ended + self.reload)
    }

    /// Whether another instance's load can replace the one that is due here.
    pub fn would_do(&self, began: Moment, ended: Moment, now: Moment) -> bool {
        let is_later = self.last.is_none_or(|(last, took)| self.failures > 0 || began > last - took);
        is_later && now < ended + self.reload && self.wanted.is_none_or(|wanted| wanted + self.settle <= began)
    }

    /// The number of ids in the last good load.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Refuses a load of less than half the last one's size.
    pub fn accept(&mut self, size: usize, now: Moment) -> Result<(), String> {
        if !self.is_exact && size * 2 < self.size && now.since(*self.shrunk.get_or_insert(now)) < SHRUNK_FOR_GOOD {
            return Err(format!(
                "it lists {size} ids, down from {}; if that is right, restart seawall or wait an hour",
                self.size
            ));
        }
        (self.size, self.shrunk) = (size, None);
        Ok(())
    }

    /// `written` is when the source was last changed, if it is a file.
    pub fn loaded(&mut self, began: Moment, written: Option<Moment>, now: Moment) {
        self.ended(began, now);
        self.failures = 0;
        // A row made just before the load began may not have reached the replica that it read.
        self.distrusted = self.distrusted.filter(|distrusted| *distrusted + self.settle > began);
        self.lost = self.lost.filter(|lost| written.is_some_and(|written| written + WRITE_TO_ANSWER < *lost));
        self.deferred = self.deferred.filter(|deferred| *deferred > began);
        // A file that is not rewritten soon is left to the regular reloads.
        self.wanted = self.distrusted.or(self.lost.filter(|lost| now.since(*lost) < MAX_PAUSE * 2));
    }

    pub fn failed(&mut self, began: Moment, now: Moment) {
        self.ended(began, now);
        self.failures = self.failures.saturating_add(1);
    }

    fn ended(&mut self, began: Moment, now: Moment) {
        let early = self.failures > 0 || self.wanted.is_some();
        let in_a_row = self.last.is_some_and(|(ended, _)| began.since(ended) < MAX_PAUSE * 2);
        self.pause = if early && in_a_row { MAX_PAUSE.min(self.pause * 2) } else { MIN_PAUSE };
        self.last = Some((now, now.since(began)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Moment {
        Moment(seconds * 1_000_000)
    }

    fn loaded() -> Trust {
        let mut trust = Trust::new(Duration::from_secs(300));
        assert_eq!(trust.next_load(), Moment::LONG_AGO);
        trust.loaded(at(0), None, at(0));
        assert_eq!(trust.next_load(), at(300));
        trust
    }

    #[test]
    fn doubt_brings_the_load_forward_and_ends_with_it() {
        let mut trust = loaded();
        trust.distrust(DistrustReason::ProvedWrong, at(100));
        assert_eq!((trust.is_distrusted(), trust.next_load()), (true, at(101)));
        trust.loaded(at(101), None, at(102));
        assert_eq!((trust.is_distrusted(), trust.next_load()), (false, at(402)));
    }

    #[test]
    fn doubt_raised_during_a_load_or_just_before_it_needs_another() {
        for raised in [at(301), at(300) - Duration::from_millis(10)] {
            let mut trust = loaded();
            trust.distrust(DistrustReason::ProvedWrong, raised);
            trust.loaded(at(300), None, at(302));
            assert_eq!((trust.is_distrusted(), trust.next_load()), (true, at(306)));
            trust.loaded(at(306), None, at(308));
            assert!(!trust.is_distrusted());
        }
    }

    #[test]
    fn a_deferred_create_outlasts_the_early_load() {
        let mut trust = loaded();
        trust.distrust(DistrustReason::DeferredCreate, at(100));
        trust.loaded(at(101), None, at(101));
        assert_eq!((trust.is_distrusted(), trust.next_load()), (true, at(401)));
        trust.loaded(at(401), None, at(401));
        assert!(!trust.is_distrusted());
    }

    #[test]
    fn only_a_newer_file_can_hold_a_row_whose_id_was_not_seen() {
        let mut trust = loaded();
        trust.distrust(DistrustReason::UnseenCreate, at(100));
        trust.loaded(at(101), Some(at(0)), at(101));
        assert_eq!((trust.is_distrusted(), trust.next_load()), (true, at(101) + MIN_PAUSE));
        trust.loaded(at(200), Some(at(0)), at(200));
        assert_eq!((trust.is_distrusted(), trust.next_load()), (true, at(500)));
        trust.loaded(at(500), Some(at(400)), at(500));
        assert!(!trust.is_distrusted());
    }

    #[test]
    fn a_failed_load_ends_no_doubt_and_three_raise_it() {
        let mut trust = loaded();
        trust.distrust(DistrustReason::ProvedWrong, at(1));
        trust.failed(at(5), at(5));
        assert!(trust.is_distrusted());
        trust.loaded(at(9), None, at(9));
        let distrusted = [10, 20, 30].map(|second| {
            trust.failed(at(second), at(second));
            trust.is_distrusted()
        });
        assert_eq!(distrusted, [false, false, true]);
        trust.loaded(at(40), None, at(40));
        assert!(!trust.is_distrusted());
    }

    #[test]
    fn endless_doubt_loads_at_a_bounded_rate() {
        let (mut trust, mut loads) = (loaded(), 0);
        for now in (0..6000).map(|tenth| Moment(tenth * 100_000)) {
            trust.distrust(DistrustReason::ProvedWrong, now);
            if trust.next_load() <= now {
                trust.loaded(now, None, now);
                loads += 1;
            }
        }
        assert!((20..=26).contains(&loads), "{loads} loads in ten minutes");
    }

    #[test]
    fn a_sharply_smaller_source_is_believed_after_an_hour() {
        let mut trust = loaded();
        let accepted = [(1000, 0), (500, 1), (100, 2), (500, 3), (100, 4000), (100, 7599), (100, 7600)]
            .map(|(size, second)| trust.accept(size, at(second)).is_ok());
        assert_eq!(accepted, [true, true, false, true, false, false, true]);
    }
}
