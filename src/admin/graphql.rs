//! What `explain` says of a GraphQL request. Values of variables and arguments may be secrets, and are left out.

use std::collections::BTreeSet;

use crate::config;
use crate::config::table_names::Dependency;
use crate::routes::graphql::{GraphqlRequest, GraphqlVerdict};

/// One line for each finding.
pub fn describe(request: &GraphqlRequest) -> Vec<String> {
    let names = request.operations().map(|operation| operation.name.as_deref().unwrap_or("(anonymous)"));
    let mut lines: Vec<String> = names.map(|name| format!("operation: {name}")).collect();
    match request.verdict {
        GraphqlVerdict::Write(cause) => lines.push(format!("a write, because {}", cause.explanation())),
        GraphqlVerdict::Pass => lines.push("a subscription, a query that is answered in parts, or no operation".into()),
        GraphqlVerdict::PersistedQueryNotFound => lines.push("an unknown hash: PersistedQueryNotFound".into()),
        GraphqlVerdict::Read(_) if request.is_listed() => {
            lines.push("listed: it depends on what its fields name".into())
        }
        GraphqlVerdict::Read(_) => {
            let fields = Vec::from_iter(request.unlisted_fields());
            lines.push(format!("not listed, because [route.fields] lacks {}", fields.join(", ")));
        }
    }
    if request.is_personal() {
        lines.push("personal: it is never shared".into());
    }
    lines
}

/// What its route and its fields name. `None` stands for every table.
pub fn dependencies(route: &config::RouteSettings, request: &GraphqlRequest) -> Option<Vec<Dependency>> {
    let names: BTreeSet<&String> = request.operations().flat_map(|it| &it.listed).map(|field| &field.name).collect();
    let of_fields = names.into_iter().filter_map(|name| route.fields.get(name)).flat_map(|field| &field.depends_on);
    request.is_listed().then(|| route.depends_on.iter().flatten().chain(of_fields).cloned().collect())
}
