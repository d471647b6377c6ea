//! What the server's settings and the user's grants lack. A stream does not start while any of it is an error.

use std::collections::HashMap;

use super::catalogue::hides_foreign_key_rules;
use super::connect::{MysqlConnection, code, quote};
use crate::database::driver::{Error, Finding};

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('log_bin', 'binlog_format', \
     'binlog_row_metadata', 'binlog_row_image', 'binlog_row_value_options', 'log_bin_compress', \
     'binlog_transaction_compression', 'log_slave_updates', 'log_replica_updates', 'read_only', 'wsrep_on')";

const TABLE_ACCESS_DENIED: u16 = 1142;
const NO_SUCH_TABLE: u16 = 1146;
const PRIVILEGE_NEEDED: u16 = 1227;

/// A variable, the value that it needs, and what happens without that.
type Setting = (&'static str, &'static str, &'static str);

const REQUIRED: [Setting; 2] = [
    ("binlog_format", "ROW", "the binlog does not say which rows changed"),
    ("binlog_row_metadata", "FULL", "the binlog does not name columns"),
];

const ADVISED: [Setting; 4] = [
    ("binlog_row_image", "FULL", "a change ends all that depends on a column that the binlog leaves out"),
    ("binlog_row_value_options", "", "a change within a JSON value ends all that depends on its table"),
    ("log_bin_compress", "OFF", "a large change ends all that depends on its table"),
    ("binlog_transaction_compression", "OFF", "seawall must hold each whole transaction in memory"),
];

pub async fn server(connection: &mut MysqlConnection) -> Result<Vec<Finding>, Error> {
    let mut rows = connection.query(VARIABLES).await?;
    rows.extend(connection.query("SHOW GLOBAL STATUS LIKE 'Slave_running'").await?);
    let variables: HashMap<String, String> = rows.into_iter().map(|[name, value]| (name, value)).collect();
    let mut findings = settings(&variables, connection.is_mariadb);
    findings.extend(binlog_access(connection).await?);
    findings.extend(table_access(connection).await?);
    Ok(findings)
}

pub async fn foreign_keys(connection: &mut MysqlConnection) -> Result<Option<Finding>, Error> {
    if !hides_foreign_key_rules(connection).await? {
        return Ok(None);
    }
    Ok(Some(Finding::advice(
        "the user may not see which foreign keys cascade, so all are taken to",
        format!("GRANT REFERENCES ON {}.* TO {};", quote(&connection.database), connection.account),
    )))
}

pub fn binlog_is_off() -> Finding {
    Finding::error("the binlog is off", "# in my.cnf under [mysqld], then restart the server\nlog_bin = binlog")
}

fn settings(variables: &HashMap<String, String>, is_mariadb: bool) -> Vec<Finding> {
    let is = |name: &str, value: &str| variables.get(name).is_some_and(|actual| actual == value);
    if !variables.contains_key("binlog_row_metadata") {
        return vec![Finding::error("the server is too old: it must be MySQL 8.0, MariaDB 10.5 or later", "")];
    }
    let mut findings = Vec::new();
    if is("log_bin", "OFF") {
        findings.push(binlog_is_off());
    }
    let differs = |(name, wanted, otherwise): &Setting| {
        let actual = variables.get(*name).filter(|actual| actual != wanted)?;
        let fix = if is_mariadb {
            format!("SET GLOBAL {name} = '{wanted}'; -- and in my.cnf under [mysqld]: {name} = {wanted}")
        } else {
            format!("SET PERSIST {name} = '{wanted}';")
        };
        Some((format!("{name} is {actual}, so {otherwise}"), fix))
    };
    findings.extend(REQUIRED.iter().filter_map(differs).map(|(problem, fix)| Finding::error(problem, fix)));
    findings.extend(ADVISED.iter().filter_map(differs).map(|(problem, fix)| Finding::advice(problem, fix)));

    let is_replica = is("read_only", "ON") || is("Slave_running", "ON") || is("wsrep_on", "ON");
    let logs_updates = if is_mariadb { "log_slave_updates" } else { "log_replica_updates" };
    if is_replica && (is("log_slave_updates", "OFF") || is("log_replica_updates", "OFF")) {
        findings.push(Finding::error(
            "the server is a replica, and leaves the changes of other servers out of its binlog",
            format!(
                "# connect to the primary; or in my.cnf under [mysqld], then restart the server\n{logs_updates} = ON"
            ),
        ));
    }
    findings
}

async fn binlog_access(connection: &mut MysqlConnection) -> Result<Option<Finding>, Error> {
    // `SHOW GRANTS` covers the user's roles too, and spells ALL PRIVILEGES out only on MySQL.
    let grants = connection.query("SHOW GRANTS").await?;
    let may_stream = grants.iter().any(|[grant]| {
        grant.contains(" ON *.* ") && (grant.contains("REPLICATION SLAVE") || grant.contains("ALL PRIVILEGES"))
    });
    let status = match connection.binlog_status().await {
        Ok(status) if may_stream => status,
        Err(error) if code(&error) != Some(PRIVILEGE_NEEDED) => return Err(error.into()),
        _ => {
            let fix = format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {};", connection.account);
            return Ok(Some(Finding::error("the user may not read the binlog", fix)));
        }
    };
    let Some([_, _, logged, ignored]) = status else { return Ok(None) };
    let database = &connection.database;
    let is_in = |list: &str| list.split(',').any(|name| name == database);
    let is_logged = if logged.is_empty() { !is_in(&ignored) } else { is_in(&logged) };
    if is_logged {
        return Ok(None);
    }
    Ok(Some(Finding::error(
        format!("the binlog leaves out the database {database}"),
        "# remove binlog_do_db and binlog_ignore_db from my.cnf, then restart the server",
    )))
}

/// The catalogue lists only the tables that the user may read, and a cascade into any other would be missed.
/// Only a user who may read every table is told that one does not exist.
async fn table_access(connection: &mut MysqlConnection) -> Result<Option<Finding>, Error> {
    let Err(error) = connection.query::<0>("SELECT 1 FROM seawall_absent_table LIMIT 0").await else { return Ok(None) };
    match code(&error) {
        Some(NO_SUCH_TABLE) => Ok(None),
        Some(TABLE_ACCESS_DENIED) => Ok(Some(Finding::error(
            "the user may not see every table",
            format!("GRANT SELECT, REFERENCES ON {}.* TO {};", quote(&connection.database), connection.account),
        ))),
        _ => Err(error.into()),
    }
}
