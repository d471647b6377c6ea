//! What is wrong with the configuration, where, and how to put it right.

use std::fmt;

/// The whole message, ready to print.
#[derive(Clone, PartialEq, Eq)]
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
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
