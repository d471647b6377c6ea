//! A source with one id a line. Ambiguous lines fail the load, since a misread id would make a real row look absent.

use std::io::{BufRead, Read as _};

use super::loaded_ids::{LoadedIds, SourcePage};
use super::table::{IdColumn, REMARKS, SEPARATORS, checked};
use crate::gate::id::{Id, Shape};
use crate::patterns::template::MAX_LENGTH;

const MAX_HEADINGS: usize = 8;
const MAX_TITLE_LINES: u64 = 20;

pub fn read(mut text: impl BufRead, parameter: Option<&str>, loaded_ids: &mut LoadedIds) -> Result<SourcePage, String> {
    let (mut page, mut line, mut headings) = (SourcePage::default(), Vec::new(), Vec::new());
    // An unreadable line is an error only if it does not turn out to be a title above a table.
    let mut fault = None;
    for number in 1u64.. {
        line.clear();
        let read = text.by_ref().take(MAX_LENGTH as u64 + 1).read_until(b'\n', &mut line);
        if read.map_err(|error| error.to_string())? == 0 {
            break;
        }
        let blame = |cause| format!("line {number} {cause}");
        if page.rows == 0
            && let Some(column) = IdColumn::of(&line, parameter).map_err(blame)?
        {
            headings.iter().try_for_each(|title: &String| loaded_ids.allow(title))?;
            return column.read(line.as_slice().chain(text), loaded_ids);
        }
        let id = id_in(&line).unwrap_or_else(|cause| {
            fault.get_or_insert(blame(cause));
            ""
        });
        if fault.is_some() && (page.rows > 0 || number > MAX_TITLE_LINES) {
            break;
        }
        if id.starts_with(REMARKS) {
            loaded_ids.allow(id)?;
        } else if !id.is_empty() {
            // Headings must not make numeric ids look like free text, which would gate `/shops/search`.
            if page.rows == 0 {
                let is_text = Id::read(id, None).shape == Shape::Text;
                if is_text && headings.len() < MAX_HEADINGS {
                    headings.push(id.to_owned());
                    continue;
                }
                page.first_word = headings.first().filter(|_| is_text).cloned();
                for line in headings.drain(..) {
                    if is_text { page.take(&line, loaded_ids)? } else { loaded_ids.allow(&line)? }
                }
            }
            page.take(id, loaded_ids)?;
        }
    }
    if let Some(fault) = fault {
        return Err(fault);
    }
    page.first_word = page.first_word.or(headings.first().cloned());
    // A lone `id` heading is the export of an empty table.
    if !matches!(&headings[..], [only] if only.eq_ignore_ascii_case("id")) {
        headings.iter().try_for_each(|id| page.take(id, loaded_ids))?;
    }
    Ok(page)
}

fn id_in(line: &[u8]) -> Result<&str, String> {
    if matches!(line.trim_ascii_start(), [b'{' | b'[', ..]) {
        return Err("is JSON; set `ids` to a path such as `$.data[*].id`".to_owned());
    }
    if line.len() > MAX_LENGTH {
        return Err(format!("is longer than {MAX_LENGTH} bytes; the source must have one id a line"));
    }
    let line = str::from_utf8(line).map_err(|_| "is not UTF-8; save the file as UTF-8")?;
    // Concatenated files have a byte-order mark where each one starts.
    let cell = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}' || SEPARATORS.contains(&c));
    let inside = |quote| cell.strip_prefix(quote)?.strip_suffix(quote).filter(|inner| !inner.contains(quote));
    let quoted = inside('"').or_else(|| inside('\''));
    match quoted.map_or(cell, str::trim) {
        id if id.starts_with(REMARKS) => Ok(id),
        id if quoted.is_none() && id.contains(SEPARATORS) => {
            Err("has several columns, and none is headed `id`; add headings, or quote an id that holds a separator"
                .to_owned())
        }
        id => checked(id),
    }
}
