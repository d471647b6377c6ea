//! Any file loads, or is refused with a message.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(error) = seawall::config::parse(text) {
        assert!(!error.to_string().is_empty());
    }
});
