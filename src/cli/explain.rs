//! `seawall explain`: asks a running instance, and prints its answer for a person.

use http::Method;
use serde_json::Value;

use super::arguments::ExplainArguments;
use super::client;
use super::output::{Exit, print};
use crate::message::body::Body;

pub async fn run(arguments: ExplainArguments) -> Result<(), Exit> {
    let method = arguments.method.as_deref().unwrap_or(if arguments.data.is_some() { "POST" } else { "GET" });
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs([("url", arguments.url.as_str()), ("method", method)])
        .extend_pairs(arguments.data.iter().map(|body| ("body", body)))
        .extend_pairs(arguments.header.iter().map(|line| ("header", line)))
        .finish();
    let found = client::call(&arguments.admin, Method::GET, &format!("/explain?{query}"), Body::empty()).await?;
    if arguments.json {
        return print(format!("{found:#}\n"));
    }
    let mut table = String::new();
    for (label, lines) in rows(&found) {
        for (index, line) in lines.iter().enumerate() {
            table += &format!("{:<12}{}\n", if index == 0 { label } else { "" }, line.replace(char::is_control, " "));
        }
    }
    print(table)
}

fn rows(found: &Value) -> [(&'static str, Vec<String>); 13] {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let pair = |value: &Value, first: &str, second: &str| format!("{}: {}", text(&value[first]), text(&value[second]));
    let each = |name: &str, line: &dyn Fn(&Value) -> String| match &found[name] {
        Value::Null => Vec::new(),
        Value::Array(values) => values.iter().map(line).collect(),
        value => vec![line(value)],
    };
    let entry = |entry: &Value| {
        let [state, status, bytes, age, ttl] =
            ["state", "status", "bytes", "age_seconds", "ttl_seconds"].map(|name| text(&entry[name]));
        let left = if state == "fresh" { format!(", {ttl} s left") } else { String::new() };
        format!("{state}: status {status}, {bytes} bytes, {age} s old{left}")
    };
    let or_none = |lines: Vec<String>| if lines.is_empty() { vec!["none".to_owned()] } else { lines };
    [
        ("decision", vec![pair(found, "decision", "summary")]),
        ("route", or_none(each("route", &text))),
        ("key", each("key", &|part| pair(part, "name", "value"))),
        ("not in key", each("not_in_key", &text)),
        ("shared by", each("shared_by", &|sharing| pair(sharing, "verdict", "summary"))),
        ("graphql", each("graphql", &text)),
        ("gate", each("gate", &|gate| pair(gate, "verdict", "summary"))),
        ("database", each("database", &|stream| pair(stream, "verdict", "summary"))),
        ("depends on", each("depends_on", &text)),
        ("entry", or_none(each("entry", &entry))),
        ("reason", each("reason", &text)),
        ("fix", each("fix", &text)),
        ("advice", each("advice", &text).into_iter().filter(|note| !note.ends_with(&text(&found["fix"]))).collect()),
    ]
}
