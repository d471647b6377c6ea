//! Shadow mode's suggestions, as a file that seawall can be started with.

use std::fmt::Write as _;

use http::header;

use super::Listeners;
use crate::base::time::Moment;
use crate::database::Database;
use crate::observe::remedy::ttl_setting;
use crate::observe::suggest::{Suggestion, SuggestionKind};
use crate::proxy::routes::Routes;

const HEADING: &str = "\
# Suggested by shadow mode. Run it with: seawall --config seawall.toml
# If you have a file already, copy the routes into it.
# A setting with # right before it buys more hits. Replace any CAPITALS with names in quotes, and remove the #.
# The predictions are without those settings.
";

const WITHOUT_DATABASE: &str = r#"
# No database is followed, so a change that seawall does not see leaves an answer wrong for as long as its ttl.
# If the answers come from PostgreSQL, MySQL or MariaDB, run shadow mode again with: --database URL --ttl 1h
# Otherwise add the [[write]] rules that the advice names, and remove a route's shadow = true once no copy differs.
"#;

const DATABASE: &str = r#"
# Any change in it ends every entry, unless a route has a depends_on. That takes tables, such as "shops", and rows,
# such as "shops.id = {id}", which keep far more. Try a list with --shadow: no copy may differ. See docs/database.md.
# An answer that also uses the clock, files or another service can be as old as its ttl, so shorten that.
[database]
url = "${DATABASE_URL}"
# If the app reads from no replica:
#settle = "0s"
"#;

/// A placeholder is no valid TOML, because a wrong name that passed `check` could give one caller another's answer.
const SESSION_COOKIES: &str = r#"
# Cookies keep changing and cause misses. List every cookie that identifies a caller, or that answers depend on:
#[cache]
#session_cookies = [COOKIES]
# Only with that list: add "cookie" to each route's ignore_headers, or a Vary: Cookie from the app brings the others back.
"#;

const AUTH: &str = r#"
# For shared_by: the app's "who am I" path, which answers with JSON such as {"id": 7, "role": "staff"}.
# Spell it as the app does, with any trailing slash; routes match with or without one. See docs/logins.md.
#[auth]
#check = PATH
"#;

const AUTH_WITH_DATABASE: &str = r#"# Every table of sessions, users and roles. Without this, each miss costs a check as well:
#depends_on = [TABLES]
# With that list, only a login that expires by the clock goes on reading for this long:
#ttl = "5m"
"#;

const IGNORE_REFERER: &str = r#"# Unless the answer depends on the page that links to it:
#ignore_headers = ["referer"]
"#;

const DEPENDS_ON: &str = "\
# All that the answer is made from, and all that decides who may see it. With shared_by, leave out the tables that only
# say who is logged in with which role:
#depends_on = [TABLES_AND_ROWS]
";

/// It repeats what flags can set. The rest of a running file is left to its owner, since it may hold secrets.
pub(super) fn suggested_file(
    listeners: &Listeners,
    routes: &Routes,
    database: Option<&Database>,
    suggestions: &[Suggestion],
) -> String {
    let quoted = |value: &dyn ToString| serde_json::Value::from(value.to_string());
    let mut file = String::from(HEADING);
    _ = writeln!(file, "listen = {}\n\n[upstream]\nurl = {}", quoted(&listeners.clients), quoted(&routes.upstream));
    if let Some(admin) = &listeners.open_admin {
        _ = writeln!(file, "\n[admin]\nlisten = {}", quoted(admin));
    }
    let follows_database = database.is_some();
    file.push_str(if follows_database { DATABASE } else { WITHOUT_DATABASE });
    let mut changed = database.map(|database| database.tables_changed_since(Moment(0))).unwrap_or_default();
    if !changed.is_empty() {
        changed.sort_unstable();
        _ = writeln!(file, "# These tables have changed so far. Answers may read others too: {changed:?}");
    }

    let catch_all = routes.route_of_get("/{id}");
    let causes_misses = |name: &_| routes.rehearsal.advice.is_split_by(name) || catch_all.advice.is_split_by(name);
    if causes_misses(&header::COOKIE) {
        file.push_str(SESSION_COOKIES);
    }
    if suggestions.iter().any(|suggestion| suggestion.kind == SuggestionKind::WorthSharing) {
        file.push_str(AUTH);
        if follows_database {
            file.push_str(AUTH_WITH_DATABASE);
        }
    }
    for suggestion in suggestions {
        _ = write!(file, "\n{}", suggestion.toml);
        if suggestion.kind == SuggestionKind::NeverCached {
            continue;
        }
        // Any other header that causes misses may well tell callers apart, so it is left to the advice.
        if causes_misses(&header::REFERER) {
            file.push_str(IGNORE_REFERER);
        }
        if follows_database {
            file.push_str(DEPENDS_ON);
        }
    }

    let catch_all = &catch_all.rules;
    if let Some(ttl) = catch_all.ttl.filter(|_| catch_all.path.is_catch_all()) {
        let ttl = ttl_setting(Some(ttl.as_secs_f64()));
        _ = writeln!(
            file,
            "\n# Every other path, as now. Remove this to cache only what was tried.\n[[route]]\npath = \"/{{*path}}\"\n{ttl}"
        );
        if catch_all.force_ttl {
            file.push_str("force_ttl = true\n");
        }
    }
    file
}
