//! Finds the most specific pattern for a path: from the left, a literal beats `{name}`, which beats `{*rest}`.

use foldhash::HashMap;

pub use crate::patterns::path::segments;
use crate::patterns::path::{Pattern, Segment};

pub struct Tree<T> {
    literals: HashMap<String, Tree<T>>,
    parameter: Option<Box<Tree<T>>>,
    here: Vec<T>,
    rest: Vec<T>,
}

impl<T> Default for Tree<T> {
    fn default() -> Tree<T> {
        Tree { literals: HashMap::default(), parameter: None, here: Vec::new(), rest: Vec::new() }
    }
}

impl<T> Tree<T> {
    pub fn insert(&mut self, pattern: &Pattern, value: T) {
        let mut node = self;
        for segment in pattern.segments() {
            node = match segment {
                Segment::Literal(text) => node.literals.entry(text.clone()).or_default(),
                Segment::Parameter(_) => node.parameter.get_or_insert_default(),
                Segment::Rest(_) => return node.rest.push(value),
            };
        }
        node.here.push(value);
    }

    /// The most specific value that matches and that `accepts` takes.
    pub fn find<'a>(
        &self,
        mut path: impl Iterator<Item = &'a str> + Clone,
        accepts: &impl Fn(&T) -> bool,
    ) -> Option<&T> {
        let deeper = match path.next() {
            None => self.here.iter().find(|value| accepts(value)),
            Some(segment) => {
                let literal = self.literals.get(segment).and_then(|node| node.find(path.clone(), accepts));
                literal.or_else(|| self.parameter.as_ref()?.find(path, accepts))
            }
        };
        deeper.or_else(|| self.rest.iter().find(|value| accepts(value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_pattern_wins() {
        let mut tree = Tree::default();
        for pattern in ["/{*all}", "/shops/{id}", "/shops/new", "/shops/{id}/items/", "/files/{*rest}"] {
            tree.insert(&pattern.parse().unwrap(), pattern);
        }
        let find = |path| *tree.find(segments(path), &|_| true).unwrap();
        assert_eq!(find("/shops/new/"), "/shops/new");
        assert_eq!(find("/shops/7"), "/shops/{id}");
        assert_eq!(find("/shops/new/items"), "/shops/{id}/items/");
        assert_eq!([find("/files"), find("/files/a/b")], ["/files/{*rest}"; 2]);
        assert_eq!([find("/"), find("/shops/7/other")], ["/{*all}"; 2]);
        assert_eq!(tree.find(segments("/shops/new"), &|found| *found != "/shops/new"), Some(&"/shops/{id}"));
    }
}
