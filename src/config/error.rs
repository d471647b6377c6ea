//! What is wrong with the configuration, where, and how to put it right.

use std::fmt;

use super::error_help::NEEDS_QUOTES;

/// The whole message, ready to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

/// A longer line is cut short.
const MAX_QUOTED: usize = 200;

impl Error {
    /// `place` is a file or a flag.
    pub(super) fn at(place: impl fmt::Display, message: &str) -> Error {
        Error(format!("{place}: {message}"))
    }

    pub(super) fn on_line(file: impl fmt::Display, number: usize, line: &str, message: &str) -> Error {
        let visible = |c: char| if c.is_control() { ' ' } else { c };
        let line: String = line.trim().chars().take(MAX_QUOTED).map(visible).collect();
        Error(format!("{file}:{number}: {message}\n  {number} | {line}"))
    }

    /// A start that fails is logged too, so it quotes only a line that does not look secret.
    pub fn for_start(self) -> Error {
        let line = self.0.lines().nth(1).unwrap_or_default().to_lowercase();
        let is_secret = (line.contains("://") && line.contains('@'))
            || ["token", "auth", "key", "secret", "cookie", "pass"].iter().any(|word| line.contains(word));
        if is_secret { Error(self.for_log()) } else { self }
    }

    /// Without the parts that quote the file, which may hold a password.
    pub fn for_log(&self) -> String {
        let cause = self.0.lines().next().unwrap_or_default();
        cause.split_inclusive(NEEDS_QUOTES).next().unwrap_or_default().to_owned()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
