//! Version 1 of pgoutput's messages, as in "Logical Replication Message Formats" in PostgreSQL's manual.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf as _, Bytes};
use foldhash::HashMap;

use crate::database::catalogue::TableName;
use crate::database::driver::{Cell, Commit, Event, LogPosition, Relation, RowChange, take};

/// From 1970 to 2000, where PostgreSQL's time begins.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Default)]
pub struct Decoder {
    tables: HashMap<u32, Described>,
    /// The id of the transaction that has begun.
    transaction: Option<u32>,
    pub events: VecDeque<Event>,
}

struct Described {
    relation: Arc<Relation>,
    /// For each column, whether it is in the replica identity.
    in_identity: Vec<bool>,
}

impl Decoder {
    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// `None` if the message is malformed. Of an oversized one there is only the beginning.
    pub fn read(&mut self, mut message: Bytes, is_oversized: bool) -> Option<()> {
        match message.try_get_u8().ok()? {
            b'B' => {
                take(&mut message, 16)?;
                self.transaction = Some(message.try_get_u32().ok()?);
            }
            b'C' => {
                take(&mut message, 9)?;
                let position = LogPosition { file: 0, offset: message.try_get_u64().ok()? };
                let time = message.try_get_i64().ok()?.saturating_add(EPOCH_MICROS);
                let transaction = self.transaction.take()?.into();
                self.events.push_back(Event::Commit(Commit { position, transaction, time }));
            }
            b'R' => {
                let id = message.try_get_u32().ok()?;
                self.tables.insert(id, Described::read(message)?);
            }
            kind @ (b'I' | b'U' | b'D') => {
                let table = self.tables.get(&message.try_get_u32().ok()?)?;
                self.events.push_back(if is_oversized {
                    Event::Table(table.relation.table.clone())
                } else {
                    Event::Rows(table.relation.clone(), vec![table.read_change(kind, message)?])
                });
            }
            b'T' => {
                let count = message.try_get_u32().ok()?;
                let _options = message.try_get_u8().ok()?;
                for _ in 0..count {
                    let table = self.tables.get(&message.try_get_u32().ok()?)?;
                    self.events.push_back(Event::Table(table.relation.table.clone()));
                }
            }
            // A type's name, or where a replicated transaction came from.
            b'Y' | b'O' => {}
            _ => self.events.push_back(Event::Everything),
        }
        Some(())
    }
}

impl Described {
    fn read(mut message: Bytes) -> Option<Described> {
        let table = TableName::new(text(&mut message)?, text(&mut message)?);
        let _identity_kind = message.try_get_u8().ok()?;
        let (mut columns, mut in_identity) = (Vec::new(), Vec::new());
        for _ in 0..message.try_get_u16().ok()? {
            in_identity.push(message.try_get_u8().ok()? & 1 != 0);
            columns.push(text(&mut message)?);
            let _type = take(&mut message, 8)?;
        }
        Some(Described { relation: Arc::new(Relation { table, columns }), in_identity })
    }

    fn read_change(&self, kind: u8, mut message: Bytes) -> Option<RowChange> {
        let mut change = RowChange { before: None, after: None };
        while let Ok(part) = message.try_get_u8() {
            let cells = self.read_cells(&mut message)?;
            match part {
                b'N' => change.after = Some(cells),
                b'O' => change.before = Some(cells),
                // Columns outside the key are sent as if they were null.
                b'K' => change.before = Some(self.identity_of(&cells)),
                _ => return None,
            }
        }
        // An update comes without the old key if the key has not changed.
        if kind == b'U' && change.before.is_none() {
            change.before = Some(self.identity_of(change.after.as_ref()?));
        }
        Some(change)
    }

    fn read_cells(&self, message: &mut Bytes) -> Option<Vec<Cell>> {
        if usize::from(message.try_get_u16().ok()?) != self.in_identity.len() {
            return None;
        }
        let mut cells = Vec::with_capacity(self.in_identity.len());
        for _ in &self.in_identity {
            cells.push(match message.try_get_u8().ok()? {
                b'n' => Cell::Null,
                b'u' => Cell::Unchanged,
                b't' => {
                    let length = message.try_get_u32().ok()?;
                    Cell::Value(take(message, length as usize)?)
                }
                _ => return None,
            });
        }
        Some(cells)
    }

    fn identity_of(&self, cells: &[Cell]) -> Vec<Cell> {
        let known = |(cell, in_identity): (&Cell, &bool)| match cell {
            Cell::Value(_) if *in_identity => cell.clone(),
            _ => Cell::Unknown,
        };
        cells.iter().zip(&self.in_identity).map(known).collect()
    }
}

fn text(message: &mut Bytes) -> Option<String> {
    let length = memchr::memchr(0, message)?;
    Some(String::from_utf8_lossy(&take(message, length + 1)?[..length]).into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    /// Table 1, with the key `a` and the column `b`.
    const RELATION: &[u8] = b"R\0\0\0\x01s\0t\0d\0\x02\x01a\0\0\0\0\0\0\0\0\0\0b\0\0\0\0\0\0\0\0\0";

    fn decoder() -> Decoder {
        let mut decoder = Decoder::default();
        decoder.read(Bytes::from_static(RELATION), false).unwrap();
        decoder
    }

    #[test]
    fn old_values_outside_the_key_are_unknown_and_not_null() {
        let key = Cell::Value("7".into());
        for message in [&b"D\0\0\0\x01K\0\x02t\0\0\0\x017n"[..], b"U\0\0\0\x01N\0\x02t\0\0\0\x017n"] {
            let mut decoder = decoder();
            decoder.read(Bytes::from_static(message), false).unwrap();
            let Some(Event::Rows(_, rows)) = decoder.events.pop_front() else { panic!("no rows") };
            assert_eq!(rows[0].before, Some(vec![key.clone(), Cell::Unknown]));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_message_gives_whole_rows_or_is_refused(message in "[BCRIUDT]\0\0\0\x01([NOK]\0\x02|[nu]|t\0\0\0\x01.|.){0,8}") {
            let mut decoder = decoder();
            decoder.read(message.into(), false);
            if let Some(Event::Rows(relation, rows)) = decoder.events.pop_front() {
                let mut images = rows[0].before.iter().chain(&rows[0].after);
                prop_assert!(images.all(|cells| cells.len() == relation.columns.len()));
            }
        }
    }
}
