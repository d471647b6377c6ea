//! What a response says about caching: RFC 9111 5.2.2, RFC 5861 and RFC 9213.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, header};
use sfv::{BareItem, Dictionary, ListEntry};

use crate::message::fields::{has_any, lists, members, split_pair};

const CDN_CACHE_CONTROL: HeaderName = HeaderName::from_static("cdn-cache-control");
/// RFC 9111 1.2.2: a greater number of seconds counts as this.
const MAX_SECONDS: u64 = 1 << 31;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Directives {
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    pub public: bool,
    pub must_revalidate: bool,
    pub must_understand: bool,
    pub max_age: Option<Duration>,
    pub s_maxage: Option<Duration>,
    pub stale_while_revalidate: Option<Duration>,
    pub stale_if_error: Option<Duration>,
    /// The directives come from `CDN-Cache-Control`, which overrides `Expires` too.
    targeted: bool,
}

impl Directives {
    pub fn of(response: &HeaderMap) -> Directives {
        Directives::targeted(response).unwrap_or_else(|| {
            let mut directives = Directives::default();
            for member in members(response, header::CACHE_CONTROL) {
                let (name, argument) = split_pair(member, b'=');
                let unquoted = argument.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
                directives.set(name, seconds(unquoted.unwrap_or(argument)));
            }
            if !has_any(response, &[header::CACHE_CONTROL, header::EXPIRES]) {
                directives.no_cache = lists(response, header::PRAGMA, b"no-cache");
            }
            directives
        })
    }

    /// RFC 9213 2.1: a field that is empty or does not parse counts as absent.
    fn targeted(response: &HeaderMap) -> Option<Directives> {
        if !has_any(response, &[CDN_CACHE_CONTROL]) {
            return None;
        }
        let field = members(response, CDN_CACHE_CONTROL).collect::<Vec<_>>().join(&b',');
        let dictionary: Dictionary = sfv::Parser::new(&field).parse().ok()?;
        let mut directives = Directives { targeted: true, ..Directives::default() };
        for (name, member) in &dictionary {
            let ListEntry::Item(item) = member else { continue };
            let number = item.bare_item.as_integer().and_then(|number| u64::try_from(i64::from(number)).ok());
            if item.bare_item != BareItem::Boolean(false) {
                directives.set(name.as_str().as_bytes(), number.map(|n| Duration::from_secs(n.min(MAX_SECONDS))));
            }
        }
        (!dictionary.is_empty()).then_some(directives)
    }

    fn set(&mut self, name: &[u8], argument: Option<Duration>) {
        // RFC 9111 4.2.1: of invalid or conflicting lifetimes, take the most restrictive.
        let shorten = |slot: &mut Option<Duration>| {
            *slot = Some(argument.unwrap_or_default().min(slot.unwrap_or(Duration::MAX)));
        };
        let is = |wanted: &str| name.eq_ignore_ascii_case(wanted.as_bytes());
        match () {
            _ if is("max-age") => shorten(&mut self.max_age),
            _ if is("no-store") => self.no_store = true,
            _ if is("no-cache") => self.no_cache = true,
            _ if is("private") => self.private = true,
            _ if is("public") => self.public = true,
            _ if is("s-maxage") => shorten(&mut self.s_maxage),
            _ if is("must-revalidate") || is("proxy-revalidate") => self.must_revalidate = true,
            _ if is("must-understand") => self.must_understand = true,
            _ if is("stale-while-revalidate") => shorten(&mut self.stale_while_revalidate),
            _ if is("stale-if-error") => shorten(&mut self.stale_if_error),
            _ => {}
        }
    }

    /// The lifetime that the response states (RFC 9111 4.2.1). An `Expires` that is no date has passed.
    pub fn lifetime(&self, response: &HeaderMap, now: SystemTime) -> Option<Duration> {
        self.s_maxage.or(self.max_age).or_else(|| {
            let expires = response.get(header::EXPIRES).filter(|_| !self.targeted)?;
            let sent = response.get(header::DATE).and_then(|value| date(value.as_bytes())).unwrap_or(now);
            Some(date(expires.as_bytes()).and_then(|expires| expires.duration_since(sent).ok()).unwrap_or_default())
        })
    }
}

/// How old a response was on arrival (RFC 9111 4.2.3), given how long it took to fetch.
pub fn initial_age(response: &HeaderMap, now: SystemTime, delay: Duration) -> Duration {
    let stated = members(response, header::AGE).next().and_then(seconds).unwrap_or_default();
    let sent = response.get(header::DATE).and_then(|value| date(value.as_bytes()));
    let apparent = sent.and_then(|sent| now.duration_since(sent).ok()).unwrap_or_default();
    // `Date` is rounded down to the second, which is no sign of age.
    (stated + delay).max(apparent.saturating_sub(Duration::from_secs(1)))
}

pub fn forbids_transforming(headers: &HeaderMap) -> bool {
    lists(headers, header::CACHE_CONTROL, b"no-transform")
}

pub fn date(value: &[u8]) -> Option<SystemTime> {
    // Remember the last date, since all responses within one second have the same `Date`.
    thread_local!(static LAST: Cell<([u8; 29], Option<SystemTime>)> = const { Cell::new(([0; 29], None)) });
    let parse = || parse_date(str::from_utf8(value).ok()?);
    let Ok(text) = value.try_into() else { return parse() };
    if LAST.get().0 != text {
        LAST.set((text, parse()));
    }
    LAST.get().1
}

/// RFC 9111 4.2 asks a cache to ignore letter case. The day of the week adds nothing, so it need not be the right one.
fn parse_date(text: &str) -> Option<SystemTime> {
    if let Ok(date) = httpdate::parse_http_date(text) {
        return Some(date);
    }
    let mut usual = String::new();
    for c in text.chars() {
        let begins_a_word = !usual.ends_with(|before: char| before.is_ascii_alphabetic());
        usual.push(if begins_a_word { c.to_ascii_uppercase() } else { c.to_ascii_lowercase() });
    }
    let usual = usual.replace("Gmt", "GMT");
    let (weekday, rest) = usual.split_at(usual.find([',', ' '])?);
    let days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
    let mut spellings = days.iter().map(|day| if weekday.len() == 3 { &day[..3] } else { day });
    spellings.find_map(|day| httpdate::parse_http_date(&format!("{day}{rest}")).ok())
}

/// Parses decimal digits, saturating at `u64::MAX`.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
    (!digits.is_empty() && digits.iter().all(u8::is_ascii_digit)).then(|| digits.iter().fold(0, add))
}

fn seconds(digits: &[u8]) -> Option<Duration> {
    number(digits).map(|seconds| Duration::from_secs(seconds.min(MAX_SECONDS)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{headers, seeded};

    fn lifetime(fields: &[(&str, &str)]) -> Option<u64> {
        let response = headers(fields);
        Directives::of(&response).lifetime(&response, SystemTime::UNIX_EPOCH).map(|lifetime| lifetime.as_secs())
    }

    #[test]
    fn lifetimes_follow_the_rfc() {
        let control = |value| lifetime(&[("cache-control", value)]);
        assert_eq!(control("MAX-AGE=060"), Some(60));
        assert_eq!(control("max-age=60, s-maxage=5"), Some(5));
        assert_eq!(control(r#"ext="max-age=9, x", max-age="7""#), Some(7));
        assert_eq!(control("max-age=-1"), Some(0));
        assert_eq!(control("max-age=99999999999999999999999"), Some(MAX_SECONDS));
        assert_eq!(control("public"), None);
        assert_eq!(lifetime(&[("expires", "0")]), Some(0));
        let dated = [("date", "Sat, 02 Jan 2027 10:00:00 GMT"), ("expires", "Sat, 02 Jan 2027 10:01:00 GMT")];
        assert_eq!(lifetime(&dated), Some(60));
    }

    #[test]
    fn a_valid_targeted_field_replaces_the_others() {
        assert_eq!(lifetime(&[("cdn-cache-control", "max-age=9"), ("cache-control", "s-maxage=1")]), Some(9));
        assert_eq!(lifetime(&[("cdn-cache-control", "public"), ("expires", "0")]), None);
        assert_eq!(lifetime(&[("cdn-cache-control", "max-age=9, &"), ("cache-control", "max-age=1")]), Some(1));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_neighbour_hides_a_prohibition(before in "[a-z=0-9 ,-]{0,20}", after in "[ -~]{0,20}") {
            let field = format!("{before}, No-Store ,{after}");
            prop_assert!(Directives::of(&headers(&[("cache-control", &field)])).no_store);
        }
    }
}
