use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::documents::sha256_hex;
use super::envelope::MAX_BATCH;
use super::operation::{MAX_DEPTH, MAX_TOKENS};
use super::*;
use crate::base::digest::Key;
use crate::{headers, seeded};

const JSON: &[(&str, &str)] = &[("content-type", "application/json")];

fn endpoint() -> GraphqlEndpoint {
    let group = ["post", "posts", "author"].map(|name| (name.to_owned(), FieldScope::Group));
    let personal = ["me", "email"].map(|name| (name.to_owned(), FieldScope::Personal));
    GraphqlEndpoint::new(group.into_iter().chain(personal).collect())
}

fn send(endpoint: &GraphqlEndpoint, method: &str, target: &str, fields: &[(&str, &str)], body: &str) -> GraphqlRequest {
    let (mut head, ()) = http::Request::builder().method(method).uri(target).body(()).unwrap().into_parts();
    head.headers = headers(fields);
    endpoint.classify(&head, &Bytes::from(body.to_owned()))
}

fn post(body: impl ToString) -> GraphqlRequest {
    send(&endpoint(), "POST", "/graphql", JSON, &body.to_string())
}

fn get(query: &str) -> GraphqlVerdict {
    send(&endpoint(), "GET", &format!("/graphql?{query}"), &[], "").verdict
}

fn document(text: &str) -> GraphqlRequest {
    post(json!({ "query": text }))
}

#[track_caller]
fn key(request: GraphqlRequest) -> Key {
    let GraphqlVerdict::Read(key) = request.verdict else { panic!("{:?}", request.verdict) };
    key
}

fn hash_of(text: &str) -> Value {
    json!({ "persistedQuery": { "version": 1, "sha256Hash": sha256_hex(text) } })
}

#[test]
fn the_selected_operation_decides() {
    let both = "query Q { a } mutation M { b } subscription S { c }";
    let named = |name: Value| post(json!({ "query": both, "operationName": name })).verdict;
    assert!(matches!(named("Q".into()), GraphqlVerdict::Read(_)));
    assert_eq!(named("M".into()), GraphqlVerdict::Write(WriteCause::Mutation));
    assert_eq!(named("S".into()), GraphqlVerdict::Pass);
    for name in [Value::Null, "".into(), "q".into()] {
        assert_eq!(named(name), GraphqlVerdict::Write(WriteCause::Unparsable));
    }
    key(document("# mutation\nquery mutation { mutation(a: \"} mutation {\") }"));
}

#[test]
fn a_document_with_any_doubt_is_a_write() {
    let doubtful = [
        "",
        "{ a",
        "{ a } }",
        "{ ...Missing }",
        "{ a } type T { a: Int }",
        "{ ...F } fragment F on Q { a } fragment F on Q { b }",
        "#\u{2028}mutation\n{ a }",
        "{ post(id) }",
    ];
    for text in doubtful {
        assert_eq!(document(text).verdict, GraphqlVerdict::Write(WriteCause::Unparsable), "{text}");
    }
    let twice = json!({ "query": "query A { a } mutation A { b }", "operationName": "A" });
    assert_eq!(post(twice).verdict, GraphqlVerdict::Write(WriteCause::Unparsable));
}

#[test]
fn an_envelope_with_any_doubt_is_a_write() {
    let doubtful = [
        r#"{"query":"{a}","query":"{a}"}"#,
        r#"{"query":"{a}","quer\u0079":"mutation{a}"}"#,
        r#"{"query":"{a}","Query":"mutation{a}"}"#,
        r#"{"query":"{a}","documentId":null}"#,
        r#"{"query":"{a}","variables":{"a":1,"a":2}}"#,
        r#"{"query":"{a}","variables":[]}"#,
        r#"{"query":["{a}"]}"#,
        r#"{"query":"{a}"}{"query":"mutation{a}"}"#,
        r#"[["{a}"]]"#,
        "[]",
        "{}",
    ];
    for body in doubtful {
        assert_eq!(post(body).verdict, GraphqlVerdict::Write(WriteCause::Ambiguous), "{body}");
    }
}

#[test]
fn only_plain_json_or_graphql_is_read() {
    let verdict = |fields: &[_], body| send(&endpoint(), "POST", "/graphql", fields, body).verdict;
    let body = r#"{"query":"{a}"}"#;
    let read = post(body).verdict;
    assert_eq!(verdict(&[("content-type", "Application/JSON; charset=UTF-8")], body), read);
    assert_eq!(verdict(&[("content-type", "application/graphql")], "{a}"), read);
    let others: [&[_]; 6] = [
        &[],
        &[("content-type", "application/x-www-form-urlencoded")],
        &[("content-type", "multipart/form-data; boundary=x")],
        &[("content-type", "application/json; charset=utf-7")],
        &[JSON[0], ("content-type", "text/plain")],
        &[JSON[0], ("content-encoding", "gzip")],
    ];
    for fields in others {
        assert_eq!(verdict(fields, body), GraphqlVerdict::Write(WriteCause::NotJson), "{fields:?}");
    }
    assert_eq!(
        send(&endpoint(), "GET", "/graphql?query={a}", JSON, body).verdict,
        GraphqlVerdict::Write(WriteCause::NotJson)
    );
}

#[test]
fn a_url_may_not_compete_with_the_body() {
    let verdict = |query| send(&endpoint(), "POST", &format!("/graphql?{query}"), JSON, r#"{"query":"{a}"}"#).verdict;
    assert!(matches!(verdict("locale=de&op=A"), GraphqlVerdict::Read(_)));
    for query in ["query=x", "operationName=M", "a=1;query=x", "QUERY=x", "%71uery=x", "query%5B%5D=x", "doc_id=1"] {
        assert_eq!(verdict(query), GraphqlVerdict::Write(WriteCause::Ambiguous), "{query}");
    }
}

#[test]
fn a_get_is_read_like_a_post() {
    let posted = post(json!({ "query": "{ a }", "variables": { "b": "c d" } })).verdict;
    assert_eq!(get("query=%7B+a%20%7D&locale=de&variables=%7B%22b%22:%22c+d%22%7D"), posted);
    assert_eq!(other_parameters("query=a&locale=de&variables&x"), "locale=de&x");
    assert_eq!(get("query=mutation{a}"), GraphqlVerdict::Write(WriteCause::Mutation));
    for query in ["query={a}&query={a}", "query={a}%23;query=b", "query={a}%23%zz", "query={a}%23%ff", "id=7"] {
        assert_eq!(get(query), GraphqlVerdict::Write(WriteCause::Ambiguous), "{query}");
    }
    assert_eq!(send(&endpoint(), "GET", "/graphql", &[], "").verdict, GraphqlVerdict::Pass);
}

#[test]
fn a_key_holds_what_the_answer_depends_on_and_no_more() {
    let plain = key(post(r#"{"query":"{a(x:\"1 2\")b}","variables":{"a":1,"b":2}}"#));
    let respelled = r#"{"variables": {"b": 2, "a": 1}, "extensions": null, "query": "{ a(x: \"1 2\"), # c\r\n b }"}"#;
    assert_eq!(key(post(respelled)), plain);
    let others = [
        r#"{"query":"{a(x:\"1  2\")b}","variables":{"a":1,"b":2}}"#,
        r#"{"query":"{a(x:\"1 2\")b}","variables":{"a":2,"b":1}}"#,
        r#"{"query":"{a(x:\"1 2\")b}","variables":{"a":"1","b":2}}"#,
        r#"{"query":"{a(x:\"1 2\")b}","variables":{"a":1},"extensions":{"b":2}}"#,
        r#"[{"query":"{a(x:\"1 2\")b}","variables":{"a":1,"b":2}}]"#,
    ];
    for body in others {
        assert_ne!(key(post(body)), plain, "{body}");
    }
    assert_ne!(key(document("{a b}")), key(document("{ab}")));
    let named = |name| key(post(json!({ "query": "query A { a } query B { b }", "operationName": name })));
    assert_ne!(named("A"), named("B"));
}

#[test]
fn a_batch_is_a_read_only_if_each_member_is() {
    let batch = |second| post(json!([{ "query": "{ a }" }, { "query": second }]));
    assert_eq!(batch("{ b }").batch, Some(2));
    assert_ne!(key(batch("{ b }")), key(batch("{ c }")));
    assert_eq!(batch("mutation { b }").verdict, GraphqlVerdict::Write(WriteCause::Mutation));
    assert_eq!(batch("{").verdict, GraphqlVerdict::Write(WriteCause::Unparsable));
    assert_eq!(batch("subscription { b }").verdict, GraphqlVerdict::Pass);
}

#[test]
fn a_deferred_query_passes_and_a_deferred_mutation_writes() {
    assert_eq!(document("{ a { ...F } } fragment F on A { ... @defer { b } }").verdict, GraphqlVerdict::Pass);
    assert_eq!(document("{ a @stream { b } }").verdict, GraphqlVerdict::Pass);
    assert_eq!(document("mutation { a { ... @defer { b } } }").verdict, GraphqlVerdict::Write(WriteCause::Mutation));
}

#[test]
fn a_hash_is_known_once_it_has_been_checked() {
    let endpoint = endpoint();
    let post = |body: Value| send(&endpoint, "POST", "/graphql", JSON, &body.to_string());
    let text = "query Q($id: ID) { persisted(id: $id) } mutation M { like }";
    let by_hash = |name, id| json!({ "extensions": hash_of(text), "operationName": name, "variables": { "id": id } });
    let forged = json!({ "query": "query Q { a }", "operationName": "Q", "extensions": hash_of(text) });
    assert_eq!(post(forged).verdict, GraphqlVerdict::Write(WriteCause::WrongHash));
    assert_eq!(post(by_hash("Q", 1)).verdict, GraphqlVerdict::Write(WriteCause::UnknownHash));

    let mut whole = by_hash("Q", 1);
    whole["query"] = text.into();
    let registration = post(whole.clone());
    assert_eq!(post(by_hash("Q", 1)).verdict, registration.verdict);
    assert_ne!(key(post(by_hash("Q", 1))), key(post(by_hash("Q", 2))));
    assert_eq!(post(by_hash("M", 1)).verdict, GraphqlVerdict::Write(WriteCause::Mutation));

    let mut from_urql = whole.clone();
    from_urql["extensions"]["persistedQuery"]["miss"] = true.into();
    key(post(from_urql));

    let unknown = json!({ "extensions": hash_of("{ neverSent }") });
    assert_eq!(post(unknown.clone()).verdict, GraphqlVerdict::Write(WriteCause::UnknownHash));
    endpoint.note_success(&registration);
    assert_eq!(post(unknown.clone()).verdict, GraphqlVerdict::PersistedQueryNotFound);
    assert_eq!(post(json!([unknown, by_hash("M", 1)])).verdict, GraphqlVerdict::PersistedQueryNotFound);
    assert_eq!(post(json!([unknown, whole])).verdict, GraphqlVerdict::Write(WriteCause::UnknownHash));
}

#[test]
fn a_request_past_a_limit_is_a_write() {
    let nested = |depth| document(&format!("{}{}", "{a".repeat(depth), "}".repeat(depth)));
    key(nested(MAX_DEPTH));
    let past = [
        nested(MAX_DEPTH + 1),
        document(&format!("{{post(a:{}1{})}}", "[".repeat(5000), "]".repeat(5000))),
        document(&format!("{{{}}}", "a ".repeat(MAX_TOKENS))),
        post(json!(vec![json!({ "query": "{a}" }); MAX_BATCH + 1])),
    ];
    for request in past {
        assert_eq!(request.verdict, GraphqlVerdict::Write(WriteCause::TooLarge));
    }
}

#[test]
fn fragments_that_multiply_or_loop_are_read_once() {
    let chain: String = (0..500).map(|n| format!("fragment F{n} on Q{{...F{0} post{{...F{0}}}}}", n + 1)).collect();
    let request = document(&format!("{{...F0}} {chain} fragment F500 on Q {{ ...F0 email }}"));
    assert!(request.is_listed() && request.is_personal());
}

#[test]
fn a_query_is_listed_by_the_names_of_its_root_and_object_fields() {
    let unlisted = |text| document(text).operations().flat_map(|each| each.unlisted.clone()).collect::<Vec<_>>();
    assert!(document("{ __typename secret: post { title author { name } } }").may_be_shared());
    assert_eq!(unlisted("{ post: secret { title } count }"), ["count", "secret"]);
    assert_eq!(unlisted("{ post { ...F } ...F } fragment F on T { title ... on T { tags { a } } }"), ["tags", "title"]);
    assert!(!document("{ post { ...F } } fragment F on Post { author { name: email } }").may_be_shared());
    assert!(!post(json!([{ "query": "{ post { id } }" }, { "query": "{ me { id } }" }])).may_be_shared());
}

#[test]
fn an_argument_has_all_of_its_values_or_none() {
    let values = |arguments: &str, path: &str| {
        let text = format!("query($unset: ID = 5, $null: ID = 6) {{ post({arguments}) {{ id }} }}");
        let variables = json!({ "n": 7.0, "null": null, "list": [1, "b"], "where": { "id": { "eq": 9 } } });
        let mut values = Vec::new();
        post(json!({ "query": text, "variables": variables })).for_each_listed_field(|field| {
            values.extend(field.argument(path));
        });
        values.join(" ")
    };
    assert_eq!(values("id: 1 , other: 2", "id"), "1");
    assert_eq!(values(r#"id: ["\u0041\u{42}\uD83D\uDE00", """ b""", RED, true]"#, "id"), "AB😀  b RED true");
    assert_eq!(values("id: [$n, $unset, $list]", "id"), "7 5 1 b");
    assert_eq!(values("where: $where", "where.id.eq"), "9");
    assert_eq!(values("where: { id: $n }", "where.id"), "7");
    for missing in ["other: 1", "id: null", "id: $null", "id: $undefined", "id: [1, null]", "id: []", "id: $where"] {
        assert_eq!(values(missing, "id"), "", "{missing}");
    }
}

/// Text that a lexer must pass over, though it looks like an operation.
const IGNORED: &[&str] =
    &[" ", ",", "\n", "\r\n", "\u{feff}", "# query Q {\n", "# mutation M {\r", "#\"\n", "#\"\"\"\n"];
const SELECTIONS: &[&str] = &[
    "{ a }",
    "{ query mutation { query } }",
    r#"{ a(b: "} query Q { #") }"#,
    r#"{ a(b: "\\", c: "\"} mutation M {") }"#,
    r#"{ a(b: """ \""" } query Q { " """) }"#,
    "{ a(b: { query: [mutation] }) }",
];

/// An operation's keyword, name and text.
fn some_operation() -> impl Strategy<Value = (&'static str, &'static str, String)> {
    let keywords = select(&["", "query", "query", "mutation", "mutation", "subscription"][..]);
    let names = select(&["", "Q", "M", "query", "mutation"][..]);
    (keywords, names, select(IGNORED), select(IGNORED), select(SELECTIONS)).prop_map(|(keyword, name, a, b, set)| {
        let name = if keyword.is_empty() { "" } else { name };
        (keyword, name, format!("{a}{keyword}{b}{name}{a}{set}"))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    /// The generator knows which operation a server would run, without parsing anything.
    #[test]
    fn a_request_is_a_read_exactly_if_a_server_would_run_a_query(
        operations in prop::collection::vec(some_operation(), 1..4),
        name in prop::option::of(select(&["Q", "M", "query", "mutation"][..])),
        form in 0..4,
    ) {
        let text: String = operations.iter().map(|(_, _, text)| text.as_str()).collect();
        let mut body = json!({ "query": text, "operationName": name });
        let verdict = match form {
            0 => post(body).verdict,
            1 => post(json!([{ "query": "{ a }" }, body])).verdict,
            2 => {
                let mut url = form_urlencoded::Serializer::new(String::new());
                get(&url.append_pair("query", &text).extend_pairs(name.map(|name| ("operationName", name))).finish())
            }
            _ => {
                body["extensions"] = hash_of(&text);
                post(&body);
                body["query"].take();
                post(body).verdict
            }
        };
        let candidates = operations.iter().filter(|(_, own, _)| name.is_none_or(|name| name == *own));
        let keywords: Vec<&str> = candidates.map(|(keyword, _, _)| *keyword).collect();
        let names: std::collections::HashSet<&str> = operations.iter().map(|(_, name, _)| *name).collect();
        let runs_a_query = matches!(keywords[..], ["" | "query"]) && names.len() == operations.len();
        prop_assert_eq!(matches!(verdict, GraphqlVerdict::Read(_)), runs_a_query, "{}", text);
        if keywords.contains(&"mutation") {
            prop_assert!(matches!(verdict, GraphqlVerdict::Write(_)), "{}", text);
        }
    }

    #[test]
    fn no_text_after_the_word_mutation_makes_a_read(
        rest in r#"( |\{|\}|\(|\)|\[|\]|post|query|on|:|\$|\.\.\.|@|"|"""|\\u|\\|#|\n|1|=|é){0,14}"#
    ) {
        let verdict = document(&format!("mutation {rest}")).verdict;
        prop_assert!(matches!(verdict, GraphqlVerdict::Write(_)));
    }
}
