//! What a command prints, and how it fails.

use std::fmt::Display;
use std::io::{ErrorKind, Write as _};

use crate::config;

pub struct Exit {
    pub code: u8,
    pub message: String,
}

impl Exit {
    pub fn failure(message: impl Display) -> Exit {
        Exit { code: 1, message: message.to_string() }
    }

    /// The user has something to correct.
    pub fn usage(message: impl Display) -> Exit {
        Exit { code: 2, message: message.to_string() }
    }
}

impl From<config::Error> for Exit {
    fn from(error: config::Error) -> Exit {
        Exit::usage(error)
    }
}

/// Writes to standard output. A reader that stops early, as `head` does, is no error.
pub fn print(output: impl AsRef<[u8]>) -> Result<(), Exit> {
    match std::io::stdout().write_all(output.as_ref()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Exit::failure(error)),
        _ => Ok(()),
    }
}
