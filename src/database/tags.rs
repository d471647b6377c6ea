//! The tags that join entries to changes.
//!
//! | An entry that depends on | carries                                                 |
//! |--------------------------|---------------------------------------------------------|
//! | every table              | `ANY_CHANGE`                                            |
//! | a table                  | `DATABASE`, `table`                                     |
//! | some of its columns      | `DATABASE`, `all_rows`, `insert_or_delete` and `update` |
//! | rows with a value        | `DATABASE`, `all_rows`, `column` and `row`              |
//!
//! A change to a row names `ANY_CHANGE`, its `table`, and for each column either the `row` tags of its values or, if the
//! reader does not know or does not look at them, the `column`. It also names `insert_or_delete`, or the `update` of each
//! column that may differ. So instances need not agree on their `depends_on`.

use unicode_normalization::UnicodeNormalization as _;
use unicode_normalization::char::is_combining_mark;

use super::catalogue::{ColumnType, TableName};
use crate::base::digest::Digest;
use crate::cache::tag::Tag;
use crate::patterns::fold::{fold, letters_and_digits};

pub fn table(name: &TableName) -> Tag {
    Tag::of(digest("table", name).finish())
}

pub fn all_rows(name: &TableName) -> Tag {
    Tag::of(digest("all rows", name).finish())
}

pub fn column(name: &TableName, column: &str) -> Tag {
    Tag::of(digest("column", name).part(column.to_lowercase()).finish())
}

pub fn insert_or_delete(name: &TableName) -> Tag {
    Tag::of(digest("insert or delete", name).finish())
}

pub fn update(name: &TableName, column: &str) -> Tag {
    Tag::of(digest("update", name).part(column.to_lowercase()).finish())
}

pub fn row(column: Tag, value: &str) -> Tag {
    let mut digest = Digest::default();
    digest.part("row").part(column.0.to_le_bytes());
    // The commonest value is its own folded form.
    if is_digits(value) && !value.starts_with('0') {
        return Tag::of(digest.part(value).finish());
    }
    Tag::of(digest.part(fold_cell(value)).finish())
}

/// Whether a value from a request or a response can be one of a column's. `me`, where ids are numbers, names some
/// row that only the app knows.
pub fn fits(kind: ColumnType, value: &str) -> bool {
    match kind {
        ColumnType::Integer => is_digits(value.strip_prefix('-').unwrap_or(value)),
        ColumnType::Uuid => {
            let digits = value.replace('-', "");
            digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
        }
        ColumnType::Text => true,
        ColumnType::Other => false,
    }
}

/// A collation may ignore case, accents, padding and punctuation. Folding too much only costs a fetch.
fn fold_cell(value: &str) -> String {
    let plain: String = fold(value).nfkd().filter(|c| !is_combining_mark(*c)).collect();
    // By way of capitals, `ß` becomes `ss`.
    letters_and_digits(&plain.to_uppercase())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn digest(kind: &str, name: &TableName) -> Digest {
    let mut digest = Digest::default();
    digest.part(kind).part(&name.schema).part(&name.name);
    digest
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn spellings_that_a_database_takes_for_equal_have_one_tag() {
        let uuid = ("00ab0000-0000-4000-8000-00000000000f", "00AB000000004000800000000000000F");
        for (a, b) in [("7", "007"), ("0", "-0"), ("Café ", "cafe"), ("Straße", "STRASSE"), uuid] {
            assert_eq!(row(Tag(1), a), row(Tag(1), b), "{a}");
        }
        assert_ne!(row(Tag(1), "7"), row(Tag(1), "70"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_shortcut_for_numbers_changes_nothing(number in "[1-9][0-9]{0,40}") {
            prop_assert_eq!(fold_cell(&number), number);
        }
    }
}
