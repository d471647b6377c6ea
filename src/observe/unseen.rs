//! Changes that seawall did not see: a refresh found another body, and no invalidation had come in between.
//!
//! Each is counted, and the advice names the writes or tables that changed meanwhile. Time is an argument.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::StatusCode;
use http::request::Parts;
use parking_lot::Mutex;

use super::shapes;
use crate::base::time::Moment;

const MAX_ENDPOINTS: usize = 1024;
const MAX_WRITES: usize = 256;
const MAX_CAUSES: usize = 16;
const NAMED_CAUSES: usize = 3;
const MAX_EXAMPLE: usize = 120;
/// An endpoint whose first refreshes all differ, this many at least, has an answer that is never the same.
const ALWAYS_DIFFERENT_AFTER: u64 = 8;
const MISPLACED_PURGE: &str = "a PURGE on the proxy's port went to the API as a write, and its tags were not purged; send PURGE to the admin listener";

#[derive(Default)]
pub struct UnseenChanges {
    /// By the route's label and the endpoint's pattern.
    endpoints: Mutex<BTreeMap<(&'static str, String), Staleness>>,
    /// The changes on each route. Unlike the advice, they outlast a reload.
    totals: Mutex<BTreeMap<&'static str, u64>>,
    /// When each kind of write last succeeded.
    writes: Mutex<BTreeMap<WriteShape, Moment>>,
    saw_purge: AtomicBool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct WriteShape {
    pattern: String,
    method: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum PossibleCause {
    Table(String),
    Write(WriteShape),
}

pub struct UnseenChange<'a> {
    /// Without its query.
    pub path: &'a str,
    /// The first JSON member that differed, if the bodies are JSON.
    pub member: Option<String>,
    /// When the old answer was fetched.
    pub since: Moment,
    /// The tables that have changed since. `None` if no database is followed.
    pub tables: Option<Vec<String>>,
}

#[derive(Default)]
struct Staleness {
    changes: u64,
    was_ever_the_same: bool,
    example: String,
    member: Option<String>,
    follows_database: bool,
    /// How many of the changes each came before.
    causes: BTreeMap<PossibleCause, u64>,
}

pub struct StalenessReport {
    pub route: &'static str,
    pub advice: String,
}

impl UnseenChanges {
    pub fn saw_write(&self, request: &Parts, status: StatusCode, now: Moment) {
        if request.method == "PURGE" {
            if !self.saw_purge.swap(true, Relaxed) {
                tracing::warn!("{MISPLACED_PURGE}");
            }
            return;
        }
        if status.is_client_error() {
            return;
        }
        let pattern = shapes::of_answered(request.uri.path(), Some(status)).pattern();
        if pattern == shapes::OTHER_PATHS {
            return;
        }
        let (mut writes, shape) = (self.writes.lock(), WriteShape { pattern, method: request.method.to_string() });
        if writes.len() >= MAX_WRITES && !writes.contains_key(&shape) {
            writes.clear();
        }
        writes.insert(shape, now);
    }

    pub fn saw_same_answer(&self, route: &'static str, pattern: String) {
        self.update(route, pattern, |staleness| staleness.was_ever_the_same = true);
    }

    /// Returns the advice if this is the endpoint's first change.
    pub fn saw_change(&self, route: &'static str, pattern: &str, change: UnseenChange) -> Option<String> {
        *self.totals.lock().entry(route).or_default() += 1;
        let mut causes: Vec<PossibleCause> =
            change.tables.iter().flatten().cloned().map(PossibleCause::Table).collect();
        let writes = self.writes.lock();
        causes.extend(
            writes.iter().filter(|(_, at)| **at >= change.since).map(|(shape, _)| PossibleCause::Write(shape.clone())),
        );
        drop(writes);

        let mut first_advice = None;
        self.update(route, pattern.to_owned(), |staleness| {
            staleness.changes += 1;
            staleness.example = change.path.chars().take(MAX_EXAMPLE).collect();
            staleness.member = change.member;
            staleness.follows_database = change.tables.is_some();
            for cause in causes {
                if staleness.causes.len() < MAX_CAUSES || staleness.causes.contains_key(&cause) {
                    *staleness.causes.entry(cause).or_default() += 1;
                }
            }
            if staleness.changes == 1 {
                first_advice = Some(staleness.advice(pattern));
            }
        });
        first_advice
    }

    /// After a reload, what was seen under the old rules no longer counts.
    pub fn forget(&self) {
        self.endpoints.lock().clear();
    }

    pub fn misplaced_purge(&self) -> Option<String> {
        self.saw_purge.load(Relaxed).then(|| MISPLACED_PURGE.to_owned())
    }

    pub fn totals(&self) -> BTreeMap<&'static str, u64> {
        self.totals.lock().clone()
    }

    pub fn reports(&self) -> Vec<StalenessReport> {
        let endpoints = self.endpoints.lock();
        let changed = endpoints.iter().filter(|(_, staleness)| staleness.changes > 0);
        let report = |((route, pattern), staleness): (&(&'static str, String), &Staleness)| StalenessReport {
            route,
            advice: staleness.advice(pattern),
        };
        changed.map(report).collect()
    }

    fn update(&self, route: &'static str, pattern: String, change: impl FnOnce(&mut Staleness)) {
        let (mut endpoints, key) = (self.endpoints.lock(), (route, pattern));
        if endpoints.len() < MAX_ENDPOINTS || endpoints.contains_key(&key) {
            change(endpoints.entry(key).or_default());
        }
    }
}

impl Staleness {
    fn advice(&self, pattern: &str) -> String {
        let place = self.member.as_ref().map(|member| format!(", first at {member}")).unwrap_or_default();
        if self.changes >= ALWAYS_DIFFERENT_AFTER && !self.was_ever_the_same {
            let otherwise =
                if self.causes.is_empty() { String::new() } else { format!(". Or, {}", self.remedy(pattern)) };
            return format!(
                "the answer differs every time, as for {}{place}; do not cache this: write a [[route]] with \
                 path = \"{pattern}\" and ttl = \"0s\"{otherwise}",
                self.example
            );
        }
        format!(
            "{} changed without seawall seeing it{place}, so answers can be old; {}",
            self.example,
            self.remedy(pattern)
        )
    }

    fn remedy(&self, pattern: &str) -> String {
        let mut causes: Vec<_> = self.causes.iter().collect();
        causes.sort_by_key(|(_, changes)| std::cmp::Reverse(**changes));
        let (mut tables, mut writes) = (Vec::new(), Vec::new());
        for (cause, _) in causes {
            match cause {
                PossibleCause::Table(name) => tables.push(format!("{name:?}")),
                PossibleCause::Write(shape) => writes.push(shape),
            }
        }
        tables.truncate(NAMED_CAUSES);
        writes.truncate(NAMED_CAUSES);

        if !tables.is_empty() {
            let tables = tables.join(", ");
            return format!("these tables changed in between: add those that it reads, as in depends_on = [{tables}]");
        }
        if let Some(likeliest) = writes.first() {
            let named: Vec<_> = writes.iter().map(|write| format!("{} {}", write.method, write.pattern)).collect();
            // A rule mends one write. The database also tells of the other writes, and of jobs.
            let first_choice = if self.follows_database { "" } else { "follow the database with --database URL. Or, " };
            return format!(
                "{first_choice}{} came in between: for each that is a cause, add a [[write]], as with path = \"{}\" \
                 and invalidates = [\"{}\"]",
                named.join(", "),
                likeliest.pattern,
                covering_target(pattern)
            );
        }
        if self.follows_database {
            return "no write and no table changed in between, so shorten the route's ttl".to_owned();
        }
        "no write passed through seawall in between, so follow the database with --database URL, or shorten the ttl"
            .to_owned()
    }
}

/// A path or a prefix that takes in every path of a pattern.
fn covering_target(pattern: &str) -> String {
    match pattern.split_once("/{") {
        Some((fixed, _)) => format!("{fixed}/*"),
        None => pattern.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(method: &str, path: &str) -> Parts {
        http::Request::builder().method(method).uri(path).body(()).unwrap().into_parts().0
    }

    fn change(since: i64, tables: Option<&[&str]>) -> UnseenChange<'static> {
        let tables = tables.map(|names| names.iter().map(|name| name.to_string()).collect());
        UnseenChange { path: "/shops/7", member: Some("$.rating".to_owned()), since: Moment(since), tables }
    }

    #[test]
    fn the_write_that_came_before_most_changes_is_proposed() {
        let unseen = UnseenChanges::default();
        unseen.saw_write(&write("PUT", "/earlier"), StatusCode::OK, Moment(1));
        unseen.saw_write(&write("POST", "/carts"), StatusCode::OK, Moment(3));
        for since in [2, 4] {
            unseen.saw_write(&write("POST", "/reviews"), StatusCode::OK, Moment(since + 1));
            unseen.saw_change("route", "/shops/{id}", change(since, None));
        }
        assert_eq!(
            unseen.reports()[0].advice,
            "/shops/7 changed without seawall seeing it, first at $.rating, so answers can be old; follow the \
             database with --database URL. Or, POST /reviews, POST /carts came in between: for each that is a \
             cause, add a [[write]], as with path = \"/reviews\" and invalidates = [\"/shops/*\"]"
        );
    }

    #[test]
    fn a_table_is_proposed_before_a_write_and_the_database_if_there_is_neither() {
        let unseen = UnseenChanges::default();
        assert!(unseen.saw_change("route", "/a", change(0, None)).unwrap().contains("--database"));
        unseen.saw_write(&write("POST", "/reviews"), StatusCode::OK, Moment(1));
        let advice = unseen.saw_change("route", "/b", change(0, Some(&["reviews"]))).unwrap();
        assert!(advice.ends_with("depends_on = [\"reviews\"]"), "{advice}");
    }

    #[test]
    fn only_an_answer_that_was_never_the_same_is_not_worth_caching() {
        let unseen = UnseenChanges::default();
        unseen.saw_same_answer("route", "/sometimes".to_owned());
        for _ in 0..ALWAYS_DIFFERENT_AFTER {
            unseen.saw_change("route", "/always", change(0, None));
            unseen.saw_change("route", "/sometimes", change(0, None));
        }
        let verdicts: Vec<_> = unseen.reports().iter().map(|it| it.advice.contains("do not cache this")).collect();
        assert_eq!(verdicts, [true, false]);
    }
}
