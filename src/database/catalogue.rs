//! The database's tables and columns.

use std::fmt;

/// A difference between two readings invalidates entries. So it holds nothing that changes by itself, such as a count
/// of rows, and its order is stable.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalogue {
    /// Views too, so that a message can say why they are not followed.
    pub tables: Vec<Table>,
}

/// Spelled as in the database. In MySQL, the schema is the database.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub name: TableName,
    pub columns: Vec<Column>,
    /// Why its changes are not in the stream, such as "it is a view". `None` if they are.
    pub not_followed: Option<String>,
    /// The tables that hold its rows too, at any remove, because it is a partition of them or inherits from them.
    pub parents: Vec<TableName>,
    /// Foreign keys by which a change here changes another table, where the stream does not report that.
    pub cascades: Vec<Cascade>,
    /// Changes when the table is replaced or rewritten without a word in the stream. 0 if the stream always tells.
    pub version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
}

/// How a column's values are spelled and compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    /// In decimal, with `-` if it is negative.
    Integer,
    /// 32 hex digits, with or without hyphens.
    Uuid,
    /// UTF-8.
    Text,
    /// Rows cannot be picked by such a column, so what depends on it depends on the whole table.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cascade {
    pub child: TableName,
    /// Deleting a row here deletes or changes rows of the child.
    pub on_delete: bool,
    /// Changing one of these columns here changes rows of the child.
    pub on_update_of: Vec<String>,
}

impl Catalogue {
    pub fn table(&self, name: &TableName) -> Option<&Table> {
        self.tables.iter().find(|table| table.name == *name)
    }
}

impl TableName {
    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> TableName {
        TableName { schema: schema.into(), name: name.into() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
