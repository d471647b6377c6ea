//! The tags that paths, headers and templates give an entry.

use http::{HeaderMap, HeaderName};

use super::outcome::Reason;
use super::tag::{Place, Tag, families};
use crate::message::fields::{has_any, members};
use crate::patterns::fold::{fold, fold_path};
use crate::patterns::template::{MAX_LENGTH, MAX_VALUES};

pub const CACHE_GROUP_INVALIDATION: HeaderName = HeaderName::from_static("cache-group-invalidation");
const CACHE_GROUPS: HeaderName = HeaderName::from_static("cache-groups");
const PLAIN_TAG_HEADERS: [HeaderName; 3] =
    [HeaderName::from_static("surrogate-key"), HeaderName::from_static("cache-tag"), HeaderName::from_static("xkey")];

/// The place of a target, however it is spelled.
pub fn place_of(target: &str) -> Place {
    Place::of(&fold_path(target))
}

/// The names that a response tags itself with.
pub fn named_by(response: &HeaderMap) -> Vec<String> {
    if !has_any(response, &[CACHE_GROUPS]) && !has_any(response, &PLAIN_TAG_HEADERS) {
        return Vec::new();
    }
    let mut names = groups(response, CACHE_GROUPS);
    for header in PLAIN_TAG_HEADERS {
        let words = members(response, header).flat_map(|member| member.split(u8::is_ascii_whitespace));
        names.extend(words.filter(|word| !word.is_empty()).map(|word| String::from_utf8_lossy(word).into_owned()));
    }
    names
}

/// RFC 9875: a list of strings. A member that lacks its quotes still counts, since ignoring it would lose a write.
pub fn groups(response: &HeaderMap, field: HeaderName) -> Vec<String> {
    let group = |member: &[u8]| {
        let item = sfv::Parser::new(member).parse::<sfv::Item>().ok();
        let quoted = item.and_then(|item| Some(item.bare_item.as_string()?.as_str().to_owned()));
        quoted.unwrap_or_else(|| String::from_utf8_lossy(member).into_owned())
    };
    members(response, field).map(group).collect()
}

/// The tags of an entry with these names. A dropped tag would be a missed invalidation, so past the limits the response
/// is refused whole.
pub fn of_names(names: &[String]) -> Result<Vec<Tag>, Reason> {
    if names.len() > MAX_VALUES || names.iter().any(|name| name.len() > MAX_LENGTH) {
        return Err(Reason::TooManyTags);
    }
    let folded: Vec<String> = names.iter().map(|name| fold(name)).collect();
    let mut prefixes: Vec<&str> = folded.iter().flat_map(|name| families(name)).collect();
    prefixes.sort_unstable();
    prefixes.dedup();
    Ok(folded.iter().map(|name| Tag::named(name)).chain(prefixes.into_iter().map(Tag::family)).collect())
}

/// Ends every entry with a tag that begins with `prefix`, and few others.
pub fn beginning_with(prefix: &str) -> Tag {
    Tag::family(families(&fold(prefix)).last().unwrap_or_default())
}
