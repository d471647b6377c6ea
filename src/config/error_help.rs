//! Turns the messages of toml and serde into a cause and a likely fix.

use serde::de::DeserializeOwned;
use serde::de::value::{self, MapDeserializer};

use super::auth::AuthSettings;
use super::database::DatabaseSettings;
use super::dependency::Narrowing;
use super::gate::GateSettings;
use super::redis::RedisSettings;
use super::reply::ReplySettings;
use super::route::*;
use super::settings::*;

/// What follows it in a message repeats the value.
pub const NEEDS_QUOTES: &str = "text needs quotes";

/// Each table's heading, and its keys.
pub fn tables() -> [(&'static str, Vec<String>); 15] {
    [
        ("at the top of the file, above every [table]", keys::<Config>()),
        ("under [upstream]", keys::<UpstreamSettings>()),
        ("under [admin]", keys::<AdminSettings>()),
        ("under [cache]", keys::<CacheSettings>()),
        ("under [redis]", keys::<RedisSettings>()),
        ("under [database]", keys::<DatabaseSettings>()),
        ("under [[route]], above its [route.gate]", keys::<RouteSettings>()),
        ("under [[route.narrow]]", keys::<Narrowing>()),
        ("under [auth]", keys::<AuthSettings>()),
        ("in a field's table under [route.fields]", keys::<GraphqlField>()),
        ("under [route.gate]", keys::<GateSettings>()),
        ("in a gate's reply or a fallback", keys::<ReplySettings>()),
        ("under [[write]]", keys::<WriteSettings>()),
        ("under [route.limit] or [write.limit]", keys::<LimitSettings>()),
        ("under [[warm]]", keys::<WarmSettings>()),
    ]
}

/// serde lists a struct's keys when it meets one that it does not know.
fn keys<T: DeserializeOwned>() -> Vec<String> {
    let refusal = T::deserialize(MapDeserializer::<_, value::Error>::new([("?", ())].into_iter())).err();
    refusal.map(|error| quoted(&error.to_string()).skip(1).map(str::to_owned).collect()).unwrap_or_default()
}

fn quoted(message: &str) -> impl Iterator<Item = &str> {
    message.split('`').skip(1).step_by(2)
}

pub fn for_invalid_toml(message: &str, line: &str) -> String {
    let line = line.trim();
    let (key, value) = line.split_once('=').map_or((line, ""), |(key, value)| (key.trim(), value.trim()));
    let bare = value.split(" #").next().unwrap_or(value).trim();
    let fix = match () {
        _ if message.contains("duplicate") && line.starts_with('[') => {
            "merge the two tables; only [[route]], [[write]] and [[warm]] repeat, in double brackets".to_owned()
        }
        _ if message.contains("duplicate") => "keep one, or start a new [[route]] or [[write]] above it".to_owned(),
        _ if line.contains('\r') => "save the file with LF or CRLF line endings".to_owned(),
        _ if line.starts_with("```") => "remove this Markdown fence".to_owned(),
        _ if line.contains(['“', '”', '‘', '’']) => "use straight quotes, \" or '".to_owned(),
        _ if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) => {
            "the line holds a special space, such as a no-break space; type it again".to_owned()
        }
        _ if value.starts_with('"') && value.contains('\\') => {
            "put text with backslashes in 'single quotes'".to_owned()
        }
        _ if ["true", "false"].contains(&&*bare.to_lowercase()) => format!("write `{key} = {}`", bare.to_lowercase()),
        _ if !bare.is_empty() && !bare.starts_with(['"', '\'', '[', '{']) => {
            format!("{NEEDS_QUOTES}: write `{key} = \"{bare}\"`")
        }
        _ if line.starts_with("//") || line.starts_with(';') => "a comment starts with #".to_owned(),
        _ => "the file is TOML: write `key = \"value\"`, and close every quote and bracket".to_owned(),
    };
    format!("{message}; {fix}")
}

pub fn for_invalid_settings(message: &str, line: &str) -> String {
    let line = line.trim();
    let heading = line.split(']').next().unwrap_or(line).trim_start_matches('[').trim();
    let repeats = ["route", "write", "warm"].contains(&heading);
    let mut names = quoted(message);
    match names.next() {
        Some(key) if message.starts_with("unknown field") => unknown_key(key, &names.collect::<Vec<_>>()),
        Some("upstream" | "url")
            if message.starts_with("missing field") && !line.contains("warm") && !line.contains("database") =>
        {
            "there is no upstream; pass --upstream URL, or write `url = \"http://127.0.0.1:3000\"` under [upstream]"
                .to_owned()
        }
        Some(key) if message.starts_with("missing field") => format!("this table needs `{key}`; add `{key} = \"…\"`"),
        _ if !message.starts_with("invalid type") => message.to_owned(),
        _ if line.starts_with("[[") && !repeats => format!("there is only one of this table; write `[{heading}]`"),
        _ if line.starts_with('[') && repeats => format!("there can be many of this table; write `[[{heading}]]`"),
        _ if line.starts_with("[route.") && message.ends_with("a sequence") => {
            "this table belongs to a route; write [[route]] above it".to_owned()
        }
        _ if line.starts_with("[write.") && message.ends_with("a sequence") => {
            "this table belongs to a write rule; write [[write]] above it".to_owned()
        }
        // serde repeats the value, which may have come from a variable.
        _ => format!("this value must be {}", message.rsplit(", expected ").next().unwrap_or(message)),
    }
}

fn unknown_key(key: &str, allowed: &[&str]) -> String {
    let spelling = key.to_lowercase().replace('-', "_");
    let homes = tables().into_iter().filter(|(_, keys)| keys.iter().any(|known| known == key));
    let homes: Vec<&str> = homes.map(|(heading, _)| heading).collect();
    let likeness = |known: &&str| strsim::normalized_damerau_levenshtein(&spelling, known);
    let nearest = allowed.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|known| likeness(known) > 0.65) {
        _ if !homes.is_empty() => format!("`{key}` is in the wrong table; it belongs {}", homes.join(" or ")),
        Some(known) => format!("unknown key `{key}`; did you mean `{known}`?"),
        None => format!("unknown key `{key}`; the keys here are {}", allowed.join(", ")),
    }
}
