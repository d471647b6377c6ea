//! Finds a route that no request can reach, because write rules take all of its requests.

use http::Method;

use super::settings::Config;
use crate::message::method::is_among;
use crate::patterns::path::{Pattern, Segment};

/// The index of the first such route, and what to do about it.
pub fn hidden_route(config: &Config) -> Option<(usize, String)> {
    config.routes.iter().enumerate().find_map(|(index, route)| {
        let rule_for = |method: &Method| {
            let mut rules = config.writes.iter();
            rules.find(|rule| is_among(&rule.methods, method) && hides(&rule.path, &route.path, method))
        };
        let rules = route.methods.iter().map(rule_for).collect::<Option<Vec<_>>>()?;
        let message = format!(
            "the route {} can never match, since the [[write]] for {} takes all of its requests; remove one of the \
             two, or give each its own methods",
            route.path.as_str(),
            rules.first()?.path.as_str()
        );
        Some((index, message))
    })
}

/// A write rule that lists GET beats every route. For other methods, a more exact route wins.
fn hides(rule: &Pattern, route: &Pattern, method: &Method) -> bool {
    let is_get = matches!(*method, Method::GET | Method::HEAD);
    covers(&rule.folded(), &route.folded()) && (is_get || rule.exactness() == route.exactness())
}

/// Whether `wide` matches every path that `narrow` does.
fn covers(wide: &Pattern, narrow: &Pattern) -> bool {
    let (mut wide, mut narrow) = (wide.segments().iter(), narrow.segments().iter());
    loop {
        match (wide.next(), narrow.next()) {
            (None, None) | (Some(Segment::Rest(_)), _) => return true,
            (Some(Segment::Parameter(_)), Some(Segment::Parameter(_) | Segment::Literal(_))) => {}
            (Some(Segment::Literal(a)), Some(Segment::Literal(b))) if a == b => {}
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_hidden(route: (&str, &str), write: (&str, &str)) -> bool {
        let text = format!(
            "upstream.url = 'http://app'\nroute = [{{ path = '{}', methods = {} }}]\nwrite = [{{ path = '{}', methods = {} }}]",
            route.0, route.1, write.0, write.1
        );
        hidden_route(&crate::config::parse(&text).unwrap()).is_some()
    }

    #[test]
    fn a_route_is_hidden_only_if_every_request_of_its_is_a_write() {
        assert!(is_hidden(("/search", "['POST']"), ("/Search", "['POST', 'PUT']")));
        assert!(is_hidden(("/a/{id}", "['POST']"), ("/a/{name}", "['POST']")));
        assert!(is_hidden(("/vote/7", "['GET', 'HEAD']"), ("/vote/{*rest}", "['GET']")));
        assert!(!is_hidden(("/search", "['GET', 'POST']"), ("/search", "['POST']")));
        assert!(!is_hidden(("/a/search", "['POST']"), ("/a/{id}", "['POST']")));
        assert!(!is_hidden(("/vote/{id}", "['GET']"), ("/vote/up", "['GET']")));
    }
}
