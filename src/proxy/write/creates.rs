//! Finds the new rows in a write, for the gates to learn and for their nulls to end.

use std::sync::Arc;

use http::HeaderMap;
use serde_json::Value;

use crate::gate::{Gate, Shapes, Verdict, is_text};
use crate::model::fold::fold;
use crate::model::json::{Document, JsonPath, elements, scalar_text};
use crate::model::pattern::{Pattern, Segment};
use crate::model::record::{Created, Record};
use crate::model::target::escaped;
use crate::model::template::{Scope, Source, Template};
use crate::proxy::routes::Route;
use crate::routing::tags::place_of;
use crate::routing::tree::segments;

/// A gate, with the shape of the paths that name its rows.
pub struct Gated {
    pub gate: Arc<Gate>,
    id: Template,
    /// The route's folded pattern. The first `row_length` segments name a row: for `/shops/{id}/reviews`, two.
    path: Pattern,
    row_length: usize,
    id_is_in_path: bool,
    /// The members of a response that are likely to hold the id, beside `id` itself. The first is the likeliest.
    id_names: Vec<String>,
}

/// A value in a response that may be a new row's id.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    id: String,
    member: String,
}

impl Gated {
    pub fn of(route: &Route) -> Option<Gated> {
        let settings = route.rules.gate.as_ref()?;
        let id = settings.id.clone()?;
        let path = route.rules.path.folded();
        let is_read = |name: &String| id.sources().any(|source| matches!(source, Source::Path(read) if read == name));
        let last_read = path.segments().iter().rposition(|segment| match segment {
            Segment::Literal(_) => false,
            Segment::Parameter(name) | Segment::Rest(name) => is_read(name),
        });
        let row_length = last_read.map_or(path.segments().len(), |index| index + 1);
        let parameter = match (id.sole_source(), last_read.map(|index| &path.segments()[index])) {
            (Some(Source::Query(name)), _) | (_, Some(Segment::Parameter(name) | Segment::Rest(name))) => Some(&**name),
            _ => None,
        };
        // Where an id has several parts, the source lists them joined, and a path needs only the last.
        let listed = id.sole_source().and(settings.ids.as_ref()).and_then(JsonPath::last_member);
        let id_names = listed.filter(|name| *name != "data").into_iter().chain(parameter).map(str::to_owned).collect();
        Some(Gated { gate: route.gate.clone()?, id, path, row_length, id_is_in_path: last_read.is_some(), id_names })
    }

    pub fn name(&self) -> &str {
        self.path.as_str()
    }

    /// Whether a path has text in the place of an id. It may be an action, as in `/shops/bulk`, or a slug that changes.
    pub fn is_word(&self, path: &str) -> bool {
        let path: Vec<&str> = segments(path).collect();
        self.id_is_in_path
            && path.len() == self.row_length
            && self.agrees_with(&path)
            && path.last().is_some_and(|id| is_text(id))
    }

    /// Whether a create at this path makes one of the gate's rows.
    pub fn is_collection(&self, path: &str) -> bool {
        let path: Vec<&str> = segments(path).collect();
        path.len() + usize::from(self.id_is_in_path) == self.row_length && self.agrees_with(&path)
    }

    /// Whether a path matches the pattern as far as both go.
    fn agrees_with(&self, path: &[&str]) -> bool {
        self.path.segments().iter().take(self.row_length).zip(path).all(|(segment, text)| match segment {
            Segment::Literal(literal) => *literal == fold(text),
            Segment::Parameter(_) | Segment::Rest(_) => true,
        })
    }

    /// The ids that a target names; `None` if it is not one of the gate's rows.
    fn ids_at(&self, target: &str, headers: &HeaderMap) -> Option<Vec<String>> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path: Vec<&str> = segments(path).collect();
        let parameters =
            (path.len() >= self.row_length && self.agrees_with(&path)).then(|| self.path.capture(&path))?;
        Some(self.id.expand(&Scope::new(&parameters, Some(query), headers)).unwrap_or_default())
    }
}

/// The ids in a create's response: `id`, `data.id` or `data`, for one row or a list of them.
pub fn ids_in(response: &Document, gates: &[Gated], path: &str) -> Vec<Candidate> {
    let (root, data) = (elements(response.root()), elements(&response.root()["data"]));
    let gates = gates.iter().filter(|gated| gated.is_collection(path) || gated.is_word(path));
    let names: Vec<&str> = gates.flat_map(|gated| &gated.id_names).map(String::as_str).chain(["id"]).collect();
    let members = root.iter().chain(data).flat_map(|row| names.iter().map(move |name| (&row[name], *name)));
    // `"data": 1` is more often the number of rows that were inserted.
    let bare = data.iter().filter(|id| !matches!(id.as_u64(), Some(0 | 1))).map(|id| (id, "id"));
    let candidate = |(id, member): (&Value, &str)| {
        Some(Candidate {
            id: scalar_text(id).filter(|text| !id.is_boolean() && !text.is_empty())?,
            member: member.into(),
        })
    };
    let mut ids: Vec<Candidate> = members.chain(bare).filter_map(candidate).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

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
        let is_likeliest = gated.id_names.first().is_none_or(|name| name == member);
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
        let is_seen = match evidence {
            Evidence::Named => gated.gate.is_plausible(id, Shapes::cover),
            Evidence::Answered => gated.gate.is_plausible(id, Shapes::have),
            Evidence::Mentioned => false,
        };
        if is_seen && !self.told.contains(&gated.name()) {
            self.told.push(gated.name());
        }
        for print in gated.gate.prints(id) {
            self.found.created.push(Created { gate: gated.name().to_owned(), print: Some(print) });
        }
    }
}
