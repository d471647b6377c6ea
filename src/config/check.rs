//! Ranges, and the rules that involve more than one key.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use http::{Method, header};

use super::address::{Address, GateSource};
use super::auth::AuthSettings;
use super::dependency::Dependency;
use super::gate::GateSettings;
use super::redis::RedisSettings;
use super::reply::ReplySettings;
use super::route::{LimitSettings, RouteSettings, WriteSettings};
use super::settings::Config;
use super::text::FromText;
use crate::message::method::{is_among, is_safe};
use crate::patterns::path::{Pattern, Segment};
use crate::patterns::template::{Source, Template};

const MAX_WORKERS: usize = 256;
const MIN_MEMORY: usize = 64 << 10;
const MIN_RELOAD: Duration = Duration::from_millis(50);

pub struct Fault {
    /// Such as `route.0.gate.id`.
    pub key: String,
    pub message: String,
}

type Checked = Result<(), Fault>;

fn require(holds: bool, key: impl Display, message: impl Display) -> Checked {
    if holds { Ok(()) } else { Err(Fault { key: key.to_string(), message: message.to_string() }) }
}

fn if_given<T>(key: &str, item: &Option<T>, check: impl FnOnce(&T) -> Checked) -> Checked {
    within(key, item.as_ref().map_or(Ok(()), check))
}

fn within(key: impl Display, checked: Checked) -> Checked {
    checked.map_err(|fault| Fault { key: format!("{key}.{}", fault.key), ..fault })
}

fn each<T>(key: &str, items: &[T], check: impl Fn(&T) -> Checked) -> Checked {
    items.iter().enumerate().try_for_each(|(index, item)| within(format_args!("{key}.{index}"), check(item)))
}

pub fn config(config: &Config) -> Checked {
    let workers = (1..=MAX_WORKERS).contains(&config.workers);
    require(workers, "workers", format_args!("workers must be from 1 to {MAX_WORKERS}; leave it out for the default"))?;
    let timeout = !config.upstream.timeout.is_zero();
    require(timeout, "upstream.timeout", "no request could meet a timeout of zero; write one like \"60s\"")?;
    let fills = config.upstream.max_fills > 0;
    require(fills, "upstream.max_fills", "nothing could be fetched; write how many requests the API can take at once")?;
    let memory = config.cache.memory >= MIN_MEMORY;
    require(memory, "cache.memory", "memory must be at least 64KiB; write it with a unit, like \"128MiB\"")?;
    let tags = (16..=10_000_000).contains(&config.cache.tracked_tags);
    require(tags, "cache.tracked_tags", "tracked_tags must be from 16 to 10000000; leave it out for the default")?;
    addresses(config)?;
    if_given("redis", &config.redis, redis)?;
    if_given("auth", &config.auth, |settings| auth(settings, config.database.is_some()))?;
    each("route", &config.routes, route)?;
    each("route", &config.routes, shared_by)?;
    each("route", &config.routes, |route| {
        let source = route.gate.as_ref().and_then(|gate| gate.source.as_ref());
        let reachable = config.redis.is_some() || !matches!(source, Some(GateSource::Set(_)));
        require(reachable, "gate.source", "this source is a set in Redis; add a [redis] table that says where")
    })?;
    each("route", &config.routes, |route| {
        let has_database = config.database.is_some();
        require(has_database || route.depends_on.as_ref().is_none_or(Vec::is_empty), "depends_on", NO_DATABASE)?;
        require(has_database || route.gate.as_ref().and_then(GateSettings::table).is_none(), "gate.source", NO_DATABASE)
    })?;
    each("write", &config.writes, write)?;
    let reachable = |limit: &Option<LimitSettings>| {
        let is_local = limit.as_ref().is_none_or(|limit| !limit.fleet);
        require(is_local || config.redis.is_some(), "limit.fleet", "a fleet counts in Redis; add a [redis] table")
    };
    each("route", &config.routes, |route| reachable(&route.limit))?;
    each("write", &config.writes, |write| reachable(&write.limit))?;
    distinct("route", config.routes.iter().map(|route| (route.path.clone(), &route.methods[..])))?;
    distinct("write", config.writes.iter().map(|write| (write.path.folded(), &write.methods[..])))
}

/// Notes on settings that are valid, but could be safer.
pub fn recommendations(config: &Config) -> Vec<String> {
    let mut notes = Vec::new();
    for route in config.routes.iter().filter(|_| config.database.is_none()) {
        if route.fields.values().any(|field| !field.depends_on.is_empty()) {
            let path = route.path.as_str();
            notes.push(format!(
                "the fields of {path} name tables, but there is no [database], so any write ends them all"
            ));
        }
    }
    for route in config.routes.iter().filter(|_| config.cache.session_cookies.is_empty()) {
        if route.ignore_headers.contains(&header::COOKIE) && !route.shared {
            let path = route.path.as_str();
            notes.push(format!(
                "{path} leaves every cookie out of its key, so callers who log in by cookie get each other's answers; \
                 name the cookies that identify a caller in cache.session_cookies"
            ));
        }
    }
    for rule in &config.writes {
        let is_locked = |name: &str| {
            let mut sources = rule.lock.iter().flat_map(Template::sources);
            sources.any(|source| matches!(source, Source::Path(locked) if locked == name))
        };
        for segment in rule.path.segments() {
            if let Segment::Parameter(name) = segment
                && is_locked(name)
                && !rule.path.is_typed(name)
            {
                notes.push(format!(
                    "the lock on {} uses `{{{name}}}`, which has no type, so `7abc` would not wait for `7`; \
                     write `{{{name}:int}}` or `{{{name}:uuid}}` in the path if it is one",
                    rule.path.as_str()
                ));
            }
        }
    }
    notes
}

fn addresses(config: &Config) -> Checked {
    let shared = config.admin.as_ref().is_some_and(|admin| overlap(&admin.listen, &config.listen));
    require(!shared, "admin.listen", "the admin listener (--admin) has the proxy's address; give it another port")?;
    let upstream = Address::from_text(&config.upstream.url.to_string()).ok();
    let local = upstream.filter(|address| !matches!(address, Address::Tcp(address) if !address.ip().is_loopback()));
    let loops = local.is_some_and(|upstream| overlap(&upstream, &config.listen));
    require(!loops, "upstream.url", "the upstream has seawall's own address; move seawall with `listen` or --listen")
}

fn overlap(a: &Address, b: &Address) -> bool {
    let (Address::Tcp(a), Address::Tcp(b)) = (a, b) else { return a == b };
    // `[::]` takes IPv4 too.
    let covers = |a: &SocketAddr, b: &SocketAddr| a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
    let everywhere = covers(a, b) || covers(b, a);
    a.port() != 0 && a.port() == b.port() && (a.ip() == b.ip() || everywhere)
}

fn redis(redis: &RedisSettings) -> Checked {
    let ways = [redis.url.is_some(), !redis.cluster.is_empty(), !redis.sentinels.is_empty()];
    let one = ways.into_iter().filter(|given| *given).count() == 1;
    require(one, "url", "say where Redis is with exactly one of `url`, `cluster` and `sentinels`")?;
    let paired = redis.master.is_some() != redis.sentinels.is_empty();
    require(paired, "master", "`sentinels` and `master`, the name that they know it by, go together")?;
    let paired = redis.cert.is_some() == redis.key.is_some();
    require(paired, "cert", "a client certificate needs both `cert` and `key`; they may name the same PEM file")?;
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/".contains(c);
    let named = (1..=64).contains(&redis.namespace.len()) && redis.namespace.chars().all(plain);
    require(named, "namespace", "a namespace is 1 to 64 letters, digits or -_.:/; write one like \"shop-api\"")?;
    each("lock_nodes", &redis.lock_nodes, |node| {
        let once = redis.lock_nodes.iter().filter(|other| *other == node).count() == 1;
        require(once, "", "this server is listed twice, and would have two votes; list each once")
    })?;
    let window = redis.sync_window <= Duration::from_secs(5);
    require(window, "sync_window", "every write waits for sync_window, so it is at most 5s; write one like \"10ms\"")?;
    let timeout = (Duration::from_millis(10)..=Duration::from_secs(10)).contains(&redis.timeout);
    require(timeout, "timeout", "timeout must be from 10ms to 10s; leave it out for the default")
}

fn route(route: &RouteSettings) -> Checked {
    each("methods", &route.methods, |method| {
        let reads = ["GET", "HEAD", "QUERY", "POST"].contains(&method.as_str());
        require(reads, "", format_args!("a route is for GET, HEAD, QUERY and POST; put `{method}` in a [[write]]"))
    })?;
    require(
        !route.force_ttl || route.ttl.is_some(),
        "force_ttl",
        "there is no lifetime to force; add `ttl = \"30s\"`",
    )?;
    require((0.0..=1.0).contains(&route.jitter), "jitter", "jitter is a share from 0 to 1; write 0.2 for 20%")?;
    require(
        route.shared || !route.forward_credentials,
        "forward_credentials",
        "only a shared route fetches without credentials; remove forward_credentials, or add `shared = true`",
    )?;
    each("ignore_headers", &route.ignore_headers, |name| {
        require(!route.vary.contains(name), "", format_args!("`{name}` is in vary too; keep it in one list"))
    })?;
    let has_body = route.methods.iter().any(|method| ![Method::GET, Method::HEAD].contains(method));
    let refusal = |source: &Source| match source {
        Source::Jwt(_) => Some(UNVERIFIED),
        Source::Request(_) if !has_body => {
            Some("a GET has no body for {request:…} to read; use {response:…}, or list POST or QUERY in methods")
        }
        _ => None,
    };
    each("tags", &route.tags, |template| {
        placeholders(template, &route.path, refusal)?;
        tag(template)
    })?;
    let dependency = |dependency: &Dependency| {
        dependency.template().map_or(Ok(()), |template| placeholders(template, &route.path, refusal))
    };
    let depends_on = route.depends_on.as_deref().unwrap_or_default();
    each("depends_on", depends_on, dependency)?;
    each("narrow", &route.narrow, |narrowing| {
        require(!depends_on.is_empty(), "", "narrow is for some requests; give the route a depends_on for the others")?;
        require(route.graphql != Some(true), "", "on a GraphQL route, narrow belongs to a field in [route.fields]")?;
        each("depends_on", &narrowing.depends_on, dependency)
    })?;
    graphql(route)?;
    if_given("fallback", &route.fallback, reply)?;
    if_given("limit", &route.limit, |rules| limit(rules, &route.path, has_body))?;
    if_given("gate", &route.gate, |rules| gate(rules, route))
}

fn auth(auth: &AuthSettings, has_database: bool) -> Checked {
    let is_json = auth.body.as_ref().is_none_or(|body| serde_json::from_str::<serde_json::Value>(body).is_ok());
    require(is_json, "body", "the check's body must be JSON; write one like '{\"query\":\"{ role }\"}'")?;
    let depends_on = auth.depends_on.as_deref().unwrap_or_default();
    require(has_database || depends_on.is_empty(), "depends_on", NO_DATABASE)?;
    each("depends_on", depends_on, |dependency| {
        let mut sources = dependency.template().into_iter().flat_map(Template::sources);
        require(
            sources.all(|source| matches!(source, Source::Response(_) | Source::Header(_) | Source::Cookie(_))),
            "",
            "a check has only its answer and the caller's headers; use {response:…}, {header:…} or {cookie:…}",
        )
    })
}

fn shared_by(route: &RouteSettings) -> Checked {
    if route.shared_by.is_empty() {
        return Ok(());
    }
    let no_check = "nothing says who is calling; add an [auth] table with `check = \"/api/me\"`";
    require(route.auth.is_some(), "shared_by", no_check)?;
    require(!route.shared, "shared_by", "`shared = true` gives everybody one answer; keep one of the two")?;
    let reads_the_check = |template: &Template| {
        template.sources().next().is_some() && template.sources().all(|source| matches!(source, Source::Auth(_)))
    };
    require(
        route.shared_by.iter().all(reads_the_check),
        "shared_by",
        "only the check's answer can put callers in a group; write a placeholder like \"{auth:$.role}\", and list \
         request headers in vary",
    )
}

fn graphql(route: &RouteSettings) -> Checked {
    let is_graphql = route.fields.is_empty() || route.may_be_graphql();
    require(is_graphql, "fields", "fields are for a GraphQL route; add `graphql = true` under its [[route]]")?;
    let is_gated = route.graphql == Some(true) && route.gate.is_some();
    require(!is_gated, "gate", "a gate cannot find the ids in a GraphQL request; remove [route.gate]")?;
    for (name, field) in &route.fields {
        // A key with a dot in it has no path of its own.
        let key = if name.contains('.') { "fields".to_owned() } else { format!("fields.{name}") };
        let advice = format_args!("`{name}` is not a GraphQL name; write the field's name alone, like `postById`");
        require(is_graphql_name(name), &key, advice)?;
        let dependency = |dependency: &Dependency| {
            dependency.template().into_iter().flat_map(Template::sources).try_for_each(|source| match source {
                Source::Argument(path) => {
                    let advice =
                        format_args!("`{path}` is not an argument's name; write `{{arg:id}}` or `{{arg:where.id}}`");
                    require(path.split('.').all(is_graphql_name), "", advice)
                }
                Source::Path(name) => {
                    let advice =
                        format_args!("the path has no `{{{name}}}`; for the field's argument, write `{{arg:{name}}}`");
                    require(route.path.parameter_names().any(|known| known == name), "", advice)
                }
                Source::Jwt(_) => require(false, "", UNVERIFIED),
                Source::Auth(_) => require(false, "", ONLY_IN_SHARED_BY),
                _ => Ok(()),
            })
        };
        each(&format!("{key}.depends_on"), &field.depends_on, dependency)?;
        each(&format!("{key}.narrow"), &field.narrow, |it| each("depends_on", &it.depends_on, dependency))?;
    }
    Ok(())
}

fn is_graphql_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn gate(gate: &GateSettings, route: &RouteSettings) -> Checked {
    require(
        route.shared || gate.reveal_existence,
        "reveal_existence",
        "a gate answers before authentication, so it tells anyone which ids exist; accept that with \
         `reveal_existence = true` here, or set `shared = true` on the route if every caller gets the same answer",
    )?;
    let knows = gate.source.is_some() || gate.pattern.is_some();
    require(knows, "source", "a gate must know which ids exist; add a `source`, a `pattern` or both")?;
    require(gate.id.is_some(), "id", "the path has no parameter to gate; add one, or `id = \"{query:id}\"`")?;
    if_given("id", &gate.id, |id| {
        let constant = id.sources().next().is_none();
        require(!constant, "", "this id is the same for every request; write a placeholder, like \"{id}\"")?;
        placeholders(id, &route.path, |source| match source {
            Source::Jwt(_) => Some(UNVERIFIED),
            Source::Request(_) | Source::Response(_) => {
                Some("a gate decides before any body is read; take its id from the path, query, a header or a cookie")
            }
            _ => None,
        })
    })?;
    let rate = (1e-9..=0.5).contains(&gate.false_positive_rate);
    require(rate, "false_positive_rate", "false_positive_rate must be from 1e-9 to 0.5; write 0.001 for 0.1%")?;
    require(gate.reload >= MIN_RELOAD, "reload", "reload must be at least 50ms; write one like \"5m\"")?;
    if_given("reply", &gate.reply, reply)
}

fn reply(reply: &ReplySettings) -> Checked {
    let is_final = reply.status.is_none_or(|status| (200..600).contains(&status.as_u16()));
    require(is_final, "status", "a reply's status must be from 200 to 599, such as 404")
}

fn limit(limit: &LimitSettings, path: &Pattern, has_body: bool) -> Checked {
    let refusal = |source: &Source| match source {
        Source::Jwt(_) => Some(UNVERIFIED),
        Source::Response(_) => Some(TOO_LATE),
        Source::Request(_) if !has_body => Some("a GET has no body for {request:…} to read; use another source"),
        _ => None,
    };
    if_given("key", &limit.key, |key| placeholders(key, path, refusal))
}

fn write(write: &WriteSettings) -> Checked {
    if_given("limit", &write.limit, |rules| limit(rules, &write.path, true))?;
    each("lock", &write.lock, |template| {
        placeholders(template, &write.path, |source| matches!(source, Source::Response(_)).then_some(TOO_LATE))
    })?;
    each("invalidates", &write.invalidates, |template| {
        placeholders(template, &write.path, |_| None)?;
        if !template.prefix().starts_with('/') {
            return tag(template);
        }
        let text = literal_text(template);
        let stray = text.strip_suffix("/*").unwrap_or(&text).contains('*');
        require(!stray, "", "a star can only end a path, as a whole segment; write a prefix like \"/search/*\"")
    })?;
    if_given("creates", &write.creates, |creates| {
        let is_path = creates.prefix().starts_with('/') && !literal_text(creates).contains('*');
        require(is_path, "", "creates is the new row's path; write one like \"/shops/{response:$.id}\"")?;
        let refusal = |source: &Source| matches!(source, Source::Jwt(_)).then_some(UNVERIFIED);
        placeholders(creates, &write.path, refusal)
    })
}

const NO_DATABASE: &str = "no database is followed; add a [database] table, or pass --database URL";
const UNVERIFIED: &str = "nothing verifies {jwt:…}, so it can stand only in invalidates and lock; use another source";
const ONLY_IN_SHARED_BY: &str = "{auth:…} can stand only in shared_by; use another source";
const TOO_LATE: &str = "this is needed before the request is sent, so there is no {response:…} yet; use another source";

/// `refusal` says why a source makes no sense where the template stands.
fn placeholders(template: &Template, path: &Pattern, refusal: impl Fn(&Source) -> Option<&'static str>) -> Checked {
    template.sources().try_for_each(|source| match source {
        Source::Path(name) => require(
            path.parameter_names().any(|known| known == name),
            "",
            format_args!("the path has no `{{{name}}}`; add it there, or name a source, as in `{{query:{name}}}`"),
        ),
        Source::Auth(_) => require(false, "", ONLY_IN_SHARED_BY),
        Source::Argument(_) => require(
            false,
            "",
            "{arg:…} is an argument of one GraphQL field; use it in a depends_on under [route.fields]",
        ),
        _ => refusal(source).map_or(Ok(()), |reason| require(false, "", reason)),
    })
}

fn tag(template: &Template) -> Checked {
    require(
        !literal_text(template).contains('*'),
        "",
        "a tag has no wildcards; give the entries one tag in common, or invalidate a prefix like \"/shops/*\"",
    )
}

/// The template with `_` for each placeholder, since a JSONPath may hold stars of its own.
fn literal_text(template: &Template) -> String {
    template.as_str().split(['{', '}']).step_by(2).collect::<Vec<_>>().join("_")
}

/// No two rules may claim one request: the same shape of path, and a method in common.
fn distinct<'a>(table: &str, rules: impl Iterator<Item = (Pattern, &'a [Method])>) -> Checked {
    let mut seen: HashMap<Vec<String>, Vec<&[Method]>> = HashMap::new();
    for (index, (path, methods)) in rules.enumerate() {
        let shape = path.segments().iter().map(|segment| match segment {
            Segment::Literal(text) => text.clone(),
            Segment::Parameter(_) => "{}".to_owned(),
            Segment::Rest(_) => "{*}".to_owned(),
        });
        let earlier = seen.entry(shape.collect()).or_default();
        require(
            !earlier.iter().any(|other| share_a_method(other, methods)),
            format_args!("{table}.{index}.path"),
            format_args!("an earlier [[{table}]] matches the same requests; merge them, or give each its own methods"),
        )?;
        earlier.push(methods);
    }
    Ok(())
}

/// An empty list is every unsafe method.
fn share_a_method(a: &[Method], b: &[Method]) -> bool {
    match (a, b) {
        ([], other) | (other, []) => other.is_empty() || other.iter().any(|method| !is_safe(method)),
        _ => a.iter().any(|one| is_among(b, one)),
    }
}
