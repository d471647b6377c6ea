//! What ends the entry of a GraphQL query.

use crate::cache::tag::Tag;
use crate::config;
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
    // An alias could hide some of the rows from a path into the response.
    let has_aliases = request.operations().any(|operation| operation.has_aliases);
    let scope = Scope { response: scope.response.filter(|_| !has_aliases), ..*scope };

    let mut all = database.dependencies(Some(rules.depends_on.as_deref().unwrap_or_default()), &scope);
    request.for_each_listed_field(|field| {
        let Some(listed) = rules.fields.get(field.name()).filter(|_| all.tags.len() <= MAX_TAGS) else { return };
        let scope = Scope { argument: Some(&|path| field.argument(path)), ..scope };
        let more = database.dependencies(Some(&listed.depends_on), &scope);
        all.tags.extend(more.tags);
        all.max_age = all.max_age.or(more.max_age);
    });
    if all.tags.len() > MAX_TAGS {
        return Dependencies { max_age: all.max_age, ..database.dependencies(None, &scope) };
    }
    all.tags.sort_unstable();
    all.tags.dedup();
    all
}
