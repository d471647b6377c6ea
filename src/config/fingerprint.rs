//! Digests of settings. Cache keys hold them, so they must not change unless the settings or their meaning do.

use std::time::Duration;

use http::Method;

use super::address::GateSource;
use super::auth::AuthSettings;
use super::dependency::Narrowing;
use super::gate::GateSettings;
use super::route::{RouteSettings, WriteSettings};
use super::settings::CacheSettings;
use crate::base::digest::{Digest, Key};
use crate::json::{JsonPath, JsonRule};
use crate::patterns::path::Pattern;
use crate::patterns::template::Template;

/// Raise it when an entry that an earlier release stored must not be used.
const ENTRY_RULES_VERSION: u8 = 2;

impl RouteSettings {
    /// Covers all that decides what is stored for this route.
    pub fn fingerprint(&self, cache: &CacheSettings) -> Key {
        // Taken apart in full, so that a new key does not compile until it is put in or left out.
        #[rustfmt::skip]
        let RouteSettings {
            path, methods, ttl, force_ttl, jitter, stale_while_revalidate, stale_if_error, null_ttl, error_when,
            null_when, shared, forward_credentials, drop_set_cookie, vary, ignore_headers, ignore_query, tags, shadow,
            depends_on, narrow, shared_by, auth, graphql, fields, fallback: _, gate: _, limit: _,
        } = self;
        let CacheSettings {
            session_cookies,
            ignore_cookies,
            credential_headers,
            version,
            follows_database,
            memory: _,
            max_body: _,
            tracked_tags: _,
        } = cache;

        let mut digest = Digest::default();
        digest.part([ENTRY_RULES_VERSION]).part(path.as_str()).list(methods.iter().map(Method::as_str));
        for duration in [ttl, stale_while_revalidate, stale_if_error, null_ttl] {
            digest.list(duration.iter().map(Duration::as_nanos).map(u128::to_le_bytes));
        }
        digest.part([force_ttl, shared, forward_credentials, drop_set_cookie, shadow].map(|flag| u8::from(*flag)));
        digest.part(jitter.to_le_bytes());
        digest.list(error_when.iter().map(JsonRule::as_str)).list(null_when.iter().map(JsonRule::as_str));
        digest.list(vary).list(ignore_headers).list(ignore_query).list(tags.iter().map(Template::as_str));
        digest.list(session_cookies).list(ignore_cookies).list(credential_headers).part(version);
        if *follows_database {
            digest.part([u8::from(depends_on.is_some())]).list(depends_on.iter().flatten().map(ToString::to_string));
            add_narrowings(&mut digest, narrow);
        }
        if let Some(auth) = auth {
            digest.list(shared_by.iter().map(Template::as_str)).part(auth.fingerprint().0);
        }
        if graphql.is_some() || !fields.is_empty() {
            digest.part("graphql").list(graphql.iter().map(|flag| [u8::from(*flag)])).list(fields.keys());
            for field in fields.values() {
                digest.part([u8::from(field.personal)]).list(field.depends_on.iter().map(ToString::to_string));
                add_narrowings(&mut digest, &field.narrow);
            }
        }
        digest.finish()
    }
}

fn add_narrowings(digest: &mut Digest, narrow: &[Narrowing]) {
    for Narrowing { only, depends_on } in narrow {
        digest.part("narrow").list(only).list(depends_on.iter().map(ToString::to_string));
    }
}

impl AuthSettings {
    /// Covers how a caller is checked, and how long that stands.
    fn fingerprint(&self) -> Key {
        let AuthSettings { check, body, ttl, depends_on, groupings: _ } = self;
        let mut digest = Digest::default();
        digest.part(check.as_str()).list(body).part(ttl.as_nanos().to_le_bytes());
        digest.part([u8::from(depends_on.is_some())]).list(depends_on.iter().flatten().map(ToString::to_string));
        digest.finish()
    }

    /// Covers all that decides what is remembered of a check.
    pub fn fingerprint_of_logins(&self, cache: &CacheSettings) -> Key {
        let mut digest = Digest::default();
        digest.part(self.fingerprint().0).list(&cache.session_cookies).list(&cache.credential_headers);
        for shared_by in &self.groupings {
            digest.list(shared_by.iter().map(Template::as_str));
        }
        digest.part(&cache.version).finish()
    }
}

impl GateSettings {
    /// Covers how an id is read from a request, and folded.
    pub fn fingerprint_of_ids(&self, path: &Pattern) -> Key {
        let mut digest = Digest::default();
        digest.part(path.as_str()).list(self.id.iter().map(Template::as_str));
        digest.list(self.pattern.iter().map(|pattern| pattern.0.as_str())).finish()
    }

    /// Covers all that decides which ids a load finds.
    pub fn fingerprint_of_load(&self, route: &RouteSettings) -> Key {
        let mut digest = Digest::default();
        digest.part(self.fingerprint_of_ids(&route.path).0).list(route.error_when.iter().map(JsonRule::as_str));
        digest.part(match &self.source {
            Some(GateSource::Upstream { target }) => target.clone(),
            Some(GateSource::Url { origin, target }) => format!("{origin}{target}"),
            Some(GateSource::File(path)) => format!("file:{}", path.display()),
            Some(GateSource::Set(name)) => format!("redis:{name}"),
            Some(GateSource::Table(column)) => format!("table:{column}"),
            None => String::new(),
        });
        for path in [&self.ids, &self.next, &self.total] {
            digest.list(path.iter().map(JsonPath::as_str));
        }
        // The values of the headers are secrets.
        digest.list(self.headers.keys()).part(self.first_page.to_le_bytes());
        digest.part(self.false_positive_rate.to_le_bytes()).part(self.reload.as_nanos().to_le_bytes()).finish()
    }
}

impl WriteSettings {
    /// Covers what the rule's templates invalidate, and when they do.
    pub fn fingerprint(&self) -> Key {
        let mut digest = Digest::default();
        digest.part(self.path.as_str()).list(self.methods.iter().map(Method::as_str));
        digest.list(self.invalidates.iter().map(Template::as_str)).list(self.creates.iter().map(Template::as_str));
        digest.list(self.rejected_when.iter().map(JsonRule::as_str)).finish()
    }
}

#[cfg(test)]
mod tests {
    use crate::config::parse;

    fn fingerprint(settings: &str) -> String {
        let config = parse(&format!("upstream.url = 'http://app'\n[[route]]\npath = '/a/{{id}}'\n{settings}")).unwrap();
        config.routes[0].fingerprint(&config.cache).to_string()
    }

    /// If this fails, every fleet starts cold at its next upgrade.
    #[test]
    fn the_fingerprint_is_the_same_in_every_build() {
        assert_eq!(fingerprint("ttl = '5m'\nshared = true\ntags = ['a:{id}']"), "c1ebbd301591f3aa9ff5e7da09f46f59");
    }

    #[test]
    fn only_what_decides_an_entry_counts() {
        let plain = fingerprint("");
        assert_eq!(fingerprint("limit.rate = '1/s'\n[cache]\nmemory = '1GiB'"), plain);
        let others =
            ["ttl = '0s'", "null_ttl = '0s'", "vary = ['a']", "ignore_headers = ['a']", "[cache]\nversion = '2'"];
        let distinct: std::collections::HashSet<_> = others.map(fingerprint).into_iter().chain([plain]).collect();
        assert_eq!(distinct.len(), others.len() + 1);
    }
}
