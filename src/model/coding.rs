//! Content codings: which ones a client takes, and bounded decoding.

use std::borrow::Cow;
use std::io::Read;

use http::{HeaderMap, header};

use super::fields::{members, split_pair};

/// The most that a compressed body may decode to.
pub const MAX_DECODED: usize = 64 << 20;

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

/// Undoes `Content-Encoding`. `None` for an unknown or stacked coding, broken data or more than `MAX_DECODED` bytes.
pub fn decode<'a>(headers: &HeaderMap, body: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    if body.is_empty() || !is_encoded(headers) {
        return Some(Cow::Borrowed(body));
    }
    let codings: Vec<&[u8]> = members(headers, header::CONTENT_ENCODING).collect();
    let decoder: Box<dyn Read> = match &codings.join(&b',').to_ascii_lowercase()[..] {
        b"gzip" | b"x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(body)),
        b"deflate" => Box::new(flate2::bufread::ZlibDecoder::new(body)),
        b"zstd" => Box::new(zstd::Decoder::with_buffer(body).ok()?),
        b"br" => Box::new(brotli_decompressor::Decompressor::new(body, 4096)),
        _ => return None,
    };
    let mut decoded = Vec::new();
    decoder.take(MAX_DECODED as u64 + 1).read_to_end(&mut decoded).ok()?;
    (decoded.len() <= MAX_DECODED).then_some(Cow::Owned(decoded))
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

    #[test]
    fn decoding_is_bounded() {
        let headers = HeaderMap::from_iter([(header::CONTENT_ENCODING, "zstd".parse().unwrap())]);
        let packed = |size: usize| zstd::encode_all(std::io::repeat(b' ').take(size as u64), 1).unwrap();
        assert_eq!(decode(&headers, &packed(1000)).unwrap().len(), 1000);
        assert!(decode(&headers, &packed(MAX_DECODED + 1)).is_none());
    }
}
