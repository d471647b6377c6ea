//! An export with several columns, one of which is headed `id` or named like the gate's parameter.

use std::io::Read;

use csv::{ByteRecord, ReaderBuilder};

use super::loaded_ids::{LoadedIds, SourcePage};
use crate::patterns::template::MAX_LENGTH;

pub const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// Comments, and the fences of a list pasted from Markdown.
pub const REMARKS: [char; 2] = ['#', '`'];
const MAX_ROW: u64 = 1 << 20;
/// A sentinel row, appended to the input. The parser accepts an unclosed quote, which then swallows this row.
const LAST_ROW: &[u8] = b"\n\0";

/// Which column holds the ids.
pub struct IdColumn {
    separator: u8,
    columns: usize,
    column: usize,
    heading: String,
}

impl IdColumn {
    /// `None` unless the line is a row of several headings, one of which names the ids.
    pub fn of(line: &[u8], parameter: Option<&str>) -> Result<Option<IdColumn>, String> {
        for name in parameter.into_iter().chain(["id"]) {
            for separator in SEPARATORS.map(|separator| separator as u8) {
                let Some(Ok(cells)) = parser(separator, line).into_byte_records().next() else { continue };
                let is_named = |index: &usize| is_heading(&String::from_utf8_lossy(&cells[*index]), name);
                match (0..cells.len()).filter(is_named).collect::<Vec<_>>()[..] {
                    [column] if cells.len() > 1 => {
                        return Ok(Some(IdColumn {
                            separator,
                            columns: cells.len(),
                            column,
                            heading: name.to_owned(),
                        }));
                    }
                    [_, _, ..] => return Err(format!("heads several columns `{name}`; rename all but one")),
                    _ => {}
                }
            }
        }
        Ok(None)
    }

    /// `text` begins with the headings.
    pub fn read(&self, text: impl Read, loaded_ids: &mut LoadedIds) -> Result<SourcePage, String> {
        let mut rows = parser(self.separator, text.chain(LAST_ROW).take(MAX_ROW));
        let (mut page, mut row) = (SourcePage::default(), ByteRecord::new());
        let mut is_closed = false;
        let mut number = 0u64;
        while rows.read_byte_record(&mut row).map_err(|error| error.to_string())? {
            let blame = |cause: &str| format!("row {number} below the headings {cause}");
            if rows.get_ref().limit() == 0 {
                return Err(blame("is over 1 MiB, or opens a quote that is never closed"));
            }
            rows.get_mut().set_limit(MAX_ROW);
            is_closed = row.as_slice() == &LAST_ROW[1..];
            if !is_closed && let Some(id) = self.id_in(&row).map_err(|cause| blame(&cause))? {
                page.take(id, loaded_ids)?;
            }
            number += 1;
        }
        if !is_closed {
            return Err(format!("row {} below the headings opens a quote that is never closed", number.max(1) - 1));
        }
        Ok(page)
    }

    fn id_in<'a>(&self, row: &'a ByteRecord) -> Result<Option<&'a str>, String> {
        let filled = row.iter().rposition(|cell| !cell.trim_ascii().is_empty()).map_or(0, |last| last + 1);
        if filled == 0 {
            return Ok(None);
        }
        if row.len() < self.columns && String::from_utf8_lossy(&row[0]).starts_with(REMARKS) {
            return Ok(None);
        }
        // With a cell too many or too few, another column's value may stand in the id's place.
        if self.column > 0 && (filled > self.columns || row.len() < self.columns) {
            return Err(format!(
                "has {} columns, not {}; quote a value that holds a separator",
                row.len(),
                self.columns
            ));
        }
        let cell = str::from_utf8(&row[self.column]).map_err(|_| "is not UTF-8; save the file as UTF-8")?;
        // Concatenated files repeat the headings where each one starts.
        if trimmed(cell).is_empty() || is_heading(cell, &self.heading) {
            return Ok(None);
        }
        if row.len() == 1 && cell.contains(SEPARATORS) {
            return Err("has another separator than the headings; use one throughout".to_owned());
        }
        checked(trimmed(cell)).map(Some)
    }
}

fn is_heading(cell: &str, name: &str) -> bool {
    trimmed(cell).eq_ignore_ascii_case(name)
}

fn parser<R: Read>(separator: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

/// A cell without spaces, a byte-order mark, or the quotes that a parser leaves after a space.
fn trimmed(cell: &str) -> &str {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let inside = |quote| cell.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(cell, str::trim)
}

pub fn checked(id: &str) -> Result<&str, String> {
    if id.len() > MAX_LENGTH {
        return Err(format!("has an id longer than {MAX_LENGTH} bytes"));
    }
    if id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Ok(id);
    }
    if id.contains(char::is_control) {
        return Err("has a control character; end lines with LF or CRLF".to_owned());
    }
    if (id.contains("E+") || id.contains("e+") || id.ends_with(".0")) && id.parse::<f64>().is_ok() {
        return Err(format!("is `{id}`, a number that a spreadsheet has rewritten; export the column as text"));
    }
    Ok(id)
}
