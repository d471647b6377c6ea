//! Tables, columns and cascading foreign keys, from `information_schema`.

use std::collections::BTreeMap;

use super::connect::MysqlConnection;
use crate::database::catalogue::{Cascade, Catalogue, Column, ColumnType, Table, TableName};
use crate::database::driver::Error;

const TABLES: &str = "SELECT table_name, table_type, engine FROM information_schema.tables \
     WHERE table_schema = DATABASE()";

const COLUMNS: &str = "SELECT table_name, column_name, data_type, character_set_name FROM information_schema.columns \
     WHERE table_schema = DATABASE() ORDER BY ordinal_position";

/// MariaDB hides the rules from a user who may only SELECT.
const FOREIGN_KEYS: &str = "SELECT k.table_name, k.referenced_table_schema, k.referenced_table_name, \
            k.referenced_column_name, r.delete_rule, r.update_rule \
     FROM information_schema.key_column_usage k LEFT JOIN information_schema.referential_constraints r \
       ON r.constraint_schema = DATABASE() AND r.table_name = k.table_name AND r.constraint_name = k.constraint_name \
     WHERE k.table_schema = DATABASE() AND k.referenced_table_name IS NOT NULL ORDER BY 1, 2, 3, 4, 5, 6";

/// Their tables show rows that are stored, and changed, somewhere else.
const PROXY_ENGINES: [&str; 4] = ["FEDERATED", "CONNECT", "SPIDER", "MRG_MYISAM"];

pub async fn read(connection: &mut MysqlConnection) -> Result<Catalogue, Error> {
    let database = connection.database.clone();
    let mut tables = BTreeMap::new();
    for [name, kind, engine] in connection.query(TABLES).await? {
        let name = TableName::new(&database, name);
        tables.insert(name.clone(), empty_table(name, why_not_followed(&kind, &engine)));
    }
    for [table, name, data_type, charset] in connection.query(COLUMNS).await? {
        if let Some(table) = tables.get_mut(&TableName::new(&database, table)) {
            table.columns.push(Column { name, kind: column_type(&data_type, &charset) });
        }
    }
    // InnoDB carries out a cascade by itself, so the binlog has only the parent's row.
    for [child, schema, parent, column, on_delete, on_update] in connection.query(FOREIGN_KEYS).await? {
        let cascade = Cascade {
            child: TableName::new(&database, child),
            on_delete: may_cascade(&on_delete),
            on_update_of: if may_cascade(&on_update) { vec![column] } else { Vec::new() },
        };
        if cascade.on_delete || !cascade.on_update_of.is_empty() {
            let parent = TableName::new(schema, parent);
            tables.entry(parent.clone()).or_insert_with(|| empty_table(parent, None)).cascades.push(cascade);
        }
    }
    Ok(Catalogue { tables: tables.into_values().collect() })
}

pub async fn hides_foreign_key_rules(connection: &mut MysqlConnection) -> Result<bool, Error> {
    Ok(connection.query::<6>(FOREIGN_KEYS).await?.iter().any(|[.., rule]| rule.is_empty()))
}

/// A rule that is hidden may be any.
fn may_cascade(rule: &str) -> bool {
    rule != "RESTRICT" && rule != "NO ACTION"
}

fn empty_table(name: TableName, not_followed: Option<String>) -> Table {
    Table { name, columns: Vec::new(), not_followed, parents: Vec::new(), cascades: Vec::new(), version: 0 }
}

fn why_not_followed(kind: &str, engine: &str) -> Option<String> {
    if kind == "VIEW" {
        Some("it is a view".into())
    } else if PROXY_ENGINES.contains(&engine.to_ascii_uppercase().as_str()) {
        Some(format!("its engine, {engine}, keeps its rows elsewhere"))
    } else {
        None
    }
}

/// The types that `rows.rs` spells as a query does. BINARY(16) is not among them, since apps order a UUID's bytes in
/// more than one way.
fn column_type(data_type: &str, charset: &str) -> ColumnType {
    let has_known_charset = charset.starts_with("utf8") || charset == "ascii" || charset == "latin1";
    match data_type {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => ColumnType::Integer,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" if has_known_charset => ColumnType::Text,
        "uuid" => ColumnType::Uuid,
        _ => ColumnType::Other,
    }
}
