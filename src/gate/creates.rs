//! Finds the rows that a write created, so that gates learn their ids and their nulls are invalidated.

use http::{HeaderMap, Method, Uri};

use super::gated_route::GatedRoute;
use super::{Verdict, is_text};
use crate::cache::record::{Created, NewId, Record};
use crate::cache::tagging::node_at;
use crate::message::target::escaped;

/// The evidence about new rows in a write that the upstream did not refuse.
pub struct Creation<'a> {
    /// The method after any override header.
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// The answer was a 201.
    pub is_created: bool,
    /// The answer was a 202.
    pub is_deferred: bool,
    /// The targets in `Location` and `Content-Location`.
    pub locations: &'a [String],
    pub declared: Declared<'a>,
    /// What `ids_in` found in the response.
    pub ids: &'a [String],
    /// What `gates_with_id_in` found in it.
    pub stated_for: &'a [String],
}

/// The result of expanding a write rule's `creates`.
#[derive(Clone, Copy)]
pub enum Declared<'a> {
    NoRule,
    Paths(&'a [String]),
    /// The template found nothing, so the row is somewhere beneath its fixed part.
    Beneath(&'a str),
}

impl Creation<'_> {
    /// Adds the new rows to a record. A gate that may have a row with an unknown id is marked to be distrusted.
    pub fn add_to(&self, record: &mut Record, gates: &[GatedRoute]) {
        for path in self.declared_paths() {
            add_row(record, gates, path, self.headers);
        }
        if self.is_created {
            record.tags.extend(self.locations.iter().map(|location| node_at(location).nulls()));
        }
        for gated in gates.iter().filter(|gated| !gated.gate.follows_table()) {
            self.teach(record, gated);
            if self.may_have_made_a_row(gated) && !self.names_a_row(gated) {
                let id = if self.is_deferred { NewId::Deferred } else { NewId::Unknown };
                record.created.push(Created { gate: gated.name().to_owned(), id });
                record.tags.extend(gated.collection_of(self.uri.path()).map(|path| node_at(&path).nulls()));
            }
        }
    }

    fn target(&self) -> &str {
        self.uri.path_and_query().map_or("/", |target| target.as_str())
    }

    fn declared_paths(&self) -> &[String] {
        match self.declared {
            Declared::Paths(paths) => paths,
            Declared::NoRule | Declared::Beneath(_) => &[],
        }
    }

    /// Adds every value that may be an id. A wrong guess is harmless: it only lets that value's requests through.
    fn teach(&self, record: &mut Record, gated: &GatedRoute) {
        for location in self.locations {
            gated.ids_within(location, self.headers).iter().for_each(|id| learn(record, gated, id));
        }
        for id in gated.ids_within(self.target(), self.headers) {
            // Once learned, the `bulk` of `POST /shops/bulk` would pass for a known row.
            if self.method == Method::PUT || (self.is_created && !is_text(&id)) {
                learn(record, gated, &id);
            }
        }
        let Some(collection) = gated.collection_of(self.uri.path()) else { return };
        let is_at_collection = gated.is_collection(self.uri.path());
        for value in self.ids {
            let row = format!("{collection}/{}", escaped(value.clone()));
            let ids = match gated.id.sole_source() {
                Some(_) => vec![value.clone()],
                None => gated.ids_at(&row, self.headers),
            };
            // An update or a search answers with rows that the gate has already.
            for id in ids.iter().filter(|id| is_at_collection || gated.gate.verdict(id) != Verdict::Present) {
                learn(record, gated, id);
                record.tags.push(node_at(if gated.id_is_in_path { &row } else { &collection }).nulls());
            }
        }
    }

    fn may_have_made_a_row(&self, gated: &GatedRoute) -> bool {
        let is_declared = match self.declared {
            Declared::NoRule => false,
            Declared::Paths(paths) => paths.iter().any(|path| gated.covers(path)),
            Declared::Beneath(prefix) => gated.overlaps(prefix),
        };
        let is_located = self.is_created && self.locations.iter().any(|location| gated.is_row(location));
        is_declared || is_located || (gated.covers(self.uri.path()) && !self.updates_a_known_row(gated))
    }

    fn updates_a_known_row(&self, gated: &GatedRoute) -> bool {
        // Where the id is not in the path, a row and its collection have the same one.
        if self.is_created || (self.method == Method::POST && gated.is_collection(self.uri.path())) {
            return false;
        }
        let is_known = |id: &String| gated.gate.verdict(id) == Verdict::Present && gated.gate.could_list(id);
        let ids = gated.ids_as_sent(self.target(), self.headers);
        !ids.is_empty() && ids.iter().all(is_known) && !self.may_hide_a_new_slug(gated)
    }

    fn may_hide_a_new_slug(&self, gated: &GatedRoute) -> bool {
        self.method != Method::DELETE && gated.has_slugs() && !self.stated_for.iter().any(|name| name == gated.name())
    }

    fn names_a_row(&self, gated: &GatedRoute) -> bool {
        let is_declared = self.declared_paths().iter().any(|path| !gated.ids_within(path, self.headers).is_empty());
        let mut named: Vec<String> = self.locations.iter().flat_map(|it| gated.ids_at(it, self.headers)).collect();
        if !gated.is_row(self.uri.path()) {
            // `POST /shops/7/copy` may well redirect to the shop that it copied.
            let own = gated.ids_within(self.target(), self.headers);
            named.retain(|id| !own.contains(id));
        }
        let put = if self.method == Method::PUT { gated.ids_at(self.target(), self.headers) } else { Vec::new() };
        named.extend_from_slice(&put);
        // A row that the gate knew before is not the new one, unless a PUT has made it again.
        let is_new = |id: &String| gated.gate.verdict(id) != Verdict::Present || (self.is_created && put.contains(id));
        is_declared || named.iter().any(|id| gated.gate.could_list(id) && is_new(id))
    }
}

/// Adds the new row at `target` to a record.
pub fn add_row(record: &mut Record, gates: &[GatedRoute], target: &str, headers: &HeaderMap) {
    record.tags.push(node_at(target).nulls());
    for gated in gates {
        gated.ids_within(target, headers).iter().for_each(|id| learn(record, gated, id));
    }
}

fn learn(record: &mut Record, gated: &GatedRoute, id: &str) {
    for id_hash in gated.gate.id_hashes(id) {
        record.created.push(Created { gate: gated.name().to_owned(), id: NewId::Hash(id_hash) });
    }
}
