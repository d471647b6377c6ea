//! Names with stars in them, such as `utm_*`.

/// A `*` in the pattern stands for any text.
pub fn is_like(pattern: &[u8], text: &[u8], same: fn(&[u8], &[u8]) -> bool) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back());
    let Some(last) = last else { return same(text, first) };
    let Some(mut middle) = text.len().checked_sub(last.len()).and_then(|end| text.get(first.len()..end)) else {
        return false;
    };
    same(&text[..first.len()], first)
        && same(&text[text.len() - last.len()..], last)
        && pieces.filter(|piece| !piece.is_empty()).all(|piece| {
            let found = middle.windows(piece.len()).position(|window| same(window, piece));
            found.inspect(|at| middle = &middle[at + piece.len()..]).is_some()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_stand_for_any_text() {
        let like =
            |pattern: &str, text: &str| is_like(pattern.as_bytes(), text.as_bytes(), <[u8]>::eq_ignore_ascii_case);
        assert!(like("utm_*", "UTM_") && like("*id", "sid") && like("a*b*c", "a-b-c") && like("*", ""));
        assert!(!like("sid", "sid2") && !like("ab*ba", "aba") && !like("a*b*c", "a-c"));
    }
}
