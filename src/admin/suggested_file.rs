//! Shadow mode's suggestions, as a file that seawall can be started with.

use std::fmt::Write as _;

use super::Listeners;
use crate::observe::remedy::ttl_setting;
use crate::observe::suggest::Suggestion;
use crate::proxy::routes::Routes;

/// It repeats what flags can set. The rest of a running file is left to its owner, since it may hold secrets.
pub(super) fn suggested_file(listeners: &Listeners, routes: &Routes, suggestions: &[Suggestion]) -> String {
    let quoted = |value: &dyn ToString| serde_json::Value::from(value.to_string());
    let mut file = String::from(
        "# Suggested by shadow mode. Run it with: seawall --config seawall.toml\n\
         # If you have a file already, copy the routes into it.\n",
    );
    _ = writeln!(file, "listen = {}\n\n[upstream]\nurl = {}", quoted(&listeners.clients), quoted(&routes.upstream));
    if let Some(admin) = &listeners.open_admin {
        _ = writeln!(file, "\n[admin]\nlisten = {}", quoted(admin));
    }
    for suggestion in suggestions {
        _ = write!(file, "\n{}", suggestion.toml);
    }
    let catch_all = &routes.route_of_get("/{id}").rules;
    if let Some(ttl) = catch_all.ttl.filter(|_| catch_all.path.is_catch_all()) {
        let ttl = ttl_setting(Some(ttl.as_secs_f64()));
        _ = writeln!(file, "\n# Every other path, as now.\n[[route]]\npath = \"/{{*path}}\"\n{ttl}");
        if catch_all.force_ttl {
            file.push_str("force_ttl = true\n");
        }
    }
    file
}
