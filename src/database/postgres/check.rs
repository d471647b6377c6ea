//! What a server lacks, and the SQL that supplies it. None of that SQL can make the app's own writes fail.

use super::connection::APPLICATION_NAME;
use super::schema::{PgTable, Schema, identifier, qualified};
use crate::database::driver::{Finding, WantedTable};

const OLDEST_VERSION: u32 = 14_0000;
/// From this version on, a full identity with an unpublished generated column makes every UPDATE fail.
const STRICT_ABOUT_GENERATED: u32 = 18_0000;

pub fn findings(schema: &Schema, wanted: &[WantedTable]) -> Vec<Finding> {
    let mut findings = obstacles(schema);
    findings.extend(lack_of_room(schema));
    findings.extend(about_publication(schema));
    for wanted in wanted {
        findings.extend(about_scans(schema, wanted));
        findings.extend(about_identity(schema, wanted));
    }
    if schema.server.keeps_any_wal {
        findings.push(Finding::advice(
            "nothing limits the WAL that a stalled replication slot can keep",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB';\nSELECT pg_reload_conf();",
        ));
    }
    findings
}

/// What would make a stream miss changes, or harm the server.
pub fn obstacles(schema: &Schema) -> Vec<Finding> {
    let (server, name) = (&schema.server, &schema.publication_name);
    let publication = identifier(name);
    let mut found = Vec::new();
    if server.version < OLDEST_VERSION {
        found.push(Finding::error("the server is older than PostgreSQL 14", ""));
    }
    if server.is_standby {
        found.push(Finding::error("the server is a standby, and the URL must name the primary", ""));
    }
    if server.wal_level != "logical" {
        found.push(Finding::error(
            format!("wal_level is {}, and must be logical", server.wal_level),
            "ALTER SYSTEM SET wal_level = logical; -- then restart the server",
        ));
    }
    if !server.may_replicate {
        let role = identifier(&server.role);
        found.push(Finding::error(
            format!("the role {} may not replicate", server.role),
            format!("ALTER ROLE {role} REPLICATION; -- on RDS: GRANT rds_replication TO {role};"),
        ));
    }
    if would_be_synchronous(&server.standby_names) {
        found.push(Finding::error(
            "synchronous_standby_names would make seawall a synchronous standby, so commits would wait for it",
            "ALTER SYSTEM SET synchronous_standby_names = 'NAME, NAME'; -- your real standbys\nSELECT pg_reload_conf();",
        ));
    }
    match &server.publication {
        None => {
            let (mut fix, tables) = prepare_to_publish(schema);
            let list = if tables.is_empty() { String::new() } else { format!(" FOR TABLE {}", tables.join(", ")) };
            fix.push(format!("CREATE PUBLICATION {publication}{list};"));
            found.push(Finding::error(format!("the publication {name} does not exist"), fix.join("\n")));
        }
        Some(settings) if !settings.is_whole => found.push(Finding::error(
            format!("the publication {name} leaves out some kinds of change"),
            format!("ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate');"),
        )),
        Some(settings) if settings.via_root => found.push(Finding::error(
            format!("the publication {name} would not report that a partition was truncated"),
            format!("ALTER PUBLICATION {publication} SET (publish_via_partition_root = false);"),
        )),
        Some(_) => {}
    }
    found
}

/// A standby or a backup may need the last slot or WAL sender.
pub fn lack_of_room(schema: &Schema) -> Vec<Finding> {
    let server = &schema.server;
    let limits = [
        ("max_replication_slots", server.max_slots, server.used_slots),
        ("max_wal_senders", server.max_senders, server.used_senders),
    ];
    let mut found = Vec::new();
    for (setting, max, used) in limits {
        if used + 2 > max {
            found.push(Finding::error(
                format!("{setting} is {max} with {used} in use, and seawall never takes the last one"),
                format!("ALTER SYSTEM SET {setting} = {}; -- then restart the server", used + 10),
            ));
        }
    }
    found
}

fn would_be_synchronous(standby_names: &str) -> bool {
    let mut names = standby_names.split([',', '(', ')', '"', ' ']);
    names.any(|name| name == "*" || name.eq_ignore_ascii_case(APPLICATION_NAME))
}

fn about_publication(schema: &Schema) -> Vec<Finding> {
    let mut found = Vec::new();
    let (mut fix, tables) = prepare_to_publish(schema);
    if schema.server.publication.is_some() && !tables.is_empty() {
        let (name, list) = (&schema.publication_name, tables.join(", "));
        fix.push(format!("ALTER PUBLICATION {} ADD TABLE {list};", identifier(name)));
        let problem = format!("some tables are not in the publication {name}, so changes to them show only at `ttl`");
        found.push(Finding::advice(problem, fix.join("\n")));
    }
    for table in schema.tables.iter().filter(|table| table.can_be_published() && !table.has_identity()) {
        let name = &table.name;
        if table.is_published {
            let problem = format!("{name} is published and has no primary key, so the app cannot update it");
            found.push(Finding::error(problem, full_identity(schema, table).unwrap_or_default()));
        } else if full_identity(schema, table).is_none() {
            found.push(Finding::advice(format!("{name} needs a primary key before it can be published"), ""));
        }
    }
    found
}

/// The statements that must come first, and the tables that can then be added to the publication. ONLY keeps out
/// tables that inherit from them, which may have no identity.
fn prepare_to_publish(schema: &Schema) -> (Vec<String>, Vec<String>) {
    let (mut statements, mut tables) = (Vec::new(), Vec::new());
    for table in schema.tables.iter().filter(|table| table.can_be_published() && !table.is_published) {
        if table.has_full_identity || !table.has_identity() {
            let Some(statement) = full_identity(schema, table) else { continue };
            if !table.has_full_identity {
                statements.push(statement);
            }
        }
        let is_parent = schema.tables.iter().any(|other| other.parents.contains(&table.name));
        tables.push(format!("{}{}", if is_parent { "ONLY " } else { "" }, qualified(&table.name)));
    }
    (statements, tables)
}

/// `None` where that would make updates fail.
fn full_identity(schema: &Schema, table: &PgTable) -> Option<String> {
    let has_generated = table.columns.iter().any(|column| column.is_generated);
    if table.has_column_list() || (has_generated && schema.server.version >= STRICT_ABOUT_GENERATED) {
        return None;
    }
    Some(format!("ALTER TABLE {} REPLICA IDENTITY FULL;", qualified(&table.name)))
}

fn about_scans(schema: &Schema, wanted: &WantedTable) -> Vec<Finding> {
    let mut found = Vec::new();
    let Some(table) = schema.tables.iter().find(|table| table.name == wanted.table) else { return found };
    let (name, role) = (&table.name, identifier(&schema.server.role));
    for column in table.columns.iter().filter(|column| wanted.scanned.contains(&column.name) && !column.may_select) {
        let usage = format!("GRANT USAGE ON SCHEMA {} TO {role};", identifier(&name.schema));
        let select = format!("GRANT SELECT ({}) ON {} TO {role};", identifier(&column.name), qualified(name));
        found.push(Finding::error(format!("a gate may not read {name}.{}", column.name), format!("{usage}\n{select}")));
    }
    if table.hides_rows && !wanted.scanned.is_empty() {
        let problem = format!("row security would hide rows of {name} from its gate");
        found.push(Finding::error(problem, format!("ALTER ROLE {role} BYPASSRLS;")));
    }
    found
}

/// Each partition has an identity of its own, and its parent's does not count.
fn about_identity(schema: &Schema, wanted: &WantedTable) -> Option<Finding> {
    let holds_rows = |table: &&PgTable| table.name == wanted.table || table.parents.contains(&wanted.table);
    let lacks_old_values = |table: &&PgTable| {
        let mut compared = table.columns.iter().filter(|column| wanted.compared.contains(&column.name));
        table.can_be_published() && !table.has_full_identity && compared.any(|column| !column.is_key)
    };
    let tables = schema.tables.iter().filter(holds_rows).filter(lacks_old_values);
    let fix: Vec<String> = tables.filter_map(|table| full_identity(schema, table)).collect();
    if fix.is_empty() {
        return None;
    }
    let problem = format!(
        "the stream lacks the old values of {} ({}), so each update or delete there ends more entries than it must",
        wanted.table,
        wanted.compared.join(", ")
    );
    Some(Finding::advice(problem, fix.join("\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_or_its_own_name_would_make_seawall_synchronous() {
        for names in ["*", "ANY 1 (a, *)", "FIRST 2(\"*\")", "a,SeaWall"] {
            assert!(would_be_synchronous(names), "{names}");
        }
        for names in ["", "a, b", "ANY 1 (seawall_standby)"] {
            assert!(!would_be_synchronous(names), "{names}");
        }
    }
}
