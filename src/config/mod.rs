//! The configuration: a TOML file and the flags that override it, as plain, checked data.

mod address;
mod auth;
mod check;
mod database;
pub mod database_url;
mod defaults;
pub mod dependency;
mod document;
mod error;
mod error_help;
mod expand;
mod fingerprint;
mod gate;
mod hidden;
mod machine;
mod redis;
mod reply;
mod restart;
mod route;
mod schema;
mod settings;
mod syntax;
pub mod table_names;
mod text;
mod values;

use std::path::Path;
use std::sync::Arc;

pub use address::{Address, GateSource, Origin, PublicUrl};
pub use auth::AuthSettings;
pub use check::recommendations;
pub use database::DatabaseSettings;
pub use defaults::DEFAULT_SETTLE;
use document::ConfigDocument;
pub use document::read;
pub use error::Error;
pub use gate::GateSettings;
pub use hidden::hidden_route;
pub use redis::{RedisSettings, RedisUrl};
pub use reply::ReplySettings;
pub use route::{GraphqlField, LimitSettings, RouteSettings, WriteSettings};
pub use schema::schema;
pub use settings::*;
use text::FromText;
pub use values::Rate;

// The flags that override the file. A doc comment here would replace the help's first line.
#[derive(clap::Args, Clone, Default)]
pub struct Overrides {
    /// The API: http://HOST:PORT, https://HOST or unix:PATH
    #[arg(long, value_name = "URL")]
    pub upstream: Option<String>,
    /// Follow this database, so that its changes invalidate: postgres://USER:PASSWORD@HOST/NAME or mysql://…
    #[arg(long, value_name = "URL")]
    pub database: Option<String>,
    /// Cache every GET whose response states no lifetime for this long, such as 30s
    #[arg(long, value_name = "DURATION")]
    pub ttl: Option<String>,
    /// Let --ttl beat what the API says, no-cache and no-store too
    #[arg(long)]
    pub force_ttl: bool,
    /// Forward every request, and report what caching would have done
    #[arg(long)]
    pub shadow: bool,
    /// Log a line for each request
    #[arg(long)]
    pub access_log: bool,
    /// Where clients connect: IP:PORT, :PORT or unix:PATH [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    // Subcommands take `--admin` too, so the command line declares it as a global flag.
    #[arg(skip)]
    pub admin: Option<String>,
}

/// Also refuses a route that can never match. A run only warns of one, since the rest of its file works.
pub fn load_strictly(file: Option<&Path>, overrides: &Overrides) -> Result<Config, Error> {
    let text = read(file)?;
    let config = load_text(file, &text, overrides)?;
    match hidden_route(&config) {
        Some((index, message)) => {
            Err(ConfigDocument::parse(file, &text)?.error(&format!("route.{index}.path"), &message))
        }
        None => Ok(config),
    }
}

pub fn load_text(file: Option<&Path>, text: &str, overrides: &Overrides) -> Result<Config, Error> {
    let mut document = ConfigDocument::parse(file, text)?;
    document.set::<Origin>("upstream.url", "--upstream", overrides.upstream.as_deref())?;
    document.set::<database_url::DatabaseUrl>("database.url", "--database", overrides.database.as_deref())?;
    document.set::<Address>("listen", "--listen", overrides.listen.as_deref())?;
    document.set::<Address>("admin.listen", "--admin", overrides.admin.as_deref())?;
    let mut config: Config = document.deserialize()?;
    override_catch_all(&mut config.routes, overrides)?;
    complete(&mut config, document.directory());
    check::config(&config).map_err(|fault| document.error(&fault.key, &fault.message))?;
    config.access_log |= overrides.access_log;
    config.shadow |= overrides.shadow;
    apply_shadow_mode(&mut config);
    Ok(config)
}

/// Loads text that is in no file.
pub fn parse(text: &str) -> Result<Config, Error> {
    load_text(None, text, &Overrides::default())
}

/// Reads `[admin]` alone, so that a command which calls a running instance needs none of the file's other variables.
pub fn load_admin(file: Option<&Path>, address: Option<&str>, token: Option<&str>) -> Result<AdminSettings, Error> {
    let text = read(file)?;
    let mut document = ConfigDocument::parse(file, &text)?;
    if file.is_some() && address.is_none() && !document.has("admin") {
        return Err(document.error("admin", "there is no [admin] table; add one and restart, or pass --admin ADDR"));
    }
    document.descend("admin");
    document.set::<Address>("listen", "--admin", address)?;
    document.set::<values::Token>("token", "--token", token)?;
    document.deserialize()
}

/// Shadow mode forwards every request, so it turns off rate limits.
fn apply_shadow_mode(config: &mut Config) {
    for route in config.routes.iter_mut().filter(|route| route.shadow || config.shadow) {
        (route.shadow, route.limit) = (true, None);
    }
    if config.shadow {
        config.writes.iter_mut().for_each(|rule| rule.limit = None);
        config.warm.clear();
    }
}

fn override_catch_all(routes: &mut Vec<RouteSettings>, overrides: &Overrides) -> Result<(), Error> {
    let is_catch_all = |route: &RouteSettings| route.path.is_catch_all() && route.methods.contains(&http::Method::GET);
    let ttl = overrides.ttl.as_deref().map(|ttl| flag("--ttl", ttl)).transpose()?;
    if ttl.is_some() && !routes.iter().any(is_catch_all) {
        routes.push(RouteSettings::new(flag("--ttl", "/{*path}")?));
    }
    match routes.iter_mut().find(|route| is_catch_all(route)) {
        Some(route) if ttl.or(route.ttl).is_some() => {
            route.ttl = ttl.or(route.ttl);
            route.force_ttl |= overrides.force_ttl;
            Ok(())
        }
        _ if overrides.force_ttl => Err(Error::at("--force-ttl", "there is no lifetime to force; add --ttl 30s")),
        _ => Ok(()),
    }
}

fn flag<T: FromText>(name: &str, text: &str) -> Result<T, Error> {
    T::from_text(text).map_err(|message| Error::at(name, &message))
}

/// Fills in what depends on another key, or on where the file is.
fn complete(config: &mut Config, directory: &Path) {
    config.cache.follows_database = config.database.is_some();
    give_auth_to_routes(config);
    let of_redis = config.redis.iter_mut().flat_map(|redis| [&mut redis.ca, &mut redis.cert, &mut redis.key]);
    let urls = config.database.iter_mut().map(|database| &mut database.url);
    let of_database = urls.flat_map(|url| [&mut url.ca, &mut url.cert, &mut url.key]);
    for file in of_redis.chain(of_database).chain([&mut config.upstream.ca]).flatten() {
        *file = directory.join(&file);
    }
    for route in &mut config.routes {
        if route.graphql == Some(true) {
            let missing = [http::Method::GET, http::Method::POST].into_iter().filter(|it| !route.methods.contains(it));
            route.methods.extend(Vec::from_iter(missing));
        }
        let Some(gate) = &mut route.gate else { continue };
        if let Some(GateSource::File(path)) = &mut gate.source {
            *path = directory.join(&path);
        }
        if gate.id.is_none() {
            gate.id = route.path.parameter_names().next_back().and_then(|name| format!("{{{name}}}").parse().ok());
        }
    }
}

fn give_auth_to_routes(config: &mut Config) {
    let Some(auth) = &mut config.auth else { return };
    for route in config.routes.iter().filter(|route| !route.shared_by.is_empty()) {
        if !auth.groupings.contains(&route.shared_by) {
            auth.groupings.push(route.shared_by.clone());
        }
    }
    let auth = Arc::new(auth.clone());
    for route in config.routes.iter_mut().filter(|route| !route.shared_by.is_empty()) {
        route.auth = Some(auth.clone());
    }
}

#[cfg(test)]
mod tests;
