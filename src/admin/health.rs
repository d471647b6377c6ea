//! What is wrong right now, in sentences. The dashboard shows them before anything else.

use serde::Serialize;

use super::state::Stats;
use crate::base::time::Moment;
use crate::observe::pulse::{Failing, OVERDUE_SECONDS, PULSE};

/// A failure that nothing has followed for this long may be over.
const NEWS_SECONDS: i64 = 60;
/// Fewer calls than this are no pattern.
const MIN_CALLS: i64 = 3;
/// Failures are worth a line from one call in this many.
const NOTABLE_SHARE: i64 = 20;

#[derive(Serialize)]
pub struct HealthLine {
    level: HealthLevel,
    /// `upstream`, `waiting`, `redis`, `database`, `breaker`, `config` or `draining`.
    about: &'static str,
    text: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum HealthLevel {
    Error,
    Warning,
}

/// The gravest first. There are none while all is well.
pub fn health_lines(stats: &Stats, has_reload_failed: bool, is_draining: bool) -> Vec<HealthLine> {
    let mut lines = Vec::new();
    let mut add = |level, about, text: String| lines.push(HealthLine { level, about, text });
    if let Some((level, text)) = upstream(Moment::now()) {
        add(level, "upstream", text);
    }
    if stats.waiting.overdue > 0 {
        let requests = counted(stats.waiting.overdue, "request has", "requests have");
        add(HealthLevel::Warning, "waiting", format!("{requests} been waiting for over {OVERDUE_SECONDS} s."));
    }
    if let [first, ..] = stats.open_breakers[..] {
        let routes = counted(stats.open_breakers.len() as i64, "route", "routes");
        add(
            HealthLevel::Error,
            "breaker",
            format!("The breaker is open on {routes}, such as {first}, and refuses misses."),
        );
    }
    if stats.redis.as_ref().is_some_and(|redis| !redis.up) {
        let text = "Redis is out of reach. This instance and the others do not hear of each other's writes and purges.";
        add(HealthLevel::Error, "redis", text.to_owned());
    }
    if let Some(database) = stats.database.as_ref().filter(|database| !database.up) {
        let cause = database.trouble.as_deref().unwrap_or("its stream is behind");
        let effect = "What depends on it is fetched again or marked stale";
        add(HealthLevel::Error, "database", format!("The database is not being followed: {cause}. {effect}."));
    }
    if has_reload_failed {
        let text = "The file was not reloaded, and the old settings still apply. The log says why.";
        add(HealthLevel::Warning, "config", text.to_owned());
    }
    if is_draining {
        add(HealthLevel::Warning, "draining", "This instance is draining, and sends its clients elsewhere.".to_owned());
    }
    lines.sort_by_key(|line| line.level);
    lines
}

fn upstream(now: Moment) -> Option<(HealthLevel, String)> {
    if let Some(Failing { calls, seconds_ago }) = PULSE.failing(now) {
        let share = match calls.completed() {
            1 => "its last call".to_owned(),
            all => format!("{} of its last {all} calls", calls.failed),
        };
        return Some(if seconds_ago < NEWS_SECONDS {
            (HealthLevel::Error, format!("The API is failing: {share} got a 5xx or no response."))
        } else {
            let minutes = seconds_ago / 60;
            (HealthLevel::Warning, format!("The API was failing {minutes} min ago, and has answered no call since."))
        });
    }
    let calls = PULSE.recent_calls(now);
    if calls.failed >= MIN_CALLS && calls.failed * NOTABLE_SHARE >= calls.completed() {
        let (failed, all) = (calls.failed, calls.completed());
        Some((HealthLevel::Warning, format!("{failed} of {all} calls to the API failed in the last ten seconds.")))
    } else if calls.given_up >= MIN_CALLS && calls.answered == 0 {
        let text = format!("The API answered no call in the last ten seconds, and {} were given up.", calls.given_up);
        Some((HealthLevel::Warning, text))
    } else {
        None
    }
}

fn counted(count: i64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
