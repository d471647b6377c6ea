//! Which requests to a route are GraphQL.

use http::Method;
use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::envelope::may_name_a_parameter;
use crate::config;
use crate::patterns::fold::fold_path;

#[inline]
pub fn is_graphql(route: &config::RouteSettings, request: &Parts) -> bool {
    route.graphql.unwrap_or_else(|| is_implied(route, request))
}

/// `/tags/graphql` may as well be a row, so a GET must also look like an operation.
fn is_implied(route: &config::RouteSettings, request: &Parts) -> bool {
    let is_get = matches!(request.method, Method::GET | Method::HEAD);
    let query = request.uri.query();
    if (is_get && query.is_none()) || !route.may_be_graphql() || !ends_in_graphql(request.uri.path()) {
        return false;
    }
    !is_get || query.unwrap_or_default().split('&').any(may_name_a_parameter)
}

fn ends_in_graphql(path: &str) -> bool {
    // Folding allocates, and few other paths have these two letters.
    let letters = || percent_decode_str(path).map(|byte| byte.to_ascii_lowercase());
    let has_ql = letters().zip(letters().skip(1)).any(|pair| pair == (b'q', b'l'));
    has_ql && fold_path(path).last().is_some_and(|segment| segment.ends_with("graphql"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_graphql_under(route: &str, method: &str, target: &str) -> bool {
        let config = config::parse(&format!("upstream.url = 'http://app'\n[[route]]\n{route}")).unwrap();
        let (request, ()) = http::Request::builder().method(method).uri(target).body(()).unwrap().into_parts();
        is_graphql(&config.routes[0], &request)
    }

    #[test]
    fn a_path_that_ends_in_graphql_needs_no_setting() {
        for route in ["path = '/{*all}'", "path = '/api/{name}'\nmethods = ['GET', 'POST']"] {
            for path in ["/api/graphql", "/api/GraphQL/", "/api/graph%71l", "/api/graphql.json", "/api/shop-graphql"] {
                assert!(is_graphql_under(route, "POST", path), "{path}");
                assert!(is_graphql_under(route, "GET", &format!("{path}?query=a")), "{path}");
                assert!(!is_graphql_under(route, "GET", &format!("{path}?page=2")), "{path}");
            }
            assert!(!is_graphql_under(route, "POST", "/api/sql"));
            assert!(!is_graphql_under(&format!("{route}\ngraphql = false"), "POST", "/api/graphql"));
        }
        assert!(!is_graphql_under("path = '/tags/{name}'", "GET", "/tags/graphql?query=a"));
    }
}
