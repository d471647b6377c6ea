//! `[route.fields]`: what a listed query depends on, and who shares it.

use serde_json::{Value, json};

use crate::database::{self, following, postgres_with_shops};
use crate::graphql::{post, send, server};
use crate::harness::*;

const ROUTE: &str = "[[route]]\npath = '/graphql'\ngraphql = true\nttl = '1h'\n";
const FIELDS: &str = "
    [route.fields]
    shop = { depends_on = ['shops.id = {arg:id}'] }
    reviews = { depends_on = ['reviews'] }
    nodes = {}
    me = { personal = true }
    isFavourite = { personal = true }
";

async fn explain(seawall: &Seawall, document: &str) -> Value {
    let body = json!({ "query": document }).to_string();
    let pairs = [("url", "/graphql"), ("method", "POST"), ("body", &body)];
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    seawall.admin("GET", &format!("/explain?{query}")).await.json()
}

#[tokio::test]
async fn a_listed_query_depends_on_what_its_fields_name() {
    let postgres = postgres_with_shops().await;
    let upstream = Upstream::answering(server).await;
    let seawall = following(&upstream, &database::config(&postgres.url(), &format!("{ROUTE}{FIELDS}"))).await;
    let by_variable = json!({ "query": "query($id: Int) { shop(id: $id) { name } }", "variables": { "id": 2 } });
    let reads = [
        ("first", send(&seawall, "{ reviews: shop(id: 1) { name } }")),
        ("second", post(&seawall, &by_variable)),
        ("batch", post(&seawall, json!([{ "query": "{ shop(id: 3) { name } }" }, by_variable]))),
        ("any", send(&seawall, "{ shop { name } }")),
        ("reviews", send(&seawall, "{ shop(id: 3) { ...F } } fragment F on Shop { reviews { nodes { id } } }")),
        ("unlisted", send(&seawall, "{ shop(id: 3) { owner { name } } }")),
    ];
    let changes = [
        ("SELECT 1", ""),
        ("UPDATE shops SET name = 'c' WHERE id = 1", "first any unlisted"),
        ("DELETE FROM shops WHERE id = 2", "second batch any unlisted"),
        ("INSERT INTO reviews VALUES (3, 1)", "reviews unlisted"),
        ("INSERT INTO sessions VALUES (1)", "unlisted"),
    ];
    for (sql, expected) in changes {
        for (_, read) in &reads {
            repeat_until(read.clone(), Response::is_hit).await;
        }
        postgres.sql(sql).await;
        send(&seawall, "mutation { change }").await;
        let mut ended = Vec::new();
        for (name, read) in &reads {
            if !read.clone().await.is_hit() {
                ended.push(*name);
            }
        }
        assert_eq!(ended.join(" "), expected, "{sql}");
    }

    let own = reads[0].1.clone().header("authorization", "Bearer ann");
    repeat_until(own.clone(), Response::is_hit).await;
    send(&seawall, "mutation { logOut }").header("authorization", "Bearer ann").await;
    assert!(!own.await.is_hit());

    let found = explain(&seawall, "{ shop(id: 3) { owner { name } } }").await;
    assert_eq!(found["depends_on"], json!(["every table"]));
    assert!(found["advice"].to_string().contains("would buy hits: owner"), "{found}");
    let metrics = seawall.admin("GET", "/metrics").await;
    assert!(metrics.text().contains(r#"seawall_graphql_unlisted_fills_total{route="/graphql",field="owner"}"#));
}

#[tokio::test]
async fn a_field_depends_on_less_with_the_named_arguments_and_beneath_a_null() {
    let postgres = postgres_with_shops().await;
    let upstream =
        Upstream::answering(|_| Reply::json(r#"{"data":{"list":[],"review":null,"other":{"b":null}}}"#)).await;
    let fields = "[route.fields]
        review = {}
        other = {}
        shop = { depends_on = ['shops.id = {response:$..shop.id}'] }
        list = { depends_on = ['shops'], narrow = [{ only = ['first', 'by=NAME'], depends_on = ['shops(name)'] }] }";
    let seawall = following(&upstream, &database::config(&postgres.url(), &format!("{ROUTE}{fields}"))).await;
    let by = |value| json!({ "query": "query($by: Order) { list(by: $by) { id } }", "variables": { "by": value } });
    let reads = [
        (send(&seawall, "{ list(first: 2, by: NAME) { id } }"), true),
        (post(&seawall, by(json!("NAME"))), true),
        (post(&seawall, by(json!(["NAME", "SEEN"]))), false),
        (send(&seawall, "{ list(by: NAME, where: { seen: 1 }) { id } }"), false),
        (send(&seawall, "{ list { id } }"), false),
        (send(&seawall, "{ review { shop { id } a: shop { id } } }"), true),
        (send(&seawall, "{ other { b: shop { id } } }"), false),
    ];
    for (read, _) in &reads {
        repeat_until(read.clone(), Response::is_hit).await;
    }
    postgres.sql("UPDATE shops SET seen = 1").await;
    send(&seawall, "mutation { change }").await;
    for (index, (read, is_spared)) in reads.into_iter().enumerate() {
        assert_eq!(read.await.is_hit(), is_spared, "read {index}");
    }
}

#[tokio::test]
async fn the_ids_of_one_query_in_a_batch_do_not_stand_for_another() {
    let postgres = postgres_with_shops().await;
    let upstream = Upstream::answering(|call| {
        let second = if call.text().contains("name") { json!({ "name": "b" }) } else { json!({ "id": 3 }) };
        Reply::json(json!([{ "data": { "top": { "id": 1 } } }, { "data": { "top": second } }]).to_string())
    })
    .await;
    let route = format!("{ROUTE}fields.top = {{ depends_on = ['shops.id = {{response:$.data.top.id}}'] }}");
    let seawall = following(&upstream, &database::config(&postgres.url(), &route)).await;
    let batch = |second| post(&seawall, json!([{ "query": "{ top { id } }" }, { "query": second }]));
    let (with_ids, without) = (batch("{ top(skip: 1) { id } }"), batch("{ top(skip: 1) { name } }"));
    for read in [&with_ids, &without] {
        repeat_until(read.clone(), Response::is_hit).await;
    }
    postgres.sql("UPDATE shops SET name = 'c' WHERE id = 2").await;
    send(&seawall, "mutation { change }").await;
    assert_eq!((with_ids.await.is_hit(), without.await.is_hit()), (true, false));
}

#[tokio::test]
async fn a_large_result_is_stored_under_a_tag_from_its_body() {
    let rows = vec![json!({ "n": 1 }); 90_000];
    let body = json!({ "data": { "id": 1, "rows": rows } }).to_string();
    let upstream = Upstream::answering(move |_| Reply::json(body.clone())).await;
    let seawall = Seawall::start(&upstream, &format!("{ROUTE}tags = ['x:{{response:$.data.id}}']")).await;
    assert!(send(&seawall, "{ id rows { n } }").await.was_stored());
}

#[tokio::test]
async fn an_alias_hides_no_row_from_a_path_into_the_response() {
    let postgres = postgres_with_shops().await;
    let upstream = Upstream::answering(|_| Reply::json(r#"{"data":{"best":{"id":1},"other":{"key":2}}}"#)).await;
    let route = format!("{ROUTE}fields.top = {{ depends_on = ['shops.id = {{response:$..id}}'] }}");
    let seawall = following(&upstream, &database::config(&postgres.url(), &route)).await;
    let whole = send(&seawall, "{ best: top { id } }");
    let hiding = send(&seawall, "{ best: top { id } other: top(skip: 1) { key: id } }");
    for read in [&whole, &hiding] {
        repeat_until(read.clone(), Response::is_hit).await;
    }
    postgres.sql("UPDATE shops SET name = 'c' WHERE id = 2").await;
    send(&seawall, "mutation { change }").await;
    assert_eq!((whole.await.is_hit(), hiding.await.is_hit()), (true, false));
}

#[tokio::test]
async fn only_a_listed_query_without_a_personal_field_is_shared() {
    let upstream = Upstream::answering(|call| {
        let role = if call.header("authorization").is_some() { "staff" } else { "guest" };
        let is_personal = ["me", "isFavourite", "owner"].iter().any(|field| call.text().contains(field));
        let caller = call.header("authorization").filter(|_| is_personal);
        Reply::json(json!({ "data": { "role": role, "caller": caller } }))
    })
    .await;
    let auth = "[auth]\ncheck = '/graphql'\nbody = '{\"query\":\"{ role }\"}'\nttl = '1h'\n";
    let config = format!("{auth}{ROUTE}shared_by = '{{auth:$.data.role}}'{FIELDS}");
    let seawall = Seawall::start(&upstream, &config).await;
    let ask = |document, caller: usize| send(&seawall, document).header("authorization", format!("Bearer {caller}"));
    let mut caller = 0;
    eventually("a new caller to get a hit", async || {
        caller += 1;
        ask("{ shop(id: 1) { id } }", caller).await.is_hit()
    })
    .await;
    for document in ["{ me { id } }", "{ shop(id: 1) { id: isFavourite } }", "{ shop(id: 1) { owner { id } } }"] {
        for caller in [1, 2] {
            assert_eq!(ask(document, caller).await.json()["data"]["caller"], format!("Bearer {caller}"));
            assert!(ask(document, caller).await.is_hit(), "{document}");
        }
    }
}

#[tokio::test]
async fn a_shared_route_forwards_a_personal_query_with_its_credentials() {
    let upstream = Upstream::answering(server).await;
    let seawall = Seawall::start(&upstream, &format!("{ROUTE}shared = true{FIELDS}")).await;
    for caller in ["ann", "bob"] {
        send(&seawall, "{ me { id } }").header("authorization", caller).await;
        assert_eq!(upstream.last_call().header("authorization"), Some(caller));
    }
}

#[tokio::test]
async fn explain_speaks_of_operations_and_fields() {
    let upstream = Upstream::answering(server).await;
    let seawall = Seawall::start(&upstream, &format!("{ROUTE}{FIELDS}")).await;
    let document = r#"query Shop { shop(id: "secret") { owner { id } tags { id } } }"#;
    send(&seawall, document).await;
    let found = explain(&seawall, document).await;
    assert_eq!(found["decision"], "hit");
    assert_eq!(found["graphql"], json!(["operation: Shop", "not listed, because [route.fields] lacks owner, tags"]));
    assert!(!found.to_string().contains("secret"));
    let found = explain(&seawall, "mutation Like { like }").await;
    assert_eq!(found["decision"], "write");
    assert_eq!(found["graphql"], json!(["operation: Like", "a write, because it has a mutation"]));
}

#[tokio::test]
async fn a_mistake_in_the_fields_is_named_with_its_line() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("seawall.toml");
    let mistakes = [
        ("graphql = true", "fields.a = { depends_on = ['shops.id = {id}'] }", "write `{arg:id}`"),
        ("graphql = true", "fields.a = { personl = true }", "did you mean `personal`"),
        ("graphql = true", "fields.a = 'shops'", "a table such as"),
        ("graphql = true", "fields.'Shop.owner' = {}", "the field's name alone"),
        ("graphql = true", "tags = ['shop:{arg:id}']", "under [route.fields]"),
        ("ttl = '1m'", "fields.a = {}", "add `graphql = true`"),
    ];
    for (setting, mistake, fix) in mistakes {
        std::fs::write(&file, format!("upstream.url = 'http://app'\n[[route]]\npath = '/q'\n{setting}\n{mistake}"))
            .unwrap();
        let (code, output) = run(&["check", file.to_str().unwrap()]).await;
        assert!(code == 2 && output.contains("seawall.toml:5") && output.contains(fix), "{output}");
    }
}
