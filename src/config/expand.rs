//! `${NAME}` and `${NAME:-default}` inside strings. `$${` is a literal `${`.

pub fn variables(text: &str, variable: &mut impl FnMut(&str) -> Option<String>) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let end = closing_brace(after).ok_or("`${` is never closed; add `}`, or write `$${` for a literal `${`")?;
        expanded.push_str(&reference(&after[..end], variable)?);
        rest = &after[end + 1..];
    }
    Ok(expanded + rest)
}

fn reference(inside: &str, variable: &mut impl FnMut(&str) -> Option<String>) -> Result<String, String> {
    let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err("a variable is written `${NAME}` or `${NAME:-default}`, and a literal `${` as `$${`".to_owned());
    }
    match (variable(name), default) {
        (Some(value), _) if !value.is_empty() => Ok(value),
        (_, Some(default)) if default.contains("${") => Err("a default cannot hold another variable".to_owned()),
        (_, Some(default)) => Ok(default.to_owned()),
        (Some(empty), None) => Ok(empty),
        (None, None) => Err(format!("the variable {name} is not set; set it, or write `${{{name}:-default}}`")),
    }
}

/// A default may hold braces of its own, as in `${ROUTE:-/shops/{id}}`.
fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 1;
    text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })
}

pub fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

/// Messages repeat what they were given only between backticks. Blanks each such quotation that holds the secret or a
/// part of it.
pub fn conceal(message: &str, secret: &str) -> String {
    let secret = secret.trim().to_lowercase();
    let reveals = |quoted: &str| {
        let quoted = quoted.to_lowercase();
        let shares = |word: &str| word.len() > 3 && quoted.contains(word);
        let mut words = secret.split(|c: char| !c.is_alphanumeric());
        !secret.is_empty() && (quoted.contains(&secret) || secret.contains(&quoted) || words.any(shares))
    };
    // A backtick in the secret shifts the quotations, so that any piece may be one.
    let is_quoted = |index: usize| index % 2 == 1 || secret.contains('`');
    let pieces = message.split('`').enumerate();
    let pieces = pieces.map(|(index, piece)| if is_quoted(index) && reveals(piece) { "${…}" } else { piece });
    pieces.collect::<Vec<_>>().join("`")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn expand(text: &str) -> Result<String, String> {
        let known = [("HOST", "api"), ("EMPTY", ""), ("TRICKY", "${HOST}")];
        variables(text, &mut |name| known.iter().find(|(n, _)| *n == name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn variables_expand_as_in_a_shell() {
        assert_eq!(expand("http://${HOST}:${PORT:-80}${EMPTY}").unwrap(), "http://api:80");
        assert_eq!(expand("${EMPTY:-a}${PORT:-}${ROUTE:-/shops/{id}}").unwrap(), "a/shops/{id}");
        assert_eq!(expand("${TRICKY} $${HOST} $HOST {request:$}").unwrap(), "${HOST} ${HOST} $HOST {request:$}");
    }

    #[test]
    fn mistakes_are_named() {
        assert!(expand("${PORT}").unwrap_err().contains("PORT is not set"));
        assert!(expand("${HOST").unwrap_err().contains("never closed"));
        assert!(expand("${PORT:80}").unwrap_err().contains("${NAME:-default}"));
        assert!(expand("${PORT:-${HOST}}").unwrap_err().contains("another variable"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn escaped_text_comes_back_unchanged(text in "([${}é]|HOST|:-){0,12}") {
            prop_assert_eq!(expand(&escape(&text)), Ok(text));
        }
    }
}
