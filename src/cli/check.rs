//! `seawall check`.

use std::path::Path;

use super::output::{Exit, print};
use crate::config::{self, Config, Overrides};
use crate::database::{self, Finding, Severity};
use crate::proxy::database_interests;

pub async fn run(file: Option<&Path>, overrides: &Overrides, connect: bool) -> Result<(), Exit> {
    if file.is_none() && overrides.upstream.is_none() {
        return Err(Exit::usage("name the file: seawall check FILE"));
    }
    let config = config::load_strictly(file, overrides)?;
    let name = file.map_or("the command line".into(), Path::to_string_lossy);
    let (routes, writes) = (config.routes.len(), config.writes.len());
    let notes: String = config::recommendations(&config).iter().map(|note| format!("note: {note}\n")).collect();
    print(format!("{name} is valid: routes {routes}, write rules {writes}\n{notes}"))?;
    if connect { check_database(&config).await } else { Ok(()) }
}

async fn check_database(config: &Config) -> Result<(), Exit> {
    let Some(settings) = &config.database else { return print("there is no [database] table to connect to\n") };
    let findings = database::check_connection(settings, &database_interests(config)).await;
    for Finding { severity, problem, fix } in &findings {
        let label = if *severity == Severity::Error { "error" } else { "note" };
        let fix: String = fix.lines().map(|line| format!("    {line}\n")).collect();
        print(format!("{label}: {problem}\n{fix}"))?;
    }
    if findings.iter().any(|finding| finding.severity == Severity::Error) {
        return Err(Exit::failure(format!(
            "{} cannot be followed as configured; mend that, and check again",
            settings.url
        )));
    }
    print(format!("{} can be followed\n", settings.url))
}
