//! Scans HTTP/1 heads for two facts that hyper does not report: that a head has begun, and that it has both
//! `Content-Length` and `Transfer-Encoding`. hyper accepts such a request and drops the length, whereas seawall refuses
//! it.

const LENGTH: &[u8] = b"content-length:";
const CODING: &[u8] = b"transfer-encoding:";

#[derive(Default)]
pub struct HeadScanner {
    /// The start of a line whose end has not been read yet.
    carried: Vec<u8>,
    has_lines: bool,
    has_length: bool,
    has_coding: bool,
}

impl HeadScanner {
    /// Scans up to the first head that announces a body. Returns true if that head's framing is ambiguous.
    pub fn scan(&mut self, mut bytes: &[u8]) -> bool {
        // Most reads are one whole head that cannot be ambiguous, so its lines need not be looked at one by one.
        if !self.is_in_head() && bytes.ends_with(b"\r\n\r\n") && !may_be_chunked(bytes) {
            return false;
        }
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let mut line = &bytes[..end];
            bytes = &bytes[end + 1..];
            if !self.carried.is_empty() {
                self.carry(line);
                line = &self.carried;
            }
            let is_blank = matches!(line, [] | [b'\r']);
            self.has_length |= starts_with(line, LENGTH);
            self.has_coding |= starts_with(line, CODING);
            self.has_lines = !is_blank;
            self.carried.clear();
            if is_blank && (self.has_length || self.has_coding) {
                let head = std::mem::take(self);
                return head.has_length && head.has_coding;
            }
        }
        self.carry(bytes);
        false
    }

    pub fn is_in_head(&self) -> bool {
        self.has_lines || !self.carried.is_empty()
    }

    fn carry(&mut self, bytes: &[u8]) {
        self.carried.extend(bytes.iter().take(CODING.len() - self.carried.len()));
    }
}

/// Whether `r-e` occurs in any letter case, as it does in `Transfer-Encoding`. Having no branch, this is vectorised.
fn may_be_chunked(bytes: &[u8]) -> bool {
    let triples = bytes.iter().zip(&bytes[1..]).zip(&bytes[2..]);
    triples.fold(false, |found, ((r, dash), e)| found | (r | 0x20 == b'r') & (*dash == b'-') & (e | 0x20 == b'e'))
}

fn starts_with(line: &[u8], name: &[u8]) -> bool {
    line.get(name.len() - 1) == Some(&b':') && line[..name.len()].eq_ignore_ascii_case(name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LINES: [&str; 5] =
        ["Content-Length: 4", "TRANSFER-encoding:chunked", "Host: a", "X-Content-Length: 4", "X: transfer-encoding:"];

    #[test]
    fn a_body_is_not_taken_for_a_head() {
        let request = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n20\r\nContent-Length: 4\r\n\r\nabc";
        let mut scanner = HeadScanner::default();
        assert!(!scanner.scan(request.as_bytes()));
        assert!(!scanner.is_in_head());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_verdict_does_not_depend_on_how_a_head_is_split(
            lines in prop::collection::vec(0..LINES.len(), 0..6),
            end in prop::sample::select(&["\r\n", "\n"][..]),
            size in 1..80usize,
        ) {
            let fields: String = lines.iter().map(|&line| format!("{}{end}", LINES[line])).collect();
            let heads = format!("GET / HTTP/1.1{end}{end}POST / HTTP/1.1{end}{fields}{end}");
            let (most, last) = heads.as_bytes().split_at(heads.len() - 1);
            let mut scanner = HeadScanner::default();
            prop_assert!(!most.chunks(size).any(|piece| scanner.scan(piece)));
            prop_assert!(scanner.is_in_head());
            prop_assert_eq!(scanner.scan(last), lines.contains(&0) && lines.contains(&1));
            prop_assert!(!scanner.is_in_head());
        }

        #[test]
        fn any_bytes_are_scanned_in_bounded_memory(pieces: Vec<Vec<u8>>) {
            let mut scanner = HeadScanner::default();
            for piece in pieces {
                scanner.scan(&piece);
                prop_assert!(scanner.carried.len() <= CODING.len());
            }
        }
    }
}
