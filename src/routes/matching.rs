//! Matches a request's path, in any spelling, to the one route or write rule that it belongs to.
//!
//! An upstream may take a path as it was sent, or fold it first. It may take `%2F` for a slash or for part of an id,
//! and `.xml` for a format or for part of a name. seawall cannot know which. So it looks at each reading, and caches only
//! if they agree.

use super::request::is_probe;
use super::tree::Tree;
use crate::patterns::fold::{fold, fold_path, fold_segments, is_plainly_folded, splits_one_way, without_extension};
use crate::patterns::path::{Pattern, segments};

/// A route or a write rule.
pub trait Matchable {
    /// As a catch-all, it leaves health checks alone.
    const SPARES_PROBES: bool;

    fn path(&self) -> &Pattern;

    /// It has a gate, a limit or a lock, which no spelling of its path may escape.
    fn has_guard(&self) -> bool;
}

pub struct Matcher<T> {
    rules: Vec<T>,
    /// Both hold indexes into `rules`.
    as_written: Tree<usize>,
    folded: Tree<usize>,
    /// For each rule: whether a more exact one matches some spelling of one of its paths.
    has_rival: Vec<bool>,
    has_only_folded_paths: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Match<'a, T> {
    pub rule: &'a T,
    /// False if the upstream may take the path for another rule's, or a typed parameter for another value.
    pub is_certain: bool,
}

impl<T: Matchable> Matcher<T> {
    pub fn new(rules: Vec<T>) -> Matcher<T> {
        let (mut as_written, mut folded) = (Tree::default(), Tree::default());
        let paths: Vec<Pattern> = rules.iter().map(|rule| rule.path().folded()).collect();
        for (index, rule) in rules.iter().enumerate() {
            as_written.insert(rule.path(), index);
            folded.insert(&paths[index], index);
        }
        let ranks: Vec<_> = paths.iter().map(Pattern::exactness).collect();
        let is_rival = |own: usize, other: usize| ranks[other] > ranks[own] && paths[other].overlaps(&paths[own]);
        let has_rival = (0..rules.len()).map(|own| (0..rules.len()).any(|other| is_rival(own, other))).collect();
        let has_only_folded_paths = rules.iter().all(|rule| rule.path().is_folded());
        Matcher { rules, as_written, folded, has_rival, has_only_folded_paths }
    }

    pub fn rules(&self) -> &[T] {
        &self.rules
    }

    /// Only the rules that `applies` accepts count.
    #[inline]
    pub fn find(&self, path: &str, applies: impl Fn(&T) -> bool) -> Option<Match<'_, T>> {
        if self.rules.is_empty() {
            return None;
        }
        let applies = |index: &usize| applies(&self.rules[*index]);
        let as_sent = self.as_written.find(segments(path), &applies).copied();
        let has_one_reading = as_sent.is_some_and(|index| !self.has_rival[index]) && splits_one_way(path)
            || self.has_only_folded_paths && is_plainly_folded(path.as_bytes());
        let (index, is_agreed) = if has_one_reading { (as_sent?, true) } else { self.agree(path, as_sent, &applies)? };
        let rule = &self.rules[index];
        if T::SPARES_PROBES && rule.path().is_catch_all() {
            let is_spared = if has_one_reading { is_probe(path) } else { is_probe(&fold_path(path).join("/")) };
            if is_spared {
                return None;
            }
        }
        Some(Match { rule, is_certain: is_agreed && rule.path().has_usual_values(path) })
    }

    /// The rule of a path that has several readings, and whether they agree on it.
    fn agree(&self, path: &str, as_sent: Option<usize>, applies: &impl Fn(&usize) -> bool) -> Option<(usize, bool)> {
        let find = |split: Vec<String>| self.folded.find(split.iter().map(String::as_str), applies).copied();
        let (resolved, unresolved) = (fold_path(path), fold_segments(path));
        let stems = [&resolved, &unresolved].map(|split| without_extension(split).and_then(find));
        let readings = [stems[0], stems[1], find(resolved), find(unresolved), as_sent];
        let rank = |index: usize| self.rules[index].path().exactness();
        // A catch-all names no path, so it makes no claim against a rule that does.
        let is_named = |index: &usize| !self.rules[*index].path().is_catch_all();
        // Of equals the last wins: `/shops.json` may have a route of its own beside `/shops`.
        let priority = |index: &usize| {
            let is_shadowed = as_sent.is_some_and(|own| own != *index && rank(own) == rank(*index));
            (is_named(index), !is_shadowed && self.rules[*index].has_guard(), rank(*index))
        };
        let chosen = readings.into_iter().flatten().max_by_key(priority)?;
        let is_agreed = readings.into_iter().flatten().filter(is_named).all(|index| rank(index) == rank(chosen));
        Some((chosen, is_agreed && !climbs(path)))
    }
}

/// `/public/../private` is not beneath `/public` to an upstream that resolves it.
fn climbs(path: &str) -> bool {
    fold(path).split(['/', '\\']).any(|segment| segment.starts_with(".."))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    impl Matchable for Pattern {
        const SPARES_PROBES: bool = true;

        fn path(&self) -> &Pattern {
            self
        }

        fn has_guard(&self) -> bool {
            self.as_str().contains("gated")
        }
    }

    fn matcher(paths: &[&str]) -> Matcher<Pattern> {
        Matcher::new(paths.iter().map(|path| path.parse().unwrap()).collect())
    }

    fn find<'a>(matcher: &'a Matcher<Pattern>, path: &str) -> Option<(&'a str, bool)> {
        matcher.find(path, |_| true).map(|found| (found.rule.as_str(), found.is_certain))
    }

    #[test]
    fn another_spelling_belongs_to_its_route() {
        let matcher = matcher(&["/{*all}", "/shops/{id}", "/users/{name}", "/users/me", "/items/{id:int}"]);
        assert_eq!(find(&matcher, "/SHOPS/007.json"), Some(("/shops/{id}", true)));
        assert_eq!(find(&matcher, "/users/Ann"), Some(("/users/{name}", true)));
        assert_eq!(find(&matcher, "/users/ME"), Some(("/users/me", false)));
        assert_eq!(find(&matcher, "/other/../shops/7"), Some(("/shops/{id}", false)));
        assert_eq!(find(&matcher, "/items/7"), Some(("/items/{id:int}", true)));
        assert_eq!(find(&matcher, "/items/+7"), Some(("/items/{id:int}", false)));
        assert_eq!(find(&matcher, "/q/%68ealth/live"), None);
    }

    #[test]
    fn a_spelling_with_a_route_of_its_own_keeps_it() {
        let matcher = matcher(&["/{gated}/all", "/{kind}/all.json"]);
        assert_eq!(find(&matcher, "/shops/all.json"), Some(("/{kind}/all.json", true)));
    }

    #[test]
    fn a_path_without_its_extension_is_another_reading() {
        let matcher = matcher(&["/{*all}", "/stock", "/stock.pdf", "/users/{name}", "/users/me"]);
        assert_eq!(find(&matcher, "/stock.xml"), Some(("/stock", true)));
        assert_eq!(find(&matcher, "/stock.pdf"), Some(("/stock.pdf", true)));
        assert_eq!(find(&matcher, "/users/jo.ann"), Some(("/users/{name}", true)));
        assert_eq!(find(&matcher, "/users/me.csv"), Some(("/users/me", false)));
    }

    #[test]
    fn where_readings_differ_a_guard_wins() {
        let matcher = matcher(&["/files/{name}", "/files/{folder}/{gated}"]);
        assert_eq!(find(&matcher, "/files/a%2Fb"), Some(("/files/{folder}/{gated}", false)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_short_cuts_change_nothing(paths in prop::collection::vec("(/(a|A|b|7|07|%61|a;b|\\.|a\\.json|b\\.xml|health)){0,3}", 20)) {
            let matcher = matcher(&["/a/{*rest}", "/a/b", "/{x}/7", "/b/{x}", "/b/{x}/a"]);
            for path in paths {
                let as_sent = matcher.as_written.find(segments(&path), &|_| true).copied();
                let slowly = matcher.agree(&path, as_sent, &|_| true).map(|(index, agreed)| (matcher.rules[index].as_str(), agreed));
                prop_assert_eq!(find(&matcher, &path), slowly, "{}", path);
            }
        }
    }
}
