//! Learns the shapes of the paths that no route names, and suggests a `[[route]]` for each.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::sync::LazyLock;
use std::time::Duration;

use http::{HeaderMap, Method, header};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use serde::Serialize;

use crate::base::digest::Key;
use crate::base::time::Moment;
use crate::cache::key::KeyRules;
use crate::cache::outcome::Reason;
use crate::cache::request::CacheRequest;
use crate::config;
use crate::routes::request::is_probe;
use crate::routes::tree::segments;

const TTL: Duration = Duration::from_secs(30);
const MAX_NODES: usize = 4096;
const MAX_DEPTH: usize = 12;
/// More names than this in one place are ids, however they look. The first segment is always a name.
const MAX_NAMES: usize = 40;
const MAX_FIRST_NAMES: usize = 256;
const MAX_NAME: usize = 32;
const REMEMBERED_KEYS: usize = 32_768;
const MIN_REQUESTS: u64 = 3;
const LISTED: usize = 20;

pub struct Suggestions {
    root: Mutex<PathTree>,
    /// The keys that a route with a `ttl` would make, and until when each would be fresh.
    key_rules: KeyRules,
    fresh_until: LazyLock<Cache<Key, Moment>>,
}

#[derive(Default)]
struct PathTree {
    names: BTreeMap<String, PathTree>,
    id: Option<Box<PathTree>>,
    takes_any_name: bool,
    /// The nodes beneath this one.
    size: usize,
    traffic: PathTraffic,
}

#[derive(Clone, Copy, Default)]
struct PathTraffic {
    requests: u64,
    repeats: u64,
    is_forbidden: bool,
    sets_cookie: bool,
}

#[derive(Serialize)]
pub struct Suggestion {
    pub path: String,
    pub requests: u64,
    pub hit_ratio: f64,
    pub toml: String,
}

impl Suggestions {
    pub fn new(cache: &config::Cache) -> Suggestions {
        let route = config::Route { ttl: Some(TTL), ..config::Route::new("/".parse().expect("a valid pattern")) };
        let fresh_until = LazyLock::<_>::new(|| Cache::new(REMEMBERED_KEYS));
        Suggestions { root: Mutex::default(), key_rules: KeyRules::new(&route, cache), fresh_until }
    }

    /// Notes a read that got a 200. `refused` is why it could not be stored as things are.
    pub fn saw(&self, read: &CacheRequest, response: &HeaderMap, refused: Option<Reason>) {
        let path = read.head.uri.path();
        let is_plain = matches!(read.head.method, Method::GET | Method::HEAD);
        if !is_plain || is_probe(path) || crate::message::fields::is_event_stream(response) {
            return;
        }
        let key = self.key_rules.key(&read.head, &[]).base;
        let is_repeat = self.fresh_until.get(&key).is_some_and(|until| read.arrived < until);
        if !is_repeat {
            self.fresh_until.insert(key, read.arrived + TTL);
        }
        let is_forbidden =
            matches!(refused, Some(Reason::NoStore | Reason::NoCache | Reason::Private | Reason::Expired));
        let sets_cookie = response.contains_key(header::SET_COOKIE);
        self.root.lock().learn(path, PathTraffic { requests: 1, repeats: is_repeat.into(), is_forbidden, sets_cookie });
    }

    /// Those that would save the most calls, among the paths that still lack a route.
    pub fn best(&self, lacks_route: impl Fn(&str) -> bool) -> Vec<Suggestion> {
        let mut found = self.root.lock().patterns();
        found.retain(|(path, _)| lacks_route(path));
        found.sort_by_key(|(_, traffic)| std::cmp::Reverse((traffic.repeats, traffic.requests)));
        found.into_iter().take(LISTED).map(|(path, traffic)| traffic.suggestion(path)).collect()
    }
}

impl PathTree {
    fn learn(&mut self, path: &str, seen: PathTraffic) {
        let path: Vec<&str> = segments(path).take(MAX_DEPTH + 1).collect();
        // `/{id}` would take in most of an API.
        if path.len() <= MAX_DEPTH && path.first().is_none_or(|first| is_name(first)) {
            self.add(&path, seen, true, self.size + path.len() <= MAX_NODES);
        }
    }

    fn add(&mut self, path: &[&str], seen: PathTraffic, is_root: bool, may_grow: bool) {
        let Some((segment, rest)) = path.split_first() else { return self.traffic.merge(seen) };
        let is_new_name = is_name(segment) && !self.names.contains_key(*segment);
        if is_new_name && !is_root && self.names.len() >= MAX_NAMES {
            self.takes_any_name = true;
            let ids = self.id.get_or_insert_default();
            std::mem::take(&mut self.names).into_values().for_each(|node| ids.traffic.merge(node.traffic));
        }
        let child = match self.takes_any_name || !is_name(segment) {
            true if may_grow => Some(&mut **self.id.get_or_insert_default()),
            true => self.id.as_deref_mut(),
            false if is_new_name && may_grow && self.names.len() < MAX_FIRST_NAMES => {
                Some(self.names.entry((*segment).to_owned()).or_default())
            }
            false => self.names.get_mut(*segment),
        };
        if let Some(child) = child {
            child.add(rest, seen, false, may_grow);
        }
        self.size = self.names.values().chain(self.id.as_deref()).map(|child| child.size + 1).sum();
    }

    fn patterns(&self) -> Vec<(String, PathTraffic)> {
        let (mut found, mut pending) = (Vec::new(), vec![(self, String::new(), 0)]);
        while let Some((node, path, ids)) = pending.pop() {
            pending.extend(node.names.iter().map(|(name, child)| (child, format!("{path}/{name}"), ids)));
            let number = if ids == 0 { String::new() } else { (ids + 1).to_string() };
            pending.extend(node.id.as_deref().map(|child| (child, format!("{path}/{{id{number}}}"), ids + 1)));
            if node.traffic.requests >= MIN_REQUESTS {
                found.push((if path.is_empty() { "/".to_owned() } else { path }, node.traffic));
            }
        }
        found
    }
}

/// A word such as `shops`, `v2` or `order-items`. Anything else is taken for an id, so that no token, address or
/// character with a meaning in TOML or in a pattern gets into a suggestion.
fn is_name(segment: &str) -> bool {
    let count = |test: fn(&u8) -> bool| segment.bytes().filter(test).count();
    let (digits, capitals) = (count(u8::is_ascii_digit), count(u8::is_ascii_uppercase));
    segment.len() <= MAX_NAME
        && segment.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && (digits == 0 || (digits <= 2 && segment.len() <= 8 && !segment.contains(['-', '_'])))
        && (capitals <= 4 || segment.len() <= 8)
}

impl PathTraffic {
    fn merge(&mut self, other: PathTraffic) {
        self.requests += other.requests;
        self.repeats += other.repeats;
        self.is_forbidden |= other.is_forbidden;
        self.sets_cookie |= other.sets_cookie;
    }

    /// What would override the upstream is left in a comment, for the user to decide.
    fn suggestion(self, path: String) -> Suggestion {
        let hit_ratio = self.repeats as f64 / self.requests as f64;
        let mut toml = format!("[[route]]\npath = \"{path}\"\n");
        _ = writeln!(
            toml,
            "ttl = \"{}s\"  # {:.0}% of {} requests repeat",
            TTL.as_secs(),
            hit_ratio * 100.0,
            self.requests
        );
        if self.is_forbidden {
            toml.push_str("# force_ttl = true  # needed, since Cache-Control forbids caching\n");
        }
        if self.sets_cookie {
            toml.push_str("# drop_set_cookie = true  # needed for the responses that set a cookie\n");
        }
        Suggestion { path, requests: self.requests, hit_ratio, toml }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn learned(paths: impl IntoIterator<Item = String>) -> PathTree {
        let mut root = PathTree::default();
        let seen =
            PathTraffic { requests: MIN_REQUESTS, is_forbidden: true, sets_cookie: true, ..PathTraffic::default() };
        paths.into_iter().for_each(|path| root.learn(&path, seen));
        root
    }

    fn patterns(paths: impl IntoIterator<Item = String>) -> Vec<String> {
        learned(paths).patterns().into_iter().map(|(path, _)| path).collect()
    }

    #[test]
    fn ids_are_generalised() {
        let cases = [
            ("/api/v2/shops/7/", "/api/v2/shops/{id}"),
            ("/shops/7.json/order-items/f47ac10b-58cc-4372-a567-0e02b2c3d479", "/shops/{id}/order-items/{id2}"),
            ("/oauth2/users/ann%40example.com", "/oauth2/users/{id}"),
            ("/reset/aZbYcXdWeVfU", "/reset/{id}"),
            ("/items/sku-7", "/items/{id}"),
        ];
        for (path, pattern) in cases {
            assert_eq!(patterns([path.to_owned()]), [pattern]);
        }
        let slugs =
            (0..400u32).map(|n| format!("/posts/{}{}", (b'a' + (n % 26) as u8) as char, "x".repeat(n as usize / 26)));
        assert_eq!(patterns(slugs), ["/posts/{id}"]);
    }

    #[test]
    fn memory_is_bounded() {
        let mut random = fastrand::Rng::with_seed(1);
        let paths = (0..20_000).map(|_| (0..6).flat_map(|_| ['/', random.lowercase()]).collect());
        assert!((MAX_NODES - MAX_DEPTH..=MAX_NODES).contains(&learned(paths).size));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_paths_give_a_valid_file(paths in prop::collection::vec(r#"/[aA](/[aA1{}*:"\\.%<#é\n]{0,3}){0,3}"#, 1..30)) {
            let blocks = learned(paths).patterns().into_iter().map(|(path, traffic)| traffic.suggestion(path).toml);
            let file = format!("upstream.url = 'http://app'\n{}", blocks.collect::<String>());
            prop_assert_eq!(config::parse(&file).err().map(|error| error.to_string()), None);
        }
    }
}
