//! How far a write reaches without a rule. docs/writes.md has the table. These decisions do no I/O.

use http::{Method, StatusCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOutcome {
    Done {
        is_created: bool,
    },
    /// A 202: the work may be done at any later time.
    Deferred,
    /// With a 307 or 308, the client repeats the write elsewhere.
    Redirected {
        is_repeated: bool,
    },
    /// The write was refused because its client knew an old version, which may be the cached one.
    Conflict,
    /// It may or may not have happened.
    Unknown,
}

/// What a write invalidates beneath its own path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Beneath {
    Everything,
    /// A row may have been added.
    Nulls,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteTarget {
    Root,
    Row,
    /// A collection, or a row that nothing marks as one.
    Other,
}

impl WriteOutcome {
    /// `None`: the write was refused, and invalidates nothing.
    pub fn of(status: StatusCode) -> Option<WriteOutcome> {
        match status.as_u16() {
            202 => Some(WriteOutcome::Deferred),
            // RFC 9110 15.4.4: a 303 points to the result of what was done.
            100..=299 | 303 => Some(WriteOutcome::Done { is_created: status == StatusCode::CREATED }),
            code @ 300..=399 => Some(WriteOutcome::Redirected { is_repeated: code >= 307 }),
            409 | 412 => Some(WriteOutcome::Conflict),
            400..=499 => None,
            _ => Some(WriteOutcome::Unknown),
        }
    }

    pub fn is_success(self) -> bool {
        matches!(self, WriteOutcome::Done { .. } | WriteOutcome::Deferred)
    }

    /// `POST /shops/7` changes what is beneath it, unlike `POST /shops`.
    pub fn beneath(self, method: &Method, target: WriteTarget) -> Beneath {
        match (self, target) {
            (WriteOutcome::Conflict, _) => Beneath::Nothing,
            (_, WriteTarget::Row) => Beneath::Everything,
            // What can be deleted is a row, whatever its name looks like.
            (_, WriteTarget::Other) if method == Method::DELETE => Beneath::Everything,
            (WriteOutcome::Redirected { is_repeated: true }, _) => Beneath::Nothing,
            _ if method == Method::POST => Beneath::Nulls,
            (WriteOutcome::Done { .. } | WriteOutcome::Deferred, _) => Beneath::Everything,
            (WriteOutcome::Redirected { .. } | WriteOutcome::Unknown, _) => Beneath::Nothing,
        }
    }
}

/// Whether a folded segment is a number, a UUID or a key in brackets, and not a word.
pub fn looks_like_id(segment: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let has_key = segment.split_once('(').is_some_and(|(_, key)| key.contains(char::is_alphanumeric));
    segment.starts_with(is_digit) || (segment.len() >= 16 && segment.contains(is_digit)) || has_key
}

/// Whether the last word of a folded path may name a row, as in `/shops/acme`. A row follows its collection, and a
/// collection follows the root, a row, `api` or a version.
pub fn may_end_in_slug(path: &[String]) -> bool {
    let [.., parent, _] = path else { return false };
    parent != "api" && !looks_like_id(parent.strip_prefix('v').unwrap_or(parent))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beneath(method: Method, status: u16, target: WriteTarget) -> Option<Beneath> {
        WriteOutcome::of(StatusCode::from_u16(status).unwrap()).map(|outcome| outcome.beneath(&method, target))
    }

    #[test]
    fn a_write_to_a_row_reaches_beneath_it_unless_it_is_refused() {
        for status in [200, 302, 500] {
            assert_eq!(beneath(Method::POST, status, WriteTarget::Row), Some(Beneath::Everything), "{status}");
        }
        assert_eq!(beneath(Method::PUT, 412, WriteTarget::Row), Some(Beneath::Nothing));
        assert_eq!(beneath(Method::PUT, 403, WriteTarget::Row), None);
    }

    #[test]
    fn only_a_known_success_or_a_delete_empties_a_collection() {
        assert_eq!(beneath(Method::PUT, 204, WriteTarget::Other), Some(Beneath::Everything));
        for status in [302, 500] {
            assert_eq!(beneath(Method::PUT, status, WriteTarget::Other), Some(Beneath::Nothing));
            assert_eq!(beneath(Method::DELETE, status, WriteTarget::Other), Some(Beneath::Everything));
            assert_eq!(beneath(Method::DELETE, status, WriteTarget::Root), Some(Beneath::Nothing));
        }
    }

    #[test]
    fn a_post_to_a_collection_may_have_made_a_row() {
        for status in [201, 302, 500] {
            assert_eq!(beneath(Method::POST, status, WriteTarget::Other), Some(Beneath::Nulls), "{status}");
        }
    }

    #[test]
    fn ids_are_told_from_words() {
        assert!(["7", "7-corner-bakery", "a50e8400e29b41d4a716", "boats('a')"].into_iter().all(looks_like_id));
        assert!(!["shops", "v2", "order-items", "items()", "()"].into_iter().any(looks_like_id));
    }
}
