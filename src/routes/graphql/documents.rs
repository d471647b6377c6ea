//! The documents that this process has seen lately, so that a hit parses no GraphQL.

use std::sync::{Arc, LazyLock};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use sha2::{Digest as _, Sha256};

use super::cause::WriteCause;
use super::envelope::RawDocument;
use super::operation::{FieldScope, Listing, Operation};
use crate::base::digest::{Digest, Key};

const OPERATIONS_MEMORY: u64 = 2 << 20;
const PERSISTED_MEMORY: u64 = 4 << 20;
/// What an item takes in its table.
const SLOT_WEIGHT: usize = 128;

type Parsed = Result<Arc<Operation>, WriteCause>;

/// By a digest of the listing, the document as it was spelled, its hash and the operation's name.
static OPERATIONS: LazyLock<Cache<Key, Parsed, ByWeight>> =
    LazyLock::new(|| Cache::with_weighter(256, OPERATIONS_MEMORY, ByWeight));
/// By their hash. It has been checked, so it names the same document on every route.
static PERSISTED: LazyLock<Cache<Key, Arc<str>, ByWeight>> =
    LazyLock::new(|| Cache::with_weighter(128, PERSISTED_MEMORY, ByWeight));

/// The documents as one route reads them.
pub struct Documents {
    listing: Listing,
    fingerprint: Key,
}

impl Documents {
    pub fn new(listing: Listing) -> Documents {
        let mut digest = Digest::default();
        for (name, scope) in &listing {
            digest.part(name).part([u8::from(*scope == FieldScope::Personal)]);
        }
        Documents { listing, fingerprint: digest.finish() }
    }

    /// The operation of a request that has a document, its hash, or both.
    pub fn operation(&self, document: Option<RawDocument>, hash: Option<&str>, name: Option<&str>) -> Parsed {
        let mut digest = Digest::default();
        digest.part(self.fingerprint.0).part(name.unwrap_or_default()).part([u8::from(hash.is_some())]);
        digest.part(hash.unwrap_or_default());
        if let Some(document) = document {
            document.add_to(&mut digest);
        }
        let key = digest.finish();
        // A registration must leave the hash known, even if the other table has forgotten it.
        let must_register = document.is_some() && hash.is_some_and(|hash| !PERSISTED.contains_key(&Key::of(hash)));
        if !must_register && let Some(parsed) = OPERATIONS.get(&key) {
            return parsed;
        }
        let text = match (document, hash) {
            (Some(document), Some(hash)) => register(document.decoded()?.into(), hash)?,
            (Some(document), None) => document.decoded()?.into(),
            (None, Some(hash)) => PERSISTED.get(&Key::of(hash)).ok_or(WriteCause::UnknownHash)?,
            (None, None) => return Err(WriteCause::Ambiguous),
        };
        let parsed = Operation::parse(&text, name, &self.listing).map(Arc::new);
        OPERATIONS.insert(key, parsed.clone());
        parsed
    }
}

fn register(document: Arc<str>, hash: &str) -> Result<Arc<str>, WriteCause> {
    if sha256_hex(&document) != hash {
        return Err(WriteCause::WrongHash);
    }
    PERSISTED.insert(Key::of(hash), document.clone());
    Ok(document)
}

pub fn sha256_hex(document: &str) -> String {
    Sha256::digest(document).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone)]
struct ByWeight;

impl Weighter<Key, Parsed> for ByWeight {
    fn weight(&self, _: &Key, parsed: &Parsed) -> u64 {
        (SLOT_WEIGHT + parsed.as_ref().map_or(0, |operation| operation.weight())) as u64
    }
}

impl Weighter<Key, Arc<str>> for ByWeight {
    fn weight(&self, _: &Key, document: &Arc<str>) -> u64 {
        (SLOT_WEIGHT + document.len()) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_is_parsed_once_for_each_listing() {
        let spelling = Some(RawDocument::Plain("{ parsedOnce { id } }"));
        let operation = |listing| Documents::new(listing).operation(spelling, None, None).unwrap();
        let first = operation(Listing::new());
        assert!(Arc::ptr_eq(&first, &operation(Listing::new())));
        assert_eq!(first.unlisted, ["parsedOnce"]);
        assert!(operation([("parsedOnce".to_owned(), FieldScope::Personal)].into()).is_personal);
    }
}
