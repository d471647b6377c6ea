//! The one template language behind tags, invalidations, gate ids, limit keys and locks.

use std::convert::identity;
use std::fmt;
use std::str::FromStr;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{HeaderMap, HeaderName, header};

use super::fold::{as_lenient_number, fold, fold_value, letters_and_digits};
use crate::json::{Document, JsonPath, Wanted, scalar_text};
use crate::message::fields;
use crate::message::target::{DELIMITERS, escaped};

/// The most values that one template may yield.
pub const MAX_VALUES: usize = 10_000;
/// The most bytes in one of those values.
pub const MAX_LENGTH: usize = 1024;
/// A value that is kept only as a hash may be as long as a bearer token.
const MAX_HASHED_LENGTH: usize = 16 * MAX_LENGTH;

#[derive(Clone, Debug)]
pub enum Source {
    Path(String),
    Query(String),
    Header(HeaderName),
    Cookie(String),
    Request(JsonPath),
    Response(JsonPath),
    /// A claim of the bearer token. Nothing verifies it.
    Jwt(String),
    /// An argument of a GraphQL field, such as `id` or `where.id`.
    Argument(String),
    /// A part of the answer to the `[auth]` check. Only `shared_by` reads it, and not as text.
    Auth(JsonPath),
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Value(Source),
}

#[derive(Clone)]
pub struct Template {
    source: String,
    pieces: Vec<Piece>,
}

type ArgumentValues<'a> = dyn Fn(&str) -> Vec<String> + Sync + 'a;

/// What a template can read.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub parameters: &'a [(String, String)],
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    pub request: Option<&'a Document>,
    pub response: Option<&'a Document>,
    pub argument: Option<&'a ArgumentValues<'a>>,
}

impl<'a> Scope<'a> {
    pub fn new(parameters: &'a [(String, String)], query: Option<&'a str>, headers: &'a HeaderMap) -> Scope<'a> {
        Scope { parameters, query: query.unwrap_or_default(), headers, request: None, response: None, argument: None }
    }
}

/// A template would have yielded more than `MAX_VALUES`, or a value longer than `MAX_LENGTH`.
#[derive(Debug, PartialEq, Eq)]
pub struct PastLimits;

impl Template {
    pub fn as_str(&self) -> &str {
        &self.source
    }

    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Text(_) => None,
            Piece::Value(source) => Some(source),
        })
    }

    pub fn reads_request(&self) -> bool {
        self.sources().any(|source| matches!(source, Source::Request(_)))
    }

    pub fn reads_response(&self) -> bool {
        self.sources().any(|source| matches!(source, Source::Response(_)))
    }

    /// What it needs of a request's body.
    pub fn wanted_of_request(&self) -> impl Iterator<Item = &Wanted> {
        self.sources().filter_map(|source| if let Source::Request(path) = source { Some(path.wanted()) } else { None })
    }

    pub fn wanted_of_response(&self) -> impl Iterator<Item = &Wanted> {
        self.sources().filter_map(|source| if let Source::Response(path) = source { Some(path.wanted()) } else { None })
    }

    /// The source, when the template is one placeholder and nothing else.
    pub fn sole_source(&self) -> Option<&Source> {
        match &self.pieces[..] {
            [Piece::Value(source)] => Some(source),
            _ => None,
        }
    }

    /// The text before the first placeholder.
    pub fn prefix(&self) -> &str {
        match self.pieces.first() {
            Some(Piece::Text(text)) => text,
            _ => "",
        }
    }

    /// The whole segments before the first placeholder of a template for a path.
    pub fn fixed_path(&self) -> &str {
        let prefix = self.prefix();
        prefix.split_once('?').or_else(|| prefix.rsplit_once('/')).map_or("", |(fixed, _)| fixed)
    }

    /// Every combination of the placeholders' values, not yet folded: none if one of them finds nothing.
    pub fn expand(&self, scope: &Scope) -> Result<Vec<String>, PastLimits> {
        self.expand_within(scope, MAX_VALUES, MAX_LENGTH, identity)
    }

    /// The folded tags. Each value is folded before it is joined, so that `{y}{m}` is the same for month `01` and month
    /// `1`. The values are also joined as they are, as a purge or a response's header would spell the tag.
    pub fn expand_tags(&self, scope: &Scope) -> Result<Vec<String>, PastLimits> {
        let mut is_any_respelled = false;
        let mut tags = self.expand_within(scope, MAX_VALUES, MAX_LENGTH, |value| {
            let folded = fold_value(&value);
            is_any_respelled |= folded != value;
            folded
        })?;
        if is_any_respelled {
            tags.extend(self.expand(scope)?);
        }
        tags.iter_mut().for_each(|tag| *tag = fold(tag));
        tags.sort_unstable();
        tags.dedup();
        Ok(tags)
    }

    /// For a template that may be a target. In `/tags/{name}`, the name `C#` is spelled `C%23`; but a value may also be
    /// a target already, so both spellings count.
    pub fn expand_targets(&self, scope: &Scope) -> Result<Vec<String>, PastLimits> {
        let mut targets = self.expand(scope)?;
        if targets.iter().any(|target| target.contains(DELIMITERS)) {
            let respelled = self.expand_within(scope, MAX_VALUES, MAX_LENGTH, escaped)?;
            if respelled != targets {
                targets.extend(respelled);
            }
        }
        Ok(targets)
    }

    /// The folded names of locks. `1e3` may be a number or a hexadecimal id, so it takes the locks of both.
    pub fn expand_locks(&self, scope: &Scope, most: usize) -> Result<Vec<String>, PastLimits> {
        let mut names = self.expand_within(scope, most, MAX_HASHED_LENGTH, |value| letters_and_digits(&value))?;
        names.extend(self.expand_within(scope, most, MAX_HASHED_LENGTH, |value| as_lenient_number(&value))?);
        names.iter_mut().for_each(|name| *name = fold(name));
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// The names of a rate limit's buckets. They are not folded, since `key` and `KEY` may be two callers.
    pub fn expand_buckets(&self, scope: &Scope, most: usize) -> Result<Vec<String>, PastLimits> {
        self.expand_within(scope, most, MAX_HASHED_LENGTH, identity)
    }

    fn expand_within(
        &self,
        scope: &Scope,
        most: usize,
        length: usize,
        mut spell: impl FnMut(String) -> String,
    ) -> Result<Vec<String>, PastLimits> {
        let mut results = Vec::new();
        for (index, piece) in self.pieces.iter().enumerate() {
            let values = match piece {
                Piece::Text(text) => vec![text.clone()],
                Piece::Value(source) => {
                    let mut values: Vec<String> = source.values(scope).into_iter().map(&mut spell).collect();
                    values.sort_unstable();
                    values.dedup();
                    values
                }
            };
            let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
            let count = if index == 0 { values.len() } else { results.len() * values.len() };
            if count > most || longest(&results) + longest(&values) > length {
                return Err(PastLimits);
            }
            results = if index == 0 { values } else { each_joined(&results, &values) };
        }
        Ok(results)
    }
}

fn each_joined(heads: &[String], tails: &[String]) -> Vec<String> {
    heads.iter().flat_map(|head| tails.iter().map(move |tail| [head.as_str(), tail].concat())).collect()
}

impl Source {
    fn values(&self, scope: &Scope) -> Vec<String> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let found = |path: &JsonPath, body: Option<&Document>| body.map(|body| path.texts(body)).unwrap_or_default();
        let mut values: Vec<String> = match self {
            Source::Path(name) => scope.parameters.iter().filter(|(n, _)| n == name).map(|(_, v)| v.clone()).collect(),
            Source::Query(name) => {
                let pairs = form_urlencoded::parse(scope.query.as_bytes());
                pairs.filter(|(n, _)| n == name).map(|(_, value)| value.into_owned()).collect()
            }
            Source::Header(name) => scope.headers.get_all(name).iter().map(|value| text(value.as_bytes())).collect(),
            Source::Cookie(name) => {
                fields::cookies(scope.headers).filter(|(n, _)| *n == name.as_bytes()).map(|(_, v)| text(v)).collect()
            }
            Source::Request(path) => found(path, scope.request),
            Source::Response(path) => found(path, scope.response),
            Source::Auth(_) => Vec::new(),
            Source::Argument(path) => scope.argument.map(|values_of| values_of(path)).unwrap_or_default(),
            Source::Jwt(claim) => jwt_claim(scope.headers, claim).into_iter().collect(),
        };
        values.retain(|value| !value.is_empty());
        values
    }
}

/// A claim of the bearer token. Nothing verifies it.
pub fn jwt_claim(headers: &HeaderMap, claim: &str) -> Option<String> {
    let payload = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split('.').nth(1)?;
    let claims = Document::parse(&URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?)?;
    scalar_text(claims.root().get(claim)?)
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Source, String> {
        let (kind, name) = text.split_once(':').map_or((None, text), |(kind, name)| (Some(kind.trim()), name));
        let name = name.trim();
        Ok(match kind {
            _ if name.is_empty() => {
                return Err(format!("`{{{text}}}` names nothing; write `{{id}}` or `{{query:id}}`"));
            }
            None => Source::Path(name.trim_start_matches('*').to_owned()),
            Some("query") => Source::Query(name.to_owned()),
            Some("header") => Source::Header(name.parse().map_err(|_| format!("`{name}` is not a header name"))?),
            Some("cookie") => Source::Cookie(name.to_owned()),
            Some("request") => Source::Request(name.parse()?),
            Some("response") => Source::Response(name.parse()?),
            Some("auth") => Source::Auth(name.parse()?),
            Some("arg") => Source::Argument(name.to_owned()),
            Some("jwt") => Source::Jwt(name.to_owned()),
            Some(kind) => {
                return Err(format!(
                    "`{kind}:` is no source; use query, header, cookie, request, response, auth, arg or jwt"
                ));
            }
        })
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(source: &str) -> Result<Template, String> {
        let unbalanced = || format!("the braces in `{source}` do not pair up; write placeholders like `shop:{{id}}`");
        let mut pieces = Vec::new();
        let mut rest = source;
        while !rest.is_empty() {
            if let Some(inside) = rest.strip_prefix('{') {
                let (placeholder, after) = inside.split_once('}').ok_or_else(unbalanced)?;
                pieces.push(Piece::Value(placeholder.parse()?));
                rest = after;
            } else {
                let (text, after) = rest.split_at(rest.find('{').unwrap_or(rest.len()));
                if text.contains('}') {
                    return Err(unbalanced());
                }
                pieces.push(Piece::Text(text.to_owned()));
                rest = after;
            }
        }
        if pieces.is_empty() {
            return Err("a template cannot be empty; write one like `shop:{id}`".to_owned());
        }
        Ok(Template { source: source.to_owned(), pieces })
    }
}

impl PartialEq for Template {
    fn eq(&self, other: &Template) -> bool {
        self.source == other.source
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn expand(template: &str, body: &str) -> Result<Vec<String>, PastLimits> {
        let mut headers = HeaderMap::new();
        headers.insert("cookie", "theme=dark; sid=s1".parse().unwrap());
        headers.insert("authorization", "Bearer e30.eyJzdWIiOiJhbm4ifQ.sig".parse().unwrap());
        let body = Document::parse(body.as_bytes());
        let parameters = [("id".to_owned(), "7".to_owned())];
        let scope = Scope {
            parameters: &parameters,
            query: "q=a+b",
            headers: &headers,
            request: body.as_ref(),
            response: None,
            argument: None,
        };
        template.parse::<Template>().unwrap().expand(&scope)
    }

    #[test]
    fn each_source_is_read() {
        assert_eq!(expand("{id}/{query:q}/{cookie:sid}/{jwt:sub}", "").unwrap(), ["7/a b/s1/ann"]);
        assert_eq!(expand("shop:{request:$[*].id}", r#"[{"id":1},{"id":"b"}]"#).unwrap(), ["shop:1", "shop:b"]);
        assert!(expand("shop:{id}:{response:$.id}", "").unwrap().is_empty());
    }

    #[test]
    fn limits_are_refusals_not_truncations() {
        let many = format!("{:?}", (0..101).collect::<Vec<_>>());
        assert_eq!(expand("{request:$[*]}:{request:$[*]}", &many), Err(PastLimits));
        assert_eq!(expand("{request:$}", &format!("{:?}", "x".repeat(MAX_LENGTH + 1))), Err(PastLimits));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_text_parses_or_is_refused_with_a_reason(text in "([{}:$.*é]|id|query|request|\\[|\\]){0,12}") {
            match text.parse::<Template>() {
                Ok(template) => prop_assert!(text.starts_with(template.prefix())),
                Err(reason) => prop_assert!(reason.contains('`')),
            }
        }
    }
}
