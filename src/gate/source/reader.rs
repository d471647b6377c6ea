//! Reads one page or one file: decompresses it, and hands it to the parser for its format.

use std::io::{self, BufRead as _, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

use super::json::JsonFormat;
use super::lines;
use super::loaded_ids::{LoadedIds, SourcePage};
use crate::config;
use crate::json::JsonRule;
use crate::patterns::template::{Source, Template};

/// The most that all the pages of a load may decode to.
const MAX_BYTES: u64 = 4 << 30;
const GZIP: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct PageReader {
    pub loaded_ids: LoadedIds,
    /// `None` if the source has one id a line, or is a table.
    json: Option<JsonFormat>,
    /// The name of the id's parameter in the route. A table may use it as the heading of its column.
    parameter: Option<String>,
    bytes_left: u64,
}

impl PageReader {
    pub fn new(settings: &config::GateSettings, error_when: Option<&JsonRule>) -> PageReader {
        let loaded_ids = LoadedIds::new(settings.pattern.clone().map(|pattern| pattern.0), settings.total.is_some());
        let parameter = match settings.id.as_ref().and_then(Template::sole_source) {
            Some(Source::Path(name) | Source::Query(name)) => Some(name.clone()),
            _ => None,
        };
        PageReader { loaded_ids, json: JsonFormat::new(settings, error_when), parameter, bytes_left: MAX_BYTES }
    }

    pub fn read(&mut self, bytes: impl Read) -> Result<SourcePage, String> {
        let mut text = decoded(bytes).map_err(|error| error.to_string())?.take(self.bytes_left);
        let page = match &self.json {
            Some(json) => json.read(&mut text, &mut self.loaded_ids),
            None => lines::read(BufReader::new(&mut text), self.parameter.as_deref(), &mut self.loaded_ids),
        };
        self.bytes_left = text.limit();
        if self.bytes_left == 0 {
            return Err(format!("it is too large, at over {} GiB", MAX_BYTES >> 30));
        }
        page
    }
}

/// Removes gzip and a byte-order mark. Gzip is recognised by its first bytes, since a file has no headers.
fn decoded<'a>(bytes: impl Read + 'a) -> io::Result<impl Read + 'a> {
    let bytes = peekable(bytes)?;
    let is_gzip = bytes.buffer().starts_with(GZIP);
    let text: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) };
    let mut text = peekable(text)?;
    if text.buffer().starts_with(BYTE_ORDER_MARK) {
        text.consume(BYTE_ORDER_MARK.len());
    }
    match text.buffer().trim_ascii_start() {
        [b'<', ..] => Err(io::Error::other("it is HTML or XML; if that is a login page, send a token in `headers`")),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(io::Error::other("it is UTF-16; save it as UTF-8")),
        _ => Ok(text),
    }
}

/// A reader whose buffer holds the first 64 bytes, however they were split in transit.
fn peekable(mut bytes: impl Read) -> io::Result<BufReader<impl Read>> {
    let mut first = Vec::new();
    bytes.by_ref().take(64).read_to_end(&mut first)?;
    let mut bytes = BufReader::with_capacity(64 << 10, io::Cursor::new(first).chain(bytes));
    bytes.fill_buf()?;
    Ok(bytes)
}
