//! The tags that paths, headers and templates give an entry.

use http::{HeaderMap, HeaderName};

use super::outcome::Reason;
use super::tag::{PathNode, Tag, families};
use crate::config;
use crate::message::fields::{has_any, members};
use crate::patterns::fold::{fold, fold_path};
use crate::patterns::template::{MAX_LENGTH, MAX_VALUES, Scope, Template};

pub const CACHE_GROUP_INVALIDATION: HeaderName = HeaderName::from_static("cache-group-invalidation");
const CACHE_GROUPS: HeaderName = HeaderName::from_static("cache-groups");
const PLAIN_TAG_HEADERS: [HeaderName; 4] = [
    HeaderName::from_static("surrogate-key"),
    HeaderName::from_static("cache-tag"),
    HeaderName::from_static("cache-tags"),
    HeaderName::from_static("xkey"),
];

/// The path node of a target, however the target is spelled.
pub fn node_at(target: &str) -> PathNode {
    PathNode::of(&fold_path(target))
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
    let prefixes: foldhash::HashSet<&str> = folded.iter().flat_map(|name| families(name)).collect();
    Ok(folded.iter().map(|name| Tag::of_folded(name)).chain(prefixes.into_iter().map(Tag::family)).collect())
}

/// Tags that match everything that a rule's templates can name, in any write.
pub fn all_named_by(rule: &config::WriteSettings) -> impl Iterator<Item = Tag> {
    let changed = rule.invalidates.iter().map(|template| any_value_of(template, PathNode::subtree));
    changed.chain(rule.creates.iter().map(|template| any_value_of(template, PathNode::nulls)))
}

/// A tag that matches everything that a template could name. For a path, `beneath` picks the tag of its fixed part.
pub fn any_value_of(template: &Template, beneath: fn(PathNode) -> Tag) -> Tag {
    match template.prefix() {
        // What a bare placeholder finds may be any path.
        "" => Tag::ALL,
        path if path.starts_with('/') => beneath(node_at(template.fixed_path())),
        tag => Tag::family(families(&fold(tag)).last().unwrap_or_default()),
    }
}

/// What one of `invalidates` names: prefixes, paths or tags. `None` if it finds nothing, or too much.
pub fn invalidated_by(template: &Template, scope: &Scope) -> Option<Vec<Tag>> {
    let mut tags = Vec::new();
    for target in template.expand_targets(scope).ok()? {
        match target.strip_suffix("/*").filter(|_| template.as_str().ends_with("/*")) {
            Some(prefix) => tags.push(node_at(prefix).subtree()),
            None if target.starts_with('/') => tags.push(node_at(&target).here()),
            None => {}
        }
    }
    // What `{request:$.name}` finds may be a path or a tag.
    if !template.prefix().starts_with('/') {
        tags.extend(template.expand_tags(scope).ok()?.iter().map(|name| Tag::named(name)));
    }
    (!tags.is_empty()).then_some(tags)
}
