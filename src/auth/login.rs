//! What is remembered of a check: digests, and nothing of the credentials or the answer.
//!
//! A login is kept as an entry in the memory cache. That bounds the number of logins, and writes, purges and changes
//! in the database end one as they end any entry. It is never sent to Redis: each instance checks for itself.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};

use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::entry::{Entry, EntryContent, Lifetime, Selector, Stamp};
use crate::cache::record::Position;
use crate::cache::storing::is_trouble;
use crate::cache::tag::Tags;

/// A check that has failed is not tried again for this long.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A request in this last share of a login's lifetime has it checked again in the background.
const RECHECK_SHARE: f64 = 0.1;
const NO_GROUP: Key = Key([0; 16]);

/// What came of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckResult {
    /// The caller is in a group.
    Grouped,
    /// A 200 with no value, or with the value that a caller without credentials gets.
    Ungrouped,
    /// The app said no, or the token has expired.
    Denied,
    /// There was no answer that says anything about the caller.
    Failed,
}

pub struct CheckVerdict {
    pub result: CheckResult,
    /// Tells this user from the others in a group.
    pub user: Key,
    /// For each of the groupings, or empty.
    pub groups: Vec<Option<Key>>,
}

#[derive(Clone)]
pub struct Login(Arc<Entry>);

impl CheckResult {
    pub const ALL: [CheckResult; 4] =
        [CheckResult::Grouped, CheckResult::Ungrouped, CheckResult::Denied, CheckResult::Failed];

    /// For any status but 200.
    pub fn of_status(status: StatusCode) -> CheckResult {
        let is_failure = status.is_server_error() || is_trouble(status) || status == StatusCode::REQUEST_TIMEOUT;
        if is_failure { CheckResult::Failed } else { CheckResult::Denied }
    }

    pub fn name(self) -> &'static str {
        match self {
            CheckResult::Grouped => "grouped",
            CheckResult::Ungrouped => "ungrouped",
            CheckResult::Denied => "denied",
            CheckResult::Failed => "failed",
        }
    }
}

impl CheckVerdict {
    /// The caller shares with nobody.
    pub fn alone(result: CheckResult) -> CheckVerdict {
        CheckVerdict { result, user: Key::default(), groups: Vec::new() }
    }

    pub fn of_groups(user: Key, groups: Vec<Option<Key>>) -> CheckVerdict {
        let result = if groups.iter().any(Option::is_some) { CheckResult::Grouped } else { CheckResult::Ungrouped };
        CheckVerdict { result, user, groups }
    }

    /// Many apps answer a dead login as they answer none. So a group that needs no credentials is no group, and while
    /// it is not known which that is, there is none at all.
    pub fn apart_from(self, anonymous: &Login) -> CheckVerdict {
        if anonymous.result() == CheckResult::Failed {
            return CheckVerdict::alone(CheckResult::Failed);
        }
        let groups = self.groups.iter().enumerate();
        let groups = groups.map(|(index, group)| group.filter(|group| anonymous.group(index) != Some(*group)));
        CheckVerdict::of_groups(self.user, groups.collect())
    }

    /// The app may have judged the login at any time since the check was `sent`.
    pub fn lifetime(&self, ttl: Duration, sent: Moment, now: Moment) -> Lifetime {
        let (recheck_at, end) = match self.result {
            CheckResult::Grouped => (sent + ttl.mul_f64(1.0 - RECHECK_SHARE), sent + ttl),
            CheckResult::Ungrouped | CheckResult::Denied => (sent + ttl, sent + ttl),
            CheckResult::Failed => (now + ttl.min(RETRY_AFTER), now + ttl.min(RETRY_AFTER)),
        };
        Lifetime { born: sent, fresh_until: recheck_at, ..Lifetime::spent(end) }
    }
}

impl Login {
    /// `position` is where the invalidation log stood when the check was sent.
    pub fn new(key: Key, verdict: &CheckVerdict, lifetime: Lifetime, tags: Tags, position: Position) -> Login {
        let mut body = vec![verdict.result as u8];
        body.extend(verdict.user.0);
        body.extend(verdict.groups.iter().flat_map(|group| group.unwrap_or(NO_GROUP).0));
        Login(Arc::new(Entry {
            key,
            selector: Selector::default(),
            status: StatusCode::OK,
            content: EntryContent::new(&HeaderMap::new(), &body),
            lifetime,
            // Nulls have memory of their own, so a flood of invented tokens evicts no real login.
            is_null: verdict.result != CheckResult::Grouped,
            compressible: false,
            tags,
            stamp: Stamp::new(position),
            compressed: Default::default(),
            compression_ordered: Default::default(),
        }))
    }

    /// For an entry that was found under a check's key.
    pub fn of_entry(entry: Arc<Entry>) -> Login {
        Login(entry)
    }

    pub fn entry(&self) -> &Arc<Entry> {
        &self.0
    }

    pub fn result(&self) -> CheckResult {
        let index = self.0.content.body_bytes().first().copied();
        CheckResult::ALL.into_iter().find(|result| Some(*result as u8) == index).unwrap_or(CheckResult::Failed)
    }

    pub fn user(&self) -> Key {
        self.digest(0).unwrap_or_default()
    }

    /// The caller's group under one of `Auth::groupings`.
    #[inline]
    pub fn group(&self, grouping: usize) -> Option<Key> {
        self.digest(1 + grouping).filter(|group| *group != NO_GROUP)
    }

    fn digest(&self, index: usize) -> Option<Key> {
        let (digests, _) = self.0.content.body_bytes().get(1..)?.as_chunks();
        digests.get(index).copied().map(Key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(verdict: &CheckVerdict) -> Login {
        Login::new(Key::of("key"), verdict, Lifetime::spent(Moment(0)), Tags::new(), Position(0))
    }

    fn in_groups(names: [Option<&str>; 2]) -> CheckVerdict {
        CheckVerdict::of_groups(Key::of("ann"), names.map(|name| name.map(Key::of)).into())
    }

    #[test]
    fn a_login_holds_its_verdict() {
        let login = login(&in_groups([None, Some("staff")]));
        assert_eq!((login.result(), login.user()), (CheckResult::Grouped, Key::of("ann")));
        assert_eq!([0, 1, 2].map(|index| login.group(index)), [None, Some(Key::of("staff")), None]);
    }

    #[test]
    fn a_group_that_needs_no_credentials_is_none() {
        let caller = || in_groups([Some("guest"), Some("org")]);
        let apart_from = |anonymous| caller().apart_from(&login(&anonymous));
        assert_eq!(apart_from(in_groups([Some("guest"), None])).groups, [None, Some(Key::of("org"))]);
        assert_eq!(apart_from(caller()).result, CheckResult::Ungrouped);
        assert_eq!(apart_from(CheckVerdict::alone(CheckResult::Denied)).groups, caller().groups);
        assert_eq!(apart_from(CheckVerdict::alone(CheckResult::Failed)).groups, []);
    }

    #[test]
    fn a_slow_check_stands_no_longer_than_a_quick_one() {
        let (ttl, sent, now) = (Duration::from_secs(10), Moment(0), Moment(2_000_000));
        let lifetime = in_groups([Some("staff"), None]).lifetime(ttl, sent, now);
        assert_eq!((lifetime.fresh_until, lifetime.keep_until), (Moment(9_000_000), sent + ttl));
        assert_eq!(CheckVerdict::alone(CheckResult::Failed).lifetime(ttl, sent, now).keep_until, now + RETRY_AFTER);
    }
}
