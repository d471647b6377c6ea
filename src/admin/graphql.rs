//! What `explain` says of a GraphQL request. Values of variables and arguments may be secrets, and are left out.

use crate::config;
use crate::config::dependency::Dependency;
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
    let mut all = route.depends_on.clone().unwrap_or_default();
    request.for_each_listed_field(|field| {
        for dependency in field.depends_on(route) {
            if !all.contains(dependency) {
                all.push(dependency.clone());
            }
        }
    });
    request.is_listed().then_some(all)
}
