//! A database's URL, with TLS as libpq and the MySQL clients spell it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::Url;

const EXAMPLE: &str = "write one like postgres://USER:PASSWORD@HOST/DATABASE or mysql://USER:PASSWORD@HOST/DATABASE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    /// MariaDB too.
    Mysql,
}

/// `Debug` and `Display` leave out the password.
#[derive(Clone, PartialEq, Eq)]
pub struct DatabaseUrl {
    pub engine: Engine,
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// Replaces the host: the socket's directory for PostgreSQL, and the socket itself for MySQL.
    pub socket: Option<PathBuf>,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    pub tls: TlsMode,
    /// The PEM file of the authorities to trust, in place of the system's.
    pub ca: Option<PathBuf>,
    /// The PEM files of a client certificate and its key. Both are given, or neither.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disable,
    /// Encrypts if the server offers to, and accepts any certificate. The default.
    Prefer,
    /// Encrypts, and accepts any certificate.
    Require,
    /// The certificate must come from a trusted authority.
    VerifyCa,
    /// It must also name the host.
    VerifyFull,
}

impl FromStr for TlsMode {
    type Err = String;

    fn from_str(text: &str) -> Result<TlsMode, String> {
        match text.to_ascii_lowercase().replace('_', "-").as_str() {
            "disable" | "disabled" | "false" => Ok(TlsMode::Disable),
            "allow" | "prefer" | "preferred" => Ok(TlsMode::Prefer),
            "require" | "required" | "skip-verify" | "no-verify" => Ok(TlsMode::Require),
            "verify-ca" => Ok(TlsMode::VerifyCa),
            "verify-full" | "verify-identity" | "true" => Ok(TlsMode::VerifyFull),
            _ => Err("the URL's TLS mode is unknown; use disable, prefer, require, verify-ca or verify-full".into()),
        }
    }
}

impl FromStr for DatabaseUrl {
    type Err = String;

    /// No message quotes the URL, since it holds a password.
    fn from_str(text: &str) -> Result<DatabaseUrl, String> {
        let url = Url::parse(text.trim()).map_err(|error| {
            format!("this is not a database's URL ({error}); {EXAMPLE}, and percent-encode any / ? # in the password")
        })?;
        // SQLAlchemy names its driver after a plus sign.
        let (engine, default_port) = match url.scheme().split('+').next() {
            Some("postgres" | "postgresql" | "postgis") => (Engine::Postgres, 5432),
            Some("mysql" | "mysql2" | "mariadb") => (Engine::Mysql, 3306),
            _ => return Err(format!("only PostgreSQL, MySQL and MariaDB can be followed; {EXAMPLE}")),
        };
        // The rest of the password would be taken for the database's name, which messages show.
        if url.path().contains('@') || url.fragment().is_some() {
            return Err("the URL has a / or # before its host; percent-encode any / ? # in the password".into());
        }
        let mut parsed = DatabaseUrl {
            engine,
            host: decode(url.host_str().unwrap_or("localhost").trim_matches(['[', ']'])),
            port: url.port().unwrap_or(default_port),
            socket: None,
            user: decode(url.username()),
            password: url.password().map(decode),
            database: decode(url.path().trim_start_matches('/')),
            tls: TlsMode::Prefer,
            ca: None,
            cert: None,
            key: None,
        };
        // Unlike a form, these URLs do not spell a space as a plus sign.
        for (name, value) in url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('=')) {
            parsed.set(name, decode(value))?;
        }
        parsed.completed()
    }
}

impl DatabaseUrl {
    /// The app's own URL may be used, so parameters that only its driver knows are passed over.
    fn set(&mut self, name: &str, value: String) -> Result<(), String> {
        match name.to_ascii_lowercase().replace(['-', '_'], "").as_str() {
            "host" => self.host = value,
            "port" => self.port = value.parse().map_err(|_| "the URL's port is not a number up to 65535")?,
            "socket" | "unixsocket" => self.socket = Some(value.into()),
            "user" => self.user = value,
            "password" => self.password = Some(value),
            "dbname" => self.database = value,
            "sslmode" | "ssl" | "tls" => self.tls = value.parse()?,
            "sslrootcert" if value == "system" => self.tls = TlsMode::VerifyFull,
            "sslrootcert" | "sslca" => self.ca = Some(value.into()),
            "sslcert" => self.cert = Some(value.into()),
            "sslkey" => self.key = Some(value.into()),
            // Passing over one of these could leave a connection less safe than the URL asks.
            "channelbinding" if value == "require" => {
                return Err("channel_binding=require is not supported; use sslmode=verify-full in its place".into());
            }
            other if other.contains("ssl") || other.contains("tls") => {
                return Err(format!(
                    "the URL's `{name}` is not supported; use sslmode, sslrootcert, sslcert and sslkey"
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn completed(mut self) -> Result<DatabaseUrl, String> {
        if self.host.starts_with('/') {
            self.socket = Some(PathBuf::from(&self.host));
        }
        if self.user.is_empty() {
            return Err(format!("the URL names no user; {EXAMPLE}"));
        }
        if self.database.is_empty() {
            return Err(format!("the URL names no database; {EXAMPLE}"));
        }
        if self.cert.is_some() != self.key.is_some() {
            return Err("the URL needs both sslcert and sslkey, or neither".into());
        }
        // As in both databases' own clients, naming an authority asks for it to be checked.
        if self.ca.is_some() && matches!(self.tls, TlsMode::Prefer | TlsMode::Require) {
            self.tls = TlsMode::VerifyCa;
        }
        Ok(self)
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = match self.engine {
            Engine::Postgres => "postgres",
            Engine::Mysql => "mysql",
        };
        write!(f, "{scheme}://{}@{}:{}/{}", self.user, self.host, self.port, self.database)
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn parse(text: &str) -> DatabaseUrl {
        text.parse().unwrap()
    }

    #[test]
    fn the_spellings_of_both_databases_are_read() {
        let url = parse(" postgresql+psycopg://a%40b:p%2Fq+r@[::1]/app?pool_timeout=3&sslrootcert=ca.pem\n");
        assert_eq!((url.user.as_str(), url.password.as_deref(), url.host.as_str()), ("a@b", Some("p/q+r"), "::1"));
        assert_eq!((url.engine, url.port, url.tls), (Engine::Postgres, 5432, TlsMode::VerifyCa));
        assert_eq!(parse("postgres:///app?host=/run/postgresql&user=a").socket, Some("/run/postgresql".into()));
        let url = parse("mariadb://a@db/app?ssl-mode=VERIFY_IDENTITY");
        assert_eq!((url.engine, url.port, url.tls), (Engine::Mysql, 3306, TlsMode::VerifyFull));
    }

    #[test]
    fn what_could_weaken_tls_is_refused() {
        for query in ["sslmode=verify", "sslaccept=strict", "sslcert=a.pem"] {
            assert!(format!("mysql://a@db/app?{query}").parse::<DatabaseUrl>().is_err(), "{query}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_message_shows_the_password(before in "[0-9/?#@:%]{0,3}", after in "[/?#@:%]{0,3}") {
            let shown = format!("{:?}", format!("postgres://a:{before}hush{after}@db/app").parse::<DatabaseUrl>());
            prop_assert!(!shown.contains("hush"), "{}", shown);
        }
    }
}
