//! Content codings: which ones a client takes, and bounded decoding.

use std::io::{self, BufRead, BufReader, Read};

use http::{HeaderMap, header};

use super::fields::{members, split_pair};
use crate::base::memory::{BUDGET, Reservation};

/// The most that a compressed body may decode to.
pub const MAX_DECODED: usize = 64 << 20;

/// RFC 9659 allows no larger window in HTTP.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;
/// Up to this many bytes are covered by the request's own charge.
const UNCOUNTED: usize = 4 << 10;

/// Why a body could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    NotJson,
    /// An unknown or stacked coding, or broken data.
    Undecodable,
    /// The body exceeds a fixed limit, so waiting for memory would not help.
    TooLarge,
    /// The budget lacks this many bytes for now.
    NoRoom(usize),
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Unreadable {
        if error.kind() == io::ErrorKind::FileTooLarge { Unreadable::TooLarge } else { Unreadable::Undecodable }
    }
}

/// The memory that reading one body takes. It draws on the budget in growing steps.
pub struct Allowance {
    room: Reservation,
    spent: usize,
    most: usize,
}

impl Allowance {
    /// The body itself is in the budget too.
    pub fn new(room: Reservation, body_length: usize) -> Allowance {
        Allowance { room, spent: 0, most: BUDGET.body_limit().saturating_sub(body_length) }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Unreadable> {
        self.spent = self.spent.saturating_add(bytes);
        if self.spent <= self.room.bytes().max(UNCOUNTED) {
            return Ok(());
        }
        if self.spent > self.most {
            return Err(Unreadable::TooLarge);
        }
        let next = self.most.min(self.spent + self.spent / 8);
        if self.room.try_grow(next - self.room.bytes()) {
            Ok(())
        } else {
            // Asks for double, so that a caller who waits and starts again needs only a few attempts.
            Err(Unreadable::NoRoom(self.most.min(2 * self.spent)))
        }
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    pub fn refund(&mut self, bytes: usize) {
        self.spent -= bytes;
    }

    /// A reservation for what is still spent, if that is worth counting.
    pub fn into_room(mut self) -> Option<Reservation> {
        (self.spent > UNCOUNTED).then(|| {
            self.room.resize(self.spent);
            self.room
        })
    }
}

/// The codings that seawall applies itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Gzip,
    Zstd,
}

impl Coding {
    pub const ALL: [Coding; 2] = [Coding::Gzip, Coding::Zstd];

    pub fn name(self) -> &'static str {
        match self {
            Coding::Gzip => "gzip",
            Coding::Zstd => "zstd",
        }
    }

    /// The coding that `Accept-Encoding` weighs highest (RFC 9110 12.5.3), unless it weighs identity higher still.
    pub fn preferred(request: &HeaderMap) -> Option<Coding> {
        let (mut gzip, mut zstd, mut identity, mut any) = (None, None, None, None);
        for (name, weight) in accepted(request) {
            let slot = match name {
                _ if name.eq_ignore_ascii_case(b"gzip") || name.eq_ignore_ascii_case(b"x-gzip") => &mut gzip,
                _ if name.eq_ignore_ascii_case(b"zstd") => &mut zstd,
                _ if name.eq_ignore_ascii_case(b"identity") => &mut identity,
                b"*" => &mut any,
                _ => continue,
            };
            *slot = Some(weight);
        }
        // A client that only says `*` is unlikely to have meant the newer coding.
        let (gzip, zstd) = (gzip.or(any).unwrap_or(0.0), zstd.unwrap_or(0.0));
        let (best, weight) = if zstd >= gzip { (Coding::Zstd, zstd) } else { (Coding::Gzip, gzip) };
        (weight > 0.0 && weight >= identity.or(any).unwrap_or(0.0)).then_some(best)
    }
}

/// Each coding that `Accept-Encoding` names, with its weight. A weight that cannot be read refuses the coding.
pub fn accepted(request: &HeaderMap) -> impl Iterator<Item = (&[u8], f32)> {
    members(request, header::ACCEPT_ENCODING).map(|member| match split_pair(member, b';') {
        (name, []) => (name, 1.0),
        (name, weight) => {
            let weight = str::from_utf8(split_pair(weight, b'=').1).ok().and_then(|text| text.parse().ok());
            (name, weight.filter(|weight| (0.0..=1.0).contains(weight)).unwrap_or(0.0))
        }
    })
}

pub fn is_encoded(headers: &HeaderMap) -> bool {
    members(headers, header::CONTENT_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
}

/// Whether two bodies are the same once each is decoded by its own headers.
pub fn decode_alike(one: (&HeaderMap, &[u8]), other: (&HeaderMap, &[u8])) -> Result<bool, Unreadable> {
    let mut allowance = Allowance::new(BUDGET.empty(), 0);
    let mut one = decoder(one.0, one.1, &mut allowance)?;
    let mut other = decoder(other.0, other.1, &mut allowance)?;
    loop {
        let (ones, others) = (one.fill_buf()?, other.fill_buf()?);
        let length = ones.len().min(others.len());
        if length == 0 || ones[..length] != others[..length] {
            return Ok(ones.is_empty() && others.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}

/// Undoes `Content-Encoding` as the body is read. The decoder's window and tables are spent from `allowance`.
pub fn decoder<'a>(
    headers: &HeaderMap,
    body: &'a [u8],
    allowance: &mut Allowance,
) -> Result<impl BufRead + use<'a>, Unreadable> {
    const FLATE_STATE: usize = 48 << 10;
    const TABLES: usize = 512 << 10;
    let codings: Vec<&[u8]> = members(headers, header::CONTENT_ENCODING).collect();
    let decoder: Box<dyn Read> = match &codings.join(&b',').to_ascii_lowercase()[..] {
        _ if body.is_empty() || !is_encoded(headers) => Box::new(body),
        b"gzip" | b"x-gzip" => {
            allowance.spend(FLATE_STATE)?;
            Box::new(flate2::bufread::MultiGzDecoder::new(body))
        }
        b"deflate" => {
            allowance.spend(FLATE_STATE)?;
            Box::new(flate2::bufread::ZlibDecoder::new(body))
        }
        b"zstd" => {
            let window_log = zstd_window_log(body);
            allowance.spend(TABLES + (1 << window_log))?;
            let mut decoder = zstd::Decoder::with_buffer(body)?;
            decoder.window_log_max(window_log)?;
            Box::new(decoder)
        }
        b"br" => {
            allowance.spend(TABLES + (1 << brotli_window_log(body[0]).ok_or(Unreadable::Undecodable)?))?;
            Box::new(brotli_decompressor::Decompressor::new(body, 4096))
        }
        _ => return Err(Unreadable::Undecodable),
    };
    Ok(BufReader::new(Bounded { decoder, decoded: 0 }))
}

/// Enough for a body of one frame that states its size, and otherwise the most that is allowed.
fn zstd_window_log(body: &[u8]) -> u32 {
    const LEAST: u32 = 10;
    let is_one_frame = zstd::zstd_safe::find_frame_compressed_size(body) == Ok(body.len());
    // RFC 8878 3.1.1.1: a frame states its window, or else is a single segment as large as its content.
    let log = match body {
        _ if !is_one_frame => MAX_ZSTD_WINDOW_LOG,
        [_, _, _, _, flags, window, ..] if flags & 0x20 == 0 => LEAST + u32::from(*window).div_ceil(8),
        _ => zstd::zstd_safe::get_frame_content_size(body).ok().flatten().map_or(LEAST, |size| size.max(1).ilog2() + 1),
    };
    log.clamp(LEAST, MAX_ZSTD_WINDOW_LOG)
}

/// RFC 7932 9.1. `None` for the mark of a window of up to 1 GiB, which is no part of `br`.
fn brotli_window_log(first: u8) -> Option<u32> {
    match first & 0x7f {
        0x11 => None,
        bits if bits & 1 == 0 => Some(16),
        bits => Some(17 + u32::from(bits >> 1 & 7)),
    }
}

struct Bounded<'a> {
    decoder: Box<dyn Read + 'a>,
    decoded: usize,
}

impl Read for Bounded<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.decoded += count;
        if self.decoded > MAX_DECODED { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_choose_the_coding() {
        let cases = [
            ("gzip, deflate, br, zstd", Some(Coding::Zstd)),
            ("GZIP", Some(Coding::Gzip)),
            ("zstd;q=0.5, gzip ; q=0.9", Some(Coding::Gzip)),
            ("gzip;q=0", None),
            ("gzip;q=nan", None),
            ("*", Some(Coding::Gzip)),
            ("*, gzip;q=0", None),
            ("gzip;q=0.2, identity", None),
            ("br", None),
        ];
        for (value, expected) in cases {
            let headers = HeaderMap::from_iter([(header::ACCEPT_ENCODING, value.parse().unwrap())]);
            assert_eq!(Coding::preferred(&headers), expected, "{value}");
        }
    }

    fn decoded_length(coding: &str, body: &[u8]) -> Result<u64, Unreadable> {
        let headers = HeaderMap::from_iter([(header::CONTENT_ENCODING, coding.parse().unwrap())]);
        let mut decoded = decoder(&headers, body, &mut Allowance::new(BUDGET.empty(), 0))?;
        Ok(io::copy(&mut decoded, &mut io::sink())?)
    }

    #[test]
    fn decoding_is_bounded() {
        let packed = |size: usize| zstd::encode_all(io::repeat(b' ').take(size as u64), 1).unwrap();
        assert_eq!(decoded_length("zstd", &packed(1000)), Ok(1000));
        assert_eq!(decoded_length("zstd", &packed(MAX_DECODED + 1)), Err(Unreadable::TooLarge));
    }

    #[test]
    fn a_window_is_as_large_as_its_frame_needs_and_no_larger_than_http_allows() {
        for size in [1, 1024, 70_000, 3 << 20] {
            let packed = zstd::bulk::compress(&vec![b' '; size], 3).unwrap();
            assert_eq!(decoded_length("zstd", &packed), Ok(size as u64));
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(27).unwrap();
        io::copy(&mut io::repeat(b' ').take(1 << 20), &mut encoder).unwrap();
        assert_eq!(decoded_length("zstd", &encoder.finish().unwrap()), Err(Unreadable::Undecodable));
        assert_eq!([0x00, 0x0b, 0x0f, 0x11].map(brotli_window_log), [Some(16), Some(22), Some(24), None]);
    }
}
