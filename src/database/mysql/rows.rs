//! Cuts a row event into cells.
//!
//! The client library can do this too, but it decodes every value, reads the table's description again for each row,
//! and loses a MEDIUMINT's sign. Here only integers, text and UUIDs are decoded. Any other value stays as it was logged.

use std::sync::Arc;

use bytes::Bytes;
use mysql_async::binlog::events::{Event as RawEvent, EventData, OptionalMetaExtractor, TableMapEvent};
use mysql_async::consts::ColumnType as WireType;

use crate::database::catalogue::TableName;
use crate::database::driver::{Cell, Event, Relation, RowChange, take};

const BINARY_COLLATION: u16 = 63;
const LATIN1_COLLATIONS: [u16; 10] = [5, 8, 15, 31, 47, 48, 49, 94, 1032, 1071];

/// Bytes 0x80 to 0x9F of the servers' latin1, which is Windows-1252. Every other byte is its own code point.
const LATIN1_FROM_0X80: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

/// How a table's rows are logged.
pub struct Layout {
    relation: Arc<Relation>,
    fields: Vec<Field>,
}

#[derive(Clone, Copy)]
struct Field {
    size: Size,
    spelling: CellFormat,
}

#[derive(Clone, Copy)]
enum Size {
    Fixed(usize),
    /// The value's length comes first, in this many bytes.
    Prefixed(usize),
}

#[derive(Clone, Copy)]
enum CellFormat {
    Signed,
    Unsigned,
    Latin1,
    /// Sixteen bytes without their trailing zeros, which is how MariaDB logs its UUID type.
    Uuid,
    AsLogged,
}

impl Layout {
    /// `None` if a column has no name, or a type that is not known here.
    pub fn new(table: TableName, map: &TableMapEvent, is_mariadb: bool) -> Option<Layout> {
        use WireType::*;

        let details = OptionalMetaExtractor::new(map.iter_optional_meta()).ok()?;
        // Each of these lists only the columns that it applies to.
        let (mut unsigned, mut collations) = (details.iter_signedness(), details.iter_charset());
        let mut names = details.iter_column_name();
        let (mut columns, mut fields) = (Vec::new(), Vec::new());
        for index in 0..map.columns_count() as usize {
            columns.push(names.next()?.ok()?.name().into_owned());
            let (wire_type, metadata) = (map.get_column_type(index).ok()??, map.get_column_metadata(index)?);
            let is_unsigned = wire_type.is_numeric_type() && unsigned.next()?;
            let has_collation = match wire_type {
                MYSQL_TYPE_GEOMETRY => is_mariadb,
                MYSQL_TYPE_VECTOR => true,
                other => other.is_character_type(),
            };
            let collation = if has_collation { collations.next()?.ok()? } else { 0 };
            let spelling = match wire_type {
                MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG => {
                    if is_unsigned {
                        CellFormat::Unsigned
                    } else {
                        CellFormat::Signed
                    }
                }
                MYSQL_TYPE_STRING if collation == BINARY_COLLATION && char_capacity(metadata)? == 16 => {
                    CellFormat::Uuid
                }
                _ if LATIN1_COLLATIONS.contains(&collation) => CellFormat::Latin1,
                _ => CellFormat::AsLogged,
            };
            fields.push(Field { size: size(wire_type, metadata)?, spelling });
        }
        Some(Layout { relation: Arc::new(Relation { table, columns }), fields })
    }

    /// `None` if the event does not fit this layout.
    pub fn read(&self, event: &RawEvent) -> Option<Event> {
        let Ok(Some(EventData::RowsEvent(rows))) = event.read_data() else { return None };
        if rows.num_columns() != self.fields.len() as u64 {
            return None;
        }
        // A session may log only a row's key and the columns that a statement names. REPLACE changes the others too.
        let in_before: Option<Vec<bool>> = rows.columns_before_image().map(|bits| bits.iter().by_vals().collect());
        let in_after: Option<Vec<bool>> = rows.columns_after_image().map(|bits| bits.iter().by_vals().collect());

        let mut data = Bytes::copy_from_slice(rows.rows_data());
        let mut changes = Vec::new();
        while !data.is_empty() {
            let unread = data.len();
            let mut change = RowChange { before: None, after: None };
            if let Some(logged) = &in_before {
                change.before = Some(self.read_row(&mut data, logged)?);
            }
            if let Some(logged) = &in_after {
                change.after = Some(self.read_row(&mut data, logged)?);
            }
            if data.len() == unread {
                return None;
            }
            changes.push(change);
        }
        // A row of which no column is logged takes no bytes.
        if changes.is_empty() { None } else { Some(Event::Rows(self.relation.clone(), changes)) }
    }

    /// A row is a bit for each logged column that says whether it is null, and then the values that are not.
    fn read_row(&self, data: &mut Bytes, logged: &[bool]) -> Option<Vec<Cell>> {
        let null_bits = take(data, logged.iter().filter(|is_logged| **is_logged).count().div_ceil(8))?;
        let mut nulls = null_bits.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        let mut cells = Vec::with_capacity(self.fields.len());
        for (field, is_logged) in self.fields.iter().zip(logged) {
            if !is_logged {
                cells.push(Cell::Unknown);
            } else if nulls.next()? {
                cells.push(Cell::Null);
            } else {
                cells.push(Cell::Value(field.read(data)?));
            }
        }
        Some(cells)
    }
}

impl Field {
    fn read(self, data: &mut Bytes) -> Option<Bytes> {
        let length = match self.size {
            Size::Fixed(length) => length,
            Size::Prefixed(prefix) => little_endian(&take(data, prefix)?) as usize,
        };
        let value = take(data, length)?;
        Some(match self.spelling {
            CellFormat::Unsigned => decimal(little_endian(&value)),
            CellFormat::Signed => {
                let unused_bits = 64 - 8 * length;
                decimal((little_endian(&value) << unused_bits) as i64 >> unused_bits)
            }
            CellFormat::Latin1 if !value.is_ascii() => value.iter().map(from_latin1).collect::<String>().into(),
            CellFormat::Uuid => {
                let mut padded = [0; 16];
                padded.get_mut(..length)?.copy_from_slice(&value);
                format!("{:032x}", u128::from_be_bytes(padded)).into()
            }
            CellFormat::Latin1 | CellFormat::AsLogged => value,
        })
    }
}

/// The temporal types from before MySQL 5.6 are left out, since MariaDB does not log how long their fractions are.
fn size(wire_type: WireType, metadata: &[u8]) -> Option<Size> {
    use WireType::*;

    let byte = |index: usize| metadata.get(index).map(|byte| usize::from(*byte));
    let text_prefix = |capacity: usize| Size::Prefixed(if capacity < 256 { 1 } else { 2 });
    Some(match wire_type {
        MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR => Size::Fixed(1),
        MYSQL_TYPE_SHORT => Size::Fixed(2),
        MYSQL_TYPE_INT24 | MYSQL_TYPE_NEWDATE => Size::Fixed(3),
        MYSQL_TYPE_LONG | MYSQL_TYPE_FLOAT => Size::Fixed(4),
        MYSQL_TYPE_LONGLONG | MYSQL_TYPE_DOUBLE => Size::Fixed(8),
        // A byte holds two digits of a second's fraction.
        MYSQL_TYPE_TIME2 => Size::Fixed(3 + byte(0)?.div_ceil(2)),
        MYSQL_TYPE_TIMESTAMP2 => Size::Fixed(4 + byte(0)?.div_ceil(2)),
        MYSQL_TYPE_DATETIME2 => Size::Fixed(5 + byte(0)?.div_ceil(2)),
        MYSQL_TYPE_NEWDECIMAL => Size::Fixed(decimal_size(byte(0)?.checked_sub(byte(1)?)?) + decimal_size(byte(1)?)),
        MYSQL_TYPE_BIT => Size::Fixed(byte(1)? + byte(0)?.div_ceil(8)),
        MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => Size::Fixed(byte(1)?),
        MYSQL_TYPE_VARCHAR => text_prefix(byte(0)? | byte(1)? << 8),
        MYSQL_TYPE_STRING => text_prefix(char_capacity(metadata)?),
        MYSQL_TYPE_BLOB | MYSQL_TYPE_JSON | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_VECTOR => Size::Prefixed(byte(0)?),
        _ => return None,
    })
}

/// A CHAR's greatest length in bytes. Its two high bits are stored, inverted, in the byte for its type.
fn char_capacity(metadata: &[u8]) -> Option<usize> {
    let [wire_type, low] = metadata else { return None };
    Some(usize::from(!wire_type & 0x30) << 4 | usize::from(*low))
}

/// Each side of a DECIMAL's point takes four bytes for nine digits, and a byte for two of the rest.
fn decimal_size(digits: usize) -> usize {
    digits / 9 * 4 + (digits % 9).div_ceil(2)
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

fn decimal(number: impl itoa::Integer) -> Bytes {
    Bytes::copy_from_slice(itoa::Buffer::new().format(number).as_bytes())
}

fn from_latin1(byte: &u8) -> char {
    let special = byte.checked_sub(0x80).and_then(|index| LATIN1_FROM_0X80.chars().nth(index.into()));
    special.unwrap_or(char::from(*byte))
}
