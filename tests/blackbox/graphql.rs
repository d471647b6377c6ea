//! GraphQL: queries are reads, and all else is a write.

use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use crate::harness::*;

/// Without `settle`, what is fetched right after a write would end by itself.
const ROUTE: &str =
    "[[write]]\npath = '/{*all}'\nsettle = '0s'\n[[route]]\npath = '/graphql'\ngraphql = true\nttl = '5m'\n";

/// Gives each call new data. A test asks for another answer in `Answer-Status` and `Answer-Body`.
pub fn server(call: Call) -> Reply {
    let result = json!({ "data": { "call": call.nth } });
    let usual = match serde_json::from_slice(&call.body) {
        Ok(Value::Array(members)) => json!(vec![result; members.len()]),
        _ => result,
    };
    let status = call.header("answer-status").map_or(200, |status| status.parse().unwrap());
    let body = call.header("answer-body").map_or(usual.to_string(), str::to_owned);
    Reply::status(status).header("content-type", "application/json").body(body)
}

async fn start(config: &str) -> (Upstream, Seawall) {
    let upstream = Upstream::answering(server).await;
    let seawall = Seawall::start(&upstream, config).await;
    (upstream, seawall)
}

pub fn post(seawall: &Seawall, body: impl ToString) -> Request {
    seawall.request("POST", "/graphql").json(body)
}

pub fn send(seawall: &Seawall, document: &str) -> Request {
    post(seawall, json!({ "query": document }))
}

fn answered(request: Request, status: u16, body: &str) -> Request {
    request.header("answer-status", status).header("answer-body", body)
}

fn hash_of(document: &str) -> Value {
    let hash: String = Sha256::digest(document).iter().map(|byte| format!("{byte:02x}")).collect();
    json!({ "persistedQuery": { "version": 1, "sha256Hash": hash } })
}

/// Whether the request ends a stored query. It is sent by another caller than the one who reads.
async fn invalidates(seawall: &Seawall, request: Request) -> bool {
    let read = send(seawall, "{ posts { id } }").header("authorization", "Bearer reader");
    repeat_until(read.clone(), Response::is_hit).await;
    assert!(!request.await.is_hit());
    !read.await.is_hit()
}

#[tokio::test]
async fn a_path_that_ends_in_graphql_loses_no_mutation() {
    let lists_post = |path| format!("[[route]]\npath = '{path}'\nmethods = ['POST']\nttl = '5m'\nshared = true\n");
    for config in [lists_post("/api/graphql"), lists_post("/api/{name}"), lists_post("/{*rest}"), CATCH_ALL.into()] {
        let (upstream, seawall) = start(&config).await;
        for path in ["/api/graphql", "/api/GraphQL/"] {
            let send = |document| seawall.request("POST", path).json(json!({ "query": document }));
            let before = upstream.count();
            for _ in 0..3 {
                send("mutation { like(id: 7) }").await;
            }
            assert_eq!(upstream.count(), before + 3, "{config}");
        }
        let send = |document| seawall.request("POST", "/api/graphql").json(json!({ "query": document }));
        assert!(send("{ likes }").await.was_stored(), "{config}");
        assert!(send("{ likes }").await.is_hit());
        send("mutation { like(id: 7) }").await;
        assert!(!send("{ likes }").await.is_hit());
    }
}

#[tokio::test]
async fn spellings_of_a_query_share_an_entry_and_the_upstream_gets_the_original() {
    let (upstream, seawall) = start(ROUTE).await;
    let original = r#"{ "query": "query Q { post(id: $id),\n title } # hello", "variables": {"id": 1, "b": 2} }"#;
    assert!(post(&seawall, original).await.was_stored());
    assert_eq!(upstream.last_call().text(), original);
    let respelled = |id| format!(r#"{{"variables":{{"b":2,"id":{id}}},"query":"query Q{{post(id:$id)title}}"}}"#);
    assert!(post(&seawall, respelled(1)).await.is_hit());
    assert!(!post(&seawall, respelled(2)).await.is_hit());
    assert!(!post(&seawall, respelled(1)).header("authorization", "Bearer ann").await.is_hit());
    assert!(!seawall.request("POST", "/graphql?locale=de").json(respelled(1)).await.is_hit());
}

#[tokio::test]
async fn a_get_is_a_read_only_for_a_query() {
    let (upstream, seawall) = start(ROUTE).await;
    assert!(seawall.get("/graphql?query=%7Ba%7D&locale=de").await.was_stored());
    assert_eq!(upstream.last_call().target, "/graphql?query=%7Ba%7D&locale=de");
    assert!(seawall.get("/graphql?locale=de&query=%7B+a+%7D").await.is_hit());
    assert!(!seawall.get("/graphql?query=%7Ba%7D&locale=fr").await.is_hit());
    assert!(!seawall.get("/graphql?query=%7Bb%7D&locale=de").await.is_hit());
    for _ in 0..2 {
        assert!(invalidates(&seawall, seawall.get("/graphql?query=mutation%7Ba%7D")).await);
        assert!(!invalidates(&seawall, seawall.get("/graphql")).await);
    }
}

#[tokio::test]
async fn whatever_may_be_a_mutation_arrives_whole_and_ends_every_entry() {
    let (upstream, seawall) = start(&format!("[cache]\nmax_body = '4KiB'\n{ROUTE}")).await;
    let typed = |kind| seawall.request("POST", "/graphql").header("content-type", kind);
    let large = json!({ "query": format!("{{ a }} #{}", "7".repeat(100_000)) }).to_string();
    let bodies = [
        r#"{"query":"mutation { deletePost(id: 7) }"}"#,
        r#"[{"query":"{ a }"},{"query":"mutation { a }"}]"#,
        r#"{"query":"{ a }","query":"mutation { a }"}"#,
        r#"{"documentId":"7"}"#,
        &large,
    ];
    for body in bodies.repeat(2) {
        assert!(invalidates(&seawall, post(&seawall, body)).await, "{body:.80}");
        assert_eq!(upstream.calls()[upstream.count() - 2].text(), body);
    }
    assert!(invalidates(&seawall, typed("application/x-www-form-urlencoded").body("query=%7Ba%7D")).await);
    assert!(invalidates(&seawall, typed("multipart/form-data; boundary=x").body("--x--")).await);
    assert!(invalidates(&seawall, seawall.get("/graphql?query=%7Ba%7D").json(bodies[0])).await);
    assert!(invalidates(&seawall, seawall.request("POST", "/graphql?query=mutation%7Ba%7D").json("{}")).await);
}

#[tokio::test]
async fn a_large_query_is_a_read() {
    let (_upstream, seawall) = start(ROUTE).await;
    let read = send(&seawall, &format!("{{ {} }}", "aFieldWithALongName ".repeat(5000)));
    assert!(read.clone().await.was_stored());
    assert!(read.await.is_hit());
}

#[tokio::test]
async fn a_write_to_any_path_ends_every_entry() {
    let (_upstream, seawall) = start(ROUTE).await;
    assert!(invalidates(&seawall, seawall.request("PUT", "/rest/posts/7").json("{}")).await);
    assert!(!invalidates(&seawall, answered(seawall.request("PUT", "/rest/posts/7"), 403, "")).await);
}

#[tokio::test]
async fn a_mutation_invalidates_unless_it_never_ran() {
    let (_upstream, seawall) = start(ROUTE).await;
    let answers = [
        (200, r#"{"data":null,"errors":[{}]}"#, true),
        (200, r#"{"errors":[{}]}"#, false),
        (400, r#"{"errors":[{}]}"#, false),
        (409, "", false),
        (400, r#"[{"errors":[{}]},{"data":{"a":1}}]"#, true),
        (500, "Oops", true),
    ];
    for (status, body, ran) in answers {
        let mutation = answered(send(&seawall, "mutation { a }"), status, body);
        assert_eq!(invalidates(&seawall, mutation).await, ran, "{status} {body}");
    }
}

#[tokio::test]
async fn only_a_200_with_data_and_no_errors_is_stored() {
    let (upstream, seawall) = start(ROUTE).await;
    let answers = [
        (200, r#"{"data":{"a":1},"errors":[{}]}"#),
        (200, r#"{"data":null}"#),
        (200, r#"{"data":{"a":1}"#),
        (200, "<html>"),
        (203, r#"{"data":{"a":1}}"#),
        (404, r#"{"data":{"a":1}}"#),
        (204, ""),
    ];
    for (status, body) in answers.repeat(2) {
        let before = upstream.count();
        let response = answered(send(&seawall, "{ a }"), status, body).await;
        assert_eq!((response.status, response.text(), upstream.count()), (status, body, before + 1));
    }
}

#[tokio::test]
async fn errors_are_found_in_a_compressed_answer() {
    let upstream = Upstream::answering(|call| {
        let body = if call.nth == 1 { r#"{"data":{},"errors":[{}]}"# } else { r#"{"data":{}}"# };
        Reply::ok(gzip(body.as_bytes())).header("content-encoding", "gzip")
    })
    .await;
    let seawall = Seawall::start(&upstream, ROUTE).await;
    let read = send(&seawall, "{ a }").header("accept-encoding", "gzip");
    assert!(!read.clone().await.was_stored());
    assert!(read.clone().await.was_stored());
    assert!(read.await.is_hit());
}

#[tokio::test]
async fn a_batch_of_queries_is_stored_only_if_each_succeeds() {
    let (_upstream, seawall) = start(ROUTE).await;
    let batch = post(&seawall, json!([{ "query": "{ a }" }, { "query": "{ b }" }]));
    assert!(!answered(batch.clone(), 200, r#"[{"data":{}},{"errors":[{}]}]"#).await.was_stored());
    assert!(batch.clone().await.was_stored());
    assert!(batch.await.is_hit());
}

#[tokio::test]
async fn subscriptions_and_deferred_queries_pass() {
    let (_upstream, seawall) = start(ROUTE).await;
    for document in ["subscription { a }", "{ ... @defer { a } }"].repeat(2) {
        assert!(!invalidates(&seawall, send(&seawall, document)).await, "{document}");
    }
}

#[tokio::test]
async fn a_deferred_mutation_streams_and_invalidates_again_at_its_end() {
    let rest = Barrier::new();
    let held = rest.clone();
    let upstream = Upstream::answering(move |call| {
        if !call.text().contains("mutation") {
            return server(call);
        }
        Reply::status(200).header("content-type", "multipart/mixed; boundary=-").chunk("a").pause(&held).chunk("b")
    })
    .await;
    let seawall = Seawall::start(&upstream, ROUTE).await;
    let mut mutation = send(&seawall, "mutation { first ... @defer { second } }").begin().await;
    mutation.read_head().await.unwrap();
    assert_eq!(mutation.read_piece().await.unwrap().unwrap(), b"a");
    let between = send(&seawall, "{ second }").await;
    rest.open();
    while mutation.read_piece().await.unwrap().is_some() {}
    assert_ne!(send(&seawall, "{ second }").await.text(), between.text());
}

#[tokio::test]
async fn persisted_queries_are_keyed_with_their_variables() {
    let (upstream, seawall) = start(ROUTE).await;
    let document = "query Post($id: ID) { post(id: $id) { title } }";
    let by_hash = |id| json!({ "extensions": hash_of(document), "variables": { "id": id } });
    assert!(invalidates(&seawall, post(&seawall, by_hash(1))).await);

    let mut registration = by_hash(1);
    registration["query"] = document.into();
    assert!(post(&seawall, registration).await.was_stored());
    assert!(post(&seawall, by_hash(1)).await.is_hit());
    assert!(post(&seawall, by_hash(2)).await.was_stored());

    let calls = upstream.count();
    let like = "mutation { like }";
    let unknown = post(&seawall, json!({ "extensions": hash_of(like) })).await;
    assert_eq!((unknown.status, upstream.count()), (200, calls));
    assert_eq!(unknown.json()["errors"][0]["message"], "PersistedQueryNotFound");
    post(&seawall, json!({ "query": like, "extensions": hash_of(like) })).await;
    for _ in 0..2 {
        assert!(invalidates(&seawall, post(&seawall, json!({ "extensions": hash_of(like) }))).await);
    }
}

#[tokio::test]
async fn a_client_that_sends_its_document_is_not_told_that_it_is_missing() {
    let upstream = Upstream::answering(|call| match call.text().contains("\"query\"") {
        true => server(call),
        false => Reply::json(r#"{"errors":[{"message":"PersistedQueryNotFound"}]}"#),
    })
    .await;
    let seawall = Seawall::start(&upstream, ROUTE).await;
    let whole = |id| json!({ "query": "{ a }", "extensions": hash_of("{ a }"), "variables": { "id": id } });
    post(&seawall, whole(1)).await;
    let by_hash = post(&seawall, json!({ "extensions": hash_of("{ a }"), "variables": { "id": 2 } }));
    assert!(by_hash.clone().await.text().contains("PersistedQueryNotFound"));
    assert!(post(&seawall, whole(2)).await.was_stored());
    assert!(by_hash.await.is_hit());
}

#[tokio::test]
async fn equal_queries_share_one_fetch() {
    let held = Barrier::new();
    let upstream = Upstream::answering(held.holding(server)).await;
    let seawall = Seawall::start(&upstream, ROUTE).await;
    seawall.together(&upstream, &held, ["{a}", "{ a }", "{a,}"].map(|document| send(&seawall, document))).await;
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_write_ends_the_entries_of_every_instance() {
    let redis = Redis::start(Deployment::Single).await;
    let upstream = Upstream::answering(server).await;
    let reader = Seawall::start(&upstream, &format!("{}{ROUTE}", redis.config(""))).await;
    let writer = Seawall::start(&upstream, &format!("{}{ROUTE}", redis.config(""))).await;
    assert!(invalidates(&reader, send(&writer, "mutation { a }")).await);
    assert!(invalidates(&reader, writer.request("DELETE", "/rest/posts/7")).await);
}

#[tokio::test]
async fn a_write_does_not_escape_the_routes_limit() {
    let (_upstream, seawall) = start(&format!("{ROUTE}limit.rate = '1/h'")).await;
    assert_eq!(send(&seawall, "{ a }").await.status, 200);
    assert_eq!(post(&seawall, r#"{"query":"{ b }","extra":1}"#).await.status, 429);
}

#[tokio::test]
async fn a_query_can_be_kept_warm() {
    let (_upstream, seawall) = start(&format!("{ROUTE}[[warm]]\nurl = 'http://api/graphql?query=%7Ba%7D'")).await;
    assert!(seawall.get("/graphql?query=%7B+a+%7D").header("host", "api").await.is_hit());
}

#[tokio::test]
async fn metrics_name_a_bounded_number_of_operations() {
    let (_upstream, seawall) = start(ROUTE).await;
    for document in ["query Feed { a }", "query Feed { a }", "mutation Like { a }"] {
        send(&seawall, document).await;
    }
    for batch in 0..3 {
        let members = (0..250).map(|member| json!({ "query": format!("query Q{batch}x{member} {{ a }}") }));
        post(&seawall, Value::from_iter(members)).await;
    }
    let metrics = seawall.admin("GET", "/metrics").await;
    for (name, outcome, count) in [("Feed", "hit", 1), ("Like", "write", 1), ("(other)", "miss", 252)] {
        let line = format!(r#"operations_total{{route="/graphql",operation="{name}",outcome="{outcome}"}} {count}"#);
        assert!(metrics.text().lines().any(|known| known.ends_with(&line)), "{line}");
    }
}
