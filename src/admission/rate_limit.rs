//! Which buckets a request draws on.

use bytes::Bytes;
use http::Method;
use http::request::Parts;

use super::buckets::Buckets;
use super::refusal::Refusal;
use crate::base::digest::Digest;
use crate::base::time::Moment;
use crate::config;
use crate::json::Document;
use crate::message::coding::Unreadable;
use crate::patterns::fold::letters_and_digits;
use crate::patterns::path::Pattern;
use crate::patterns::template::{PastLimits, Scope, Template};
use crate::upstream::inspect::read_upload;

/// A key with several values draws on a bucket for each, or one more header would be a way round the limit.
const MAX_BUCKETS_A_REQUEST: usize = 100;

/// A limit, with the path and methods that tell it from the others on every instance.
#[derive(Clone, Copy)]
pub struct RateLimit<'a> {
    pub settings: &'a config::Limit,
    pub path: &'a Pattern,
    pub methods: &'a [Method],
}

impl RateLimit<'_> {
    pub(super) async fn charge_read(self, buckets: &Buckets, head: &Parts, body: &Bytes) -> Result<(), Refusal> {
        let mut document = None;
        if self.settings.reads_request() {
            let wanted = self.settings.key.iter().flat_map(Template::wanted_of_request).collect();
            document = match read_upload(&head.headers, body, &wanted).await {
                Err(Unreadable::NoRoom(_)) => return Err(Refusal::Busy),
                read => read.ok(),
            };
        }
        self.charge(buckets, head, document.as_ref()).await
    }

    pub(super) async fn charge(self, buckets: &Buckets, head: &Parts, body: Option<&Document>) -> Result<(), Refusal> {
        let rate = self.settings.rate;
        let mut name = Digest::default();
        name.part(self.path.as_str()).list(self.methods.iter().map(Method::as_str));
        name.part(rate.count.to_le_bytes()).part(rate.per.as_nanos().to_le_bytes());
        for value in self.key_values(head, body).map_err(|PastLimits| Refusal::BadLimitKey)? {
            let bucket = name.clone().part(value).finish();
            let taken = if self.settings.fleet {
                buckets.take_for_fleet(bucket, rate).await
            } else {
                buckets.take(bucket, rate, Moment::now())
            };
            taken.map_err(Refusal::Limited)?;
        }
        Ok(())
    }

    fn key_values(&self, head: &Parts, body: Option<&Document>) -> Result<Vec<String>, PastLimits> {
        let mut values = Vec::new();
        if let Some(key) = &self.settings.key {
            let mut parameters = self.path.capture_folded(head.uri.path());
            for (_, value) in &mut parameters {
                *value = letters_and_digits(value);
            }
            let scope = Scope { request: body, ..Scope::new(&parameters, head.uri.query(), &head.headers) };
            values = key.expand_buckets(&scope, MAX_BUCKETS_A_REQUEST)?;
        }
        // Requests in which the key finds nothing share one bucket.
        if values.is_empty() {
            values.push(String::new());
        }
        Ok(values)
    }
}
