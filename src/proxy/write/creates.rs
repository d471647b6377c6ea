//! Finds the new rows in a write, for the gates to learn and for their nulls to end.

use http::HeaderMap;

use super::gated::{Candidate, Gated};
use crate::gate::{Shapes, Verdict, is_text};
use crate::model::record::{Created, Record};
use crate::model::target::escaped;
use crate::routing::tags::place_of;
use crate::routing::tree::segments;

/// How an id came to be taken for a new row's. The gate learns it in any case.
#[derive(Clone, Copy)]
enum Evidence {
    /// A path names the row.
    Named,
    /// The response to a create holds it. It may be the row's number, where the gate has its slug.
    Answered,
    /// It may as well be an action, a count or a job, so it spares the gate no doubt.
    Mentioned,
}

/// The rows that one write made.
pub struct Rows<'a> {
    gates: &'a [Gated],
    headers: &'a HeaderMap,
    found: Record,
    /// Gates that have a new row, whether or not its id was seen.
    grown: Vec<&'a Gated>,
    /// The names of the gates that need no doubt, or have it already.
    told: Vec<&'a str>,
}

impl<'a> Rows<'a> {
    pub fn new(gates: &'a [Gated], headers: &'a HeaderMap) -> Rows<'a> {
        Rows { gates, headers, found: Record::default(), grown: Vec::new(), told: Vec::new() }
    }

    /// A row exists at `target`. If it `is_new`, the nulls there end even without a gate.
    pub fn add_path(&mut self, target: &str, is_new: bool) {
        self.add_to_gates(target, is_new);
        if is_new {
            self.found.tags.push(place_of(target).nulls());
        }
    }

    pub fn add_to_gates(&mut self, target: &str, is_new: bool) {
        self.add_target(target, is_new, |_| Evidence::Named);
    }

    /// The target of a POST or PATCH that ended in 201. `/shops/bulk` made no row named `bulk`.
    pub fn add_posted(&mut self, target: &str) {
        let path = target.split('?').next().unwrap_or_default();
        self.add_target(target, true, |gated| if gated.is_word(path) { Evidence::Mentioned } else { Evidence::Named });
    }

    fn add_target(&mut self, target: &str, is_new: bool, evidence: impl Fn(&Gated) -> Evidence) {
        for gated in self.gates {
            let Some(ids) = gated.ids_at(target, self.headers) else { continue };
            self.grown.extend(is_new.then_some(gated));
            for id in ids {
                self.learn(gated, &id, evidence(gated));
            }
        }
    }

    pub fn add_to_collection(&mut self, path: &str, ids: &[Candidate]) {
        for gated in self.gates.iter().filter(|gated| gated.is_collection(path)) {
            self.grown.push(gated);
            ids.iter().for_each(|id| self.add_row(gated, path, id, Evidence::Answered));
        }
    }

    /// The rows in the answer to a write at a word. A search lists many that the gate has already.
    pub fn add_beside(&mut self, path: &str, ids: &[Candidate]) {
        let collection = path.trim_end_matches('/').rsplit_once('/').unwrap_or_default().0;
        for gated in self.gates.iter().filter(|gated| gated.is_word(path)) {
            for id in ids.iter().filter(|it| gated.gate.verdict(&it.id) != Verdict::Present) {
                self.add_row(gated, collection, id, Evidence::Mentioned);
            }
        }
    }

    fn add_row(&mut self, gated: &'a Gated, collection: &str, candidate: &Candidate, evidence: Evidence) {
        let Candidate { id, member } = candidate;
        let is_likeliest = gated.is_named_by(member);
        let row = format!("{collection}/{}", escaped(id.to_owned()));
        let spelled = match gated.id.sole_source() {
            Some(_) => vec![id.to_owned()],
            None => gated.ids_at(&row, self.headers).unwrap_or_default(),
        };
        for id in spelled {
            // Any text looks like an id where ids are text, so then only the member's name can tell.
            self.learn(gated, &id, if is_likeliest || !is_text(&id) { evidence } else { Evidence::Mentioned });
            self.found.tags.push(place_of(if gated.id_is_in_path { &row } else { collection }).nulls());
        }
    }

    pub fn add_unseen_beneath(&mut self, prefix: &str) {
        let prefix: Vec<&str> = segments(prefix).collect();
        self.grown.extend(self.gates.iter().filter(|gated| gated.agrees_with(&prefix)));
    }

    /// Adds the rows to a record, and doubt for each gate that has grown by an id that nobody saw.
    pub fn finish(mut self, record: &mut Record) {
        for gated in self.grown {
            if !self.told.contains(&gated.name()) {
                self.told.push(gated.name());
                self.found.created.push(Created { gate: gated.name().to_owned(), print: None });
            }
        }
        record.tags.append(&mut self.found.tags);
        record.created.append(&mut self.found.created);
    }

    fn learn(&mut self, gated: &'a Gated, id: &str, evidence: Evidence) {
        let is_seen = || match evidence {
            Evidence::Named => gated.gate.is_plausible(id, Shapes::cover),
            Evidence::Answered => gated.gate.is_plausible(id, Shapes::have),
            Evidence::Mentioned => false,
        };
        if !self.told.contains(&gated.name()) && is_seen() {
            self.told.push(gated.name());
        }
        for print in gated.gate.prints(id) {
            self.found.created.push(Created { gate: gated.name().to_owned(), print: Some(print) });
        }
    }
}
