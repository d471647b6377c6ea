//! Which buckets a request draws on.

use bytes::Bytes;
use http::request::Parts;

use super::permit::Refusal;
use crate::base::digest::Digest;
use crate::base::time::Moment;
use crate::config::Limit;
use crate::json::Document;
use crate::message::coding::Unreadable;
use crate::patterns::fold::letters_and_digits;
use crate::patterns::path::Pattern;
use crate::patterns::template::{PastLimits, Scope, Template};
use crate::proxy::Proxy;
use crate::proxy::read::refresh::Warming;
use crate::proxy::routes::Route;
use crate::upstream::inspect::read_upload;

/// A key with several values draws on a bucket for each, or one more header would be a way round the limit.
const MAX_BUCKETS_A_REQUEST: usize = 100;

/// A limit, with what tells it from the others on every instance.
pub struct Rule<'a> {
    pub limit: &'a Limit,
    pub path: &'a Pattern,
    pub methods: &'a [http::Method],
}

impl Proxy {
    pub(crate) async fn charge_read(&self, route: &Route, head: &Parts, body: &Bytes) -> Result<(), Refusal> {
        let Some(limit) = route.rules.limit.as_ref().filter(|_| head.extensions.get::<Warming>().is_none()) else {
            return Ok(());
        };
        let mut request = None;
        if limit.reads_request() {
            let wanted = limit.key.iter().flat_map(Template::wanted_of_request).collect();
            request = match read_upload(&head.headers, body, &wanted).await {
                Err(Unreadable::NoRoom(_)) => return Err(Refusal::Busy),
                read => read.ok(),
            };
        }
        self.charge(Rule { limit, path: &route.rules.path, methods: &route.rules.methods }, head, request.as_ref())
            .await
    }

    pub(crate) async fn charge(&self, rule: Rule<'_>, head: &Parts, request: Option<&Document>) -> Result<(), Refusal> {
        let mut name = Digest::default();
        name.part(format!("{} {:?} {:?}", rule.path.as_str(), rule.methods, rule.limit.rate));
        for value in rule.values(head, request).map_err(|PastLimits| Refusal::Unkeyed)? {
            let bucket = name.clone().part(value).finish();
            let taken = match rule.limit.fleet {
                true => self.buckets.take_for_fleet(bucket, rule.limit.rate).await,
                false => self.buckets.take(bucket, rule.limit.rate, Moment::now()),
            };
            taken.map_err(Refusal::Limited)?;
        }
        Ok(())
    }

    pub async fn count_instances(&self) {
        self.buckets.keep_count(|| self.routes.load().has_fleet_limits).await;
    }
}

impl Rule<'_> {
    /// Requests in which the key finds nothing share one bucket.
    fn values(&self, head: &Parts, request: Option<&Document>) -> Result<Vec<String>, PastLimits> {
        let mut values = Vec::new();
        if let Some(key) = &self.limit.key {
            let mut parameters = self.path.capture_folded(head.uri.path());
            parameters.iter_mut().for_each(|(_, value)| *value = letters_and_digits(value));
            let scope = Scope { request, ..Scope::new(&parameters, head.uri.query(), &head.headers) };
            values = key.expand_buckets(&scope, MAX_BUCKETS_A_REQUEST)?;
        }
        values.extend(values.is_empty().then(String::new));
        Ok(values)
    }
}
