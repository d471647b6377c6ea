//! One row has many spellings. Folding maps them to one; folding too much only costs a fetch or a wait.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Deeper than any stack decodes; the bound keeps `%252525…` linear.
const MAX_DECODINGS: usize = 4;
const UUID_SHAPE: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

/// Folds an id, a tag or a lock name: percent-decoding, case, `.json`, a UUID's dashes and leading zeros.
///
/// Each rule applies anywhere in the text, so `shop:007` folds the same whether it came whole or from a template.
pub fn fold(text: &str) -> String {
    if is_plainly_folded(text.as_bytes()) { text.to_owned() } else { with_every_rule(text) }
}

fn with_every_rule(text: &str) -> String {
    without_leading_zeros(&without_uuid_dashes(&without_json_suffix(&decoded(text).to_lowercase())))
}

/// Most text has nothing that a rule looks for.
pub fn is_plainly_folded(text: &[u8]) -> bool {
    let mut before = b'/';
    text.iter().all(|&byte| {
        let is_plain = match byte {
            b'0' => before.is_ascii_digit(),
            b'-' => text.len() < UUID_SHAPE.len(),
            _ => matches!(byte, b'a'..=b'z' | b'1'..=b'9' | b'/' | b'_' | b':'),
        };
        before = byte;
        is_plain
    })
}

/// Folds a request target into its segments, without query, empty segments, dot segments or `;parameters`.
/// Empty brackets go too: OData takes `/stock()` for `/stock`.
pub fn fold_path(target: &str) -> Vec<String> {
    let path = &target[..memchr::memchr2(b'?', b'#', target.as_bytes()).unwrap_or(target.len())];
    let mut segments = Vec::new();
    for segment in fold(path).split(['/', '\\']) {
        match &segment[..segment.bytes().position(|byte| byte == b';').unwrap_or(segment.len())] {
            "" | "." => {}
            ".." => drop(segments.pop()),
            name if name.contains('(') => segments.push(name.replace("()", "")),
            name => segments.push(name.to_owned()),
        }
    }
    segments
}

/// Whether folding leaves a path with the segments that it has.
pub fn splits_one_way(path: &str) -> bool {
    !path.bytes().any(|byte| matches!(byte, b'%' | b';' | b'.' | b'\\'))
}

/// Folds each segment as it was sent, for an upstream to which `%2F` and `;` are part of an id.
pub fn fold_segments(path: &str) -> Vec<String> {
    path.split('/').filter(|segment| !segment.is_empty()).map(fold).collect()
}

/// Takes `7.xml` apart. The last part of `10.0.0.1` is no extension.
pub fn split_extension(segment: &str) -> Option<(&str, &str)> {
    let (stem, extension) = segment.rsplit_once('.')?;
    let is_dotted_number = stem.contains('.') && !extension.contains(char::is_alphabetic);
    (!stem.is_empty() && !is_dotted_number).then_some((stem, extension))
}

/// Takes `7:cancel` apart.
pub fn split_action(segment: &str) -> Option<(&str, &str)> {
    let (row, action) = segment.rsplit_once(':')?;
    let is_word = action.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte));
    (!row.is_empty() && is_word).then_some((row, action))
}

/// Another reading of a path: many upstreams take `/items/7.xml` for `/items/7` in another format.
pub fn without_extension(path: &[String]) -> Option<Vec<String>> {
    let (last, parents) = path.split_last()?;
    Some([parents, &[split_extension(last)?.0.to_owned()]].concat())
}

/// The path that a POST to `/jobs/7:cancel` acts on.
pub fn without_action(path: &[String]) -> Option<Vec<String>> {
    let (last, parents) = path.split_last()?;
    Some([parents, &[split_action(last)?.0.to_owned()]].concat())
}

/// The usual form of a whole number that is spelled in another, such as `+7`, `1_000`, `7.0`, `7e0` or `0x7`.
pub fn respelled_number(text: &str) -> Option<String> {
    /// Up to here, a float holds every whole number exactly.
    const MAX_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

    let trimmed = text.trim();
    let begins_like_one = trimmed.starts_with(|c: char| c.is_ascii_digit() || c == '+' || c == '-');
    if !begins_like_one || text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let plain = trimmed.replace('_', "");
    let number = match plain.strip_prefix("0x") {
        Some(digits) => i128::from_str_radix(digits, 16).ok(),
        None => plain.parse().ok(),
    };
    let float = || plain.parse().ok().filter(|float: &f64| float.fract() == 0.0 && float.abs() <= MAX_EXACT);
    number.or_else(|| Some(float()? as i128)).map(|number| number.to_string())
}

/// Folds one value of a template. A value that is a path means the same with more slashes, or fewer at its ends.
pub fn fold_value(value: &str) -> String {
    let folded = fold(value);
    if !folded.contains('/') {
        return respelled_number(&folded).unwrap_or(folded);
    }
    folded.split('/').filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join("/")
}

/// Folds the value that names a lock. Parsers of numbers skip signs, spaces and underscores, each in its
/// own way, so only letters and digits count.
pub fn letters_and_digits(value: &str) -> String {
    let mut kept = without_json_suffix(&decoded(value).to_lowercase()).into_owned();
    if !kept.chars().all(char::is_alphanumeric) {
        kept = respelled_number(&kept).unwrap_or(kept);
        kept.retain(char::is_alphanumeric);
    }
    without_leading_zeros(&kept)
}

/// The same, for an upstream that reads all that it can as a number: `0x11`, `0b111`, `1e3`, and digits of any script.
pub fn as_lenient_number(value: &str) -> String {
    let text: String = without_json_suffix(&decoded(value).to_lowercase()).chars().map(ascii_digit).collect();
    let bare = text.replace(|c: char| !c.is_alphanumeric(), "");
    let in_radix = |(prefix, radix)| u128::from_str_radix(bare.strip_prefix(prefix)?, radix).ok();
    match [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find_map(in_radix) {
        Some(number) => number.to_string(),
        None => letters_and_digits(&respelled_number(&text).unwrap_or(text)),
    }
}

/// Unicode keeps the digits of each script in a run from zero to nine.
fn ascii_digit(c: char) -> char {
    if c.is_ascii() || !c.is_numeric() {
        return c;
    }
    let place_in_run = ('\0'..c).rev().take_while(|before| before.is_numeric()).count();
    char::from(b'0' + (place_in_run % 10) as u8)
}

pub fn is_uuid(text: &[u8]) -> bool {
    let fits = |(byte, shape): (&u8, &u8)| if *shape == b'-' { *byte == b'-' } else { byte.is_ascii_hexdigit() };
    text.len() == UUID_SHAPE.len() && text.iter().zip(UUID_SHAPE).all(fits)
}

fn decoded(text: &str) -> Cow<'_, str> {
    let mut text = Cow::Borrowed(text);
    for _ in 0..MAX_DECODINGS {
        match percent_decode_str(&text).decode_utf8_lossy() {
            Cow::Borrowed(_) => break,
            Cow::Owned(next) => text = Cow::Owned(next),
        }
    }
    text
}

fn without_json_suffix(text: &str) -> Cow<'_, str> {
    if !text.contains('.') {
        return Cow::Borrowed(text);
    }
    let mut pieces = text.split(".json");
    let mut kept = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        if piece.starts_with(char::is_alphanumeric) {
            kept.push_str(".json");
        }
        kept.push_str(piece);
    }
    Cow::Owned(kept)
}

fn without_uuid_dashes(text: &str) -> Cow<'_, str> {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(start) = rest.as_bytes().windows(UUID_SHAPE.len()).position(is_uuid) {
        let end = start + UUID_SHAPE.len();
        kept.push_str(&rest[..start]);
        kept.extend(rest[start..end].split('-'));
        rest = &rest[end..];
    }
    if kept.is_empty() { Cow::Borrowed(text) } else { Cow::Owned(kept + rest) }
}

fn without_leading_zeros(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    let mut in_number = false;
    while let Some(c) = chars.next() {
        if c == '0' && !in_number && chars.peek().is_some_and(char::is_ascii_digit) {
            continue;
        }
        in_number = c.is_ascii_digit();
        kept.push(c);
    }
    kept
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn spellings_of_one_row_fold_alike() {
        for spelling in ["/shops/7", "/SHOPS/%37", "//shops/007/", "/shops/7.json?a=1", "/x/../shops/./7;v=2"] {
            assert_eq!(fold_path(spelling), ["shops", "7"], "{spelling}");
        }
        assert_eq!(fold("u:550E8400-E29B-41D4-A716-446655440000"), fold("u:550e8400e29b41d4a716446655440000"));
    }

    #[test]
    fn different_rows_stay_apart() {
        let folded = ["0", "7", "70", "700", "-7", "7-0", "7.jsonl", "9007199254740993"].map(fold);
        assert_eq!(folded, ["0", "7", "70", "700", "-7", "7-0", "7.jsonl", "9007199254740993"]);
    }

    #[test]
    fn a_lock_sees_through_any_spelling_of_a_number() {
        for spelling in ["107", "+107", "%2B0107", " 107", "1_07", "107.json", "107%0a", "107.0", "1.07e2"] {
            assert_eq!(letters_and_digits(spelling), "107", "{spelling}");
        }
    }

    #[test]
    fn a_lenient_number_may_have_any_radix_and_script() {
        for spelling in
            ["2561", "0xA01", "+0x0a01", "0o5001", "0b1010_0000_0001", "2561e0", "2_561.0", "٢٥٦١", "%EF%BC%92561"]
        {
            assert_eq!(as_lenient_number(spelling), "2561", "{spelling}");
        }
        assert_eq!(["65a1f0", "0box", "Ann"].map(as_lenient_number), ["65a1f0", "0box", "ann"]);
    }

    #[test]
    fn each_decimal_digit_in_unicode_has_its_value() {
        let decimal = regex::Regex::new(r"\p{Nd}").unwrap();
        let numerals: String = ('\0'..=char::MAX).filter(|c| c.is_numeric()).collect();
        let values: String =
            decimal.find_iter(&numerals).flat_map(|digit| digit.as_str().chars()).map(ascii_digit).collect();
        assert_eq!(values, "0123456789".repeat(values.len() / 10));
    }

    #[test]
    fn a_whole_number_has_one_value_in_any_spelling() {
        for spelling in ["17", "+17", " 17 ", "1_7", "17.0", "17.", "1.7e1", "0x11"] {
            assert_eq!(fold_value(spelling), "17", "{spelling}");
        }
        assert_eq!(fold_value("+9007199254740993"), "9007199254740993");
        for other in ["17.5", "1e99", "-inf", "17-a", "-", "1.2.3"] {
            assert_eq!(fold_value(other), other);
        }
    }

    #[test]
    fn an_extension_follows_the_last_dot_of_a_name() {
        let stems = ["7.xml", "a.b.csv", "7.0", ".env", "10.0.0.1", "7"].map(|name| Some(split_extension(name)?.0));
        assert_eq!(stems, [Some("7"), Some("a.b"), Some("7"), None, None, None]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_folds_the_same_before_and_after_it_enters_a_tag(id in "[0-9a-fA-F]{1,32}|[0-9A-Za-zÄ_ ]{1,12}") {
            prop_assert_eq!(fold(&format!("shop:{id}")), fold(&format!("shop:{}", fold(&id))));
        }

        #[test]
        fn a_plain_id_names_the_lock_that_it_names_as_a_tag(id in "[0-9a-zA-Z]{1,12}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}") {
            prop_assert_eq!(letters_and_digits(&id), fold(&id));
        }

        #[test]
        fn the_short_cut_changes_nothing(text in "[a0-2/:_-]{0,8}|[a-z0-9/:_.%A-]{0,6}|a{8}(-a{4}){3}-a{11,13}") {
            prop_assert_eq!(fold(&text), with_every_rule(&text));
        }

        #[test]
        fn percent_encoding_changes_nothing(text in "[^%]{0,40}") {
            let encoded = percent_encoding::utf8_percent_encode(&text, percent_encoding::NON_ALPHANUMERIC);
            prop_assert_eq!(fold(&encoded.to_string()), fold(&text));
        }
    }
}
