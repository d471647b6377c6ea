//! HTTP/1.1 messages, read strictly and without the library that seawall uses.

use std::io::{Error, ErrorKind, Result, Write as _};

use tokio::io::{AsyncBufReadExt as _, AsyncRead, AsyncReadExt as _, AsyncWrite, BufReader};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub type Stream = BufReader<Box<dyn Socket>>;

/// Header lines in the order sent.
#[derive(Clone, Debug, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    pub fn all(&self, name: &str) -> Vec<&str> {
        self.0.iter().filter(|(have, _)| have.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str()).collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub(super) fn add(&mut self, name: &str, value: impl ToString) {
        self.0.push((name.into(), value.to_string()));
    }

    pub(super) fn add_if_absent(&mut self, name: &str, value: impl ToString) {
        if self.get(name).is_none() {
            self.add(name, value);
        }
    }

    pub(super) fn head(&self, first_line: &str) -> Vec<u8> {
        let lines: String = self.0.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{first_line}\r\n{lines}\r\n").into_bytes()
    }
}

/// What is left of a body.
#[derive(Clone, Copy, Debug)]
pub enum Framing {
    Length(usize),
    Chunked,
    UntilClose,
}

impl Framing {
    pub fn of(headers: &Headers, otherwise: Framing) -> Result<Framing> {
        match (&headers.all("content-length")[..], &headers.all("transfer-encoding")[..]) {
            ([], []) => Ok(otherwise),
            ([length], []) => length.parse().map(Framing::Length).map_err(malformed),
            ([], ["chunked"]) => Ok(Framing::Chunked),
            _ => Err(malformed(headers)),
        }
    }

    /// The next piece of the body, `None` at its end, or an error if it was cut off.
    pub async fn next(&mut self, stream: &mut Stream, trailers: &mut Headers) -> Result<Option<Vec<u8>>> {
        let most = match *self {
            Framing::Length(0) => return Ok(None),
            Framing::Length(left) => left,
            Framing::UntilClose => usize::MAX,
            Framing::Chunked => {
                let mut chunk = vec![0; usize::from_str_radix(&line(stream).await?, 16).map_err(malformed)?];
                if chunk.is_empty() {
                    *trailers = headers(stream).await?;
                    *self = Framing::Length(0);
                    return Ok(None);
                }
                stream.read_exact(&mut chunk).await?;
                let rest = line(stream).await?;
                return if rest.is_empty() { Ok(Some(chunk)) } else { Err(malformed(rest)) };
            }
        };
        let mut piece = vec![0; most.min(64 * 1024)];
        let read = stream.read(&mut piece).await?;
        piece.truncate(read);
        match self {
            Framing::Length(_) if read == 0 => return Err(ErrorKind::UnexpectedEof.into()),
            Framing::Length(left) => *left -= read,
            _ => {}
        }
        Ok((read > 0).then_some(piece))
    }
}

pub async fn line(stream: &mut Stream) -> Result<String> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line).await?;
    let line = line.strip_suffix(b"\r\n").ok_or(ErrorKind::UnexpectedEof)?;
    Ok(String::from_utf8_lossy(line).into_owned())
}

pub async fn headers(stream: &mut Stream) -> Result<Headers> {
    let mut headers = Headers::default();
    loop {
        let line = line(stream).await?;
        if line.is_empty() {
            return Ok(headers);
        }
        let (name, value) = line.split_once(':').ok_or_else(|| malformed(&line))?;
        headers.add(name, value.trim());
    }
}

pub fn malformed(what: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::InvalidData, format!("malformed HTTP: {what:?}"))
}

pub fn gzip(plain: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(plain.as_ref()).unwrap();
    encoder.finish().unwrap()
}
