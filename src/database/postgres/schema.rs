//! The server's settings and tables, as one query reads them.

pub use postgres_protocol::escape::escape_identifier as identifier;
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use super::connection::{PgConnection, unexpected};
use crate::base::digest::Digest;
use crate::database::catalogue::{self, Catalogue, ColumnType, TableName};
use crate::database::driver::Error;

const QUERY: &str = include_str!("schema.sql");
const INTEGER_TYPES: [u32; 3] = [20, 21, 23];
const UUID_TYPE: u32 = 2950;

pub struct Schema {
    pub publication_name: String,
    pub server: Server,
    /// Sorted by name.
    pub tables: Vec<PgTable>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Row {
    Server(Server),
    Table(PgTable),
}

#[derive(Deserialize)]
pub struct Server {
    pub version: u32,
    pub wal_level: String,
    pub is_standby: bool,
    pub standby_names: String,
    pub keeps_any_wal: bool,
    pub max_slots: u32,
    pub used_slots: u32,
    pub max_senders: u32,
    pub used_senders: u32,
    pub role: String,
    pub may_replicate: bool,
    pub publication: Option<Publication>,
}

#[derive(Deserialize)]
pub struct Publication {
    /// It has inserts, updates, deletes and truncations.
    pub is_whole: bool,
    pub via_root: bool,
}

#[derive(Deserialize)]
pub struct PgTable {
    pub name: TableName,
    /// `pg_class.relkind`.
    kind: char,
    is_logged: bool,
    id: u32,
    file: u32,
    pub parents: Vec<TableName>,
    pub is_published: bool,
    has_row_filter: bool,
    pub has_full_identity: bool,
    /// Row security applies to this role.
    pub hides_rows: bool,
    pub columns: Vec<PgColumn>,
}

#[derive(Deserialize)]
pub struct PgColumn {
    pub name: String,
    type_id: u32,
    base_type_id: u32,
    is_text: bool,
    pub is_generated: bool,
    /// The publication has no column list that leaves it out.
    is_listed: bool,
    pub may_select: bool,
    /// It is in the index that is the replica identity.
    pub is_key: bool,
}

/// A table's name as SQL must spell it.
pub fn qualified(table: &TableName) -> String {
    format!("{}.{}", identifier(&table.schema), identifier(&table.name))
}

impl Schema {
    pub async fn read(connection: &mut PgConnection, publication: &str) -> Result<Schema, Error> {
        let mut rows = Vec::new();
        let sql = QUERY.replace("$publication", &escape_literal(publication));
        connection.query(&sql, &mut |json| rows.push(serde_json::from_slice(json))).await?;
        let (mut server, mut tables) = (None, Vec::new());
        for row in rows {
            match row.map_err(|_| unexpected())? {
                Row::Server(row) => server = Some(row),
                Row::Table(row) => tables.push(row),
            }
        }
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Schema { publication_name: publication.to_owned(), server: server.ok_or_else(unexpected)?, tables })
    }

    pub fn catalogue(&self) -> Catalogue {
        let describe = |table: &PgTable| catalogue::Table {
            name: table.name.clone(),
            columns: table.columns.iter().map(PgColumn::describe).collect(),
            not_followed: self.why_not_followed(table),
            parents: table.parents.clone(),
            cascades: Vec::new(),
            version: table.version(),
        };
        let mut tables: Vec<_> = self.tables.iter().map(describe).collect();
        // A table is followed only if all of its partitions are.
        for child in self.tables.iter().filter(|table| !table.parents.is_empty()) {
            let Some(why) = self.why_not_followed(child) else { continue };
            for parent in tables.iter_mut().filter(|table| child.parents.contains(&table.name)) {
                parent.not_followed.get_or_insert_with(|| format!("some of its rows are in {}, and {why}", child.name));
            }
        }
        Catalogue { tables }
    }

    fn why_not_followed(&self, table: &PgTable) -> Option<String> {
        let publication = &self.publication_name;
        Some(match table.kind {
            'p' => return None,
            'v' | 'm' => "it is a view".to_owned(),
            'f' => "it is a foreign table".to_owned(),
            _ if !table.is_logged => "it is unlogged".to_owned(),
            _ if !table.is_published => format!("it is not in the publication {publication}"),
            _ if table.has_row_filter => format!("the publication {publication} filters its rows"),
            _ if table.has_column_list() => {
                format!("the publication {publication} leaves out some of its columns")
            }
            _ => return None,
        })
    }
}

impl PgTable {
    /// It has rows of its own, and they are in the WAL.
    pub fn can_be_published(&self) -> bool {
        self.kind == 'r' && self.is_logged
    }

    pub fn has_column_list(&self) -> bool {
        self.columns.iter().any(|column| !column.is_listed && !column.is_generated)
    }

    /// Without one, a published table refuses every UPDATE and DELETE.
    pub fn has_identity(&self) -> bool {
        self.has_full_identity || self.columns.iter().any(|column| column.is_key)
    }

    /// A rewrite, as by ALTER COLUMN TYPE, gives a table a new file and is not in the stream.
    fn version(&self) -> u64 {
        if !self.is_published {
            return 0;
        }
        let mut digest = Digest::default();
        for number in [self.id, self.file].into_iter().chain(self.columns.iter().map(|column| column.type_id)) {
            digest.part(number.to_le_bytes());
        }
        digest.finish().short()
    }
}

impl PgColumn {
    fn describe(&self) -> catalogue::Column {
        let kind = match self.base_type_id {
            // The stream leaves out its values.
            _ if self.is_generated => ColumnType::Other,
            id if INTEGER_TYPES.contains(&id) => ColumnType::Integer,
            UUID_TYPE => ColumnType::Uuid,
            _ if self.is_text => ColumnType::Text,
            _ => ColumnType::Other,
        };
        catalogue::Column { name: self.name.clone(), kind }
    }
}
