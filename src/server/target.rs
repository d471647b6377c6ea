//! Escapes what hyper refuses in a target but applications take, as in `curl -g '/shops?where={"open":true}'`.

use http::Uri;
use percent_encoding::{AsciiSet, percent_encode};

const REFUSED: &AsciiSet = &AsciiSet::EMPTY.add(b'"').add(b'<').add(b'>').add(b'`');

/// If `bytes` begin with a whole request line that has such a target: the same bytes, as a browser would send them.
pub fn escaped(bytes: &[u8]) -> Option<Vec<u8>> {
    let line = &bytes[..memchr::memchr(b'\n', bytes)?];
    if !line.iter().fold(false, |found, byte| found | matches!(byte, b'"' | b'<' | b'>' | b'`')) {
        return None;
    }
    let [method, target, version] = line.split(|byte| *byte == b' ').collect::<Vec<_>>().try_into().ok()?;
    if !version.starts_with(b"HTTP/1.") || Uri::try_from(target).is_ok() {
        return None;
    }
    let rest = &bytes[method.len() + 1 + target.len()..];
    Some([method, b" ", percent_encode(target, REFUSED).to_string().as_bytes(), rest].concat())
        .filter(|escaped| escaped != bytes)
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_refused_target_changes_and_it_keeps_its_meaning(target in "/[a?=<>\"`é{]{0,8}", rest in "[a<\" \r\n]{0,20}") {
            let sent = format!("PUT {target} HTTP/1.1\r\n{rest}");
            let escaped = escaped(sent.as_bytes()).map_or(sent.clone(), |bytes| String::from_utf8(bytes).unwrap());
            prop_assert_eq!(escaped == sent, target.parse::<Uri>().is_ok());
            prop_assert!(escaped.split(' ').nth(1).unwrap().parse::<Uri>().is_ok());
            prop_assert!(escaped.ends_with(&rest));
            prop_assert_eq!(percent_decode_str(&escaped).decode_utf8().unwrap(), sent);
        }

        #[test]
        fn escaping_ends_after_one_round(line in "[G/<\" \t]{0,12} HTTP/1.1<?\r\n") {
            prop_assert_eq!(escaped(line.as_bytes()).and_then(|once| escaped(&once)), None);
        }
    }
}
