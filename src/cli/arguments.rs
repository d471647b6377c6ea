//! The command line.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::config::{self, Address, Overrides};

const EXAMPLES: &str = "\
Examples:
  seawall --upstream http://127.0.0.1:3000             cache what the API says may be cached
  seawall --upstream http://127.0.0.1:3000 --ttl 30s   and for 30 s what it says nothing about
  seawall --config seawall.toml --listen :8080         run from a file, on every interface
  seawall check seawall.toml                           find mistakes in a file
  seawall check --connect seawall.toml                 and what its database lacks
  seawall purge --prefix /shops                        drop entries from a running instance
  seawall health --config seawall.toml                 ask whether it is ready
  seawall schema > seawall.schema.json                 let an editor check the file as you type

Signals:
  SIGHUP    reload the file, as saving it does
  SIGTERM   finish what is in flight, then exit";

const EXPLAIN_EXAMPLES: &str = "\
Examples:
  seawall explain /shops/7
  seawall explain /graphql -d '{\"query\":\"{ posts { title } }\"}'
  seawall explain http://api.example.com/me -H 'Authorization: Bearer abc' --config seawall.toml";

const PURGE_EXAMPLES: &str = "\
Examples:
  seawall purge --path /shops/7 --tag shop:7
  seawall purge --prefix /search --soft
  seawall purge --all --config seawall.toml";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  seawall completions bash > ~/.local/share/bash-completion/completions/seawall
  seawall completions fish > ~/.config/fish/completions/seawall.fish";

/// A sidecar caching reverse proxy for JSON APIs.
#[derive(Parser)]
#[command(name = "seawall", version, after_help = EXAMPLES, arg_required_else_help = true)]
pub struct Arguments {
    /// The configuration file; flags override it
    #[arg(short, long, value_name = "FILE", env = "SEAWALL_CONFIG", global = true)]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub flags: Overrides,
    /// Where to serve health checks, metrics and the dashboard, such as 127.0.0.1:9901 [default: off]
    #[arg(long, value_name = "ADDR", global = true)]
    pub admin: Option<String>,
    #[command(subcommand)]
    pub command: Option<Command>,
}

impl Arguments {
    /// `check` takes the flags on either side of its name.
    pub fn overrides(&self) -> Overrides {
        let before = self.flags.clone();
        let after = match &self.command {
            Some(Command::Check { flags, .. }) => flags.clone(),
            _ => Overrides::default(),
        };
        Overrides {
            upstream: after.upstream.or(before.upstream),
            database: after.database.or(before.database),
            ttl: after.ttl.or(before.ttl),
            force_ttl: after.force_ttl || before.force_ttl,
            listen: after.listen.or(before.listen),
            admin: self.admin.clone(),
            shadow: after.shadow || before.shadow,
            access_log: after.access_log || before.access_log,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Check a configuration file, and exit with 2 if it has a mistake
    Check {
        /// The file to check [default: that of --config]
        file: Option<PathBuf>,
        /// Also connect to the database, print the SQL or setting that it lacks, and exit with 1 if it cannot be followed
        #[arg(long)]
        connect: bool,
        #[command(flatten)]
        flags: Overrides,
    },
    /// Ask a running instance what it would do with a request, and why
    Explain(ExplainArguments),
    /// Drop entries from a running instance
    #[command(after_help = PURGE_EXAMPLES)]
    Purge(PurgeArguments),
    /// Exit with 0 if a running instance is ready, and with 1 if not
    Health {
        /// Ask only whether the process is up
        #[arg(long)]
        live: bool,
        #[command(flatten)]
        admin: AdminTarget,
    },
    /// Make a running instance send its clients elsewhere, ahead of a stop
    Drain(AdminTarget),
    /// Print the file's JSON Schema, for editors
    Schema,
    /// Print the completion script for a shell
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
#[command(after_help = EXPLAIN_EXAMPLES)]
pub struct ExplainArguments {
    /// The URL as a client asks for it, or its path alone
    pub url: String,
    /// A header of the request, as 'Name: value'
    #[arg(short = 'H', long)]
    pub header: Vec<String>,
    /// The method of the request [default: GET, or POST with --data]
    #[arg(short = 'X', long)]
    pub method: Option<String>,
    /// The body of the request, which is JSON unless a Content-Type is given
    #[arg(short = 'd', long)]
    pub data: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub admin: AdminTarget,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").args(["path", "prefix", "tag", "all"]).required(true).multiple(true))]
pub struct PurgeArguments {
    /// This path, for every host, query and caller
    #[arg(long)]
    pub path: Vec<String>,
    /// This path and everything beneath it
    #[arg(long, value_name = "PATH")]
    pub prefix: Vec<String>,
    /// Entries with this tag
    #[arg(long)]
    pub tag: Vec<String>,
    /// Everything
    #[arg(long)]
    pub all: bool,
    /// Keep the old copies to cover for upstream errors
    #[arg(long)]
    pub soft: bool,
    #[command(flatten)]
    pub admin: AdminTarget,
}

/// The running instance that a command calls. `admin` and `config` share their names with global flags, so clap also
/// fills them from before the subcommand.
#[derive(Args)]
pub struct AdminTarget {
    /// The instance's admin listener [default: 127.0.0.1:9901]
    #[arg(long, value_name = "ADDR", env = "SEAWALL_ADMIN")]
    pub admin: Option<String>,
    /// Its admin token
    #[arg(long, env = "SEAWALL_ADMIN_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Its configuration file, to read both from
    #[arg(short, long, value_name = "FILE", env = "SEAWALL_CONFIG")]
    pub config: Option<PathBuf>,
}

impl AdminTarget {
    pub fn resolve(&self) -> Result<config::AdminSettings, config::Error> {
        // A variable that is set but empty gives nothing.
        let [address, token] = [&self.admin, &self.token].map(|text| text.as_deref().filter(|text| !text.is_empty()));
        let load = |address: Option<&str>| config::load_admin(self.config.as_deref(), address, token);
        // A listener has an IP address, but a caller may know it by name.
        let mut admin = load(address).or_else(|error| load(Some(&address.and_then(look_up).ok_or(error)?)))?;
        if let Address::Tcp(address) = &mut admin.listen
            && address.ip().is_unspecified()
        {
            // `[::]` takes IPv4 too, and not every host has `::1`.
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok(admin)
    }
}

fn look_up(name: &str) -> Option<String> {
    let name = name.trim_start_matches("http://").trim_end_matches('/');
    name.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6).map(|address| address.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn purge(line: &str) -> Result<PurgeArguments, clap::Error> {
        match Arguments::try_parse_from(line.split(' '))?.command {
            Some(Command::Purge(purge)) => Ok(purge),
            _ => panic!("`{line}` is no purge"),
        }
    }

    fn target(line: &str) -> (String, Option<String>) {
        let admin = purge(line).unwrap().admin.resolve().unwrap();
        (admin.listen.to_string(), admin.token.map(|token| token.0))
    }

    #[test]
    fn a_purge_must_name_something() {
        assert!(purge("seawall purge --soft").is_err());
        let purge = purge("seawall purge --tag a --tag b --path /c").unwrap();
        assert_eq!((purge.tag, purge.path), (vec!["a".to_owned(), "b".to_owned()], vec!["/c".to_owned()]));
    }

    #[test]
    fn the_target_is_named_on_either_side_of_the_command() {
        assert_eq!(target("seawall purge --all"), ("127.0.0.1:9901".to_owned(), None));
        assert_eq!(target("seawall purge --all --admin :7").0, "127.0.0.1:7");
        assert_eq!(target("seawall --admin http://localhost:7/ purge --all").0, "127.0.0.1:7");
        // Only the resolver knows this spelling, as it does a host's name.
        assert_eq!(target("seawall purge --all --admin 127.1:7").0, "127.0.0.1:7");
    }

    #[test]
    fn the_target_needs_only_the_admin_table_of_a_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "upstream.url = '${SEAWALL_UNSET}'\nadmin = { listen = '[::]:7', token = 'a' }";
        std::fs::write(&file, text).unwrap();
        let file = file.path().display();
        assert_eq!(target(&format!("seawall -c {file} purge --all")), ("127.0.0.1:7".to_owned(), Some("a".to_owned())));
        assert_eq!(target(&format!("seawall purge --all --config {file} --token b")).1.unwrap(), "b");
    }
}
