//! Tries out, on a path that has no route of its own, the route that would be suggested for it.

use std::sync::Arc;

use http::Method;
use http::response::Parts;

use super::prediction::{Conclusion, Prediction, RealAnswer, RealBody};
use crate::cache::outcome::{Class, Reason};
use crate::cache::personal::token_header;
use crate::cache::request::CacheRequest;
use crate::message::coding::is_encoded;
use crate::observe::shapes::{PathShape, names_an_endpoint};
use crate::observe::signs::{Signs, has_csrf_token, is_login_path};
use crate::proxy::parts::Proxy;
use crate::proxy::read::request::Read;
use crate::routes::request::is_probe;
use crate::upstream::inspect::PARSERS;

pub struct Rehearsal {
    /// The request, under the route that it really has.
    read: Arc<Read>,
    prediction: Prediction,
}

impl Rehearsal {
    pub fn begin(proxy: &Proxy, read: &Arc<Read>) -> Option<Rehearsal> {
        let CacheRequest { head, body, arrived, position, .. } = &read.request;
        let is_plain = matches!(head.method, Method::GET | Method::HEAD);
        if !is_plain || !read.route.rules.path.is_catch_all() || is_probe(head.uri.path()) {
            return None;
        }
        let route = proxy.routes.load().rehearsal.clone();
        let key = route.key_rules.key(head, body);
        let request = CacheRequest::new(head.clone(), body.clone(), key, *arrived, *position);
        let found = proxy.look_up(&key, &head.headers, *arrived);
        Some(Rehearsal {
            read: read.clone(),
            prediction: Prediction::new(&Read::new(&route, request, &read.peer), found),
        })
    }

    pub fn needs_body(&self, head: &Parts) -> bool {
        self.prediction.needs_body(head)
    }

    /// What the request would have been with the suggested routes in place.
    pub async fn conclude(
        self,
        proxy: &'static Proxy,
        real: &RealAnswer,
        shape: &PathShape,
        as_configured: Conclusion,
    ) -> Conclusion {
        let mut signs = Signs::of(&real.head, as_configured.not_stored);
        // Another reason may have come first, and the rehearsal's route would drop the token.
        if real.head.status.is_success()
            && as_configured.not_stored.is_some()
            && token_header(&real.head.headers).is_some()
        {
            signs |= Signs::COOKIE | Signs::SESSION;
        }
        if real.head.status.is_success() && holds_a_form(real).await {
            signs = signs.with_form();
        }
        shape.evidence.saw(signs);
        if let Some(are_alike) = self.compare_callers(real) {
            shape.evidence.compared_callers(are_alike);
        }

        let (pattern, known) = (shape.pattern(), shape.evidence.signs());
        let could_break_a_form = known.is_only_forms() || (signs.needs_override() && known.is_delicate());
        let is_safe = names_an_endpoint(&pattern) && !is_login_path(&pattern) && !could_break_a_form;
        let is_tried = is_safe && as_configured.not_stored.is_some_and(is_cured_by_a_route);
        let conclusion = if is_tried { self.prediction.conclude(proxy, real).await } else { as_configured };
        // What the upstream gives a lifetime needs no route.
        let has_ttl = is_tried || self.read.route.rules.ttl.is_some();
        if has_ttl && conclusion.class != Class::Uncached && real.head.status.is_success() {
            shape.evidence.saw(Signs::TRIED);
        }
        conclusion
    }

    /// Whether this logged-in caller got the same body as the one before it.
    fn compare_callers(&self, real: &RealAnswer) -> Option<bool> {
        let (route, request) = (&self.read.route, &self.read.request);
        let RealBody::Whole(body) = &real.body else { return None };
        if !request.key.caller.has_credentials || !real.head.status.is_success() {
            return None;
        }
        let fields = route.key_rules.fields(&request.head.headers);
        let credentials: Vec<_> = fields.iter().filter(|field| field.credential).map(|field| field.value).collect();
        route.advice.url(&request.head).compare_with_last_caller(credentials, body)
    }
}

fn is_cured_by_a_route(reason: Reason) -> bool {
    use Reason::*;
    matches!(reason, NoLifetime | Authorization | NoStore | NoCache | Private | Expired | SetCookie)
}

async fn holds_a_form(real: &RealAnswer) -> bool {
    let RealBody::Whole(body) = &real.body else { return false };
    if !is_encoded(&real.head.headers) {
        return has_csrf_token(&real.head.headers, body);
    }
    let (headers, body, turn) = (real.head.headers.clone(), body.clone(), PARSERS.acquire().await);
    let search = move || {
        let _turn = turn;
        has_csrf_token(&headers, &body)
    };
    tokio::task::spawn_blocking(search).await.unwrap_or(false)
}
