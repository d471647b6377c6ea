//! What Redis may hold: entries behind a correct checksum, Vary indexes and log records.
#![no_main]

use std::time::Duration;

use seawall::base::digest::Key;
use seawall::cache::record::Position;
use seawall::fleet::redis::entries;
use seawall::fleet::redis::log::LogRecord;
use seawall::fleet::redis::value::EncodedValue;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    LogRecord::decode(input);
    entries::decode_selector(input);
    let stored = EncodedValue::new(Duration::from_secs(9), &(), input).aged(Duration::from_secs(1));
    if let Some(entry) = entries::unpack(&stored, Key::default(), |_| Some(Position(0))) {
        assert!(entry.content.body().len() + entry.content.headers().count() < input.len());
    }
});
