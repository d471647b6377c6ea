//! What a route's `error_when`, `null_when`, `tags` and `depends_on` make of a response's body.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header};
use serde_json::Value;

use super::download::CompleteResponse;
use super::graphql;
use super::request::Read;
use crate::base::memory::BUDGET;
use crate::cache::outcome::Reason;
use crate::cache::storing::is_null;
use crate::database::{Database, Dependencies};
use crate::json::{Document, JsonRule, Wanted};
use crate::message::coding::Unreadable;
use crate::message::fields::is_json;
use crate::patterns::template::{PastLimits, Scope, Template};
use crate::routes::graphql::response::{WANTED, is_success};
use crate::upstream::inspect::inspect;

pub struct BodyFindings {
    pub is_null: bool,
    /// The names of its tags, and what it depends on in the database.
    pub tags: Result<(Vec<String>, Dependencies), Reason>,
}

/// An error is the reason why the body may not be stored.
pub async fn apply(
    database: Option<&'static Database>,
    read: &Arc<Read>,
    response: &CompleteResponse,
) -> Result<BodyFindings, Reason> {
    let (rules, CompleteResponse { head, body, is_revalidated, .. }) = (&read.route.rules, response);
    // A real 404 or 500 means what its status says, whatever its body holds.
    let has_content = head.status.is_success() && !body.is_empty();
    let is_graphql = read.graphql().is_some();
    if is_graphql && (head.status != StatusCode::OK || !has_content) {
        return Err(Reason::Status);
    }
    // A server that fails halfway may still end its message properly, and then only the JSON shows the cut.
    let may_be_cut = !is_revalidated && !head.headers.contains_key(header::CONTENT_LENGTH) && is_json(&head.headers);
    let may_hide_an_error = rules.error_when.is_some() && is_json(&head.headers);
    let must_be_json = is_graphql || may_be_cut || may_hide_an_error || rules.tags.iter().any(Template::reads_response);
    let has_filters = rules.error_when.is_some() || rules.null_when.is_some();
    let has_templates = rules.templates().any(Template::reads_response);
    if has_templates && is_null(head.status) {
        // It shows no row, which is more than can be said of a body that is not read.
        return Ok(BodyFindings { is_null: false, tags: tags(database, read, Some(&Value::Null.into())) });
    }
    if !has_content || !(must_be_json || has_filters || has_templates) {
        return findings(database, read, None);
    }
    let filters = rules.error_when.iter().chain(&rules.null_when).map(JsonRule::wanted);
    let filters = filters.chain(is_graphql.then_some(&*WANTED));
    let mut wanted: Wanted = filters.chain(rules.templates().flat_map(Template::wanted_of_response)).collect();
    if is_graphql && database.is_some() && rules.do_fields_read_response() {
        // To see which of the query's fields were resolved.
        wanted = Wanted::everything();
    }
    let owned_read = read.clone();
    match inspect(&head.headers, body, &wanted, move |document| findings(database, &owned_read, Some(&document))).await
    {
        Ok(findings) => findings,
        Err(Unreadable::NotJson) if !must_be_json => findings(database, read, None),
        Err(why) => Err(why.into()),
    }
}

fn findings(database: Option<&Database>, read: &Read, body: Option<&Document>) -> Result<BodyFindings, Reason> {
    let matches = |rule: &Option<JsonRule>| rule.as_ref().zip(body).is_some_and(|(rule, body)| rule.matches(body));
    if matches(&read.route.rules.error_when) {
        return Err(Reason::ErrorWhen);
    }
    if read.graphql().is_some_and(|query| !is_success(StatusCode::OK, body, query.batch)) {
        return Err(Reason::GraphqlErrors);
    }
    Ok(BodyFindings { is_null: matches(&read.route.rules.null_when), tags: tags(database, read, body) })
}

fn tags(
    database: Option<&Database>,
    read: &Read,
    response: Option<&Document>,
) -> Result<(Vec<String>, Dependencies), Reason> {
    let (rules, request, mut names) = (&read.route.rules, &read.request, Vec::new());
    if rules.tags.is_empty() && database.is_none() && read.graphql().is_none() {
        return Ok((names, Dependencies::default()));
    }
    let mut request_body = None;
    if !request.body.is_empty() && rules.templates().any(Template::reads_request) {
        let wanted = rules.templates().flat_map(Template::wanted_of_request).collect();
        request_body = Some(Document::read(&HeaderMap::new(), &request.body, &wanted, BUDGET.empty())?);
    }
    let parameters = rules.path.capture_for_tags(request.head.uri.path());
    let scope = Scope::new(&parameters, request.head.uri.query(), &request.head.headers);
    let scope = Scope { request: request_body.as_ref(), response, ..scope };
    for template in &rules.tags {
        names.extend(template.expand_tags(&scope).map_err(|PastLimits| Reason::TooManyTags)?);
    }
    if let Some(query) = read.graphql() {
        return Ok((names, graphql::dependencies(database, rules, query, &scope)));
    }
    let dependencies = database.map(|database| database.dependencies(read.route.depends_on(&request.head), &scope));
    Ok((names, dependencies.unwrap_or_default()))
}
