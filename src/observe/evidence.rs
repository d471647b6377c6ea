//! What the answers of one endpoint have shown. Advice and suggestions rest on this alone.
//!
//! Every fetch adds to it, so it takes no lock, and nothing is written once it has settled. A race may lose one answer.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};

use super::signs::Signs;
use crate::cache::outcome::Reason;

/// A refusal adds this to its reason's score, and a stored answer takes one away. So a reason stands while it keeps
/// more than about one answer in nine out of the cache, and fades once the upstream has changed.
const REFUSAL: u8 = 8;
const HIGHEST_SCORE: u8 = 4 * REFUSAL;

pub struct Evidence {
    /// The settings of the route that the scores were gathered under.
    settings: AtomicU64,
    scores: [AtomicU8; Reason::ALL.len()],
    /// One bit for each reason that the log has told.
    told: AtomicU64,
    signs: AtomicU8,
    /// In shadow mode: how often two logged-in callers got the same answer, and how often not.
    alike: AtomicU32,
    unlike: AtomicU32,
}

/// The evidence of an endpoint at one moment.
#[derive(Default)]
pub struct EndpointFindings {
    /// The reasons that have recurred.
    pub reasons: Vec<Reason>,
    pub signs: Signs,
    pub alike: u32,
    pub unlike: u32,
}

impl Default for Evidence {
    fn default() -> Evidence {
        Evidence {
            settings: AtomicU64::new(0),
            scores: [const { AtomicU8::new(0) }; Reason::ALL.len()],
            told: AtomicU64::new(0),
            signs: AtomicU8::new(0),
            alike: AtomicU32::new(0),
            unlike: AtomicU32::new(0),
        }
    }
}

impl Evidence {
    /// True the first time that the reason recurs.
    pub fn refused(&self, settings: u64, reason: Reason) -> bool {
        if self.settings.load(Relaxed) != settings {
            self.scores.iter().for_each(|score| score.store(0, Relaxed));
            self.told.store(0, Relaxed);
            self.settings.store(settings, Relaxed);
        }
        let (score, bit) = (&self.scores[reason as usize], 1 << reason as u32);
        let before = score.load(Relaxed);
        if before < HIGHEST_SCORE {
            score.store(before + REFUSAL, Relaxed);
        }
        before > 0 && self.told.load(Relaxed) & bit == 0 && self.told.fetch_or(bit, Relaxed) & bit == 0
    }

    pub fn stored(&self) {
        for score in &self.scores {
            if let Some(lower) = score.load(Relaxed).checked_sub(1) {
                score.store(lower, Relaxed);
            }
        }
    }

    pub fn saw(&self, signs: Signs) {
        if self.signs() | signs != self.signs() {
            self.signs.fetch_or(signs.0, Relaxed);
        }
    }

    pub fn signs(&self) -> Signs {
        Signs(self.signs.load(Relaxed))
    }

    pub fn compared_callers(&self, are_alike: bool) {
        let count = if are_alike { &self.alike } else { &self.unlike };
        count.store(count.load(Relaxed).saturating_add(1), Relaxed);
    }
}

impl EndpointFindings {
    pub fn of<'a>(all: impl IntoIterator<Item = &'a Evidence>, settings: u64) -> EndpointFindings {
        let (mut findings, mut scores) = (EndpointFindings::default(), [0u32; Reason::ALL.len()]);
        for evidence in all {
            findings.signs |= evidence.signs();
            findings.alike = findings.alike.saturating_add(evidence.alike.load(Relaxed));
            findings.unlike = findings.unlike.saturating_add(evidence.unlike.load(Relaxed));
            if evidence.settings.load(Relaxed) == settings {
                scores.iter_mut().zip(&evidence.scores).for_each(|(sum, score)| *sum += u32::from(score.load(Relaxed)));
            }
        }
        findings.reasons = Reason::ALL.into_iter().filter(|reason| scores[*reason as usize] > REFUSAL.into()).collect();
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_stands_from_its_second_time_until_answers_are_stored_or_the_route_changes() {
        let evidence = Evidence::default();
        let reasons = |settings| EndpointFindings::of([&evidence], settings).reasons;
        assert!(!evidence.refused(1, Reason::NoStore) && reasons(1).is_empty());
        assert!(evidence.refused(1, Reason::NoStore) && reasons(1) == [Reason::NoStore]);
        assert!((0..1000).all(|_| !evidence.refused(1, Reason::NoStore)));
        assert!(reasons(2).is_empty());
        (0..HIGHEST_SCORE).for_each(|_| evidence.stored());
        assert!(reasons(1).is_empty());
    }
}
