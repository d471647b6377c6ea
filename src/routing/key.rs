//! Which requests count as the same. docs/privacy.md gives the rules.

use http::request::Parts;
use http::{HeaderMap, HeaderName, Method, header};
use smallvec::SmallVec;

use crate::config;
use crate::model::coding::{accepted, is_encoded};
use crate::model::digest::{Digest, Key};
use crate::model::entry::Selector;
use crate::model::fields::{cookies, members, split_pair};
use crate::model::tag::Tag;
use crate::policy::roles::{Role, role};
use crate::policy::storing::Caller;

/// How one route makes keys.
pub struct Keying {
    /// Changed settings make new keys, so an entry never outlives the rules that stored it.
    settings: u64,
    breadth: Breadth,
    strips_credentials: bool,
    vary: Vec<HeaderName>,
    ignore_headers: Vec<HeaderName>,
    ignore_query: Vec<String>,
    session_cookies: Vec<String>,
}

/// Which headers the base key holds, beyond those that rewrite a request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Breadth {
    /// The upstream states the lifetime, so it also states what the answer depends on.
    AsStated,
    AllButNeutral,
    Negotiating,
}

#[derive(Clone, Copy, Debug)]
pub struct RequestKey {
    pub base: Key,
    /// The credentials that the base key leaves out, but that a response may turn out to depend on.
    pub credentials: Option<Key>,
    pub caller: Caller,
}

/// A header or a cookie, as it enters a key.
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    pub header: &'a HeaderName,
    /// The name of the cookie or the parameter, where the header is taken apart.
    pub part: &'a [u8],
    pub value: &'a [u8],
    pub credential: bool,
    pub in_base: bool,
}

pub type Fields<'a> = SmallVec<[Field<'a>; 8]>;

impl Keying {
    pub fn new(route: &config::Route, cache: &config::Cache) -> Keying {
        let rules = config::Route { gate: None, limit: None, fallback: None, ..route.clone() };
        let mut keying = Keying {
            settings: Key::of(format!("{rules:?} {:?} {:?}", cache.session_cookies, cache.version)).short(),
            breadth: match route {
                config::Route { shared: true, .. } => Breadth::Negotiating,
                config::Route { ttl: Some(_), .. } => Breadth::AllButNeutral,
                _ => Breadth::AsStated,
            },
            strips_credentials: route.shared && !route.forward_credentials,
            vary: route.vary.clone(),
            ignore_headers: Vec::new(),
            ignore_query: route.ignore_query.clone(),
            session_cookies: cache.session_cookies.clone(),
        };
        // What a fill goes without is in no key anyway, and must still mark its caller as logged in.
        keying.ignore_headers = route.ignore_headers.iter().filter(|name| !keying.strips(name)).cloned().collect();
        keying
    }

    /// `/SHOPS/7` falls to a wider route, yet takes the tags of `/shops/{id}`. So those count among its settings too.
    pub fn among(mut self, route: &config::Route, routes: &[config::Route]) -> Keying {
        let lends = |other: &&config::Route| {
            !other.tags.is_empty()
                && other.path.overlaps(&route.path)
                && other.path.exactness() >= route.path.exactness()
        };
        let mut lent: Vec<String> = routes
            .iter()
            .filter(lends)
            .map(|other| format!("{:?}", (&other.path, &other.methods, &other.tags)))
            .collect();
        lent.sort_unstable();
        self.settings = Key::of(format!("{} {lent:?}", self.settings)).short();
        self
    }

    /// Carried by every entry that is stored under these settings.
    pub fn tag(&self) -> Tag {
        Tag(self.settings)
    }

    pub fn key(&self, request: &Parts, body: &[u8]) -> RequestKey {
        let mut base = Digest::default();
        base.part(self.settings.to_le_bytes()).part(request.uri.path());
        match request.uri.query() {
            Some(query) if self.ignore_query.is_empty() => base.part(query).part("?"),
            Some(query) => base.part(self.kept_query(query)).part(""),
            None => base.part("").part(""),
        };
        if matches!(request.method, Method::GET | Method::HEAD) {
            base.part("");
        } else {
            base.part(request.method.as_str()).part(body);
            for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING] {
                base.part(members(&request.headers, name).collect::<Vec<_>>().join(&b','));
            }
        }
        let mut caller = Caller::default();
        let mut credentials: Option<Digest> = None;
        for field in &self.fields(&request.headers) {
            caller.has_credentials |= field.credential;
            caller.has_authorization |= field.header == header::AUTHORIZATION;
            let digest = match self.breadth {
                _ if field.in_base => &mut base,
                Breadth::AsStated => credentials.get_or_insert_default(),
                _ => continue,
            };
            digest.part(field.header).part(field.part).recurring_part(field.value);
        }
        RequestKey { base: base.finish(), credentials: credentials.as_mut().map(Digest::finish), caller }
    }

    /// What the base key holds, and the credentials, ordered by header name.
    pub fn fields<'a>(&self, request: &'a HeaderMap) -> Fields<'a> {
        let mut fields = Fields::new();
        let mut cookies_taken = false;
        for (header, value) in request {
            let role = role(header);
            let (in_base, credential) = (self.holds(header, role), role == Role::Credential);
            let whole = Field { header, part: b"", value: value.as_bytes(), credential, in_base };
            if !in_base && !credential {
                continue;
            } else if header == header::COOKIE {
                if !std::mem::replace(&mut cookies_taken, true) {
                    fields.extend(
                        cookies(request).filter_map(|(part, value)| self.cookie(Field { part, value, ..whole })),
                    );
                }
            } else if header == header::FORWARDED && !self.vary.contains(header) {
                // `for` and `by` are addresses, which are neutral; the rest rewrites the request.
                let pairs = whole.value.split(|byte| b",;".contains(byte)).map(|pair| split_pair(pair, b'='));
                let rewriting =
                    pairs.filter(|(name, _)| ![&b"for"[..], b"by"].iter().any(|a| name.eq_ignore_ascii_case(a)));
                fields.extend(rewriting.map(|(part, value)| Field { part, value, ..whole }));
            } else if !self.ignore_headers.contains(header) {
                fields.push(whole);
            }
        }
        fields.sort_by_key(|field| field.header.as_str());
        fields
    }

    fn holds(&self, name: &HeaderName, role: Role) -> bool {
        self.vary.contains(name)
            || match role {
                Role::Rewriting => true,
                Role::Negotiating => self.breadth != Breadth::AsStated,
                Role::Credential | Role::Other => self.breadth == Breadth::AllButNeutral,
                Role::Neutral => false,
            }
    }

    fn cookie<'a>(&self, cookie: Field<'a>) -> Option<Field<'a>> {
        let credential = if self.session_cookies.is_empty() {
            !self.ignore_headers.contains(cookie.header)
        } else {
            // Some servers also split at commas and spaces, and so find `sid` in `a=1, sid=x`.
            let hidden = cookie.value.split(|byte| b", ".contains(byte)).skip(1).filter(|pair| pair.contains(&b'='));
            let is_session =
                |name| self.session_cookies.iter().any(|it| is_like(it.as_bytes(), name, <[u8]>::eq_ignore_ascii_case));
            [cookie.part].into_iter().chain(hidden.map(|pair| split_pair(pair, b'=').0)).any(is_session)
        };
        (credential || self.vary.contains(cookie.header)).then_some(Field { credential, ..cookie })
    }

    pub fn kept_query(&self, query: &str) -> String {
        let ignored = |pair: &str| {
            let name = split_pair(pair.as_bytes(), b'=').0;
            // Some servers split at `;`, so an ignored value could hide a parameter that counts.
            !pair.contains(';') && self.ignore_query.iter().any(|pattern| is_like(pattern.as_bytes(), name, <[u8]>::eq))
        };
        query.split('&').filter(|pair| !ignored(pair)).collect::<Vec<_>>().join("&")
    }

    /// Whether a fill on this route is sent without the header.
    pub fn strips(&self, name: &HeaderName) -> bool {
        self.strips_credentials && role(name) == Role::Credential && !self.vary.contains(name)
    }

    /// What a response adds to the key. `None` if its `Vary` names something that is no header.
    pub fn selector(&self, response: &HeaderMap, by_credential: bool) -> Option<Selector> {
        let named = members(response, header::VARY).map(|name| HeaderName::from_bytes(name).ok());
        let mut vary: Vec<HeaderName> = named.collect::<Option<_>>()?;
        vary.retain(|name| {
            let taken_apart = name == header::COOKIE || name == header::FORWARDED;
            let already_held = self.holds(name, role(name)) && !taken_apart;
            !already_held
                && name != header::ACCEPT_ENCODING
                && !self.ignore_headers.contains(name)
                && !self.strips(name)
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
    /// The key of this request's variant. Where nothing tells it apart, that is the base key.
    pub fn narrow(&self, selector: &Selector, request: &HeaderMap) -> Key {
        let credentials = self.credentials.filter(|_| selector.by_credential);
        if credentials.is_none() && selector.vary().is_empty() {
            return self.base;
        }
        let mut digest = Digest::default();
        digest.part(self.base.0).part([u8::from(selector.by_credential)]).part(credentials.unwrap_or_default().0);
        for name in selector.vary() {
            digest.part(name).recurring_part(&normalised(name, request));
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
    } else if role(name) == Role::Credential {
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

/// A `*` in the pattern stands for any text.
fn is_like(pattern: &[u8], text: &[u8], same: fn(&[u8], &[u8]) -> bool) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back());
    let Some(last) = last else { return same(text, first) };
    let Some(mut middle) = text.len().checked_sub(last.len()).and_then(|end| text.get(first.len()..end)) else {
        return false;
    };
    same(&text[..first.len()], first)
        && same(&text[text.len() - last.len()..], last)
        && pieces.filter(|piece| !piece.is_empty()).all(|piece| {
            let found = middle.windows(piece.len()).position(|window| same(window, piece));
            found.inspect(|at| middle = &middle[at + piece.len()..]).is_some()
        })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{headers, seeded};

    fn keying(settings: &str) -> Keying {
        let text = format!("[upstream]\nurl = 'http://app'\n[[route]]\npath = '/a'\n{settings}");
        let config = config::parse(&text).unwrap();
        Keying::new(&config.routes[0], &config.cache)
    }

    fn key(keying: &Keying, target: &str, fields: &[(&str, &str)]) -> RequestKey {
        let (mut request, ()) = http::Request::get(target).body(()).unwrap().into_parts();
        request.headers = headers(fields);
        keying.key(&request, b"")
    }

    #[test]
    fn a_ttl_keys_on_all_that_is_not_neutral() {
        let keying = keying("ttl = '1m'\nignore_query = ['utm_*']\n[cache]\nsession_cookies = ['sid']");
        let base = |target, fields| key(&keying, target, fields).base;
        let plain = base("/a", &[]);
        assert_eq!(plain, base("/a?utm_source=x", &[("user-agent", "x"), ("cookie", "_ga=1"), ("forwarded", "for=a")]));
        assert_ne!(plain, base("/a?utm_source=x;id=2", &[]));
        for field in &[[("x-currency", "EUR")], [("cookie", "_ga=1; sid=2")], [("forwarded", "for=a;host=b")]] {
            assert_ne!(plain, base("/a", field), "{field:?}");
        }
    }

    #[test]
    fn a_shared_route_splits_on_nothing_that_it_does_not_send() {
        let keying = keying("ttl = '1m'\nshared = true\nvary = ['x-tenant']");
        let selector = keying.selector(&headers(&[("vary", "Cookie, Accept, Origin, Accept-Encoding")]), false);
        assert_eq!(selector, Some(Selector::default()));
        assert!(keying.strips(&header::COOKIE) && !keying.strips(&"x-tenant".parse().unwrap()));
    }

    #[test]
    fn stars_stand_for_any_text() {
        let like =
            |pattern: &str, text: &str| is_like(pattern.as_bytes(), text.as_bytes(), <[u8]>::eq_ignore_ascii_case);
        assert!(like("utm_*", "UTM_") && like("*id", "sid") && like("a*b*c", "a-b-c") && like("*", ""));
        assert!(!like("sid", "sid2") && !like("ab*ba", "aba") && !like("a*b*c", "a-c"));
    }

    fn some_fields() -> impl Strategy<Value = Vec<(&'static str, String)>> {
        let names = prop::sample::select(&["authorization", "x-api-key", "x-api-ke", "origin", "host"][..]);
        prop::collection::vec((names, "[yk]{0,2}"), 0..3)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_equal_requests_share_a_private_key(mut a in some_fields(), mut b in some_fields(), ttl in any::<bool>()) {
            let keying = keying(if ttl { "ttl = '1m'" } else { "" });
            let private = |fields: &[(&str, String)]| {
                let fields: Vec<_> = fields.iter().map(|(name, value)| (*name, value.as_str())).collect();
                key(&keying, "/a", &fields).narrow(&Selector::new(Vec::new(), true), &headers(&fields))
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
