//! Where to listen, and where to connect.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use http::uri::{Authority, PathAndQuery};

use super::table_names::ColumnName;
use super::text::FromText;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Where requests are sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Tcp { tls: bool, authority: Authority },
    Unix(PathBuf),
}

/// A URL as clients ask for it. Nothing connects to its host.
#[derive(Clone, Debug)]
pub struct PublicUrl {
    pub host: http::HeaderValue,
    pub target: http::Uri,
}

/// A target may hold `{page}`, `{offset}` or `{last_id}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GateSource {
    Upstream {
        target: String,
    },
    Url {
        origin: Origin,
        target: String,
    },
    File(PathBuf),
    /// The name of a set in Redis.
    Set(String),
    /// A column in the database.
    Table(ColumnName),
}

/// The path after `unix:` or `file:`, which may also be written as in a URL.
fn path_after(scheme: &str, text: &str) -> Option<Result<PathBuf, String>> {
    let path = text.strip_prefix(scheme)?;
    Some(match path.strip_prefix("//").unwrap_or(path) {
        "" => Err(format!("the path is missing; write it after \"{scheme}\"")),
        path => Ok(path.into()),
    })
}

impl FromText for Address {
    const EXPECTED: &str = "an address such as \"127.0.0.1:8080\", \":8080\", \"[::1]:8080\" or \"unix:PATH\"";

    fn from_text(text: &str) -> Result<Address, String> {
        let text = text.trim();
        if let Some(path) = path_after("unix:", text) {
            return path.map(Address::Unix);
        }
        if text.parse::<u16>().is_ok() {
            return Err(format!("a port needs a host; write `127.0.0.1:{text}`, or `:{text}` for every interface"));
        }
        let on = |ip: IpAddr, port: &str| port.parse().ok().map(|port| SocketAddr::new(ip, port));
        let bare = text.strip_prefix("http://").map_or(text, |url| url.trim_end_matches('/'));
        let address = match bare.rsplit_once(':') {
            // A listener on `[::]` takes IPv4 too.
            Some(("", port)) => on(Ipv6Addr::UNSPECIFIED.into(), port),
            Some((host, port)) if host.eq_ignore_ascii_case("localhost") => on(Ipv4Addr::LOCALHOST.into(), port),
            _ => bare.parse().ok(),
        };
        address.map(Address::Tcp).ok_or_else(|| Self::mismatch(text))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Address::Tcp(address) => address.fmt(f),
            Address::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Splits a URL into its origin and whatever follows. No error repeats the URL, which may hold a password.
fn split_url(url: &str) -> Result<(Origin, &str), String> {
    let (tls, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
        _ => return Err("the URL must start with http:// or https://, as in \"http://127.0.0.1:3000\"".to_owned()),
    };
    let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if authority.contains('@') {
        return Err("a URL cannot hold a user or password; remove them, and send an Authorization header".to_owned());
    }
    let is_whole = |authority: &Authority| {
        !authority.host().is_empty()
            && (authority.as_str() == authority.host() || authority.port_u16().is_some_and(|port| port > 0))
    };
    match authority.parse().ok().filter(is_whole) {
        Some(authority) => Ok((Origin::Tcp { tls, authority }, target)),
        None => Err("the URL's host or port is not valid; write one like \"http://127.0.0.1:3000\"".to_owned()),
    }
}

impl FromText for Origin {
    const EXPECTED: &str = "a URL such as \"http://127.0.0.1:3000\", or \"unix:PATH\"";

    fn from_text(text: &str) -> Result<Origin, String> {
        if let Some(path) = path_after("unix:", text.trim()) {
            return path.map(Origin::Unix);
        }
        match split_url(text.trim())? {
            (origin, "" | "/") => Ok(origin),
            (origin, _) => Err(format!("requests keep their own path and query; write the upstream as `{origin}`")),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Origin::Tcp { tls: false, authority } => write!(f, "http://{authority}"),
            Origin::Tcp { tls: true, authority } => write!(f, "https://{authority}"),
            Origin::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl FromText for PublicUrl {
    const EXPECTED: &str = "a URL with the host that clients send, such as \"http://api.example.com/shops/1\"";

    fn from_text(text: &str) -> Result<PublicUrl, String> {
        let read = |(origin, target): (Origin, &str)| {
            let Origin::Tcp { authority, .. } = origin else { return None };
            let target = format!("/{}", target.strip_prefix('/').unwrap_or(target)).parse::<PathAndQuery>().ok()?;
            Some(PublicUrl { host: authority.as_str().parse().ok()?, target: target.into() })
        };
        let url = text.contains("://").then(|| split_url(text.trim())).transpose()?;
        url.and_then(read).ok_or_else(|| format!("this must be {}", Self::EXPECTED))
    }
}

impl FromText for GateSource {
    const EXPECTED: &str = "a path on the upstream such as \"/internal/ids\", a URL, \"file:PATH\", \"redis:SET\" \
                            or \"table:TABLE.COLUMN\"";

    fn from_text(text: &str) -> Result<GateSource, String> {
        let text = text.trim();
        if let Some(path) = path_after("file:", text) {
            path.map(GateSource::File)
        } else if let Some(set) = text.strip_prefix("redis:").filter(|set| !set.is_empty() && !set.starts_with("//")) {
            Ok(GateSource::Set(set.to_owned()))
        } else if let Some(column) = text.strip_prefix("table:") {
            if column.contains('*') {
                return Err("a gate loads one column; write one like \"table:shops.id\"".to_owned());
            }
            column.parse().map(GateSource::Table)
        } else if text.starts_with('/') {
            Ok(GateSource::Upstream { target: paged_target(text)? })
        } else if text.contains("://") && !text.starts_with("redis") {
            let (origin, target) = split_url(text)?;
            Ok(GateSource::Url { origin, target: paged_target(target)? })
        } else {
            Err(format!("a source must be {}", Self::EXPECTED))
        }
    }
}

fn paged_target(text: &str) -> Result<String, String> {
    let target = if text.starts_with('/') { text.to_owned() } else { format!("/{text}") };
    let first = ["{page}", "{offset}", "{last_id}"].iter().fold(target.clone(), |text, name| text.replace(name, "0"));
    if first.contains(['{', '}']) {
        return Err("a source can hold only {page}, {offset} and {last_id}; write other braces as %7B and %7D".into());
    }
    if first.contains('#') || first.parse::<PathAndQuery>().is_err() {
        return Err("the source's path or query is not valid; percent-encode spaces, quotes and #".to_owned());
    }
    Ok(target)
}
