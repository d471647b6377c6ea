//! Cache keys: which requests count as the same. docs/privacy.md gives the rules.

use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, header};
use smallvec::SmallVec;

use super::credentials::{Credentials, KeyField};
use super::entry::Selector;
use super::header_kinds::{HeaderKind, header_kind};
use super::omissions::Omissions;
use super::storing::Caller;
use super::tag::Tag;
use crate::base::digest::{Digest, Key};
use crate::config;
use crate::message::coding::{accepted, is_encoded};
use crate::message::fields::{cookies, members, split_pair};
use crate::routes::graphql::{GraphqlRequest, GraphqlVerdict, other_parameters};

/// How one route makes keys.
pub struct KeyRules {
    /// Changed settings make new keys, so an entry never outlives the rules that stored it.
    settings: Tag,
    breadth: Breadth,
    vary: Vec<HeaderName>,
    ignore_headers: Vec<HeaderName>,
    pub omissions: Omissions,
    pub credentials: Credentials,
}

/// Which headers the base key holds, beyond those that rewrite a request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Breadth {
    /// The upstream states the lifetime, so it also states what the answer depends on.
    AsStated,
    /// Every header that is not neutral.
    Private,
    /// Every header that is not neutral, except `Referer` and the known credentials.
    Shared,
    /// As `Private`, apart from the known credentials. The caller's group takes their place.
    Group,
}

/// Whom an entry is for, on a route with `shared_by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// No check applies: the route has no `shared_by`, or the caller has no credentials.
    Unchecked,
    /// One caller, who is in no group.
    Ungrouped,
    /// One caller, for as long as it is in this group.
    Member(Key),
    /// Like `Member`, and the caller's responses are compared with those of the group's other members.
    OnTrial(Key),
    /// Everybody in this group.
    Group(Key),
}

#[derive(Clone, Copy, Debug)]
pub struct RequestKey {
    pub base: Key,
    /// The credentials that the base key leaves out, but that a response may turn out to depend on.
    pub credentials: Option<Key>,
    pub caller: Caller,
    pub audience: Audience,
    /// A digest of the cookies that a fill sends, so that `Vary: Cookie` ignores those that it leaves out.
    sent_cookies: Option<Key>,
}

pub type Fields<'a> = SmallVec<[KeyField<'a>; 8]>;

impl KeyRules {
    pub fn new(route: &config::RouteSettings, cache: &config::CacheSettings) -> KeyRules {
        let omissions = Omissions::new(route, cache);
        KeyRules {
            settings: Tag::of(route.fingerprint(cache)),
            breadth: match route {
                config::RouteSettings { shared: true, .. } => Breadth::Shared,
                config::RouteSettings { ttl: Some(_), .. } => Breadth::Private,
                _ if !route.shared_by.is_empty() => Breadth::Private,
                _ => Breadth::AsStated,
            },
            vary: route.vary.clone(),
            // An omitted header is in no key anyway, and must still mark its caller as logged in.
            ignore_headers: route.ignore_headers.iter().filter(|name| !omissions.has_header(name)).cloned().collect(),
            omissions,
            credentials: Credentials::new(cache),
        }
    }

    /// For the entries that the groups of a route with `shared_by` share.
    pub fn for_groups(route: &config::RouteSettings, cache: &config::CacheSettings) -> KeyRules {
        KeyRules { breadth: Breadth::Group, ..KeyRules::new(route, cache) }
    }

    /// The tag of every entry that is stored under these settings.
    pub fn tag(&self) -> Tag {
        self.settings
    }

    pub fn key(&self, request: &Parts, body: &[u8]) -> RequestKey {
        let mut base = Digest::default();
        base.part(self.settings.0.to_le_bytes()).part(request.uri.path());
        match GraphqlRequest::of(request).map(|graphql| graphql.verdict) {
            Some(GraphqlVerdict::Read(operations)) => self.add_graphql(&mut base, request, operations),
            _ => self.add_query_and_body(&mut base, request, body),
        }
        let mut caller = Caller::default();
        let mut credentials: Option<Digest> = None;
        for field in &self.fields(&request.headers) {
            caller.has_credentials |= field.credential;
            // On a shared route, a header that only looks like a credential makes no entry personal.
            caller.is_in_key |= field.credential
                && field.in_base
                && (self.breadth != Breadth::Shared || self.credentials.headers().contains(field.header));
            caller.has_authorization |= field.header == header::AUTHORIZATION;
            let digest = match self.breadth {
                _ if field.in_base => &mut base,
                Breadth::AsStated => credentials.get_or_insert_default(),
                _ => continue,
            };
            digest.part(field.header).part(field.part).recurring_part(field.value);
        }
        let (credentials, sent_cookies) = (credentials.as_mut().map(Digest::finish), self.sent_cookies(request));
        RequestKey { base: base.finish(), credentials, caller, audience: Audience::Unchecked, sent_cookies }
    }

    #[inline]
    fn add_query_and_body(&self, key: &mut Digest, request: &Parts, body: &[u8]) {
        match request.uri.query() {
            Some(query) if !self.omissions.has_any_parameter() => key.part(query).part("?"),
            Some(query) => key.part(self.omissions.kept_query(query)).part(""),
            None => key.part("").part(""),
        };
        if matches!(request.method, Method::GET | Method::HEAD) {
            key.part("");
        } else {
            key.part(request.method.as_str()).part(body);
            for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING] {
                key.part(members(&request.headers, name).collect::<Vec<_>>().join(&b','));
            }
        }
    }

    /// `operations` stands for the body, or for GraphQL's own parameters in the URL.
    fn add_graphql(&self, key: &mut Digest, request: &Parts, operations: Key) {
        let query = request.uri.query().map(|query| self.omissions.kept_query(&other_parameters(query)));
        let method = if request.method == Method::HEAD { "GET" } else { request.method.as_str() };
        key.part(query.unwrap_or_default()).part("graphql").part(method).part(operations.0);
    }

    fn sent_cookies(&self, request: &Parts) -> Option<Key> {
        if !self.may_vary_by_cookie() {
            return None;
        }
        let mut digest: Option<Digest> = None;
        for (name, value) in cookies(&request.headers).filter(|(name, value)| !self.omissions.has_cookie(name, value)) {
            if self.breadth == Breadth::Group && self.credentials.is_listed_session(name, value) {
                continue;
            }
            digest.get_or_insert_default().part(name).recurring_part(value);
        }
        Some(digest.as_mut().map(Digest::finish).unwrap_or_default())
    }

    /// Whether a fill may send some cookies that the base key lacks, and go without others.
    fn may_vary_by_cookie(&self) -> bool {
        match self.breadth {
            Breadth::AsStated => false,
            Breadth::Private | Breadth::Group => {
                self.credentials.lists_sessions() && !self.ignore_headers.contains(&header::COOKIE)
            }
            Breadth::Shared => !self.omissions.has_header(&header::COOKIE),
        }
    }

    /// The fields that the base key holds, and the credentials, ordered by header name.
    pub fn fields<'a>(&self, request: &'a HeaderMap) -> Fields<'a> {
        let mut fields = Fields::new();
        let mut cookies_taken = false;
        for (header, value) in request {
            let header_kind = self.credentials.header_kind(header);
            let (in_base, credential) = (self.holds(header, header_kind), header_kind == HeaderKind::Credential);
            let whole = KeyField { header, part: b"", value: value.as_bytes(), credential, in_base };
            if !in_base && !credential {
                continue;
            } else if header == header::COOKIE {
                if !std::mem::replace(&mut cookies_taken, true) {
                    fields.extend(
                        cookies(request).filter_map(|(part, value)| self.cookie(KeyField { part, value, ..whole })),
                    );
                }
            } else if header == header::FORWARDED && !self.vary.contains(header) {
                // `for` and `by` are addresses, which are neutral; the rest rewrites the request.
                let pairs = whole.value.split(|byte| b",;".contains(byte)).map(|pair| split_pair(pair, b'='));
                let rewriting =
                    pairs.filter(|(name, _)| ![&b"for"[..], b"by"].iter().any(|a| name.eq_ignore_ascii_case(a)));
                fields.extend(rewriting.map(|(part, value)| KeyField { part, value, ..whole }));
            } else if !self.ignore_headers.contains(header) {
                fields.push(whole);
            }
        }
        fields.sort_by_key(|field| field.header.as_str());
        fields
    }

    fn holds(&self, name: &HeaderName, header_kind: HeaderKind) -> bool {
        self.vary.contains(name)
            || match header_kind {
                HeaderKind::Rewriting => true,
                HeaderKind::Neutral => false,
                HeaderKind::Credential if matches!(self.breadth, Breadth::Shared | Breadth::Group) => {
                    !self.credentials.headers().contains(name)
                }
                HeaderKind::Other if self.breadth == Breadth::Shared => name != header::REFERER,
                HeaderKind::Credential | HeaderKind::Other => self.breadth != Breadth::AsStated,
            }
    }

    fn cookie<'a>(&self, cookie: KeyField<'a>) -> Option<KeyField<'a>> {
        if self.omissions.has_cookie(cookie.part, cookie.value) {
            return None;
        }
        let credential = if self.credentials.lists_sessions() {
            self.credentials.is_listed_session(cookie.part, cookie.value)
        } else {
            !self.ignore_headers.contains(cookie.header)
        };
        (credential || self.vary.contains(cookie.header)).then_some(KeyField { credential, ..cookie })
    }

    /// Whether the route or the response has put a header in the key.
    pub fn varies_by(&self, selector: &Selector, header: &str) -> bool {
        selector.vary().iter().chain(&self.vary).any(|name| name == header)
    }

    /// The secondary key that a response asks for. `None` if its `Vary` names something that is not a header.
    pub fn selector(&self, response: &HeaderMap, by_credential: bool) -> Option<Selector> {
        let named = members(response, header::VARY).map(|name| HeaderName::from_bytes(name).ok());
        let mut vary: Vec<HeaderName> = named.collect::<Option<_>>()?;
        vary.retain(|name| {
            let is_held_in_part = name == header::FORWARDED || (name == header::COOKIE && self.may_vary_by_cookie());
            let already_held = self.holds(name, self.credentials.header_kind(name)) && !is_held_in_part;
            let is_replaced_by_group =
                self.breadth == Breadth::Group && self.credentials.headers().contains(name) && !is_held_in_part;
            !already_held
                && !is_replaced_by_group
                && name != header::ACCEPT_ENCODING
                && !self.ignore_headers.contains(name)
                && !self.omissions.has_header(name)
        });
        // A plain body fits every client, and a compressed one only those that take it, whatever `Vary` says.
        if is_encoded(response) {
            vary.push(header::ACCEPT_ENCODING);
        }
        vary.sort_unstable_by(|a, b| a.as_str().cmp(b.as_str()));
        vary.dedup();
        Some(Selector::new(vary, by_credential))
    }
}

impl RequestKey {
    /// For an entry that is no response, and has no variants.
    pub fn bare(base: Key) -> RequestKey {
        let (caller, audience) = (Caller::default(), Audience::Unchecked);
        RequestKey { base, credentials: None, caller, audience, sent_cookies: None }
    }

    /// A key that differs from this one, and for each `scope`.
    pub fn within(&self, scope: Key) -> RequestKey {
        RequestKey { base: Digest::default().part(self.base.0).part(scope.0).finish(), ..*self }
    }

    /// A caller whose group changes, or whose login ends, finds none of its earlier entries.
    pub fn for_audience(&self, audience: Audience) -> RequestKey {
        match audience {
            Audience::Unchecked => *self,
            Audience::Ungrouped => RequestKey { audience, ..self.within(Key::default()) },
            Audience::Member(group) | Audience::OnTrial(group) | Audience::Group(group) => {
                RequestKey { audience, ..self.within(group) }
            }
        }
    }

    /// The key of this request's hint. Callers with and without credentials get different responses, so each has its
    /// own.
    pub fn of_hint(&self) -> Key {
        if self.caller.has_credentials { Key::of(self.base.0) } else { self.base }
    }

    /// The key of this request's variant. Where nothing tells it apart, that is the base key.
    pub fn narrow(&self, selector: &Selector, request: &HeaderMap) -> Key {
        let credentials = self.credentials.filter(|_| selector.by_credential);
        if credentials.is_none() && selector.vary().is_empty() {
            return self.base;
        }
        let mut digest = Digest::default();
        digest.part(self.base.0).part([u8::from(selector.by_credential)]).part(credentials.unwrap_or_default().0);
        for name in selector.vary() {
            match self.sent_cookies {
                Some(cookies) if name == header::COOKIE => digest.part(name).part(cookies.0),
                _ => digest.part(name).recurring_part(&normalised(name, request)),
            };
        }
        digest.finish()
    }
}

/// The value of a header that `Vary` names, without the differences that RFC 9111 4.1 lets a cache ignore.
fn normalised(name: &HeaderName, request: &HeaderMap) -> SmallVec<[u8; 128]> {
    let mut value = SmallVec::new();
    let mut push = |member: &[u8]| {
        value.extend_from_slice(member);
        value.push(b'\n');
    };
    if name == header::ACCEPT_ENCODING {
        let mut codings: SmallVec<[_; 8]> = accepted(request).map(|(coding, weight)| (coding, weight > 0.0)).collect();
        codings.sort_unstable();
        for (coding, taken) in codings {
            push(coding);
            push(&[u8::from(taken)]);
        }
    } else if header_kind(name) == HeaderKind::Credential {
        request.get_all(name).iter().for_each(|line| push(line.as_bytes()));
    } else if request.contains_key(name) {
        push(b"");
        members(request, name).for_each(push);
    }
    if name == header::ACCEPT_ENCODING || name == header::ACCEPT_LANGUAGE {
        value.make_ascii_lowercase();
    }
    value
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{headers, seeded};

    fn key_rules(settings: &str) -> KeyRules {
        let text = format!("[upstream]\nurl = 'http://app'\n[[route]]\npath = '/a'\n{settings}");
        let config = config::parse(&text).unwrap();
        KeyRules::new(&config.routes[0], &config.cache)
    }

    fn key(key_rules: &KeyRules, target: &str, fields: &[(&str, &str)]) -> RequestKey {
        let (mut request, ()) = http::Request::get(target).body(()).unwrap().into_parts();
        request.headers = headers(fields);
        key_rules.key(&request, b"")
    }

    #[test]
    fn a_ttl_keys_on_all_that_is_not_neutral() {
        let key_rules = key_rules("ttl = '1m'\nignore_query = ['utm_*']\n[cache]\nsession_cookies = ['sid']");
        let base = |target, fields| key(&key_rules, target, fields).base;
        let plain = base("/a", &[]);
        assert_eq!(plain, base("/a?utm_source=x", &[("user-agent", "x"), ("cookie", "_ga=1"), ("forwarded", "for=a")]));
        assert_ne!(plain, base("/a?utm_source=x;id=2", &[]));
        for field in &[[("x-currency", "EUR")], [("cookie", "_ga=1; sid=2")], [("forwarded", "for=a;host=b")]] {
            assert_ne!(plain, base("/a", field), "{field:?}");
        }
    }

    #[test]
    fn a_shared_route_splits_on_nothing_that_it_does_not_send() {
        let key_rules = key_rules("ttl = '1m'\nshared = true\nvary = ['x-tenant']");
        let selector = key_rules.selector(&headers(&[("vary", "Cookie, Accept, Origin, Accept-Encoding")]), false);
        assert_eq!(selector, Some(Selector::default()));
        assert!(key_rules.omissions.has_header(&header::COOKIE));
        assert!(!key_rules.omissions.has_header(&"x-tenant".parse().unwrap()));
    }

    #[test]
    fn vary_by_cookie_splits_on_no_ignored_cookie() {
        for sessions in ["", "[cache]\nsession_cookies = ['sid']"] {
            let key_rules = key_rules(&format!("ttl = '1m'\n{sessions}"));
            let selector = key_rules.selector(&headers(&[("vary", "Cookie")]), false).unwrap();
            let variant = |cookies| {
                let fields = [("cookie", cookies)];
                key(&key_rules, "/a", &fields).narrow(&selector, &headers(&fields))
            };
            assert_eq!(variant("sid=1; theme=dark"), variant("_ga=7; sid=1; theme=dark"));
            assert_ne!(variant("sid=1; theme=dark"), variant("sid=1; theme=light"));
        }
    }

    fn some_request() -> impl Strategy<Value = Parts> {
        let names = ["authorization", "cookie", "referer", "x-api-key", "x-group-by", "x-version", "accept"];
        let values = prop::sample::select(&["a=1", "_ga=1", "a=1; _ga=2", "_ga=1, a=2"][..]);
        let fields = prop::collection::vec((prop::sample::select(names.to_vec()), values), 0..3);
        let targets = prop::sample::select(&["/a", "/a?utm_a=1", "/a?b=1", "/a?b=1&utm_a=2", "/a?utm_a=1;b=2"][..]);
        (targets, fields).prop_map(|(target, fields)| {
            let (mut request, ()) = http::Request::get(target).body(()).unwrap().into_parts();
            request.headers = headers(&fields);
            request
        })
    }

    fn some_fields() -> impl Strategy<Value = Vec<(&'static str, String)>> {
        let names = prop::sample::select(&["authorization", "x-api-key", "x-api-ke", "origin", "host"][..]);
        prop::collection::vec((names, "[yk]{0,2}"), 0..3)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn requests_share_a_key_only_if_their_fills_are_the_same(
            requests in prop::collection::vec(some_request(), 30), shared in any::<bool>()
        ) {
            let key_rules = key_rules(&format!("ttl = '1m'\nignore_query = ['utm_*']\nshared = {shared}"));
            let mut fills = std::collections::HashMap::new();
            for mut request in requests {
                let key = key_rules.key(&request, b"").base;
                key_rules.omissions.apply(&mut request);
                let cookies = format!("{:?}", cookies(&request.headers).collect::<Vec<_>>());
                request.headers.remove(header::COOKIE);
                let fill = (request.uri, request.headers, cookies);
                prop_assert_eq!(&*fills.entry(key).or_insert(fill.clone()), &fill);
            }
        }

        #[test]
        fn only_equal_requests_share_a_private_key(mut a in some_fields(), mut b in some_fields(), ttl in any::<bool>()) {
            let key_rules = key_rules(if ttl { "ttl = '1m'" } else { "" });
            let private = |fields: &[(&str, String)]| {
                let fields: Vec<_> = fields.iter().map(|(name, value)| (*name, value.as_str())).collect();
                key(&key_rules, "/a", &fields).narrow(&Selector::new(Vec::new(), true), &headers(&fields))
            };
            let same_key = private(&a) == private(&b);
            for fields in [&mut a, &mut b] {
                fields.retain(|(name, _)| ttl || *name != "x-api-ke");
                fields.sort_by_key(|(name, _)| *name);
            }
            prop_assert_eq!(same_key, a == b);
        }
    }
}
