//! Reads JSON (RFC 8259) as a stream, and builds only the parts that are wanted.
//!
//! serde_json cannot do this job: it refuses a lone surrogate, and its buffers grow where no budget can count them.

use std::io::BufRead;

use serde_json::{Map, Number, Value};
use smallvec::SmallVec;

use super::wanted::{Step, Wanted};
use crate::message::coding::{Allowance, Unreadable};

/// Queries recurse over what is kept.
const MAX_KEPT_DEPTH: usize = 128;
const MAX_SKIPPED_DEPTH: usize = 100_000;

/// The memory of a value in a list that grows by doubling, and in a query's results.
const VALUE_WEIGHT: usize = 3 * size_of::<Value>();
/// The first node of an object's tree.
const OBJECT_WEIGHT: usize = 640;
/// A text lies in a buffer that grows by doubling, and is copied once.
const WEIGHT_OF_A_BYTE: usize = 3;

type Ways<'a> = SmallVec<[&'a [Step]; 8]>;
type Result<T> = std::result::Result<T, Unreadable>;

pub fn read(source: impl BufRead, wanted: &Wanted, allowance: &mut Allowance) -> Result<Value> {
    let mut parser = PruningParser { source, allowance, text: Vec::new(), is_keeping: false, counted: 0 };
    if parser.peek()? == Some(0xef) {
        parser.word("\u{feff}")?;
    }
    let ways: Ways = wanted.ways().collect();
    let root = if ways.is_empty() { parser.skip().map(|()| Value::Null)? } else { parser.value(&ways, 0)? };
    if parser.peek_token()?.is_some() { Err(Unreadable::NotJson) } else { Ok(root) }
}

/// The remaining steps of the paths that lead into one child.
fn beneath<'a>(ways: &Ways<'a>, names_it: impl Fn(&Step) -> bool) -> Ways<'a> {
    let follow = |way: &&'a [Step]| match way.split_first()? {
        (Step::All, _) => Some(*way),
        (step, rest) if *step == Step::Each || names_it(step) => Some(rest),
        _ => None,
    };
    ways.iter().filter_map(follow).collect()
}

/// How many bytes come before a string's next quote, backslash or control character.
fn plain_text_length(bytes: &[u8]) -> usize {
    const BLOCK: usize = 16;
    let is_plain = |byte: &u8| (*byte != b'"') & (*byte != b'\\') & (*byte >= b' ');
    // With no branch inside a block, the compiler tests all of its bytes at once.
    let blocks = bytes.as_chunks::<BLOCK>().0.iter();
    let whole = BLOCK * blocks.take_while(|block| block.iter().fold(true, |all, byte| all & is_plain(byte))).count();
    whole + bytes[whole..].iter().take_while(|byte| is_plain(byte)).count()
}

struct PruningParser<'a, R> {
    source: R,
    allowance: &'a mut Allowance,
    /// The last string or number, if it was read with `is_keeping`.
    text: Vec<u8>,
    is_keeping: bool,
    /// The greatest length of `text` that has been counted.
    counted: usize,
}

impl<R: BufRead> PruningParser<'_, R> {
    fn value(&mut self, ways: &Ways, depth: usize) -> Result<Value> {
        if depth > MAX_KEPT_DEPTH {
            return Err(Unreadable::TooLarge);
        }
        self.allowance.spend(VALUE_WEIGHT)?;
        match self.peek_token()? {
            Some(b'{') => self.object(ways, depth),
            Some(b'[') => self.array(ways, depth),
            _ => self.scalar(true),
        }
    }

    fn object(&mut self, ways: &Ways, depth: usize) -> Result<Value> {
        let mut members = Map::new();
        let mut has_more = self.open(b'}')?;
        while has_more {
            self.name(true)?;
            let name = String::from_utf8_lossy(&self.text);
            let ways = beneath(ways, |step| matches!(step, Step::Member(wanted) if *wanted == name));
            if ways.is_empty() {
                self.skip()?;
            } else {
                self.allowance.spend(name.len() + if members.is_empty() { OBJECT_WEIGHT } else { VALUE_WEIGHT })?;
                members.insert(name.into_owned(), self.value(&ways, depth + 1)?);
            }
            has_more = self.comma_or(b'}')?;
        }
        Ok(members.into())
    }

    fn array(&mut self, ways: &Ways, depth: usize) -> Result<Value> {
        let (mut elements, mut index) = (Vec::new(), 0);
        let mut has_more = self.open(b']')?;
        while has_more {
            let ways = beneath(ways, |step| *step == Step::Element(index));
            if ways.is_empty() {
                self.skip()?;
            } else {
                // Nulls stand in for those that were skipped, so that this one keeps its index.
                self.allowance.spend((index - elements.len()) * VALUE_WEIGHT)?;
                elements.resize(index, Value::Null);
                elements.push(self.value(&ways, depth + 1)?);
            }
            index += 1;
            has_more = self.comma_or(b']')?;
        }
        Ok(elements.into())
    }

    /// Checks one value, without recursion, and keeps nothing of it.
    fn skip(&mut self) -> Result<()> {
        let mut closers = SmallVec::<[u8; 64]>::new();
        loop {
            let closer = match self.peek_token()? {
                Some(b'{') => Some(b'}'),
                Some(b'[') => Some(b']'),
                _ => self.scalar(false).map(|_| None)?,
            };
            if let Some(closer) = closer
                && self.open(closer)?
            {
                closers.push(closer);
            } else {
                while let Some(&closer) = closers.last()
                    && !self.comma_or(closer)?
                {
                    closers.pop();
                }
            }
            match closers.last() {
                None => return Ok(()),
                Some(_) if closers.len() > MAX_SKIPPED_DEPTH => return Err(Unreadable::TooLarge),
                Some(b'}') => self.name(false)?,
                Some(_) => {}
            }
        }
    }

    /// Passes an opening bracket. False if the closing one follows at once.
    fn open(&mut self, closer: u8) -> Result<bool> {
        self.source.consume(1);
        self.peek_token()?;
        Ok(self.next_if(|byte| byte == closer)?.is_none())
    }

    /// True for a comma.
    fn comma_or(&mut self, closer: u8) -> Result<bool> {
        self.peek_token()?;
        Ok(self.expect(|byte| byte == b',' || byte == closer)? == b',')
    }

    /// A member's name and its colon.
    fn name(&mut self, is_keeping: bool) -> Result<()> {
        self.begin_text(is_keeping);
        self.peek_token()?;
        self.string()?;
        self.peek_token()?;
        self.expect(|byte| byte == b':').map(drop)
    }

    fn scalar(&mut self, is_keeping: bool) -> Result<Value> {
        self.begin_text(is_keeping);
        match self.peek()? {
            Some(b't') => self.word("true").map(|()| true.into()),
            Some(b'f') => self.word("false").map(|()| false.into()),
            Some(b'n') => self.word("null").map(|()| Value::Null),
            Some(b'"') if is_keeping => {
                self.string()?;
                let text = String::from_utf8_lossy(&self.text);
                self.allowance.spend(2 * text.len())?;
                Ok(text.into())
            }
            Some(b'"') => self.string().map(|()| Value::Null),
            _ if is_keeping => {
                self.number()?;
                serde_json::from_slice::<Number>(&self.text).map(Value::Number).map_err(|_| Unreadable::TooLarge)
            }
            _ => self.number().map(|()| Value::Null),
        }
    }

    fn number(&mut self) -> Result<()> {
        self.keep_one_of(b"-")?;
        if !self.keep_one_of(b"0")? {
            self.digits()?;
        }
        if self.keep_one_of(b".")? {
            self.digits()?;
        }
        if self.keep_one_of(b"eE")? {
            self.keep_one_of(b"+-")?;
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<()> {
        let count = self.keep_run(|bytes| bytes.iter().take_while(|byte| byte.is_ascii_digit()).count())?;
        if count == 0 { Err(Unreadable::NotJson) } else { Ok(()) }
    }

    /// A lone surrogate becomes U+FFFD.
    fn string(&mut self) -> Result<()> {
        self.expect(|byte| byte == b'"')?;
        // The last escape and where it ended in `text`, since the next may be the other half of its pair.
        let mut last = (0, usize::MAX);
        loop {
            self.keep_run(plain_text_length)?;
            if self.expect(|byte| byte >= b' ')? == b'"' {
                return Ok(());
            }
            let unit = self.escape()?;
            let mut c = char::from_u32(unit.into()).unwrap_or(char::REPLACEMENT_CHARACTER);
            if last.1 == self.text.len()
                && let Some(Ok(pair)) = char::decode_utf16([last.0, unit]).next()
                && pair.len_utf16() == 2
            {
                self.text.truncate(last.1.saturating_sub(char::REPLACEMENT_CHARACTER.len_utf8()));
                c = pair;
            }
            self.keep(c.encode_utf8(&mut [0; 4]).as_bytes())?;
            last = (unit, self.text.len());
        }
    }

    /// The UTF-16 unit that follows a backslash.
    fn escape(&mut self) -> Result<u16> {
        Ok(match self.expect(|_| true)? {
            byte @ (b'"' | b'\\' | b'/') => byte.into(),
            b'b' => 0x08,
            b't' => 0x09,
            b'n' => 0x0a,
            b'f' => 0x0c,
            b'r' => 0x0d,
            b'u' => {
                let mut unit = 0;
                for _ in 0..4 {
                    let digit = char::from(self.expect(|_| true)?).to_digit(16).ok_or(Unreadable::NotJson)?;
                    unit = unit << 4 | digit as u16;
                }
                unit
            }
            _ => return Err(Unreadable::NotJson),
        })
    }

    fn word(&mut self, word: &str) -> Result<()> {
        word.bytes().try_for_each(|expected| self.expect(|byte| byte == expected).map(drop))
    }

    fn begin_text(&mut self, is_keeping: bool) {
        self.text.clear();
        self.is_keeping = is_keeping;
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<()> {
        if self.is_keeping {
            self.count_text(bytes.len())?;
            self.text.extend_from_slice(bytes);
        }
        Ok(())
    }

    fn keep_one_of(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some(byte) = self.next_if(|byte| bytes.contains(&byte))? else { return Ok(false) };
        self.keep(&[byte]).map(|()| true)
    }

    /// Reads a run of bytes, which may span buffers, and returns its length. `measure` finds its end in one buffer.
    fn keep_run(&mut self, measure: impl Fn(&[u8]) -> usize) -> Result<usize> {
        let mut total = 0;
        loop {
            let buffer = self.source.fill_buf()?;
            let length = measure(buffer);
            let has_ended = buffer.is_empty() || length < buffer.len();
            if self.is_keeping {
                self.count_text(length)?;
                self.text.extend_from_slice(&self.source.fill_buf()?[..length]);
            }
            self.source.consume(length);
            total += length;
            if has_ended {
                return Ok(total);
            }
        }
    }

    fn count_text(&mut self, more: usize) -> Result<()> {
        let growth = (self.text.len() + more).saturating_sub(self.counted);
        self.counted += growth;
        self.allowance.spend(growth * WEIGHT_OF_A_BYTE)
    }

    fn expect(&mut self, test: impl Fn(u8) -> bool) -> Result<u8> {
        self.next_if(test)?.ok_or(Unreadable::NotJson)
    }

    fn next_if(&mut self, test: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        let byte = self.peek()?.filter(|byte| test(*byte));
        self.source.consume(usize::from(byte.is_some()));
        Ok(byte)
    }

    /// Passes white space first.
    fn peek_token(&mut self) -> Result<Option<u8>> {
        loop {
            match self.peek()? {
                Some(b' ' | b'\n' | b'\r' | b'\t') => self.source.consume(1),
                other => return Ok(other),
            }
        }
    }

    fn peek(&mut self) -> Result<Option<u8>> {
        Ok(self.source.fill_buf()?.first().copied())
    }
}
