//! Charges a request to the token buckets of its rate limit.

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
use crate::patterns::fold::{respelled_number, split_extension};
use crate::patterns::path::Pattern;
use crate::patterns::template::{PastLimits, Scope, Template};
use crate::upstream::inspect::read_upload;

/// A key with several values is charged once for each, or adding a header would evade the limit.
const MAX_BUCKETS_A_REQUEST: usize = 100;
const FORMATS: [&str; 10] = ["xml", "html", "csv", "txt", "js", "yaml", "rss", "atom", "pdf", "turbo_stream"];

/// A rate limit, with the path and methods that identify it on every instance.
#[derive(Clone, Copy)]
pub struct RateLimit<'a> {
    pub settings: &'a config::LimitSettings,
    pub path: &'a Pattern,
    pub methods: &'a [Method],
}

impl RateLimit<'_> {
    pub async fn charge_read(self, buckets: &Buckets, head: &Parts, body: &Bytes) -> Result<(), Refusal> {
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

    pub async fn charge(self, buckets: &Buckets, head: &Parts, body: Option<&Document>) -> Result<(), Refusal> {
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
            let mut parameters = self.path.capture_with_extension(head.uri.path());
            for (_, value) in &mut parameters {
                *value = bucket_name(value);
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

/// Two names in one bucket would refuse an innocent caller, so a folded parameter loses only what cannot be part of a
/// name: the spelling of a number, and an extension that follows a number or names a format.
fn bucket_name(value: &str) -> String {
    let is_format = |(stem, extension): &(&str, &str)| {
        let is_number = stem.bytes().all(|byte| byte.is_ascii_digit()) || respelled_number(stem).is_some();
        FORMATS.contains(extension) || (is_number && extension.starts_with(char::is_alphabetic))
    };
    let name = split_extension(value).filter(is_format).map_or(value, |(stem, _)| stem);
    respelled_number(name).unwrap_or_else(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_share_a_bucket_and_names_do_not() {
        assert_eq!(["+7", "7.0", "7.xml", "+7.any"].map(bucket_name), ["7"; 4]);
        assert_eq!(bucket_name("jo.ann.xml"), "jo.ann");
        let names = ["jo.ann", "jo.bob", "jo-ann", "joann", "1.23", "12.3"];
        assert_eq!(names.map(bucket_name), names);
    }
}
