//! What ends the entry of a GraphQL query.

use std::collections::HashSet;

use serde_json::Value;

use crate::cache::tag::Tag;
use crate::config;
use crate::config::dependency::Dependency;
use crate::database::{Database, Dependencies};
use crate::patterns::template::Scope;
use crate::routes::graphql::GraphqlRequest;

/// Past this many tags, a query depends on every table.
const MAX_TAGS: usize = 4000;

/// Without a database, any write. With one, what its fields name if all are listed, and otherwise every table.
pub fn dependencies(
    database: Option<&Database>,
    rules: &config::RouteSettings,
    request: &GraphqlRequest,
    scope: &Scope,
) -> Dependencies {
    let Some(database) = database else {
        return Dependencies { tags: vec![Tag::ANY_WRITE], ..Dependencies::default() };
    };
    if !request.is_listed() {
        return database.dependencies(None, scope);
    }
    let resolve = |query: &GraphqlRequest, depends_on: &[Dependency], scope: Scope| {
        let response = scope.response.filter(|_| !may_hide_rows(query, depends_on));
        database.dependencies(Some(depends_on), &Scope { response, ..scope })
    };

    let mut all = resolve(request, rules.depends_on.as_deref().unwrap_or_default(), *scope);
    let response = scope.response.filter(|_| rules.do_fields_read_response());
    for (index, query) in request.queries().enumerate() {
        // Each query of a batch reads its own result, or the ids of one could hide that another selects none.
        let own_result = response.filter(|_| request.batch.is_some()).map(|all| all.root()[index].clone().into());
        let response = own_result.as_ref().or(response);
        let answered = response.map(|response| member_names(response.root()));
        query.for_each_listed_field(|field| {
            if all.tags.len() > MAX_TAGS {
                return;
            }
            let mut depends_on = field.depends_on(rules).to_vec();
            // Beneath a null or an empty list, a field is never resolved, so the response rightly shows no row of it.
            if answered.as_ref().is_some_and(|names| !names.contains(field.name_in_response())) {
                depends_on.retain(|dependency| !dependency.reads_response());
            }
            let scope = Scope { response, argument: Some(&|path| field.argument(path)), ..*scope };
            let more = resolve(&query, &depends_on, scope);
            all.tags.extend(more.tags);
            all.max_age = all.max_age.or(more.max_age);
        });
    }
    if all.tags.len() > MAX_TAGS {
        return Dependencies { max_age: all.max_age, ..database.dependencies(None, scope) };
    }
    all.tags.sort_unstable();
    all.tags.dedup();
    all
}

/// At any depth.
fn member_names(root: &Value) -> HashSet<&str> {
    let (mut names, mut pending) = (HashSet::new(), vec![root]);
    while let Some(value) = pending.pop() {
        match value {
            Value::Array(elements) => pending.extend(elements),
            Value::Object(members) => {
                names.extend(members.keys().map(String::as_str));
                pending.extend(members.values());
            }
            _ => {}
        }
    }
    names
}

/// Whether an alias touches a name in a path into the response, which could then find only some of the rows.
fn may_hide_rows(request: &GraphqlRequest, depends_on: &[Dependency]) -> bool {
    let templates = depends_on.iter().filter_map(Dependency::template).filter(|template| template.reads_response());
    let mut names = templates.flat_map(|template| template.as_str().split(|c: char| !c.is_alphanumeric() && c != '_'));
    names.any(|name| request.renames(name))
}
