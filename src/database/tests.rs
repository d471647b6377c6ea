//! The rules between changes and entries, with no server.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use proptest::prelude::*;

use super::catalogue::{Cascade, Catalogue, Column, ColumnType, Table, TableName};
use super::changes::{CAP, Changes};
use super::depends::Index;
use super::driver::{Cell, Relation, RowChange};
use super::interests::{Dependent, GateFeed, Interests};
use super::translate::Translator;
use crate::cache::record::{NewId, Record};
use crate::config::dependency::Dependency;
use crate::config::table_names::Ignored;
use crate::patterns::template::Scope;
use crate::seeded;

const COLUMNS: [&str; 3] = ["id", "owner", "seen"];

fn name(table: &str) -> TableName {
    TableName::new("public", table)
}

fn table(table: &str) -> Table {
    let columns = COLUMNS.map(|name| Column { name: name.into(), kind: ColumnType::Integer }).into();
    Table { name: name(table), columns, not_followed: None, parents: vec![], cascades: vec![], version: 0 }
}

/// Deleting a shop deletes its reviews, and those their votes.
fn catalogue() -> Catalogue {
    let cascade = |child| vec![Cascade { child: name(child), on_delete: true, on_update_of: vec!["id".into()] }];
    let tables = vec![
        Table { cascades: cascade("reviews"), ..table("shops") },
        Table { cascades: cascade("votes"), ..table("reviews") },
        table("votes"),
        table("events"),
        Table { parents: vec![name("events")], ..table("events_1") },
        Table { not_followed: Some("it is a view".into()), ..table("top") },
    ];
    Catalogue { tables }
}

fn parse(depends_on: &[&str]) -> Vec<Dependency> {
    depends_on.iter().map(|text| text.parse().unwrap()).collect()
}

/// A reader with a gate on `shops.id`, whose prints are the ids themselves.
fn reader(depends_on: &[&str], ignore: &[&str]) -> Translator {
    let id_hashes = Box::new(|id: &str| vec![id.parse().unwrap()]);
    let gate = GateFeed { route: "/s".into(), source: "shops.id".parse().unwrap(), pattern: String::new(), id_hashes };
    let dependent = Dependent { name: String::new(), depends_on: Some(parse(depends_on)) };
    let interests = Interests { dependents: vec![dependent], gates: vec![Arc::new(gate)] };
    let ignore: Vec<Ignored> = ignore.iter().map(|text| text.parse().unwrap()).collect();
    Translator::new(Arc::new(Index::new(catalogue())), Arc::new(interests), &ignore)
}

/// `"1 2 3"`, where `?` is unknown, `=` is unchanged, and no cells at all are no row.
fn row(before: &str, after: &str) -> RowChange {
    let cell = |text: &str| match text {
        "?" => Cell::Unknown,
        "=" => Cell::Unchanged,
        value => Cell::Value(value.to_owned().into()),
    };
    let cells = |text: &str| (!text.is_empty()).then(|| text.split(' ').map(cell).collect());
    RowChange { before: cells(before), after: cells(after) }
}

fn record(reader: &mut Translator, table: &str, rows: &[RowChange]) -> Record {
    let relation = Arc::new(Relation { table: name(table), columns: COLUMNS.map(String::from).into() });
    let mut changes = Changes::default();
    reader.rows(&relation, rows, &mut changes);
    changes.record(Duration::ZERO)
}

fn ends(record: &Record, dependency: &str) -> bool {
    let headers = HeaderMap::new();
    let entry = Index::new(catalogue()).dependencies(
        Some(&parse(&[dependency])),
        &Scope::new(&[], None, &headers),
        Duration::ZERO,
    );
    entry.tags.iter().any(|tag| record.tags.contains(tag))
}

fn ids(record: &Record) -> Vec<Option<u64>> {
    record.created.iter().map(|created| if let NewId::Hash(hash) = created.id { Some(hash) } else { None }).collect()
}

#[test]
fn a_change_ends_the_rows_that_had_or_have_the_value_and_whatever_cannot_be_told() {
    let moved = record(&mut reader(&["shops.owner = 0"], &[]), "shops", &[row("1 5 0", "1 6 0")]);
    let ended = ["shops.owner = 5", "shops.owner = 06", "shops", "sh*", "shops.owner = me", "shops.owner = {id}"];
    for dependency in ended.into_iter().chain(["shops.misspelt = 1", "misspelt", "top"]) {
        assert!(ends(&moved, dependency), "{dependency}");
    }
    for dependency in ["shops.owner = 7", "reviews", "reviews.owner = 5"] {
        assert!(!ends(&moved, dependency), "{dependency}");
    }
}

#[test]
fn named_columns_end_with_a_new_or_deleted_row_and_with_a_change_to_one_of_them() {
    let reader = &mut reader(&[], &[]);
    let ended =
        |reader: &mut _, change| ends(&record(reader, "shops", &[row("2 0 0", "2 0 1"), change]), "shops(id, owner)");
    for (before, after) in [("", "1 5 0"), ("1 5 0", ""), ("1 5 0", "1 6 0"), ("1 ? 0", "1 5 0")] {
        assert!(ended(reader, row(before, after)), "{before} to {after}");
    }
    assert!(!ended(reader, row("1 5 0", "1 = 9")));
    assert!(ends(&record(reader, "shops", &[row("1 5 0", "1 5 9")]), "shops(misspelt)"));
}

#[test]
fn ignoring_needs_the_old_values_and_never_blinds_a_gate() {
    let reader = &mut reader(&[], &["shops.seen", "vote*"]);
    assert!(record(reader, "shops", &[row("1 5 0", "1 = 9")]).tags.is_empty());
    assert!(ends(&record(reader, "shops", &[row("1 ? ?", "1 5 9")]), "shops"));
    assert!(record(reader, "votes", &[row("", "1 5 0")]).tags.is_empty());
    let inserted = record(&mut self::reader(&[], &["shops"]), "shops", &[row("", "4 5 0")]);
    assert_eq!((inserted.tags.len(), ids(&inserted)), (0, vec![Some(4)]));
}

#[test]
fn a_change_reaches_parents_and_cascades() {
    let reader = &mut reader(&["events.id = 0"], &[]);
    let inserted = record(reader, "events_1", &[row("", "1 5 0")]);
    assert_eq!(["events.id = 1", "events.id = 2", "events_1"].map(|it| ends(&inserted, it)), [true, false, true]);
    for (change, cascades) in [(row("1 5 0", ""), true), (row("1 5 0", "2 5 0"), true), (row("1 5 0", "1 6 0"), false)]
    {
        assert_eq!(ends(&record(reader, "shops", &[change]), "votes.id = 3"), cascades);
    }
}

#[test]
fn past_the_cap_a_table_is_one_tag_and_its_gate_is_in_doubt() {
    let rows: Vec<RowChange> = (0..=CAP).map(|id| row("", &format!("{id} 0 0"))).collect();
    let huge = record(&mut reader(&["shops.id = 0"], &[]), "shops", &rows);
    assert_eq!((huge.tags.len(), ids(&huge)), (3, vec![None]));
    assert!(ends(&huge, "shops.id = 999999") && !ends(&huge, "reviews"));
}

#[test]
fn a_rewritten_table_ends_only_its_own_entries() {
    let (mut old, mut changes) = (catalogue(), Changes::default());
    old.tables[4].version = 1;
    reader(&[], &[]).difference(&old, &mut changes);
    let record = changes.record(Duration::ZERO);
    assert_eq!(["events.id = 1", "shops"].map(|it| ends(&record, it)), [true, false]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_change_is_missed_whatever_the_reader_compares_and_the_stream_hides(
        before in prop::array::uniform3(0..3u8),
        after in prop::array::uniform3(0..3u8),
        hidden in prop::array::uniform6(any::<bool>()),
        compared in 0..3usize,
    ) {
        let shown = |cells: [u8; 3], hidden: &[bool]| {
            let cell = |(cell, hidden): (&u8, &bool)| if *hidden { "?".to_owned() } else { cell.to_string() };
            cells.iter().zip(hidden).map(cell).collect::<Vec<_>>().join(" ")
        };
        let change = row(&shown(before, &hidden[..3]), &shown(after, &hidden[3..]));
        let record = record(&mut reader(&[&format!("votes.{} = 0", COLUMNS[compared])], &[]), "votes", &[change]);
        for (index, column) in COLUMNS.iter().enumerate() {
            prop_assert!(before[index] == after[index] || ends(&record, &format!("votes({column})")), "{}", column);
            for value in [before[index], after[index]] {
                let dependency = format!("votes.{column} = {value}");
                prop_assert!(before == after || ends(&record, &dependency), "{}", dependency);
            }
        }
    }
}
