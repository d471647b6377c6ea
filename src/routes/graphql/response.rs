//! What a GraphQL response says of itself. Only the top of its body is kept while it is read.

use std::sync::LazyLock;

use http::StatusCode;
use serde_json::Value;

use crate::json::{Document, Step, Wanted, elements};

/// What this module needs of a body: whether `data` is there, and whether `errors` has an element.
pub static WANTED: LazyLock<Wanted> = LazyLock::new(|| {
    let member = |name: &str| Step::Member(name.to_owned());
    Wanted::along(vec![
        vec![member("data")],
        vec![member("errors"), Step::Element(0)],
        vec![Step::Each, member("data")],
        vec![Step::Each, member("errors"), Step::Element(0)],
    ])
});

/// Whether it is a 200 in which each result has `data` and no `errors`. `batch` is the length of the request's batch.
pub fn is_success(status: StatusCode, body: Option<&Document>, batch: Option<usize>) -> bool {
    let Some(body) = body.map(Document::root) else { return false };
    status == StatusCode::OK
        && body.as_array().map(Vec::len) == batch
        && elements(body).iter().all(|result| has_data(result) && !has_errors(result))
}

/// False only if the response shows that no operation began. `body` is `None` if it could not be read as JSON.
pub fn may_have_run(status: StatusCode, body: Option<&Document>) -> bool {
    let results = body.map_or(&[][..], |body| elements(body.root()));
    if status.is_client_error() {
        // Servers give a whole batch the status of its one bad member, and run the others.
        return results.iter().any(has_data);
    }
    // A gateway that gave up waiting cannot know, whatever its body says.
    if matches!(status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT) {
        return true;
    }
    let was_refused = |result: &Value| has_errors(result) && result.get("data").is_none();
    results.is_empty() || !results.iter().all(was_refused)
}

/// The body that asks a client for the documents of its persisted queries.
pub fn persisted_query_not_found(batch: Option<usize>) -> String {
    const RESULT: &str =
        r#"{"errors":[{"message":"PersistedQueryNotFound","extensions":{"code":"PERSISTED_QUERY_NOT_FOUND"}}]}"#;
    match batch {
        Some(length) => format!("[{}]", vec![RESULT; length].join(",")),
        None => RESULT.to_owned(),
    }
}

fn has_data(result: &Value) -> bool {
    result.get("data").is_some_and(Value::is_object)
}

/// Some servers write `null` or `[]` for none.
fn has_errors(result: &Value) -> bool {
    result.get("errors").is_some_and(|errors| !errors.is_null() && !elements(errors).is_empty())
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::*;
    use crate::base::memory::BUDGET;

    /// Whether it is stored, and whether it invalidates.
    fn judged(status: u16, body: &str, batch: Option<usize>) -> (bool, bool) {
        let status = StatusCode::from_u16(status).unwrap();
        let body = Document::read(&HeaderMap::new(), body.as_bytes(), &WANTED, BUDGET.empty()).ok();
        (is_success(status, body.as_ref(), batch), may_have_run(status, body.as_ref()))
    }

    #[test]
    fn only_data_without_errors_is_a_success() {
        for body in [r#"{"data":{"posts":[]}}"#, r#"{"data":{"errors":[1]}}"#, r#"{"errors":[],"data":{"a":null}}"#] {
            assert_eq!(judged(200, body, None), (true, true), "{body}");
        }
        for body in [r#"{"data":{"a":1},"errors":[{}]}"#, r#"{"data":null}"#, "{}", "[]", r#"{"data":{"a":1}"#, "<p>"] {
            assert_eq!(judged(200, body, None), (false, true), "{body}");
        }
        assert_eq!(judged(203, r#"{"data":{}}"#, None), (false, true));
    }

    #[test]
    fn a_write_ran_unless_its_response_says_otherwise() {
        let refusal = r#"{"errors":[{"message":"no"}]}"#;
        assert_eq!(judged(200, refusal, None), (false, false));
        assert_eq!(judged(401, "Who are you?", None), (false, false));
        assert_eq!(judged(200, r#"{"errors":[{}],"data":null}"#, None), (false, true));
        assert_eq!(judged(500, "Oops", None), (false, true));
        assert_eq!(judged(504, refusal, None), (false, true));
    }

    #[test]
    fn a_batch_is_judged_by_each_result() {
        let mixed = r#"[{"errors":[{}]},{"data":{"like":true}}]"#;
        assert_eq!(judged(200, mixed, Some(2)), (false, true));
        assert_eq!(judged(400, mixed, Some(2)), (false, true));
        assert_eq!(judged(200, &persisted_query_not_found(Some(2)), Some(2)), (false, false));
        assert_eq!(judged(200, r#"[{"data":{}},{"data":{}}]"#, Some(2)), (true, true));
        assert_eq!(judged(200, r#"[{"data":{}}]"#, Some(2)), (false, true));
    }
}
