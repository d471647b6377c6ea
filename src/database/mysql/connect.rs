//! A connection, with TLS as the URL asks, and errors that are safe to log.

use std::path::Path;
use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{ClientIdentity, Conn, DriverError, IoError, OptsBuilder, Row, SslOpts};
use rustls::CertificateError;

use crate::config::database_url::{DatabaseUrl, TlsMode};
use crate::database::driver::Error;

/// The largest event that is read into memory. A larger one ends its stream, and the next stream starts after it.
const MAX_PACKET: usize = 16 << 20;

/// A server's own defaults could hold a snapshot open, cut a result short, or pad a CHAR with spaces.
const SESSION_SETTINGS: &str =
    "SET NAMES utf8mb4, autocommit = 1, sql_mode = '', sql_select_limit = 18446744073709551615";

const WRONG_PASSWORD: u16 = 1045;

pub struct MysqlConnection {
    pub conn: Conn,
    pub is_mariadb: bool,
    /// As the server spells it.
    pub database: String,
    /// As `GRANT` spells it.
    pub account: String,
}

impl MysqlConnection {
    pub async fn open(url: &DatabaseUrl) -> Result<MysqlConnection, Error> {
        let mut conn = connect(url).await?;
        conn.query_drop(SESSION_SETTINGS).await?;
        let row = conn.query_first("SELECT VERSION(), DATABASE(), CURRENT_USER()").await?;
        let [version, database, account] = row.as_ref().map(texts).unwrap_or_default();
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let account = format!("{}@{}", quote(user), quote(host));
        Ok(MysqlConnection { conn, is_mariadb: version.contains("MariaDB"), database, account })
    }

    /// The first `N` columns of each row, as text. NULL is empty.
    pub async fn query<const N: usize>(&mut self, sql: &str) -> mysql_async::Result<Vec<[String; N]>> {
        self.conn.query_map(sql, |row: Row| texts(&row)).await
    }

    /// The binlog's last file and its length, then the databases that are logged and those that are not.
    /// `None` if the binlog is off.
    pub async fn binlog_status(&mut self) -> mysql_async::Result<Option<[String; 4]>> {
        let has_old_name = self.is_mariadb || self.conn.server_version() < (8, 2, 0);
        let sql = if has_old_name { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" };
        Ok(self.query(sql).await?.pop())
    }
}

pub fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// The number by which the server names an error.
pub fn code(error: &mysql_async::Error) -> Option<u16> {
    match error {
        mysql_async::Error::Server(error) => Some(error.code),
        _ => None,
    }
}

fn texts<const N: usize>(row: &Row) -> [String; N] {
    std::array::from_fn(|index| row.get_opt(index).and_then(Result::ok).unwrap_or_default())
}

async fn connect(url: &DatabaseUrl) -> Result<Conn, Error> {
    let plain = OptsBuilder::default()
        .ip_or_hostname(&url.host)
        .tcp_port(url.port)
        .socket(url.socket.as_ref().map(|path| path.to_string_lossy()))
        .prefer_socket(false)
        .user(Some(&url.user))
        .pass(url.password.as_ref())
        .db_name(Some(&url.database))
        .max_allowed_packet(Some(MAX_PACKET))
        .tcp_keepalive(Some(Duration::from_secs(30)));
    if url.tls == TlsMode::Disable || url.socket.is_some() {
        return Ok(Conn::new(plain).await?);
    }
    let tls = tls_options(url).await?;
    let error = match Conn::new(plain.clone().ssl_opts(tls.clone())).await {
        Ok(conn) => return Ok(conn),
        Err(error) => error,
    };
    let offers_no_tls = matches!(error, mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer));
    if offers_no_tls && url.tls == TlsMode::Prefer {
        return Ok(Conn::new(plain).await?);
    }
    // The client library always checks the name. To check only the authority, ask for a name that the certificate has.
    if url.tls == TlsMode::VerifyCa
        && let Some(name) = name_in_certificate(&error)
    {
        return Ok(Conn::new(plain.ssl_opts(tls.with_danger_tls_hostname_override(Some(name)))).await?);
    }
    Err(error.into())
}

async fn tls_options(url: &DatabaseUrl) -> Result<SslOpts, Error> {
    let mut tls = SslOpts::default();
    if let (Some(cert), Some(key)) = (&url.cert, &url.key) {
        let identity = ClientIdentity::new(read_pem(cert).await?.into(), read_pem(key).await?.into());
        tls = tls.with_client_identity(Some(identity));
    }
    if url.tls < TlsMode::VerifyCa {
        return Ok(tls.with_danger_accept_invalid_certs(true));
    }
    let roots = match &url.ca {
        Some(ca) => vec![read_pem(ca).await?.into()],
        None => rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec().into()).collect(),
    };
    Ok(tls.with_disable_built_in_roots(true).with_root_certs(roots))
}

async fn read_pem(path: &Path) -> Result<Vec<u8>, Error> {
    let file =
        tokio::fs::read(path).await.map_err(|error| Error(format!("cannot read {}: {error}", path.display())))?;
    Ok(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file).to_vec())
}

fn certificate_error(error: &mysql_async::Error) -> Option<&CertificateError> {
    let mysql_async::Error::Io(IoError::Io(error)) = error else { return None };
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(error) => Some(error),
        _ => None,
    }
}

/// rustls lists the names as `DnsName("*.example.com")` or `IpAddress(10.0.0.1)`.
fn name_in_certificate(error: &mysql_async::Error) -> Option<String> {
    let CertificateError::NotValidForNameContext { presented, .. } = certificate_error(error)? else { return None };
    let mut names = presented.iter().filter_map(|name| name.strip_prefix("DnsName").or(name.strip_prefix("IpAddress")));
    Some(names.next()?.trim_matches(['(', ')', '"']).replace('*', "any"))
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Error {
        use mysql_async::Error::{Driver, Io, Server};

        let advice = match certificate_error(&error) {
            Some(CertificateError::UnknownIssuer) => "; name the PEM file of its authority in the URL's ssl-ca",
            Some(CertificateError::NotValidForNameContext { .. }) => {
                "; it must list the URL's host in subjectAltName, or use ssl-mode=REQUIRED to encrypt without a check"
            }
            _ => "",
        };
        Error(match error {
            Server(error) if error.code == WRONG_PASSWORD => {
                format!("{}; check the URL's user and password", error.message)
            }
            Server(error) => error.message,
            Driver(DriverError::NoClientSslFlagFromServer) => "the URL asks for TLS, and the server offers none".into(),
            // These would quote what the server sent.
            Driver(
                DriverError::UnexpectedPacket { .. } | DriverError::FromRow { .. } | DriverError::FromValue { .. },
            ) => "the server sent something unexpected".into(),
            Io(IoError::Io(error)) => format!("{error}{advice}"),
            other => other.to_string(),
        })
    }
}
