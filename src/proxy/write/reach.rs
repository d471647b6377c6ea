//! How far a write reaches without a rule. docs/writes.md has the table. These decisions do no I/O.

use http::{Method, StatusCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOutcome {
    Done {
        is_created: bool,
    },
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

impl WriteOutcome {
    /// `None`: the write was refused, and invalidates nothing.
    pub fn of(status: StatusCode) -> Option<WriteOutcome> {
        match status.as_u16() {
            // RFC 9110 15.4.4: a 303 points to the result of what was done.
            100..=299 | 303 => Some(WriteOutcome::Done { is_created: status == StatusCode::CREATED }),
            code @ 300..=399 => Some(WriteOutcome::Redirected { is_repeated: code >= 307 }),
            409 | 412 => Some(WriteOutcome::Conflict),
            400..=499 => None,
            _ => Some(WriteOutcome::Unknown),
        }
    }

    /// `POST /shops/7` changes what is beneath it, unlike `POST /shops`.
    pub fn beneath(self, method: &Method, is_to_a_row: bool) -> Beneath {
        match self {
            WriteOutcome::Conflict => Beneath::Nothing,
            _ if is_to_a_row => Beneath::Everything,
            WriteOutcome::Done { .. } | WriteOutcome::Unknown if method == Method::POST => Beneath::Nulls,
            WriteOutcome::Done { .. } => Beneath::Everything,
            WriteOutcome::Redirected { .. } | WriteOutcome::Unknown => Beneath::Nothing,
        }
    }
}

/// Whether a folded segment is a number, a UUID or a key in brackets, and not a word.
pub fn looks_like_id(segment: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    segment.starts_with(is_digit) || (segment.len() >= 16 && segment.contains(is_digit)) || segment.ends_with(')')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beneath(method: Method, status: u16, is_to_a_row: bool) -> Option<Beneath> {
        WriteOutcome::of(StatusCode::from_u16(status).unwrap()).map(|outcome| outcome.beneath(&method, is_to_a_row))
    }

    #[test]
    fn a_write_to_a_row_reaches_beneath_it_unless_it_is_refused() {
        for status in [200, 302, 500] {
            assert_eq!(beneath(Method::POST, status, true), Some(Beneath::Everything), "{status}");
        }
        assert_eq!(beneath(Method::PUT, 412, true), Some(Beneath::Nothing));
        assert_eq!(beneath(Method::PUT, 403, true), None);
    }

    #[test]
    fn only_a_known_success_empties_a_collection() {
        assert_eq!(beneath(Method::DELETE, 204, false), Some(Beneath::Everything));
        assert_eq!(beneath(Method::DELETE, 302, false), Some(Beneath::Nothing));
        assert_eq!(beneath(Method::PUT, 500, false), Some(Beneath::Nothing));
        assert_eq!(beneath(Method::POST, 201, false), Some(Beneath::Nulls));
    }

    #[test]
    fn ids_are_told_from_words() {
        assert!(["7", "7-corner-bakery", "a50e8400e29b41d4a716", "boats('a')"].into_iter().all(looks_like_id));
        assert!(!["shops", "v2", "order-items"].into_iter().any(looks_like_id));
    }
}
