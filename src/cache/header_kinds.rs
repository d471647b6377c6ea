//! What each request header means for a key. docs/privacy.md lists them for users.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use http::HeaderName;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderKind {
    /// Never identifies a caller.
    Neutral,
    /// Changes what the request means, so it is in every key.
    Rewriting,
    /// The name suggests that the header identifies a caller. A wrong guess may cost a hit, but never a wrong answer.
    Credential,
    Other,
}

const NEUTRAL_PREFIXES: &[&str] = &["sec-ch-", "sec-fetch-", "x-b3-", "x-datadog-", "x-newrelic-", "x-instana-"];

/// Parts of a name that suggest a key, token, session, user or tenant.
#[rustfmt::skip]
const CREDENTIAL_HINTS: &[&str] = &[
    "auth", "key", "token", "session", "sess-", "-sid", "user", "uid", "tenant", "secret", "password", "credential", "jwt",
    "assertion", "signature", "cert", "account", "customer", "client-id", "consumer", "member", "identity", "principal",
    "subject", "email", "login", "role", "group", "-org", "org-", "organi", "workspace", "company", "team", "project",
    "ticket", "oidc", "cookie",
];

static HAS_HINT: LazyLock<AhoCorasick> =
    LazyLock::new(|| AhoCorasick::new(CREDENTIAL_HINTS).expect("a few short words"));

/// Whether the header only chooses a representation, and says nothing about the caller.
pub fn is_negotiating(name: &HeaderName) -> bool {
    matches!(name.as_str(), "accept" | "accept-language")
}

pub fn header_kind(name: &HeaderName) -> HeaderKind {
    match name.as_str() {
        "authorization" | "cookie" => HeaderKind::Credential,
        "accept" | "accept-language" | "content-type" | "referer" | "x-requested-with" => HeaderKind::Other,

        "host" | "origin" | "forwarded" | "x-forwarded-host" | "x-forwarded-proto" | "x-forwarded-protocol"
        | "x-forwarded-scheme" | "x-forwarded-ssl" | "x-forwarded-port" | "x-forwarded-prefix" | "x-forwarded-path"
        | "x-forwarded-uri" | "x-forwarded-server" | "x-host" | "x-scheme" | "x-url-scheme" | "x-script-name"
        | "front-end-https" | "x-original-host" | "x-original-url" | "x-original-uri" | "x-rewrite-url"
        | "x-envoy-original-path" | "x-http-method-override" | "x-http-method" | "x-method-override" => HeaderKind::Rewriting,

        // Tracing.
        "traceparent" | "tracestate" | "baggage" | "b3" | "x-request-id" | "request-id" | "x-correlation-id"
        | "correlation-id" | "x-trace-id" | "x-amzn-trace-id" | "x-amz-cf-id" | "x-cloud-trace-context"
        | "uber-trace-id" | "sentry-trace" | "newrelic" | "elastic-apm-traceparent" | "sw8" | "x-ot-span-context"
        | "request-context" | "x-request-start" | "x-queue-start" | "cf-ray" | "x-varnish" | "postman-token"
        | "x-envoy-attempt-count" | "x-envoy-expected-rq-timeout-ms"
        // The user agent.
        | "user-agent" | "dnt" | "sec-gpc" | "priority" | "upgrade-insecure-requests"
        // The client's address.
        | "x-forwarded-for" | "x-original-forwarded-for" | "x-real-ip" | "x-client-ip" | "true-client-ip"
        | "cf-connecting-ip" | "fastly-client-ip" | "x-envoy-external-address" | "via" | "cdn-loop"
        // Conditionals, ranges, cache directives and encodings.
        | "if-none-match" | "if-modified-since" | "if-match" | "if-unmodified-since" | "if-range" | "range"
        | "cache-control" | "pragma" | "accept-encoding"
        // Hop-by-hop and framing.
        | "connection" | "keep-alive" | "proxy-connection" | "proxy-authorization" | "te" | "trailer" | "upgrade"
        | "http2-settings" | "transfer-encoding" | "content-length" | "expect" => HeaderKind::Neutral,

        name if NEUTRAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => HeaderKind::Neutral,
        name if HAS_HINT.is_match(name) => HeaderKind::Credential,
        // CGI-style servers read `x_forwarded_host` as `x-forwarded-host`.
        name if name.contains('_') => match name.replace('_', "-").parse().as_ref().map(header_kind) {
            Ok(header_kind @ (HeaderKind::Rewriting | HeaderKind::Credential)) => header_kind,
            _ => HeaderKind::Other,
        },
        _ => HeaderKind::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_get_their_roles() {
        let cases = [
            ("x-api-key", HeaderKind::Credential),
            ("apikey", HeaderKind::Credential),
            ("x-forwarded-user", HeaderKind::Credential),
            ("x-role", HeaderKind::Credential),
            ("x-tenant", HeaderKind::Credential),
            ("x_client_id", HeaderKind::Credential),
            ("user-agent", HeaderKind::Neutral),
            ("sec-fetch-user", HeaderKind::Neutral),
            ("x_forwarded_host", HeaderKind::Rewriting),
            ("x-currency", HeaderKind::Other),
        ];
        for (name, expected) in cases {
            assert_eq!(header_kind(&HeaderName::from_static(name)), expected, "{name}");
        }
    }
}
