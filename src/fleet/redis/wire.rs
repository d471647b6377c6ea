//! The pieces that stored values are made of. Reading gives `None` for anything that is cut short.

use std::time::Duration;

use crate::base::time::Moment;
use crate::cache::tag::Tag;

#[derive(Default)]
pub struct Writer(pub Vec<u8>);

pub struct Reader<'a>(pub &'a [u8]);

impl Writer {
    pub fn byte(&mut self, byte: u8) -> &mut Writer {
        self.0.push(byte);
        self
    }

    pub fn flags<const N: usize>(&mut self, flags: [bool; N]) -> &mut Writer {
        self.byte(flags.iter().rev().fold(0, |bits, flag| bits << 1 | u8::from(*flag)))
    }

    /// Seven bits a byte, the lowest first.
    pub fn number(&mut self, mut number: u64) -> &mut Writer {
        while number >= 0x80 {
            self.byte(number as u8 | 0x80);
            number >>= 7;
        }
        self.byte(number as u8)
    }

    pub fn duration(&mut self, duration: Duration) -> &mut Writer {
        self.number(duration.as_micros().try_into().unwrap_or(u64::MAX))
    }

    /// As its distance from `now`, since no two hosts share a clock.
    pub fn moment(&mut self, moment: Moment, now: Moment) -> &mut Writer {
        self.flags([moment < now]).duration(moment.max(now).since(moment.min(now)))
    }

    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Writer {
        self.number(bytes.as_ref().len() as u64).0.extend_from_slice(bytes.as_ref());
        self
    }

    pub fn tags(&mut self, tags: &[Tag]) -> &mut Writer {
        self.number(tags.len() as u64).0.extend(tags.iter().flat_map(|tag| tag.0.to_le_bytes()));
        self
    }
}

impl<'a> Reader<'a> {
    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn flags<const N: usize>(&mut self) -> Option<[bool; N]> {
        self.byte().map(|bits| std::array::from_fn(|index| bits >> index & 1 == 1))
    }

    pub fn number(&mut self) -> Option<u64> {
        let length = self.0.iter().take(10).position(|byte| *byte < 0x80)? + 1;
        Some(self.0.split_off(..length)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }

    pub fn duration(&mut self) -> Option<Duration> {
        self.number().map(Duration::from_micros)
    }

    /// `written` is when the writer's `now` was, on this clock.
    pub fn moment(&mut self, written: Moment) -> Option<Moment> {
        let ([is_past], distance) = (self.flags()?, self.duration()?);
        Some(if is_past { written - distance } else { written + distance })
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = usize::try_from(self.number()?).ok()?;
        self.0.split_off(..length)
    }

    pub fn text(&mut self) -> Option<String> {
        str::from_utf8(self.bytes()?).ok().map(str::to_owned)
    }

    pub fn tags(&mut self) -> Option<Vec<Tag>> {
        self.list(|from| Some(Tag(u64::from_le_bytes(from.0.split_off(..8)?.try_into().ok()?))))
    }

    /// A number, and that many items.
    pub fn list<T, C: FromIterator<T>>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<C> {
        (0..self.number()?).map(|_| item(self)).collect()
    }
}
