//! A GraphQL request as JSON, as a document and as a URL, and a response.
#![no_main]

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use seawall::base::memory::BUDGET;
use seawall::json::Document;
use seawall::routes::graphql::{FieldScope, GraphqlEndpoint, GraphqlVerdict, response};

static ENDPOINT: LazyLock<GraphqlEndpoint> = LazyLock::new(|| GraphqlEndpoint::new([("a".to_owned(), FieldScope::Group)].into()));

fn classify(request: http::request::Builder, body: &[u8]) -> Option<GraphqlVerdict> {
    let (head, ()) = request.body(()).ok()?.into_parts();
    let request = ENDPOINT.classify(&head, &Bytes::copy_from_slice(body));
    request.for_each_listed_field(|field| _ = (field.argument("id"), field.argument("id.id")));
    Some(request.verdict)
}

fn post(media_type: &str, body: &[u8]) -> Option<GraphqlVerdict> {
    classify(http::Request::post("/").header("content-type", media_type), body)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    post("application/json", input);
    classify(http::Request::get([b"/?", input].concat()), b"");
    if let Ok(document) = str::from_utf8(input) {
        let in_json = serde_json::json!({ "query": document }).to_string();
        assert_eq!(post("application/graphql", input), post("application/json", in_json.as_bytes()));
        let mutation = post("application/graphql", format!("mutation {document}").as_bytes());
        assert!(matches!(mutation, Some(GraphqlVerdict::Write(_))));
    }
    let body = Document::read(&HeaderMap::new(), input, &response::WANTED, BUDGET.empty()).ok();
    if response::is_success(StatusCode::OK, body.as_ref(), None) {
        assert!(response::may_have_run(StatusCode::OK, body.as_ref()));
    }
});
