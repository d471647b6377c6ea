//! What seawall needs to know of the operation that a document and a name select. No schema is involved.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use apollo_parser::cst::{self, CstNode as _};
use apollo_parser::{Lexer, Parser, TokenKind};

use super::arguments::Value;
use super::cause::WriteCause;
use crate::base::digest::{Digest, Key};

/// Each run of white space is a token too.
pub const MAX_TOKENS: usize = 30_000;
pub const MAX_DEPTH: usize = 100;

/// With one of these, an answer comes in several parts.
const STREAMING_DIRECTIVES: [&str; 3] = ["defer", "stream", "live"];

/// The names in `[route.fields]`.
pub type Listing = BTreeMap<String, FieldScope>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldScope {
    Group,
    Personal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationKind {
    Query,
    Mutation,
    /// A subscription, or a query that is answered in parts.
    Streaming,
}

#[derive(Debug)]
pub struct Operation {
    pub kind: OperationKind,
    pub name: Option<String>,
    /// A digest of the whole document, without its white space, commas and comments.
    pub tokens: Key,
    /// The listed fields that it selects at any depth, once for each alias and set of arguments.
    pub listed: Vec<ListedField>,
    /// Its root fields and object fields that are not listed.
    pub unlisted: Vec<String>,
    pub is_personal: bool,
    /// Its aliases, and the names that they replace in the response.
    pub renamed: Vec<String>,
    pub defaults: Value,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct ListedField {
    pub name: String,
    pub alias: Option<String>,
    pub arguments: Value,
}

impl Operation {
    pub fn parse(document: &str, name: Option<&str>, listing: &Listing) -> Result<Operation, WriteCause> {
        let tokens = digest_of_tokens(document)?;
        let tree = Parser::new(document).recursion_limit(MAX_DEPTH).parse();
        // The parser recovers from errors, and its tree is then a guess.
        if let Some(error) = tree.errors().next() {
            return Err(cause_of(error));
        }
        Operation::select(&tree.document(), name, tokens, listing).ok_or(WriteCause::Unparsable)
    }

    fn select(document: &cst::Document, name: Option<&str>, tokens: Key, listing: &Listing) -> Option<Operation> {
        let (mut operations, mut fragments) = (HashMap::new(), HashMap::new());
        for definition in document.definitions() {
            let name = definition.name().map(text_of);
            let is_repeated = match definition {
                cst::Definition::OperationDefinition(operation) => operations.insert(name, operation).is_some(),
                cst::Definition::FragmentDefinition(fragment) => fragments.insert(name?, fragment).is_some(),
                _ => return None,
            };
            if is_repeated {
                return None;
            }
        }
        // Some clients send an empty name for none.
        let operation = match name.filter(|name| !name.is_empty()) {
            Some(name) => operations.get(&Some(name.to_owned()))?,
            None if operations.len() == 1 => operations.values().next()?,
            None => return None,
        };
        let selected = Selected::by(operation, &fragments, listing)?;
        let kind = match operation.operation_type() {
            Some(keyword) if keyword.mutation_token().is_some() => OperationKind::Mutation,
            Some(keyword) if keyword.subscription_token().is_some() => OperationKind::Streaming,
            _ if selected.is_streaming => OperationKind::Streaming,
            _ => OperationKind::Query,
        };
        Some(Operation {
            kind,
            name: operation.name().map(text_of),
            tokens,
            is_personal: selected.listed.iter().any(|field| listing.get(&field.name) == Some(&FieldScope::Personal)),
            renamed: selected.renamed.into_iter().collect(),
            listed: selected.listed.into_iter().collect(),
            unlisted: selected.unlisted.into_iter().collect(),
            defaults: Value::of_defaults(operation.variable_definitions())?,
        })
    }

    /// About how many bytes it holds.
    pub fn weight(&self) -> usize {
        let text = |text: &String| text.len() + 2 * size_of::<String>();
        let field = |it: &ListedField| text(&it.name) + it.alias.as_ref().map_or(0, text) + it.arguments.weight();
        let listed: usize = self.listed.iter().map(field).sum();
        let names: usize = self.unlisted.iter().chain(&self.renamed).chain(&self.name).map(text).sum();
        size_of::<Operation>() + listed + names + self.defaults.weight()
    }
}

/// What an operation selects, with its fragments followed.
#[derive(Default)]
struct Selected {
    listed: HashSet<ListedField>,
    unlisted: BTreeSet<String>,
    is_streaming: bool,
    renamed: BTreeSet<String>,
}

impl Selected {
    /// A fragment is read at most twice, at the root and beneath it, so neither a cycle nor repetition costs time.
    fn by(
        operation: &cst::OperationDefinition,
        fragments: &HashMap<String, cst::FragmentDefinition>,
        listing: &Listing,
    ) -> Option<Selected> {
        let mut selected = Selected::default();
        selected.note_directives(operation.directives());
        let mut followed = HashSet::new();
        let mut pending = vec![(operation.selection_set()?, true)];
        while let Some((set, is_root)) = pending.pop() {
            for selection in set.selections() {
                match selection {
                    cst::Selection::Field(field) => {
                        selected.note_directives(field.directives());
                        selected.note_field(&field, is_root, listing)?;
                        pending.extend(field.selection_set().map(|set| (set, false)));
                    }
                    cst::Selection::InlineFragment(fragment) => {
                        selected.note_directives(fragment.directives());
                        pending.push((fragment.selection_set()?, is_root));
                    }
                    cst::Selection::FragmentSpread(spread) => {
                        selected.note_directives(spread.directives());
                        let name = text_of(spread.fragment_name()?.name()?);
                        let fragment = fragments.get(&name)?;
                        if followed.insert((name, is_root)) {
                            pending.push((fragment.selection_set()?, is_root));
                        }
                    }
                }
            }
        }
        Some(selected)
    }

    fn note_field(&mut self, field: &cst::Field, is_root: bool, listing: &Listing) -> Option<()> {
        let name = text_of(field.name()?);
        let mut alias = None;
        if let Some(given) = field.alias() {
            let given = text_of(given.name()?);
            self.renamed.extend([given.clone(), name.clone()]);
            alias = Some(given);
        }
        if listing.contains_key(&name) {
            self.listed.insert(ListedField { name, alias, arguments: Value::of_arguments(field.arguments())? });
        } else if field.selection_set().is_some() || (is_root && name != "__typename") {
            self.unlisted.insert(name);
        }
        Some(())
    }

    fn note_directives(&mut self, directives: Option<cst::Directives>) {
        let mut names = directives.iter().flat_map(cst::Directives::directives).filter_map(|each| each.name());
        self.is_streaming |= names.any(|name| STREAMING_DIRECTIVES.contains(&name.text().as_str()));
    }
}

fn digest_of_tokens(document: &str) -> Result<Key, WriteCause> {
    // Not every server agrees that a comment goes on past one of these.
    let may_end_a_line = |c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}');
    let mut digest = Digest::default();
    for token in Lexer::new(document).with_limit(MAX_TOKENS) {
        let token = token.map_err(|error| cause_of(&error))?;
        match token.kind() {
            TokenKind::Comment if token.data().contains(may_end_a_line) => return Err(WriteCause::Unparsable),
            TokenKind::Comment | TokenKind::Whitespace | TokenKind::Comma | TokenKind::Eof => {}
            _ => _ = digest.part(token.data()),
        }
    }
    Ok(digest.finish())
}

fn cause_of(error: &apollo_parser::Error) -> WriteCause {
    if error.is_limit() { WriteCause::TooLarge } else { WriteCause::Unparsable }
}

fn text_of(name: cst::Name) -> String {
    name.syntax().first_token().map(|token| token.text().to_owned()).unwrap_or_default()
}
