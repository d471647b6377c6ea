//! A gate's source: lines, CSV, JSON and NDJSON, and the paging that follows them.
#![no_main]
// The gate's private files are compiled in whole, and find the rest of seawall under `crate`.
#![allow(dead_code)]

use std::sync::LazyLock;

use seawall::{base, config, json, message, patterns};

#[path = "../../src/gate"]
mod gate {
    pub mod id;
    pub mod source {
        pub mod loaded_ids;
        pub mod json;
        pub mod lines;
        pub mod reader;
        pub mod paging;
        pub mod table;
    }
}

const FORMATS: [&str; 4] =
    ["", "pattern = '(\\d+)-.*'", "ids = '$.id'", "ids = '$.d[*].id'\nnext = '$.n'\ntotal = '$.t'"];
static GATES: LazyLock<[config::GateSettings; 4]> = LazyLock::new(|| {
    let route = "upstream.url = 'http://app'\n[[route]]\npath = '/{id}'\nshared = true\n[route.gate]\nsource = '/ids'";
    FORMATS.map(|keys| config::parse(&format!("{route}\n{keys}")).unwrap().routes.remove(0).gate.unwrap())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    use gate::source::{reader::PageReader, paging};

    let Some((pick, bytes)) = input.split_first() else { return };
    let settings = &GATES[usize::from(pick % 4)];
    let mut reader = PageReader::new(settings, None);
    if let Ok(page) = reader.read(bytes) {
        let mut pages = paging::Paging::new("/ids?after={last_id}", 0, settings.next.is_some());
        _ = (pages.turn(&page, reader.loaded_ids.has_total()), reader.loaded_ids.finish());
    }
    if let Ok(link) = http::HeaderValue::from_bytes(bytes) {
        paging::next_link(&[(http::header::LINK, link)].into_iter().collect());
    }
});
