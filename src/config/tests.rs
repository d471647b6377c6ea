use std::time::Duration;

use http::Method;
use proptest::prelude::*;

use super::*;
use crate::seeded;

const UPSTREAM: &str = "\n[upstream]\nurl = 'http://127.0.0.1:3000'\n";
const ROUTE: &str = "[[route]]\npath = '/shops/{id}'\n";
const GATE: &str = "[[route]]\npath = '/shops/{id}'\nshared = true\n[route.gate]\npattern = '[0-9]+'\n";
const WRITE: &str = "[[write]]\npath = '/shops/{id}'\n";

fn config(text: &str) -> Config {
    parse(&format!("{text}{UPSTREAM}")).unwrap()
}

/// Each case is the last line of a file that starts with `before`, and what must be said about it.
fn assert_refused(before: &str, cases: &[(&str, &str)]) {
    for (line, advice) in cases {
        let text = format!("{before}{line}");
        let whole = if text.contains("upstream") { text.clone() } else { format!("{text}{UPSTREAM}") };
        let message = parse(&whole).expect_err(line).to_string();
        let (number, last) = (text.lines().count(), text.lines().last().unwrap());
        assert!(message.starts_with(&format!("configuration:{number}: ")), "{line}: {message}");
        assert!(message.lines().next().unwrap().contains(advice), "{line}: {message}");
        assert!(message.ends_with(&format!("{number} | {last}")), "{line}: {message}");
    }
}

#[test]
fn defaults() {
    let config = config(&format!("{GATE}{WRITE}[admin]"));
    assert_eq!(config.listen.to_string(), "127.0.0.1:8080");
    assert_eq!(config.admin.unwrap().listen.to_string(), "127.0.0.1:9901");
    assert_eq!((config.upstream.timeout.as_secs(), config.cache.max_body), (60, 8 << 20));
    let gate = config.routes[0].gate.as_ref().unwrap();
    assert_eq!(gate.id.as_ref().unwrap().as_str(), "{id}");
    assert_eq!((gate.false_positive_rate, gate.reload.as_secs(), gate.verify.count), (0.001, 300, 10));
    assert!(config.writes[0].defaults && config.writes[0].methods.is_empty());
    assert_eq!(config.writes[0].settle, DEFAULT_SETTLE);
    let plain = self::config(ROUTE).routes.remove(0);
    assert_eq!(format!("{plain:?}"), format!("{:?}", RouteSettings::new(plain.path.clone())));
}

#[test]
fn quantities_have_many_spellings() {
    let durations = [("5m", 300_000), ("5 min", 300_000), ("1.5s", 1500), ("500MS", 500), ("1h30m", 5_400_000)];
    for (text, millis) in durations {
        assert_eq!(Duration::from_text(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for (text, bytes) in [("'128MiB'", 128 << 20), ("'128 MB'", 128_000_000), ("'1Gi'", 1 << 30), ("65536", 65536)] {
        assert_eq!(config(&format!("cache.memory = {text}")).cache.memory, bytes, "{text}");
    }
    for (text, count, seconds) in [("10/s", 10, 1), ("600 / min", 600, 60), ("0/s", 0, 1), ("5/10s", 5, 10)] {
        assert_eq!(Rate::from_text(text), Ok(Rate { count, per: Duration::from_secs(seconds) }), "{text}");
    }
    let route = config(&format!("{ROUTE}stale_while_revalidate = 'forever'\nmethods = ['get']")).routes.remove(0);
    assert_eq!((route.stale_while_revalidate, route.methods), (Some(Duration::MAX), vec![Method::GET]));
}

#[test]
fn addresses_have_many_spellings() {
    let addresses = [("localhost:1", "127.0.0.1:1"), (":1", "[::]:1"), ("[::1]:1", "[::1]:1")];
    for (text, meaning) in addresses.into_iter().chain([("unix:///a.sock", "unix:/a.sock")]) {
        assert_eq!(Address::from_text(text).unwrap().to_string(), meaning);
    }
    for (text, meaning) in [("HTTPS://api/", "https://api"), ("http://[::1]:1", "http://[::1]:1"), ("unix:a", "unix:a")]
    {
        assert_eq!(Origin::from_text(text).unwrap().to_string(), meaning);
    }
    let (origin, target) = (Origin::from_text("https://ids").unwrap(), "/?after={last_id}".to_owned());
    assert_eq!(GateSource::from_text("https://ids?after={last_id}"), Ok(GateSource::Url { origin, target }));
}

#[test]
fn a_pattern_is_anchored_and_a_table_is_a_json_body() {
    let text = format!("{}reply.body = {{ id = 9007199254740993, in = ['a'] }}", GATE.replace("[0-9]+", "a|b"));
    let gate = config(&text).routes.remove(0).gate.unwrap();
    assert_eq!(
        ["a", "b", "ab", "a\n"].map(|id| gate.pattern.as_ref().unwrap().0.is_match(id)),
        [true, true, false, false]
    );
    assert_eq!(gate.reply.unwrap().body.unwrap(), r#"{"id":9007199254740993,"in":["a"]}"#);
}

#[test]
fn debug_hides_secrets() {
    let config = config(&format!("admin.token = 'hush'\n{GATE}headers = {{ X-Key = 'hush' }}"));
    assert!(!format!("{config:?}").contains("hush"));
    assert_eq!(config.routes[0].gate.as_ref().unwrap().headers["x-key"], "hush");
    assert_eq!(config.admin.unwrap().token.unwrap().0, "hush");
}

#[test]
fn a_file_as_editors_save_it_reads_the_same() {
    let clean = include_str!("../../config/full.toml");
    let saved = format!("\u{feff}\r\n{}", clean.replace('\n', " \r\n\t"));
    assert_eq!(format!("{:?}", parse(&saved).unwrap()), format!("{:?}", parse(clean).unwrap()));
    assert!(parse("\u{feff}\r\n\r\nlisten = 1\r\n").unwrap_err().to_string().ends_with("\n  3 | listen = 1"));
    assert!(parse(&clean.replace('\n', "\r")).unwrap_err().to_string().contains("line endings"));
}

#[test]
fn flags_override_the_file() {
    let build = |text: &str, overrides: &Overrides| load_text(None, text, overrides);
    let (upstream, ttl) = (Some("http://flag".to_owned()), Some("7s".to_owned()));
    let overrides = Overrides {
        upstream,
        ttl,
        force_ttl: true,
        listen: Some(":1".into()),
        admin: Some(":2".into()),
        ..Overrides::default()
    };
    for file in ["", "listen = ':9'\nupstream.url = '${SEAWALL_UNSET}'\nroute = [{ path = '/{*all}', ttl = '1s' }]"] {
        let config = build(file, &overrides).unwrap();
        assert_eq!(format!("{} {}", config.upstream.url, config.listen), "http://flag [::]:1");
        assert_eq!(config.admin.unwrap().listen.to_string(), "[::]:2");
        let [route] = &config.routes[..] else { panic!("not one route: {:?}", config.routes) };
        assert!(route.path.is_catch_all() && route.force_ttl && route.ttl == Some(Duration::from_secs(7)));
    }
    let force_alone = Overrides { ttl: None, ..overrides };
    assert!(build("route = [{ path = '/{*all}', ttl = '1s' }]", &force_alone).unwrap().routes[0].force_ttl);
    assert!(build(ROUTE, &force_alone).unwrap_err().to_string().starts_with("--force-ttl: "));
}

#[test]
fn mistakes_at_the_top() {
    let cases = [
        ("listen = 8080", "`127.0.0.1:8080`"),
        ("listen = 'api:80'", "is not an address"),
        ("```toml", "Markdown fence"),
        ("listen =\u{a0}':1'", "no-break space"),
        ("workers = 0", "from 1 to 256"),
        ("[upstrem]", "did you mean `upstream`?"),
        ("[redis]", "needs `namespace`"),
        ("redis = { namespace = 'a' }", "exactly one of"),
        ("redis = { namespace = 'a{b}', url = 'redis://a' }", "a namespace is"),
        ("redis = { namespace = 'a', url = 'a:6379' }", "must be a URL such as"),
        ("redis = { namespace = 'a', sentinels = ['redis://a'] }", "go together"),
        ("[[routes]]", "did you mean `route`?"),
        ("[route]", "write `[[route]]`"),
        ("[[upstream]]", "write `[upstream]`"),
        ("[[cache]]", "write `[cache]`"),
        ("[route.gate]", "write [[route]]"),
        ("[[route]]", "needs `path`"),
        ("upstream = 'http://api'", "write [upstream]"),
        ("ttl = '5m'", "belongs under [[route]]"),
        ("[cache]\nworkers = 2", "belongs at the top"),
        ("[cache]\nmemory = 128", "with a unit"),
        ("[cache]\nmemory = 'lots'", "is not a size"),
        ("[cache]\nversion = 1.10", "text in quotes"),
        ("[cache]\n[cache]", "merge the two"),
        ("[admin]\ntoken = ' '", "token is empty"),
        ("[admin]\nlisten = ':8080'", "the proxy's address"),
        ("[admin]\ntoken = '${SEAWALL_UNSET}'", "SEAWALL_UNSET is not set"),
        ("[upstream]", "there is no upstream"),
        ("[[warm]]", "this table needs `url`"),
        ("[upstream]\nurl = 'api:3000'", "must start with http://"),
        ("[upstream]\nurl = 'http://api/v1'", "as `http://api`"),
        ("[upstream]\nurl = 'http://api?a'", "as `http://api`"),
        ("[upstream]\nurl = 'http://ann:pw@api'", "user or password"),
        ("[upstream]\nurl = 'http://api:99999'", "host or port"),
        ("[upstream]\nurl = 'http://localhost:8080'", "seawall's own address"),
        ("[upstream]\nurl = 'http://api'\ntimeout = '0s'", "timeout of zero"),
    ];
    assert_refused("", &cases);
}

#[test]
fn mistakes_in_a_route() {
    let cases = [
        ("tll = '5m'", "did you mean `ttl`?"),
        ("Force-TTL = true", "did you mean `force_ttl`?"),
        ("colour = true", "the keys here are path, methods"),
        ("ttl = 5m # five", "write `ttl = \"5m\"`"),
        ("ttl = 300", "write `\"300s\"`"),
        ("ttl = '5M'", "minutes or months"),
        ("ttl = 'forever'", "only stale_while_revalidate"),
        ("ttl = '-5s'", "is not a duration"),
        ("ttl = “5m”", "straight quotes"),
        ("path = '/b'", "start a new [[route]]"),
        ("shared = True", "write `shared = true`"),
        ("source = '/ids'", "belongs under [route.gate]"),
        ("force_ttl = true", "no lifetime to force"),
        ("jitter = 20", "from 0 to 1"),
        ("jitter = nan", "from 0 to 1"),
        ("methods = []", "at least one"),
        ("methods = ['PUT']", "in a [[write]]"),
        ("vary = 'accept'", "a list in [brackets]"),
        ("vary = ['a b']", "is not a header name"),
        ("vary = ['X-A']\nignore_headers = ['x-a']", "in vary too"),
        ("forward_credentials = true", "add `shared = true`"),
        ("null_when = '@.data = null'", "@.data"),
        ("tags = ['shop:{shop}']", "the path has no `{shop}`"),
        ("tags = ['{jwt:sub}']", "nothing verifies"),
        ("tags = ['{request:$.id}']", "no body"),
        ("tags = ['shop:*']", "no wildcards"),
        ("[[route]]\nmethods = ['HEAD']\npath = '/shops/{other}/'", "an earlier [[route]]"),
        ("[route.gate]", "reveal_existence"),
        ("shared = true\n[route.gate]", "add a `source`"),
        ("[[route.gate]]", "write `[route.gate]`"),
        ("[[route]]\npath = '/a'\ngate = { pattern = 'a', reveal_existence = true }", "no parameter to gate"),
    ];
    assert_refused(ROUTE, &cases);
}

#[test]
fn mistakes_in_a_gate() {
    let cases = [
        ("ttl = '5m'", "above its [route.gate]"),
        ("source = 'redis://host/ids'", "a source must be"),
        ("source = 'redis:ids'", "add a [redis] table"),
        ("source = '/ids?p={pages}'", "only {page}"),
        ("source = '/ids?p=a b'", "percent-encode"),
        ("ids = 'data.id'", "is not a JSONPath"),
        ("id = 'id'", "same for every request"),
        ("id = '{response:$.id}'", "before any body"),
        ("false_positive_rate = 1", "to 0.5"),
        ("reload = '0s'", "at least 50ms"),
        ("verify = 10", "is not a rate"),
        ("verify = '10/0s'", "is not a rate"),
        ("reply = { status = 100 }", "from 200 to 599"),
        ("reply.headers = { content-length = 1 }", "sets `content-length` itself"),
    ];
    assert_refused(GATE, &cases);
    let cases = [("pattern = 'a)|(b'", "unopened group"), ("pattern = \"\\d+\"", "single quotes")];
    assert_refused(&format!("{ROUTE}[route.gate]\n"), &cases);
}

#[test]
fn mistakes_in_a_write() {
    let cases = [
        ("methods = ['PSOT']", "did you mean \"POST\"?"),
        ("methods = ['*']", "list each method"),
        ("invalidates = ['/search*']", "can only end a path"),
        ("invalidates = ['/a/*/b/*']", "can only end a path"),
        ("invalidates = ['shop:*']", "no wildcards"),
        ("creates = 'shop:{id}'", "the new row's path"),
        ("creates = '/users/{jwt:sub}'", "nothing verifies"),
        ("[[write]]\nmethods = ['put']\npath = '/Shops/{shop}'", "an earlier [[write]]"),
    ];
    assert_refused(WRITE, &cases);
    let rules = "invalidates = ['/a/{id}/*', 'a:{response:$[*].id}', 'u:{jwt:sub}']";
    for safe in ["GET", "QUERY", "SEARCH"] {
        assert_eq!(config(&format!("{WRITE}{rules}\n{WRITE}methods = ['{safe}']\ndefaults = false")).writes.len(), 2);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_loads_or_is_refused_with_its_line(
        at in any::<prop::sample::Index>(),
        cut in 0..4usize,
        damage in "[\\[\\]{}\"'=$*/.:\né0-9a-z-]{0,3}",
    ) {
        let lines = include_str!("../../config/full.toml").lines().map(|line| line.split('#').next().unwrap().trim());
        let mut text = lines.collect::<Vec<_>>().join("\n");
        let at = at.index(text.len() - cut);
        text.replace_range(at..at + cut, &damage);
        if let Err(error) = parse(&text) {
            prop_assert!(error.to_string().contains(" | "), "{error}");
        }
    }
}

#[test]
fn relative_paths_start_from_the_file() {
    let text = format!("{GATE}source = 'file:ids.txt'{UPSTREAM}ca = 'ca.pem'");
    let mut config = load_text(Some(Path::new("/etc/seawall/seawall.toml")), &text, &Overrides::default()).unwrap();
    assert_eq!(config.upstream.ca.unwrap(), Path::new("/etc/seawall/ca.pem"));
    assert_eq!(config.routes.remove(0).gate.unwrap().source, Some(GateSource::File("/etc/seawall/ids.txt".into())));
}
