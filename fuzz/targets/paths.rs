//! Folding, patterns and templates. The input is a target, a pattern, a template and a body, one a line.
#![no_main]

use seawall::patterns::fold::fold_path;
use seawall::json::Document;
use seawall::patterns::path::Pattern;
use seawall::patterns::template::{MAX_LENGTH, MAX_VALUES, Scope, Template};
use seawall::routes::tree::Tree;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [target, pattern, template, body] = text.splitn(4, '\n').collect::<Vec<_>>()[..] else { return };
    let folded = fold_path(target);
    assert!(folded.iter().all(|segment| !segment.is_empty() && !segment.contains('/') && segment != ".."));

    let Ok(pattern) = pattern.parse::<Pattern>() else { return };
    let mut tree = Tree::default();
    tree.insert(&pattern.folded(), ());
    let parameters = pattern.capture(&folded);
    if tree.find(folded.iter().map(String::as_str), &|()| true).is_some() {
        assert_eq!(parameters.len(), pattern.parameter_names().count());
    }

    let Ok(template) = template.parse::<Template>() else { return };
    let fields = [http::header::COOKIE, http::header::AUTHORIZATION].map(|name| Some((name, body.parse().ok()?)));
    let (headers, document) = (fields.into_iter().flatten().collect(), Document::parse(body.as_bytes()));
    let scope = Scope { request: document.as_ref(), ..Scope::new(&parameters, Some(target), &headers) };
    let values = template.expand(&scope).unwrap_or_default();
    assert!(values.len() <= MAX_VALUES && values.iter().all(|value| value.len() <= MAX_LENGTH));
});
