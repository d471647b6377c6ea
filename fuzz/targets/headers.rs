//! Everything that reads a header. Each line of the input is one: its first byte picks the name.
#![no_main]

#[path = "../../src/server/head_scanner.rs"]
mod head;

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use http::{HeaderName, HeaderValue, Request, StatusCode};
use seawall::config::{self, Config};
use seawall::message::coding::Coding;
use seawall::cache::content::EntryContent;
use seawall::base::time::Moment;
use seawall::cache::conditional::{self, Portion};
use seawall::cache::storing::{ResponseHead, judge};
use seawall::cache::key::KeyRules;
use seawall::cache::tagging;

const NAMES: &str = "cache-control cdn-cache-control expires date age vary etag last-modified if-none-match if-match \
    if-modified-since range if-range accept-encoding content-encoding cookie forwarded cache-groups xkey x_a";
const SETTINGS: &str = "upstream.url = 'http://app'\ncache.session_cookies = ['s*']\n\
    route = [{ path = '/a' }, { path = '/b', ttl = '1m', ignore_query = ['a*b*'] }, { path = '/c', shared = true }]";
static CONFIG: LazyLock<Config> = LazyLock::new(|| config::parse(SETTINGS).unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut scanner = head::HeadScanner::default();
    input.chunks(7).for_each(|piece| _ = (scanner.scan(piece), scanner.is_in_head()));

    let (mut request, ()) = Request::new(()).into_parts();
    for (pick, value) in input.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first).take(100) {
        match (NAMES.split(' ').nth(usize::from(pick % 21)), HeaderValue::from_bytes(value)) {
            (Some(name), Ok(value)) => _ = request.headers.append(HeaderName::from_static(name), value),
            _ => request.uri = value.try_into().unwrap_or_default(),
        }
    }
    let headers = &request.headers;
    let content = EntryContent::new(headers, b"0123456789");
    assert_eq!(content.headers().count(), headers.len());
    conditional::is_not_modified(headers, |name| content.header(name));
    if let Portion::Bytes(range) = conditional::portion(headers, 10, |name| content.header(name)) {
        assert!(range.start < range.end && range.end <= 10);
    }
    conditional::restore_etags(&mut headers.clone());
    Coding::preferred(headers);
    tagging::named_by(headers);

    let (now, wall_clock) = (Moment(0), SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    let arrival = ResponseHead { status: StatusCode::OK, headers, is_null: false, now, wall_clock, delay: Duration::ZERO };
    for route in &CONFIG.routes {
        let key_rules = KeyRules::new(route, &CONFIG.cache);
        let key = key_rules.key(&request, b"");
        key_rules.selector(headers, true).map(|selector| key.narrow(&selector, headers));
        if let Ok(terms) = judge(route, key.caller, &arrival, 0.5) {
            assert!(terms.lifetime.fresh_until <= terms.lifetime.serve_stale_until && now < terms.lifetime.keep_until);
        }
    }
});
