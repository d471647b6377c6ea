//! Which tables change so often that nothing which depends on all of them stays cached. Time is an argument.

use foldhash::HashMap;

use super::catalogue::TableName;
use crate::base::time::Moment;

/// A table is busy if it changed in this many of the last 64 seconds.
const BUSY_SECONDS: u32 = 10;
const MAX_TABLES: usize = 10_000;

#[derive(Default)]
pub struct TableActivity {
    tables: HashMap<TableName, History>,
}

#[derive(Default)]
struct History {
    /// Bit `n` is set if the table changed `n` seconds before `second`.
    changed: u64,
    second: i64,
    was_reported: bool,
}

impl TableActivity {
    /// True the first time that the table is busy.
    pub fn note(&mut self, table: &TableName, now: Moment) -> bool {
        if self.tables.len() >= MAX_TABLES {
            self.tables.clear();
        }
        let history = self.tables.entry(table.clone()).or_default();
        (history.changed, history.second) = (history.at(now) | 1, second(now));
        let is_news = !history.was_reported && history.changed.count_ones() >= BUSY_SECONDS;
        history.was_reported |= is_news;
        is_news
    }

    /// Times are in whole seconds, so this may name a table that changed just before.
    pub fn changed_since(&self, since: Moment) -> impl Iterator<Item = &TableName> {
        self.tables.iter().filter(move |(_, history)| history.second >= second(since)).map(|(table, _)| table)
    }

    /// The busiest table comes first.
    pub fn busy(&self, now: Moment) -> Vec<TableName> {
        let counts = self.tables.iter().map(|(table, history)| (history.at(now).count_ones(), table));
        let mut busy: Vec<_> = counts.filter(|(seconds, _)| *seconds >= BUSY_SECONDS).collect();
        busy.sort_by(|a, b| b.cmp(a));
        busy.into_iter().map(|(_, table)| table.clone()).collect()
    }
}

impl History {
    fn at(&self, now: Moment) -> u64 {
        let elapsed = u32::try_from(second(now) - self.second).unwrap_or(u32::MAX);
        self.changed.checked_shl(elapsed).unwrap_or(0)
    }
}

fn second(now: Moment) -> i64 {
    now.0 / 1_000_000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_busy_when_it_keeps_changing_and_not_after_one_burst() {
        let (mut activity, at) = (TableActivity::default(), |second: i64| Moment(second * 1_000_000));
        let (sessions, import) = (TableName::new("s", "sessions"), TableName::new("s", "import"));
        assert!((0..1000).all(|_| !activity.note(&import, at(0))));
        let reported: Vec<i64> = (0..20).filter(|n| activity.note(&sessions, at(n * 3))).collect();
        assert_eq!((reported, activity.busy(at(60)), activity.busy(at(200))), (vec![9], vec![sessions], vec![]));
    }
}
