//! Arguments, signals, exit codes and subcommands.

pub mod arguments;
